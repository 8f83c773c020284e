"""Replays a long list of launches as a CUDA graph, which spares the host's time and the gaps between them.

A graph holds its addresses. Allocators soon repeat theirs, so one is captured when the same addresses come a
second time, and a few are kept.
"""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from ..place import Bound
from .card import Card, check, is_capturing
from .launcher import Launcher

FEWEST_LAUNCHES = 4
_KEPT, _REMEMBERED = 8, 32  # graphs, and addresses that have come once
_MOST_MISSES = 32  # captures in a row that are never replayed, after which the addresses count as unsteady


class _Graph:
    def __init__(self, launcher: Launcher, stream: Any, addresses: Sequence[int]) -> None:
        check(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            launcher.queue(addresses, int(stream))
        finally:
            graph = check(driver.cuStreamEndCapture(stream))
        self.executable = check(driver.cuGraphInstantiate(graph, 0))
        driver.cuGraphDestroy(graph)
        weakref.finalize(self, driver.cuGraphExecDestroy, self.executable).atexit = False


class Replayer:
    def __init__(
        self, card: Card, stream: Callable[[], int], launches: Sequence[Bound], held: object
    ) -> None:
        self.card, self.stream, self.lock = card, stream, threading.Lock()
        self.launcher = Launcher(card, stream, launches, held, ())
        self.slots = sorted({slot for _, slots in launches for slot, _ in slots})
        self.graphs: OrderedDict[tuple[int, ...], _Graph] = OrderedDict()
        self.seen: OrderedDict[tuple[int, ...], None] = OrderedDict()
        self.misses = 0

    def __call__(self, addresses: Sequence[int]) -> None:
        stream = self.stream()
        key = (stream, *[addresses[slot] for slot in self.slots])
        with self.lock, self.card.current():
            # Inside a caller's own capture, the launches themselves have to be recorded.
            graph = None if is_capturing(stream) else self._find(key, addresses)
            if graph:
                check(driver.cuGraphLaunch(graph.executable, stream))
            else:
                self.launcher(addresses)

    def _find(self, key: tuple[int, ...], addresses: Sequence[int]) -> _Graph | None:
        if key in self.graphs:
            self.graphs.move_to_end(key)
            self.misses = 0
        elif key in self.seen and self.misses < _MOST_MISSES:
            self.graphs[key], self.misses = self._capture(addresses), self.misses + 1
        else:
            self.seen[key] = None
        for cache, limit in ((self.graphs, _KEPT), (self.seen, _REMEMBERED)):
            if len(cache) > limit:
                cache.popitem(last=False)
        return self.graphs.get(key)

    def _capture(self, addresses: Sequence[int]) -> _Graph:
        stream = check(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        try:
            return _Graph(self.launcher, stream, addresses)
        finally:
            driver.cuStreamDestroy(stream)

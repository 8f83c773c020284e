"""Compiles many kernels at once. Numba holds the interpreter, so that takes processes.

Kernels are closures, which only a fork can inherit. A worker never touches the device: it fills the disk
cache, from which its parent loads. Whatever a worker fails at, the parent compiles itself, and so reports.
"""

from __future__ import annotations

import gc
import os
import select
import signal
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ..planning import threads
from ..planning.launch import Launch
from . import cache, loaded
from .place import Place

MOST_WORKERS = 8
_FEWEST_KERNELS = 6
_MOST_KERNELS = 2048  # whose numbers fill two pages of a pipe, which any has
_PATIENCE = 60.0  # seconds without a result: a worker may have inherited a lock that nobody will release


def load_all(place: Place, launches: Sequence[Launch]) -> Iterator[None]:
    """Yields before each of these distinct launches is loaded, unless it already was."""
    loader = place.loader
    left = {each.signature: each for each in launches if (loader, each.signature) not in loaded.kernels}
    missing = cache.lacking(left.values())[:_MOST_KERNELS] if len(left) >= _FEWEST_KERNELS else []
    if len(missing) >= _FEWEST_KERNELS and threads.allowed() > 1:
        place.compile(first := missing.pop())  # so that workers inherit a compiler that is ready
        if not cache.lacking([first]):  # else the cache cannot be written
            for launch in _compiled(place, missing):
                yield
                place.load(left.pop(launch.signature))
    for launch in left.values():
        yield
        place.load(launch)


def _compiled(place: Place, launches: Sequence[Launch]) -> Iterator[Launch]:
    (tasks, orders), (results, reports), workers = os.pipe(), os.pipe(), []
    os.write(orders, b"".join(i.to_bytes(4, "little") for i in range(len(launches))))
    os.close(orders)
    try:
        try:
            with cache.compile_lock, warnings.catch_warnings(), suppress(OSError):
                warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
                for _ in range(min(threads.allowed(), MOST_WORKERS, len(launches))):
                    workers.append(os.fork() or _work(place, launches, tasks, reports))
        finally:
            os.close(tasks)
            os.close(reports)
        poll = select.poll()
        poll.register(results)
        while poll.poll(_PATIENCE * 1e3) and (number := os.read(results, 4)):
            cache.activity.compiled += 1
            yield launches[int.from_bytes(number, "little")]
    finally:
        os.close(results)
        for worker in workers:
            with suppress(OSError):  # the application may reap children itself
                if not os.waitpid(worker, os.WNOHANG)[0]:
                    os.kill(worker, signal.SIGKILL)
                    os.waitpid(worker, 0)


def _work(place: Place, launches: Sequence[Launch], tasks: int, reports: int) -> int:
    try:
        gc.freeze()  # the parent's garbage may hold a driver's objects
        while number := os.read(tasks, 4):
            place.compile(launches[int.from_bytes(number, "little")])
            os.write(reports, number)
    finally:
        os._exit(0)

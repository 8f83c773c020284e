"""`dparrays demo`: runs each operation at a real network's size, times it and checks it."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import backends
from ..arrays import asarray, asnumpy
from ..backends.place import Place
from ..planning.selector import explain
from .layers import LAYERS, Layer

TOLERANCE = 2e-5
_ROW = "{:20} {:26} {:13} {:>9} {:>14} {:>8}  {}"


def _median_seconds(call: Callable[[], Any], place: Place) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.3:
        place.synchronize()
        start = time.perf_counter()
        call()
        place.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _run_layer(layer: Layer, device: str | None, place: Place, progress: str) -> bool:
    arguments = [asarray(a, device) if isinstance(a, np.ndarray) else a for a in layer.arguments]

    def call() -> Any:
        return layer.op(*arguments, **layer.options)

    notice = f"{progress} {layer.op.__name__}: loading kernels (compiled the first time)..."
    print(notice, end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)
    result = asnumpy(layer.pick(call()))
    seconds, expected = _median_seconds(call, place), layer.formula()
    error = np.abs(result - expected).max() / np.abs(expected).max()
    if sys.stderr.isatty():
        print(" " * len(notice), end="\r", file=sys.stderr, flush=True)
    kernel, right = explain(layer.op, *arguments, **layer.options).chosen, bool(error <= TOLERANCE)
    figures = (f"{seconds * 1e3:.2f} ms", f"{layer.work / seconds / 1e9:.1f} {layer.unit}", f"{error:.1e}")
    print(
        _ROW.format(layer.op.__name__, layer.title, kernel, *figures, "ok" if right else "WRONG"), flush=True
    )
    return right


def run_demo(device: str | None = None) -> int:
    """Returns the exit status."""
    place = backends.find_place(device)
    print(f"Device: {place.label}, {place.info.compute_units} compute units")
    print("float32; the error is the largest difference from float64, over the largest value\n")
    print(_ROW.format("operation", "layer", "kernel", "time", "rate", "error", ""), flush=True)
    verdicts = [
        _run_layer(make(np.random.default_rng(0)), device, place, f"[{number}/{len(LAYERS)}]")
        for number, make in enumerate(LAYERS, 1)
    ]
    if not all(verdicts):
        print(f"dparrays: {verdicts.count(False)} results are off by more than {TOLERANCE}", file=sys.stderr)
    return int(not all(verdicts))

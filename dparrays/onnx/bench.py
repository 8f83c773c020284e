"""`dparrays bench`: times a model on made-up inputs, beside ONNX Runtime where that is installed."""

from __future__ import annotations

import importlib
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from ..planning.selector import explain
from ..planning.threads import get_num_threads
from .model import Declared
from .session import InferenceSession

_SECONDS, _FEWEST_RUNS = 1.0, 3


def _status(text: str = "") -> None:
    if sys.stderr.isatty():
        print(f"\r{text}\033[K", end="", file=sys.stderr, flush=True)


def _feeds(inputs: Sequence[Declared], options: Sequence[str]) -> dict[str, Any]:
    """Floats lie between 0 and 1. Integers are 1, which suits tokens and masks alike."""
    shapes, names = {}, [x.name for x in inputs]
    for option in options:
        name, _, sizes = option.rpartition("=")
        if name not in names or not all(n.isdecimal() for n in sizes.split(",")):
            raise ValueError(f"--shape takes one of {names} and sizes, as in x=1,3,224,224, not {option!r}")
        shapes[name] = [int(n) for n in sizes.split(",")]
    given = (pair for x in inputs for pair in zip(x.shape, shapes.get(x.name, ()), strict=False))
    named, rng, feeds = {size: n for size, n in given if isinstance(size, str)}, np.random.default_rng(0), {}
    for x in inputs:
        if x.dtype is None or x.dtype.kind == "O":
            raise ValueError(f"cannot make up the input {x.name!r}, a {x.type}")
        shape = shapes.get(x.name) or [n if isinstance(n, int) else named.get(n or "", 1) for n in x.shape]
        feeds[x.name] = np.asarray(np.ones(shape) if x.dtype.kind in "biu" else rng.random(shape), x.dtype)
    return feeds


def _timed(engine: str, session: Any, feeds: Mapping[str, Any]) -> tuple[float, list[Any]]:
    _status(f"{engine}: the first run")
    start, times = time.perf_counter(), list[float]()
    results = session.run(None, feeds)
    first = time.perf_counter() - start
    while len(times) < _FEWEST_RUNS or sum(times) < _SECONDS:
        if len(times) < 10 or not len(times) % 100:
            _status(f"{engine}: run {len(times) + 1}")
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    _status()
    median = statistics.median(times)
    print(
        f"{engine:13} {1e3 * median:10.3f} ms, the median of {len(times)} runs; the first took {first:.2f} s"
    )
    return median, results


def _difference(ours: Any, theirs: Any) -> str:
    if not isinstance(ours, np.ndarray) or ours.dtype.kind == "O":
        return "not compared"
    if ours.shape != theirs.shape:
        return f"the shapes differ, {list(ours.shape)} and {list(theirs.shape)}"
    a, b = ours.astype(float), theirs.astype(float)
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    largest = np.abs(b[np.isfinite(b)]).max(initial=0)
    error = np.abs(a[differs] - b[differs]).max(initial=0)
    return f"largest difference {error:.1e}, in values up to {largest:.3g}"


def run_bench(path: str, shapes: Sequence[str], **options: Any) -> int:
    """Returns the exit status. The `options` are those of the session."""
    _status(f"reading {path}")
    session = InferenceSession(path, **options)
    feeds = _feeds(session.get_inputs(), shapes)
    _status()
    for name, x in feeds.items():
        print(f"input {name}: {x.dtype}{list(x.shape)}", flush=True)
    time_of_ours, ours = _timed("dparrays", session, feeds)
    found = explain(session, feeds)
    left = ", ".join(sorted({step.operation for step in found.left})) or "nothing"
    print(f"{'':13} {len(found.launches)} launches on {found.device}; left to NumPy: {left}", flush=True)
    if not find_spec("onnxruntime"):
        print("ONNX Runtime is not installed, so there is nothing to compare with.")
        return 0
    runtime = importlib.import_module("onnxruntime")
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = get_num_threads(), 4
    providers = [name for name in session.get_providers() if name in runtime.get_available_providers()]
    try:
        time_of_theirs, theirs = _timed(
            "ONNX Runtime", runtime.InferenceSession(path, settings, providers), feeds
        )
    except Exception as error:  # its errors share no narrower class
        _status()
        print(f"ONNX Runtime cannot run it: {error}")
        return 0
    print(f"speed-up: {time_of_theirs / time_of_ours:.2f} over its {providers[0]}")
    for output, y, expected in zip(session.get_outputs(), ours, theirs, strict=True):
        print(f"output {output.name}: {_difference(y, expected)}")
    return 0

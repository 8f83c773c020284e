"""Reductions, running sums, and the search for extremes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...dtypes import FLOAT_TYPES
from ...graph.indexing import take_along_axis
from ...graph.moving import flip, pad_along, resized
from ...graph.nodes import Value, real_type
from ...graph.reductions import reduced
from ...graph.scans import scan, sorted_end
from ...kernels.selection import MOST_SELECTED
from ...ops.softmax import LOG_SOFTMAX, SOFTMAX
from ..table import Unsupported, handler
from ..translation import Translation
from .common import Sizes, axes_in, axis_in, listed, scalar
from .moving import flatten

# The primitive before, the reduction, and the primitive after.
_REDUCTIONS = {f"Reduce{kind}": ("", kind.lower(), "") for kind in ("Sum", "Mean", "Prod", "Max", "Min")}
_REDUCTIONS |= {"ReduceL1": ("abs", "sum", ""), "ReduceL2": ("square", "sum", "sqrt")}
_REDUCTIONS |= {"ReduceSumSquare": ("square", "sum", ""), "ReduceLogSum": ("", "sum", "log")}
_REDUCTIONS |= {"ReduceLogSumExp": ("exp", "sum", "log")}


def _reduced(t: Translation, x: Value, kind: str, axes: tuple[int, ...]) -> Value:
    if kind not in ("max", "min") or all(x.shape[axis] for axis in axes):
        return reduced(t.graph, x, kind, axes, keep=True) if axes else x
    is_whole = x.dtype not in (*FLOAT_TYPES, "bool")
    low, high = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if is_whole else (-math.inf, math.inf)
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    return t.graph.full(shape, high if kind == "min" else x.dtype != "bool" and low, x.dtype)


@handler(*_REDUCTIONS, host=["axes"])
def reduce(
    t: Translation, x: Value, axes: Sizes | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    graph, (before, kind, after), y, shift = t.graph, _REDUCTIONS[t.node.op], x, None
    axes = axes_in(listed(axes) or ([] if noop_with_empty_axes else [*range(len(x.shape))]), len(x.shape))
    if after or (kind == "mean" and x.dtype not in FLOAT_TYPES):
        y = graph.cast(x, real_type(x.dtype) if x.dtype in FLOAT_TYPES else graph.widest_float)
    if before == "exp":
        top = _reduced(t, y, "max", axes)
        shift = graph.map("select", graph.map("isfinite", top, dtype="bool"), top, 0, dtype=y.dtype)
        y = graph.map("sub", y, shift)
    y = _reduced(t, graph.map(before, y) if before else y, kind, axes)
    y = graph.map(after, y) if after else y
    y = graph.cast(graph.map("add", y, shift) if shift else y, x.dtype)
    return y if keepdims else graph.reshape(y, [n for axis, n in enumerate(x.shape) if axis not in axes])


@handler("GlobalAveragePool", "GlobalMaxPool")
def global_pool(t: Translation, x: Value) -> Value:
    return _reduced(t, x, "max" if "Max" in t.node.op else "mean", tuple(range(2, len(x.shape))))


def _norm(t: Translation, x: Value, axes: tuple[int, ...], p: float) -> Value:
    """Relative to the largest element, so that no power leaves the range."""
    graph, sizes = t.graph, t.graph.map("abs", x, dtype=real_type(x.dtype))
    top = _reduced(t, sizes, "max", axes)
    unit = graph.map("clamp", top, *(float(getattr(np.finfo(top.dtype), end)) for end in ("tiny", "max")))
    total = _reduced(t, graph.map("pow", graph.map("truediv", sizes, unit), p), "sum", axes)
    return graph.map("mul", graph.map("pow", total, 1 / p), unit)


@handler("GlobalLpPool")
def global_lp_pool(t: Translation, x: Value, p: int = 2) -> Value:
    return t.graph.cast(_norm(t, x, tuple(range(2, len(x.shape))), p), x.dtype)


@handler("LpNormalization")
def lp_normalization(t: Translation, x: Value, axis: int = -1, p: int = 2) -> Value:
    graph, norm = t.graph, _norm(t, x, axes_in([axis], len(x.shape)), p)
    return graph.map(
        "select", graph.map("eq", norm, 0, dtype="bool"), 0, graph.map("truediv", x, norm), dtype=x.dtype
    )


@handler("ArgMax", "ArgMin")
def position(t: Translation, x: Value, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    graph, axes = t.graph, axes_in([axis], len(x.shape))
    y = reduced(
        graph, flip(graph, x, axis) if select_last_index else x, t.node.op.lower(), axes, bool(keepdims)
    )
    return graph.map("sub", x.shape[axis] - 1, y) if select_last_index else y


@handler("TopK", host=["k"])
def top_k(t: Translation, x: Value, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    keys = (
        t.graph.map("neg" if x.dtype in FLOAT_TYPES else "invert", x) if largest else x
    )  # so the first of a tie wins
    axis, k = axis_in(axis, len(x.shape)), int(scalar(k))
    if not k:
        return [t.graph.full(resized(x.shape, axis, 0), 0, dtype) for dtype in (x.dtype, "int64")]
    if not 0 < k <= x.shape[axis]:
        raise ValueError(f"k must be from 0 to {x.shape[axis]}, not {k}")
    if k > MOST_SELECTED:
        raise Unsupported(f"it selects more than {MOST_SELECTED}")
    indices = sorted_end(t.graph, keys, axis, k)
    return [take_along_axis(t.graph, x, axis, indices), indices]


@handler("CumSum", "CumProd", host=["axis"])
def running(t: Translation, x: Value, axis: Any, exclusive: int = 0, reverse: int = 0) -> Value:
    graph, axis, is_product = t.graph, axis_in(scalar(axis), len(x.shape)), t.node.op == "CumProd"
    y = scan(graph, flip(graph, x, axis) if reverse else x, "mul" if is_product else "add", axis)
    if exclusive:
        y = graph.cut(pad_along(graph, y, axis, 1, 0, int(is_product)), axis, slice(-1))
    return flip(graph, y, axis) if reverse else y


@handler("Softmax", "LogSoftmax", "Hardmax", since=13)
def softmax(t: Translation, x: Value, axis: int = -1) -> Value:
    graph, axis = t.graph, axis_in(axis, len(x.shape))
    if t.node.op != "Hardmax":
        return graph.call(SOFTMAX if t.node.op == "Softmax" else LOG_SOFTMAX, x=x, axis=axis)
    places = graph.along(graph.positions(x.shape[axis]), axis, len(x.shape))
    return graph.cast(
        graph.map("eq", places, reduced(graph, x, "argmax", (axis,), True), dtype="bool"), x.dtype
    )


@handler("Softmax", "LogSoftmax", "Hardmax", until=13)
def flattening_softmax(t: Translation, x: Value, axis: int = 1) -> Value:
    is_last = axis_in(axis, len(x.shape)) == len(x.shape) - 1
    return t.graph.reshape(softmax(t, x if is_last else flatten(t, x, axis)), x.shape)

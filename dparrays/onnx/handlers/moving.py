"""Operators that only move elements, or make them from a shape."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from ...dtypes import FLOAT_TYPES
from ...graph import moving
from ...graph.nodes import Value
from ...graph.symbols import example
from ...graph.views import broadcast_shapes, span
from ..table import Unsupported, graph_type, handler
from ..translation import Translation
from .common import Sizes, axes_in, axis_in, chosen, listed, operands, scalar

_ZERO = np.float32(0)


def _shape(sizes: Any) -> tuple[int, ...]:
    if any(n < 0 for n in listed(sizes)):
        raise ValueError(f"sizes must not be negative: {[*map(example, listed(sizes))]}")
    return tuple(listed(sizes))


def _quotient(sizes: Sizes, divisors: Sizes) -> int:
    """Of their products. Equal symbols cancel, so that the result is a size that the graph already has."""
    left, divisor = list(sizes), 1
    for n in divisors:
        if (at := next((i for i, size in enumerate(left) if size is n), None)) is None:
            divisor *= n
        else:
            del left[at]
    return math.prod(left) // divisor if divisor else 0


@handler("Reshape", host=["shape"])
def reshape(t: Translation, x: Value, shape: Sizes, allowzero: int = 0) -> Value:
    sizes = [n if allowzero or n else x.shape[axis] for axis, n in enumerate(listed(shape))]
    if -1 in sizes:
        at = sizes.index(-1)
        sizes[at] = _quotient(x.shape, moving.resized(sizes, at))
    if math.prod(_shape(sizes)) != x.size:
        raise ValueError(f"{x.size} elements do not fit the shape {[*map(example, shape)]}")
    return t.graph.reshape(x, sizes)


@handler("Flatten")
def flatten(t: Translation, x: Value, axis: int = 1) -> Value:
    return t.graph.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@handler("Squeeze", host=["axes"])
def squeeze(t: Translation, x: Value, axes: Sizes | None = None) -> Value:
    gone = axes_in(listed(axes), len(x.shape)) or [axis for axis, n in enumerate(x.shape) if n == 1]
    if any(x.shape[axis] != 1 for axis in gone):
        raise ValueError(f"the axes {axes} must have size 1")
    return t.graph.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in gone])


@handler("Unsqueeze", host=["axes"])
def unsqueeze(t: Translation, x: Value, axes: Sizes) -> Value:
    sizes = list(x.shape)
    for axis in sorted(axes_in(axes, len(sizes) + len(listed(axes)))):
        sizes.insert(axis, 1)
    return t.graph.reshape(x, sizes)


@handler("Transpose")
def transpose(t: Translation, x: Value, perm: Sizes | None = None) -> Value:
    if sorted(perm := perm or range(len(x.shape))[::-1]) != [*range(len(x.shape))]:
        raise ValueError(f"{perm} is no order of {len(x.shape)} axes")
    return t.graph.permute(x, perm)


@handler("Expand", host=["shape"])
def expand(t: Translation, x: Value, shape: Sizes) -> Value:
    return t.graph.expand(x, broadcast_shapes([x.shape, _shape(shape)]))


@handler("Tile", host=["repeats"])
def tile(t: Translation, x: Value, repeats: Sizes) -> Value:
    return moving.tile(t.graph, x, _shape(repeats))


@handler("Slice", host=["starts", "ends", "axes", "steps"])
def slice_(
    t: Translation, x: Value, starts: Sizes, ends: Sizes, axes: Any = None, steps: Any = None
) -> Value:
    axes = axes_in(axes or [*range(len(starts))], len(x.shape))
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        if not step:
            raise ValueError("a step must not be zero")
        start = 0 if step < 0 and start < -x.shape[axis] else start  # where Python would give nothing
        x = t.graph.cut(x, axis, slice(start, end, step))
    return x


@handler("Split", host=["split"])
def split(t: Translation, x: Value, split: Any = None, axis: int = 0, num_outputs: int = 0) -> list[Value]:
    size, count = x.shape[axis_in(axis, len(x.shape))], len(t.node.outputs)
    each = (size + count - 1) // count
    sizes = _shape(split or [*[each] * (count - 1), size - each * (count - 1)])
    *starts, total = itertools.accumulate(sizes, initial=0)
    if total != size:
        raise ValueError(f"the parts must add up to {size}, not {total}")
    return [t.graph.cut(x, axis, span(*pair)) for pair in zip(starts, sizes, strict=True)]


@handler("Concat")
def concat(t: Translation, *parts: Value, axis: int) -> Value:
    filled = [x for x in parts if x.size] or parts  # an empty one may have any shape, as in ONNX Runtime
    axis = axis_in(axis, len(filled[0].shape))
    first, *others = ((x.dtype, len(x.shape), moving.resized(x.shape, axis)) for x in filled)
    if any(other != first for other in others):
        raise ValueError("the parts must have one type, and differ in no other axis")
    return t.graph.concatenate(filled, axis)


@handler("Pad", host=["pads", "value", "axes"])
def pad(
    t: Translation, x: Value, pads: Sizes, value: Any = None, axes: Any = None, mode: str = "constant"
) -> Value:
    """A negative width cuts first."""
    widths, axes = [(0, 0)] * len(x.shape), axes_in(axes or [*range(len(x.shape))], len(x.shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        (size,) = _shape([before + x.shape[axis] + after])
        x = t.graph.cut(x, axis, slice(max(-before, 0), after if after < 0 else None))
        widths[axis] = (max(before, 0), max(after, 0)) if x.shape[axis] else (0, size)
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise Unsupported(f"it has the mode {mode!r}")
    y = t.graph.pad(x, widths, mode if x.size else "constant", scalar(listed(value) or 0))
    if mode != "constant" and y.size and not x.size:
        raise ValueError(f"the mode {mode!r} cannot fill an empty axis")
    return y


@handler("DepthToSpace")
def depth_to_space(t: Translation, x: Value, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = x.shape, blocksize
    d = c // b**2
    blocks, order = chosen({"DCR": ((b, b, d), (3, 4, 1, 5, 2)), "CRD": ((d, b, b), (1, 4, 2, 5, 3))}, mode)
    y = t.graph.permute(reshape(t, x, [n, *blocks, h, w], allowzero=1), (0, *order))
    return t.graph.reshape(y, [n, d, h * b, w * b])


@handler("SpaceToDepth")
def space_to_depth(t: Translation, x: Value, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = x.shape, blocksize
    order = chosen({"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}, mode)
    y = t.graph.permute(reshape(t, x, [n, c, h // b, b, w // b, b], allowzero=1), order)
    return t.graph.reshape(y, [n, c * b**2, h // b, w // b])


@handler("ConstantOfShape", host=["shape"])
def constant_of_shape(t: Translation, shape: Sizes, value: Any = _ZERO) -> Value:
    return t.graph.expand(t.constant(value.reshape(())), _shape(shape))


@handler("Range", host=["start", "limit", "delta"])
def range_(t: Translation, start: Any, limit: Any, delta: Any, stash_type: int = 1) -> Value:
    dtype, (start, limit, delta) = str(t[t.node.inputs[0]].dtype), map(scalar, (start, limit, delta))
    if not delta:
        raise ValueError("the step must not be zero")
    if dtype in FLOAT_TYPES:
        count = math.ceil((limit - start) / delta)
    else:
        count = (limit - start + (delta - 1 if delta > 0 else delta + 1)) // delta
    return t.graph.map("add", t.graph.map("mul", t.graph.positions(max(count, 0)), delta, dtype=dtype), start)


def _diagonals(t: Translation, x: Value) -> Value:
    """The number of each element's diagonal."""
    rows, columns = map(t.graph.positions, x.shape[-2:])
    return t.graph.map("sub", columns, t.graph.along(rows, 0, 2))


@handler("Trilu")
def triangle(t: Translation, x: Value, k: Value | None = None, upper: int = 1) -> Value:
    sides = operands(t, _diagonals(t, x), k) if k else [_diagonals(t, x), 0]
    return t.graph.map(
        "select", t.graph.map("ge" if upper else "le", *sides, dtype="bool"), x, 0, dtype=x.dtype
    )


@handler("EyeLike")
def eye(t: Translation, x: Value, dtype: int = 0, k: int = 0) -> Value:
    return t.graph.cast(
        t.graph.map("eq", _diagonals(t, x), k, dtype="bool"), graph_type(dtype) if dtype else x.dtype
    )

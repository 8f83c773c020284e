"""Resizing, and sampling at a grid."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ...dtypes import FLOAT_TYPES
from ...graph import sampling
from ...graph.indexing import take
from ...graph.moving import pick
from ...graph.nodes import Value, real_type
from ...graph.quantized import saturate
from ...ops.resize import RESIZE
from ...planning.deferral import deferred
from ..table import Unsupported, handler
from ..translation import Translation
from .common import Sizes, axes_in, chosen

# Each nearest mode adds a number, and rounds.
_ROUNDINGS = {"floor": (0, "floor"), "ceil": (0, "ceil"), "round_prefer_ceil": (0.5, "floor")}
_ROUNDINGS |= {"round_prefer_floor": (-0.5, "ceil")}
_FILTERS = {"nearest": None, "linear": sampling.Filter(), "cubic": sampling.Filter(-0.75)}
_POLICIES: dict[str, Any] = {"stretch": None, "not_larger": min, "not_smaller": max}
_EXACT_FACTORS = (1, 2, 4, 8, 16, 32)  # with which no position is rounded


class _Axis(NamedTuple):
    inputs: int
    outputs: int
    scale: float
    start: float = 0.0  # of the region of interest
    end: float = 1.0


def _scaled(size: int, scale: float) -> int:
    """In float32, as ONNX Runtime has it: 0.7 of 10 is 7."""
    return int(np.float32(size) * np.float32(scale))


def _axes(x: Value, axes: Sizes, roi: Any, scales: Any, sizes: Any, policy: str) -> list[_Axis]:
    axes = axes_in(axes or [*range(len(x.shape))], len(x.shape))
    inputs, found = [x.shape[axis] for axis in axes], [_Axis(n, n, 1.0) for n in x.shape]
    if not x.size or any(n <= 0 for n in sizes or scales or [0]):
        raise Unsupported("it has no elements")
    if not sizes:
        pairs = zip(inputs, scales, strict=True)
        sizes = [n * int(scale) if scale % 1 == 0 else deferred(_scaled, n, scale) for n, scale in pairs]
    else:
        scales = [1.0 if size is n else size / n for n, size in zip(inputs, sizes, strict=True)]
        if common := chosen(_POLICIES, policy):
            scales = [common(scales)] * len(axes)
            sizes = [math.floor(scales[0] * n + 0.5) for n in inputs]
    for at, axis in enumerate(axes):
        found[axis] = _Axis(inputs[at], sizes[at], scales[at], *(roi or ())[at :: len(axes)])
    return found


def _places(t: Translation, axis: _Axis, mode: str, dtype: str) -> Value:
    """Where each output lies among the inputs: `(i + before) * factor / divisor + after`."""
    inputs, outputs, scale, start, end = axis
    centres, last = (0.5, 1, scale, -0.5), inputs - 1
    if outputs == 1 and mode in ("pytorch_half_pixel", "align_corners", "tf_crop_and_resize"):
        return t.graph.full([1], (start + end) / 2 * last if mode.startswith("tf") else 0, dtype)
    terms = {
        "half_pixel": centres,
        "pytorch_half_pixel": centres,
        "half_pixel_symmetric": (0.5, 1, scale, (inputs - outputs / scale) / 2 - 0.5),
        "tf_half_pixel_for_nn": (0.5, 1, scale, 0),
        "asymmetric": (0, 1, scale, 0),
        "align_corners": (0, last, outputs - 1, 0),
        "tf_crop_and_resize": (0, (end - start) * last, outputs - 1, start * last),
    }
    places = t.graph.cast(t.graph.positions(outputs), dtype)
    for name, number in zip(("add", "mul", "truediv", "add"), chosen(terms, mode), strict=True):
        places = t.graph.map(name, places, number)
    return places


def _as_one_operation(axes: list[_Axis], mode: str, coordinates: str, rounding: str) -> dict[str, Any] | None:
    """The options of `resize`, if that gives the same."""
    space, options = axes[2:], {"mode": mode, "size": [axis.outputs for axis in axes[2:]]}
    if not 0 < len(space) <= 3 or any(axis.scale != 1 for axis in axes[:2]):
        return None
    factors = [
        next((n for n in _EXACT_FACTORS if axis.outputs == axis.inputs * n and axis.scale == n), 0)
        for axis in space
    ]
    if mode == "nearest":
        repeats = (
            coordinates == "asymmetric"
            if rounding == "floor"
            else rounding != "ceil" and coordinates == "half_pixel"
        )
        return {"mode": mode, "scale": factors} if repeats and all(factors) else None
    if coordinates == "align_corners":
        return options | {"align_corners": True}
    if coordinates != "half_pixel" and (coordinates != "pytorch_half_pixel" or 1 in options["size"]):
        return None
    if all(factors):
        return {"mode": mode, "scale": factors}
    return options if all(abs(axis.inputs * axis.scale - axis.outputs) < 1e-6 for axis in space) else None


@handler("Resize", since=11, host=["roi", "scales", "sizes"])
def resize(
    t: Translation,
    x: Value,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    axes: Sizes = (),
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Value:
    graph, coordinates, y = t.graph, coordinate_transformation_mode, x
    crops, insides = coordinates == "tf_crop_and_resize", []
    found = _axes(x, axes, roi if crops else None, scales, sizes, keep_aspect_ratio_policy)
    filters = antialias and any(axis.scale < 1 for axis in found)
    is_plain = x.dtype in FLOAT_TYPES and cubic_coeff_a == -0.75 and not (exclude_outside or filters)
    if is_plain and (options := _as_one_operation(found, mode, coordinates, nearest_mode)):
        return graph.call(RESIZE, x=x, **options)
    for at, axis in enumerate(found):
        if (axis.scale, axis.start, axis.end) == (1, 0, 1):
            continue
        places = _places(t, axis, coordinates, real_type(x.dtype))
        if chosen(_FILTERS, mode):
            width = float(1 / axis.scale) if antialias and axis.scale < 1 else 1
            by = sampling.Filter(cubic_coeff_a if mode == "cubic" else None, width)
            y = sampling.interpolate(graph, y, at, places, by, bool(exclude_outside))
        else:
            shift, rounding = chosen(_ROUNDINGS, nearest_mode)
            cells = graph.map(rounding, graph.map("add", places, shift))
            y = take(graph, y, at, sampling.nearest_index(graph, cells, axis.inputs), wraps=False)
        if crops:
            insides.append(graph.along(sampling.is_inside(graph, places, axis.inputs), at, len(found)))
    for is_inside in insides:
        y = graph.map("select", is_inside, y, extrapolation_value, dtype=y.dtype)
    return graph.cast(y, x.dtype) if x.dtype in (y.dtype, *FLOAT_TYPES) else saturate(graph, y, None, x.dtype)


@handler("Resize", "Upsample", until=11, host=["scales"])
def upsample(t: Translation, x: Value, scales: Any, mode: str = "nearest") -> Value:
    """ONNX Runtime rounds up where it shrinks."""
    options = {"mode": mode.replace("bilinear", "linear"), "coordinate_transformation_mode": "asymmetric"}
    for rounding, limit in ("ceil", min), ("floor", max):
        part = [limit(scale, 1.0) for scale in scales]
        x = resize(t, x, scales=part, nearest_mode=rounding, **options) if any(s != 1 for s in part) else x  # type: ignore[arg-type]
    return x


@handler("GridSample")
def grid_sample(
    t: Translation,
    x: Value,
    grid: Value,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    graph, places, margin = t.graph, [], 0.0 if align_corners else 0.5
    if x.dtype not in FLOAT_TYPES or grid.shape[-1] != len(x.shape) - 2:
        raise Unsupported("it samples no floats, or with too few coordinates")
    for axis, size in enumerate(x.shape[2:]):
        share = graph.map("add", pick(graph, grid, -1, -1 - axis), 1, dtype=real_type(x.dtype))
        places.append(graph.map("sub", graph.map("mul", share, (size - 1) / 2 + margin), margin))
    by = chosen(_FILTERS, mode.removeprefix("bi"))
    return graph.cast(sampling.sample(graph, x, places, by, padding_mode, margin), x.dtype)

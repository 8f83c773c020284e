"""Average pooling and unpooling as their formula: a work item for each result, and one kernel for all."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ...language import (
    NdItem,
    Pointer,
    Vec,
    blocks_in,
    kernel,
    maximum,
    minimum,
    offset,
    splat,
    unravel,
    unrolled,
)
from ...layout import Axes, Shape, Space
from ...planning.plan import Plan
from ...problems import Pooling, Windows
from ..blocks.reduce import Values, combined
from ..blocks.reduce.sums import PLAIN_AND_COARSE, coarse, quotients


class _Sizes(NamedTuple):
    x: Axes
    y: Axes
    x_strides: Shape
    y_strides: Shape
    windows: Windows
    padding: Space
    counted: Any
    activation: tuple[float, ...]


def _cells(at: Shape, s: _Sizes) -> Vec:
    """How many count in the window with this number."""
    cells = splat(1.0)
    for index, window, start, stop in zip(at, s.windows, *s.counted, strict=True) if s.counted else ():
        first = index * window.up_stride * window.down_stride
        cells = cells * (minimum(first + window.size, stop) - maximum(first, start))
    return cells


@unrolled
def _inputs(at: Shape, s: _Sizes) -> tuple[Shape, Shape]:
    """The corner and the shape of the box of inputs that reach a result."""
    corner, shape = [], []
    for index, window, padding, size in zip(at[2:], s.windows, s.padding, s.x[2:], strict=True):
        target = index * window.down_stride + padding
        corner.append(blocks_in(maximum(target - window.size + 1, 0), window.up_stride))
        shape.append(
            maximum(minimum(blocks_in(maximum(target + 1, 0), window.up_stride), size) - corner[-1], 0)
        )
    return tuple(corner), tuple(shape)


def plan_reference(problem: Pooling, plan: Plan) -> None:
    gathers, activation = problem.gathers, problem.activation.function

    @unrolled
    def pool_one(x: Pointer, y: Pointer, at: Shape, s: _Sizes) -> None:
        corner, shape = _inputs(at, s)

        def entry(index: int) -> Values:
            source = tuple(first + step for first, step in zip(corner, unravel(index, shape), strict=True))
            value = x[offset((*at[:2], *source), s.x_strides)]
            value = value if gathers else activation.value(value / _cells(source, s), s.activation)
            return value, coarse(value)

        sums = combined(PLAIN_AND_COARSE, math.prod(shape), entry)
        (y[offset(at, s.y_strides)],) = quotients(sums, True, _cells(at[2:], s) if gathers else 1.0)

    @kernel
    def pool(item: NdItem, x: Pointer, y: Pointer, s: _Sizes) -> None:
        size = s.y.n * s.y.c * s.y.d * s.y.h * s.y.w
        for index in range(item.get_global_id(0), size, item.get_global_range(0)):
            pool_one(x, y, unravel(index, s.y), s)

    x, y = problem.x, problem.y
    options = problem.windows, problem.padding, problem.counted or (), problem.activation.parameters
    plan.launch_items(
        pool, y.size, x, y, sizes=_Sizes(Axes(*x.shape), Axes(*y.shape), x.strides, y.strides, *options)
    )

"""Average pooling and unpooling as their formula: a work item for each result, and one kernel for all."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...lang import (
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
from ...plan import Plan
from ...problems import Pooling, Windows
from ..blocks.reduce import Values
from ..blocks.reduce.sums import PLAIN_AND_COARSE, coarse, quotients
from ..blocks.reduce.totals import folder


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

    def entry(x: Pointer, at: Shape, corner: Shape, shape: Shape, s: _Sizes, index: int) -> Values:
        source = tuple(first + step for first, step in zip(corner, unravel(index, shape), strict=True))
        value = x[offset((*at[:2], *source), s.x_strides)]
        value = value if gathers else activation.value(value / _cells(source, s), s.activation)
        return value, coarse(value)

    fold = folder(PLAIN_AND_COARSE, entry)

    @unrolled
    def result(sums: Values, at: Shape, s: _Sizes) -> Vec:
        return quotients(sums, True, _cells(at[2:], s) if gathers else 1.0)[0]

    @kernel
    def pool(item: NdItem, x: Pointer, y: Pointer, s: _Sizes) -> None:
        for index in range(
            item.get_global_id(0), s.y.n * s.y.c * s.y.d * s.y.h * s.y.w, item.get_global_range(0)
        ):
            at = unravel(index, s.y)
            corner, shape = _inputs(at, s)
            sums = fold((x, at, corner, shape, s), 0, shape[0] * shape[1] * shape[2], 1)
            y[offset(at, s.y_strides)] = result(sums, at, s)

    x, y = problem.x, problem.y
    options = problem.windows, problem.padding, problem.counted or (), problem.activation.parameters
    plan.launch_items(
        pool, y.size, x, y, sizes=_Sizes(Axes(*x.shape), Axes(*y.shape), x.strides, y.strides, *options)
    )

"""Max pooling and its gradient as their formulas: an item for each result, one kernel for all windows."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from ...language import NdItem, blocks_in, kernel, maximum, minimum, splat, unravel, unrolled
from ...layout import Axes, Shape, Space
from ...planning.plan import Plan
from ...problems import MaxPooling, MaxPoolingBackward, Window, Windows
from ..blocks.reduce.sums import add, empty_sum
from .whole import cells_before


class _Sizes(NamedTuple):
    windows: Windows
    before: Space


@unrolled
def _cells(at: Shape, size: Axes, s: _Sizes) -> Any:
    """Along each axis, the start, stop and step of a window's cells inside the image."""

    def along(index: int, cells: int, window: Window, before: int) -> Shape:
        first = index * window.down_stride - before
        skipped = blocks_in(maximum(-first, 0), window.dilation) * window.dilation
        return first + skipped, minimum(first + window.reach, cells), window.dilation

    return tuple(map(along, at[2:], size[2:], s.windows, s.before))


@unrolled
def _windows_over(at: Shape, size: Axes, s: _Sizes) -> Any:
    """Along each axis, the start and stop of the windows that span a cell."""

    def along(index: int, count: int, window: Window, before: int) -> Shape:
        first = blocks_in(maximum(index + before - window.reach + 1, 0), window.down_stride)
        return first, minimum((index + before) // window.down_stride + 1, count)

    return tuple(map(along, at[2:], size[2:], s.windows, s.before))


@kernel
def max_pool(item: NdItem, x: Any, y: Any, indices: Any, s: _Sizes) -> None:
    for index in range(item.get_global_id(0), y.size, item.get_global_range(0)):
        at = unravel(index, y.shape)
        deep, high, wide = _cells(at, x.shape, s)
        best, winner = splat(-math.inf), -1
        for d in range(deep[0], deep[1], deep[2]):
            for h in range(high[0], high[1], high[2]):
                for w in range(wide[0], wide[1], wide[2]):
                    value = x.at(at[0], at[1], d, h, w)[0]
                    if winner < 0 or value > best or value != value:
                        best, winner = value, (d * x.shape.h + h) * x.shape.w + w
        y.at(at[0], at[1], at[2], at[3], at[4])[0], indices[at] = best, winner


@kernel
def max_pool_backward(item: NdItem, grad: Any, indices: Any, dx: Any, s: _Sizes) -> None:
    for index in range(item.get_global_id(0), dx.size, item.get_global_range(0)):
        at = unravel(index, dx.shape)
        deep, high, wide = _windows_over(at, grad.shape, s)
        total, cell = empty_sum(), (at[2] * dx.shape.h + at[3]) * dx.shape.w + at[4]
        for d in range(deep[0], deep[1]):
            for h in range(high[0], high[1]):
                for w in range(wide[0], wide[1]):
                    if indices[at[0], at[1], d, h, w] == cell:
                        total = add(total, grad.at(at[0], at[1], d, h, w)[0])
        dx.at(at[0], at[1], at[2], at[3], at[4])[0] = total[0]


def _sizes(problem: MaxPooling) -> _Sizes:
    return _Sizes(problem.windows, cells_before(problem.windows, problem.padding))


def plan_forward(problem: MaxPooling, plan: Plan) -> None:
    images = problem.x, problem.y, problem.indices or plan.scratch(problem.y.shape, "int64")
    plan.launch_items(
        max_pool, problem.y.size, *(image.array(Axes) for image in images), sizes=_sizes(problem)
    )


def plan_backward(problem: MaxPoolingBackward, plan: Plan) -> None:
    forward, dx = problem.forward, problem.x_grad
    indices = plan.scratch(forward.y.shape, "int64")
    plan_forward(replace(forward, y=plan.scratch(forward.y.shape), indices=indices), plan)
    arrays = (image.array(Axes) for image in (forward.y, indices, dx))
    plan.launch_items(max_pool_backward, dx.size, *arrays, sizes=_sizes(forward))

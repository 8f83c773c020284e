"""The poolings and their gradients as formulas: an item for each result, and one kernel for all windows."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from ... import language as lang
from ...language import NdItem, Vec
from ...layout import Axes, Shape, Space, Tensor
from ...planning.plan import Plan
from ...problems import Backward, MaxPooling, Pooling, Windows
from ..blocks.reduce import Values, combined
from ..blocks.reduce.sums import PLAIN_AND_COARSE, add, coarse, empty_sum, quotients
from .choice import Geometry, numbering


class _Sizes(NamedTuple):
    windows: Windows
    padding: Space
    counted: Any = ()
    activation: tuple[float, ...] = ()
    numbering: Any = ()
    mask: int = -1  # of a winner's number


class _Box(NamedTuple):
    """The inputs under a result's window, or whose windows lie over it."""

    corner: Shape
    shape: Shape
    steps: Shape
    size: int


@lang.unrolled
def _box(at: Shape, inputs: Axes, s: _Sizes) -> _Box:
    corner, shape, steps = [], [], []
    for index, window, padding, size in zip(at[2:], s.windows, s.padding, inputs[2:], strict=True):
        last = index * window.down_stride + padding
        step = lang.where(window.up_stride > 1, 1, window.dilation)
        first = last - window.reach + 1
        start = lang.blocks_in(first + lang.blocks_in(lang.maximum(-first, 0), step) * step, window.up_stride)
        stop = lang.minimum(lang.blocks_in(lang.maximum(last + 1, 0), window.up_stride), size)
        corner.append(start)
        shape.append(lang.blocks_in(lang.maximum(stop - start, 0), step))
        steps.append(step)
    return _Box(tuple(corner), tuple(shape), tuple(steps), math.prod(shape))


@lang.unrolled
def _member(box: _Box, index: int, at: Shape) -> Shape:
    """In the channel of the result `at`."""
    inside = zip(box.corner, lang.unravel(index, box.shape), box.steps, strict=True)
    return *at[:2], *(first + i * step for first, i, step in inside)


@lang.unrolled
def _cell(image: Any, at: Shape) -> Any:
    return image.at(*at)


@lang.unrolled
def _number(at: Shape, size: Space) -> int:
    """Among the cells of a channel."""
    return (at[2] * size.h + at[3]) * size.w + at[4]


def _divisor(at: Shape, s: _Sizes) -> Vec:
    """How many cells count in this window."""
    cells = lang.splat(1.0)
    for index, window, start, stop in zip(at[2:], s.windows, *s.counted, strict=True) if s.counted else ():
        first = index * window.up_stride * window.down_stride
        cells = cells * (lang.minimum(first + window.size, stop) - lang.maximum(first, start))
    return cells


def _launch(plan: Plan, run: Any, sizes: _Sizes, *images: Tensor) -> None:
    """The result comes last."""
    plan.launch_items(run, images[-1].size, *(image.array(Axes) for image in images), sizes=sizes)


def plan_average(problem: Pooling, plan: Plan) -> None:
    gathers, activation = problem.gathers, problem.activation.function

    @lang.unrolled
    def average(x: Any, at: Shape, s: _Sizes) -> Vec:
        def entry(index: int) -> Values:
            source = _member(box, index, at)
            value = x.at(*source)[0]
            value = value if gathers else activation.value(value / _divisor(source, s), s.activation)
            return value, coarse(value)

        box = _box(at, x.shape, s)
        sums = combined(PLAIN_AND_COARSE, box.size, entry)
        return quotients(sums, True, _divisor(at, s) if gathers else 1.0)[0]

    @lang.kernel
    def pool(item: NdItem, x: Any, y: Any, s: _Sizes) -> None:
        for index in range(item.get_global_id(0), y.size, item.get_global_range(0)):
            at = lang.unravel(index, y.shape)
            _cell(y, at)[0] = average(x, at, s)

    sizes = _Sizes(problem.windows, problem.padding, problem.counted or (), problem.activation.parameters)
    _launch(plan, pool, sizes, problem.x, problem.y)


@lang.kernel
def max_pool(item: NdItem, x: Any, indices: Any, y: Any, s: _Sizes) -> None:
    for index in range(item.get_global_id(0), y.size, item.get_global_range(0)):
        at = lang.unravel(index, y.shape)
        box, best, winner = _box(at, x.shape, s), lang.splat(-math.inf), -1
        for i in range(box.size):
            source = _member(box, i, at)
            value = _cell(x, source)[0]
            if winner < 0 or value > best or value != value:
                best, winner = value, _number(source, s.numbering)
        _cell(y, at)[0], indices[at] = best, winner & s.mask


@lang.kernel
def max_pool_backward(item: NdItem, grad: Any, indices: Any, dx: Any, s: _Sizes) -> None:
    for index in range(item.get_global_id(0), dx.size, item.get_global_range(0)):
        at = lang.unravel(index, dx.shape)
        box, total = _box(at, grad.shape, s), empty_sum()
        for i in range(box.size):
            window = _member(box, i, at)
            if indices[window] == _number(at, s.numbering) & s.mask:
                total = add(total, _cell(grad, window)[0])
        _cell(dx, at)[0] = total[0]


def plan_maximum(problem: MaxPooling, plan: Plan) -> None:
    indices = problem.indices or plan.scratch(problem.y.shape, "int64")
    _launch(plan, max_pool, _numbered(problem, Geometry.of(problem), indices), problem.x, indices, problem.y)


def _numbered(problem: MaxPooling, geometry: Geometry, indices: Tensor) -> _Sizes:
    size, mask = numbering(problem.x, problem.windows, indices), 255 if indices.dtype == "uint8" else -1
    return _Sizes(geometry.windows, geometry.padding, numbering=size, mask=mask)


def plan_maximum_backward(problem: Backward[MaxPooling], plan: Plan) -> None:
    forward, grad = problem.forward, problem.forward.y
    if not (indices := forward.indices):
        indices = plan.scratch(grad.shape, "int64")
        plan_maximum(replace(forward, y=plan.scratch(grad.shape), indices=indices), plan)
    assert problem.x_grad
    sizes = _numbered(forward, Geometry.of(forward).adjoint(), indices)
    _launch(plan, max_pool_backward, sizes, grad, indices, problem.x_grad)

"""The reference weight gradient: a work item adds up one weight over a share of the output's lines."""

from __future__ import annotations

import math
from typing import NamedTuple

from ....language import NdItem, Pointer, blocks_in, fma, inside, kernel, offset, splat, unravel
from ....layout import Axes, Shape, Space
from ....planning.plan import Plan, ceil_div
from ....problems import WeightGradient
from ...blocks.reduce.sums import add
from ..splits import plan_weights

_SEGMENT = 256  # of a line: few enough for a plain sum
_ITEMS = 1 << 16  # to aim for


class _Sizes(NamedTuple):
    total: int
    grid: Shape  # (split, group, input channel, tap in reverse (d, h, w), output channel)
    segments: Shape  # (n, d, h, segment of a line)
    x: Axes
    lowest_shift: Space
    step: Space
    dilation: Space
    width: int  # of y
    x_strides: Axes
    y_strides: Axes
    partial_strides: Shape


@kernel
def weight_gradient(item: NdItem, x: Pointer, y: Pointer, partials: Pointer, s: _Sizes) -> None:
    segments = s.segments[0] * s.segments[1] * s.segments[2] * s.segments[3]
    for index in range(item.get_global_id(0), s.total, item.get_global_range(0)):
        split, group, c, kd, kh, kw, o = unravel(index, s.grid)
        shift = s.lowest_shift.w + kw * s.dilation.w
        first, stop = blocks_in(max(-shift, 0), s.step.w), blocks_in(max(s.x.w - shift, 0), s.step.w)
        total = splat(0.0, 1), splat(0.0, 1)
        for segment in range(segments * split // s.grid[0], segments * (split + 1) // s.grid[0]):
            n, d, h, part = unravel(segment, s.segments)
            jd = d * s.step.d + s.lowest_shift.d + kd * s.dilation.d
            jh = h * s.step.h + s.lowest_shift.h + kh * s.dilation.h
            if inside(jd, s.x.d) and inside(jh, s.x.h):
                inputs = x + offset((n, group * s.grid[2] + c, jd, jh, shift), s.x_strides)
                grads = y + offset((n, group * s.grid[6] + o, d, h, 0), s.y_strides)
                dot = splat(0.0, 1)
                for w in range(max(first, part * _SEGMENT), min(stop, (part + 1) * _SEGMENT, s.width)):
                    dot = fma(inputs[w * s.step.w * s.x_strides.w], grads[w * s.y_strides.w], dot)
                total = add(total, dot)
        row = ((c * s.grid[3] + kd) * s.grid[4] + kh) * s.grid[5] + kw
        partials[offset((split, group, row, o), s.partial_strides)] = total[0]


def plan_scalars(problem: WeightGradient, plan: Plan) -> None:
    x, y, weight = problem.conv.x, problem.conv.y, problem.conv.weight
    (groups, inputs, outputs, *taps), (lowest_shift, step, dilation) = weight.shape, problem.geometry
    segments, weights = (y.shape[0], *y.shape[2:4], ceil_div(y.shape[4], _SEGMENT)), max(weight.size, 1)
    splits = max(min(_ITEMS // weights, math.prod(segments), y.size // 64 // weights), 1)
    partials = plan.scratch((splits, groups, inputs * math.prod(taps), outputs), order=(0, 2, 3, 1))
    sizes = _Sizes(
        total=splits * weight.size,
        grid=(splits, groups, inputs, *taps, outputs),
        segments=segments,
        x=Axes(*x.shape),
        lowest_shift=lowest_shift,
        step=step,
        dilation=dilation,
        width=y.shape[4],
        x_strides=Axes(*x.strides),
        y_strides=Axes(*y.strides),
        partial_strides=partials.strides,
    )
    plan.launch_items(weight_gradient, sizes.total, x, y, partials, sizes=sizes)
    plan_weights(plan, partials, weight)

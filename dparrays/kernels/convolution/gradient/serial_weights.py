"""The reference weight gradient: a work item adds up one weight over a share of the output's lines."""

from __future__ import annotations

import math
from typing import NamedTuple

from .... import language as lang
from ....language import Array, NdItem, Pointer, Vec
from ....layout import Axes, Shape, Space
from ....planning.plan import Plan, ceil_div
from ....problems import WeightGradient
from ...blocks.reduce.sums import add, empty_sum
from ..splits import plan_weights

_SEGMENT = 256  # of a line: few enough for a plain sum
_ITEMS = 1 << 16  # to aim for
_SHARES_ON_A_GPU = 64  # of the input channels, so that mending them does not fall to a few items


class _Sizes(NamedTuple):
    total: int
    grid: Shape  # (split, group, input channel, tap in reverse (d, h, w), output channel)
    segments: Shape  # (n, d, h, segment of a line)
    segment_count: int
    x: Axes
    lowest_shift: Space
    step: Space
    dilation: Space
    width: int  # of y
    x_strides: Axes
    y_strides: Axes


@lang.device_func
def _sum_segments(x: Pointer, y: Pointer, at: Shape, start: int, stop: int, s: _Sizes) -> Vec:
    """For one weight. A tap that falls outside x is left out."""
    group, c, kd, kh, kw, o = at
    shift, total = s.lowest_shift.w + kw * s.dilation.w, empty_sum()
    first, last = lang.blocks_in(max(-shift, 0), s.step.w), lang.blocks_in(max(s.x.w - shift, 0), s.step.w)
    for segment in range(start, stop):
        n, d, h, part = lang.unravel(segment, s.segments)
        jd = d * s.step.d + s.lowest_shift.d + kd * s.dilation.d
        jh = h * s.step.h + s.lowest_shift.h + kh * s.dilation.h
        if lang.inside(jd, s.x.d) and lang.inside(jh, s.x.h):
            inputs = x + lang.offset((n, group * s.grid[2] + c, jd, jh, shift), s.x_strides)
            grads = y + lang.offset((n, group * s.grid[6] + o, d, h, 0), s.y_strides)
            dot = lang.splat(0.0, 1)
            for w in range(max(first, part * _SEGMENT), min(last, (part + 1) * _SEGMENT, s.width)):
                dot = lang.fma(inputs[w * s.step.w * s.x_strides.w], grads[w * s.y_strides.w], dot)
            total = add(total, dot)
            if total[0] != total[0]:  # NaN is final
                break
    return total[0]


@lang.kernel
def weight_gradient(item: NdItem, x: Pointer, y: Pointer, partials: Array, s: _Sizes) -> None:
    segments, splits = s.segment_count, s.grid[0]
    for index in range(item.get_global_id(0), s.total, item.get_global_range(0)):
        split, group, c, kd, kh, kw, o = lang.unravel(index, s.grid)
        start, stop = segments * split // splits, segments * (split + 1) // splits
        total = _sum_segments(x, y, (group, c, kd, kh, kw, o), start, stop, s)
        partials.at(split, group, ((c * s.grid[3] + kd) * s.grid[4] + kh) * s.grid[5] + kw, o)[0] = total


@lang.kernel
def mend_weights(item: NdItem, x: Pointer, y: Pointer, weight: Array, s: _Sizes) -> None:
    """An item takes some of the input channels, for all the taps of one output channel."""
    segments, (shares, groups, inputs, deep, high, wide, outputs) = s.segment_count, s.grid
    for index in range(item.get_global_id(0), shares * groups * outputs, item.get_global_range(0)):
        share, group, o = lang.unravel(index, (shares, groups, outputs))
        for kd in range(deep):
            for kh in range(high):
                for kw in range(wide):
                    first = weight.at(group, share, o, kd, kh, kw)[0]
                    for c in range(share, inputs if first != first else 0, shares):
                        total = _sum_segments(x, y, (group, c, kd, kh, kw, o), 0, segments, s)
                        weight.at(group, c, o, kd, kh, kw)[0] = total


def _sizes(problem: WeightGradient, splits: int) -> _Sizes:
    x, y, weight = problem.conv.x, problem.conv.y, problem.conv.weight
    (groups, inputs, outputs, *taps), (lowest_shift, step, dilation) = weight.shape, problem.geometry
    segments = y.shape[0], *y.shape[2:4], ceil_div(y.shape[4], _SEGMENT)
    return _Sizes(
        total=splits * weight.size,
        grid=(splits, groups, inputs, *taps, outputs),
        segments=segments,
        segment_count=math.prod(segments),
        x=Axes(*x.shape),
        lowest_shift=lowest_shift,
        step=step,
        dilation=dilation,
        width=y.shape[4],
        x_strides=Axes(*x.strides),
        y_strides=Axes(*y.strides),
    )


def plan_scalars(problem: WeightGradient, plan: Plan) -> None:
    x, y, weight = problem.conv.x, problem.conv.y, problem.conv.weight
    (groups, inputs, outputs, *taps), weights = weight.shape, max(weight.size, 1)
    splits = max(min(_ITEMS // weights, _sizes(problem, 1).segment_count, y.size // 64 // weights), 1)
    partials = plan.scratch((splits, groups, inputs * math.prod(taps), outputs), order=(0, 2, 3, 1))
    plan.launch_items(
        weight_gradient, splits * weight.size, x, y, partials.array(), sizes=_sizes(problem, splits)
    )
    plan_weights(plan, partials, weight)


def plan_mending(problem: WeightGradient, plan: Plan) -> None:
    """After a tuned kernel, which multiplies an infinite gradient by the zeros around x.

    That makes NaN in every input channel, so a look at a few finds the weights to be summed again.
    """
    conv = problem.conv
    shares = min(conv.group_inputs, _SHARES_ON_A_GPU if plan.device.kind == "gpu" else 1)
    operands = conv.x, conv.y, conv.weight.flipped((3, 4, 5)).array()
    items = shares * conv.groups * conv.group_outputs
    plan.launch_items(mend_weights, items, *operands, sizes=_sizes(problem, shares))

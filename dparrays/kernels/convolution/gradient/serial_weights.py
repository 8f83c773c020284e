"""The reference weight gradient: a work item adds up one weight over a share of the output's lines."""

from __future__ import annotations

import math
from typing import NamedTuple

from .... import language as lang
from ....language import Array, NdItem, Vec
from ....layout import Axes, Shape, Space
from ....planning.plan import Plan, ceil_div
from ....problems import Convolution, WeightGradient
from ...blocks.reduce.sums import add, empty_sum
from ...blocks.terms import plan_sums

_SEGMENT = 256  # of a line: few enough for a plain sum
_ITEMS = 1 << 16  # to aim for
_SHARES_ON_A_GPU = 8  # of the input channels, so that mending them does not fall to a few items


class _Layer(NamedTuple):
    x: Array
    y: Array
    grid: Shape  # (share, group, input channel, tap in reverse (d, h, w), output channel)
    segments: Shape  # (n, d, h, segment of a line)
    segment_count: int
    lowest_shift: Space  # from an output's place, times the step, to its first input
    step: Space
    dilation: Space


@lang.device_func
def _sum_segments(at: Shape, start: int, stop: int, s: _Layer) -> Vec:
    """For one weight. A tap that falls outside x is left out."""
    (group, c, kd, kh, kw, o), x, y = at, s.x, s.y
    shift, total = s.lowest_shift.w + kw * s.dilation.w, empty_sum()
    first, last = (
        lang.blocks_in(max(-shift, 0), s.step.w),
        lang.blocks_in(max(x.shape.w - shift, 0), s.step.w),
    )
    for segment in range(start, stop):
        n, d, h, part = lang.unravel(segment, s.segments)
        jd = d * s.step.d + s.lowest_shift.d + kd * s.dilation.d
        jh = h * s.step.h + s.lowest_shift.h + kh * s.dilation.h
        if lang.inside(jd, x.shape.d) and lang.inside(jh, x.shape.h):
            inputs, grads = (
                x.at(n, group * s.grid[2] + c, jd, jh, shift),
                y.at(n, group * s.grid[6] + o, d, h),
            )
            dot = lang.splat(0.0, 1)
            for w in range(max(first, part * _SEGMENT), min(last, (part + 1) * _SEGMENT, y.shape.w)):
                dot = lang.fma(inputs[w * s.step.w * x.strides.w], grads[w * y.strides.w], dot)
            total = add(total, dot)
            if total[0] != total[0]:  # NaN is final
                break
    return total[0]


@lang.kernel
def weight_gradient(item: NdItem, partials: Array, s: _Layer) -> None:
    segments, splits = s.segment_count, s.grid[0]
    for index in range(item.get_global_id(0), partials.size, item.get_global_range(0)):
        split, group, c, kd, kh, kw, o = lang.unravel(index, s.grid)
        start, stop = segments * split // splits, segments * (split + 1) // splits
        partials.at(split, group, c, o, kd, kh, kw)[0] = _sum_segments(
            (group, c, kd, kh, kw, o), start, stop, s
        )


@lang.kernel
def mend_weights(item: NdItem, weight: Array, s: _Layer) -> None:
    """An item takes some of the input channels, for one tap of one output channel."""
    shares, groups, inputs, deep, high, wide, outputs = s.grid
    items = groups * outputs * shares * deep * high * wide
    for index in range(item.get_global_id(0), items, item.get_global_range(0)):
        group, o, share, kd, kh, kw = lang.unravel(index, (groups, outputs, shares, deep, high, wide))
        first = weight.at(group, share, o, kd, kh, kw)[0]
        for c in range(share, inputs if first != first else 0, shares):
            total = _sum_segments((group, c, kd, kh, kw, o), 0, s.segment_count, s)
            weight.at(group, c, o, kd, kh, kw)[0] = total


def _layer(conv: Convolution, shares: int) -> _Layer:
    (groups, inputs, outputs, *taps), y = conv.weight.shape, conv.y
    segments = y.shape[0], *y.shape[2:4], ceil_div(y.shape[4], _SEGMENT)
    axes = [
        (p + 1 - w.reach, w.down_stride, w.dilation) for w, p in zip(conv.windows, conv.padding, strict=True)
    ]
    grid, geometry = (shares, groups, inputs, *taps, outputs), map(Space, *axes)
    return _Layer(conv.x.array(Axes), y.array(Axes), grid, segments, math.prod(segments), *geometry)


def plan_scalars(problem: WeightGradient, plan: Plan) -> None:
    conv, weight = problem.conv, problem.conv.weight.flipped((3, 4, 5))
    if weight.size:
        splits = max(min(min(_ITEMS, conv.y.size // 64) // weight.size, _layer(conv, 1).segment_count), 1)
        partials = plan.scratch((splits, *weight.shape))
        plan.launch_items(weight_gradient, partials.size, partials.array(), sizes=_layer(conv, splits))
        plan_sums(plan, "reference", partials, weight.pick([None, *range(6)]))


def plan_mending(problem: WeightGradient, plan: Plan) -> None:
    """After a tuned kernel, which multiplies an infinite gradient by the zeros around x.

    That makes NaN in every input channel, so a look at a few finds the weights to be summed again.
    """
    conv = problem.conv
    shares = min(conv.group_inputs, _SHARES_ON_A_GPU if plan.device.kind == "gpu" else 1)
    weight = conv.weight.flipped((3, 4, 5))
    items = weight.cut(1, 0, shares).size
    plan.launch_items(mend_weights, items, weight.array(), sizes=_layer(conv, shares))

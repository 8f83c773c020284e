"""The weight gradient as its formula: a work item adds up one weight over a share of the output's lines.

That is the reference kernel. Depthwise layers have no matrix product to tile, so it serves them too,
on a CPU with channels in the lanes.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ....lang import (
    Kernel,
    NdItem,
    Pointer,
    blocks_in,
    fma,
    inside,
    kernel,
    load,
    offset,
    splat,
    store,
    unravel,
)
from ....layout import CHANNELS_LAST, Axes, Shape, Space
from ....plan import DeviceInfo, Plan, ceil_div
from ....problems import WeightGradient
from ...blocks.copy import packed
from ...blocks.reduce.sums import add
from ...blocks.work import length_of
from .. import depthwise
from ..splits import plan_weights

_SEGMENT = 256  # of a line: few enough for a plain sum
_SCALAR_ITEMS, _VECTOR_ITEMS = 1 << 16, 1 << 11  # to aim for


class _Sizes(NamedTuple):
    total: int
    grid: Shape  # (split, vector of groups, input channel, tap in reverse (d, h, w), output channel)
    groups: int
    segments: Shape  # (n, d, h, segment of a line)
    x: Axes
    lowest_shift: Space
    step: Space
    dilation: Space
    steps: int
    lengths: int  # this and the rest are strides
    x_strides: Axes
    y_strides: Axes
    partials: Shape


def refuse_mixing(problem: WeightGradient, _device: DeviceInfo) -> str | None:
    return depthwise.refuse_mixing(problem.conv)


@functools.cache
def _kernel(lanes: int) -> Kernel:
    @kernel
    def weight_gradient(
        item: NdItem, x: Pointer, y: Pointer, lengths: Pointer, partials: Pointer, s: _Sizes
    ) -> None:
        segments = s.segments[0] * s.segments[1] * s.segments[2] * s.segments[3]
        for index in range(item.get_global_id(0), s.total, item.get_global_range(0)):
            split, group, c, kd, kh, kw, o = unravel(index, s.grid)
            group, shift = group * lanes, s.lowest_shift.w + kw * s.dilation.w
            first, stop = blocks_in(max(-shift, 0), s.step.w), blocks_in(max(s.x.w - shift, 0), s.step.w)
            total = splat(0.0, lanes), splat(0.0, lanes)
            for segment in range(segments * split // s.grid[0], segments * (split + 1) // s.grid[0]):
                n, d, h, part = unravel(segment, s.segments)
                jd = d * s.step.d + s.lowest_shift.d + kd * s.dilation.d
                jh = h * s.step.h + s.lowest_shift.h + kh * s.dilation.h
                if inside(jd, s.x.d) and inside(jh, s.x.h):
                    inputs = x + offset((n, group * s.grid[2] + c, jd, jh, shift), s.x_strides)
                    grads = y + offset((n, group * s.grid[6] + o, d, h, 0), s.y_strides)
                    dot = splat(0.0, lanes)
                    for w in range(
                        max(first, part * _SEGMENT),
                        min(stop, (part + 1) * _SEGMENT, length_of(lengths, n, s)),
                    ):
                        value = load(inputs + w * s.step.w * s.x_strides.w, lanes, s.groups - group)
                        dot = fma(value, load(grads + w * s.y_strides.w, lanes, s.groups - group), dot)
                    total = add(total, dot)
            row = ((c * s.grid[3] + kd) * s.grid[4] + kh) * s.grid[5] + kw
            store(partials + offset((split, group, row, o), s.partials), total[0], s.groups - group)

    return weight_gradient


def _plan(problem: WeightGradient, plan: Plan, lanes: int) -> None:
    conv, (groups, inputs, outputs, *taps) = problem.conv, problem.conv.weight.shape
    x, y = (packed(plan, image, CHANNELS_LAST) if lanes > 1 else image for image in (conv.x, conv.y))
    segments = (y.shape[0], *y.shape[2:4], ceil_div(y.shape[4], _SEGMENT))
    weights = (ceil_div(groups, lanes), inputs, *taps, outputs)
    wanted = (_VECTOR_ITEMS if lanes > 1 else _SCALAR_ITEMS) // max(math.prod(weights), 1)
    splits = max(min(wanted, math.prod(segments), y.size // 64 // max(conv.weight.size, 1)), 1)
    lengths = problem.lengths
    partials = plan.scratch((splits, groups, inputs * math.prod(taps), outputs), order=(0, 2, 3, 1))
    sizes = _Sizes(
        splits * math.prod(weights),
        (splits, *weights),
        groups,
        segments,
        Axes(*x.shape),
        *problem.geometry,
        y.shape[4],
        lengths.strides[0],
        Axes(*x.strides),
        Axes(*y.strides),
        partials.strides,
    )
    plan.launch_items(_kernel(lanes), sizes.total, x, y, lengths, partials, sizes=sizes)
    plan_weights(plan, partials, conv.weight)


def plan_scalars(problem: WeightGradient, plan: Plan) -> None:
    _plan(problem, plan, 1)


def plan_vectors(problem: WeightGradient, plan: Plan) -> None:
    _plan(problem, plan, plan.lanes)

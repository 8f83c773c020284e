"""Transposed convolution on a GPU for few output channels, which would leave a matrix tile empty.

An item computes every phase and channel of a short column of positions, all in registers.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...lang import (
    Divisor,
    Item,
    Kernel,
    Pointer,
    Vec,
    clamp,
    divisor,
    fma,
    inside,
    kernel,
    load,
    offset,
    unravel,
    unrolled,
    when,
    where,
)
from ...layout import CHANNELS_FIRST, Axes, Shape, Space, dense_strides
from ...plan import DeviceInfo, Plan, ceil_div
from ...problems import ConvTranspose
from ..copies import packed, parameter
from ..epilogue import Epilogue, Output, finisher, output
from ..gpu_product import in_chunks
from .phases import Phases

_MOST_OUTPUTS = 8
_MOST_TOTALS = 48  # for an item
_MOST_WEIGHTS = 256  # for each input channel


class _Sizes(NamedTuple):
    items: int
    grid: tuple[Divisor, ...]  # (n, group, d, column's block, w)
    inputs: int
    x: Space
    y: Space
    weight_pitch: int
    x_strides: Axes
    y_strides: Shape
    residual_strides: Shape


def refuse(problem: ConvTranspose, _device: DeviceInfo) -> str | None:
    outputs = problem.group_outputs
    if outputs > _MOST_OUTPUTS:
        return f"a group has more than {_MOST_OUTPUTS} output channels"
    totals = outputs * math.prod(window.stride for window in problem.windows)
    if totals > _MOST_TOTALS or math.prod(problem.weight.shape[1:]) > _MOST_WEIGHTS:
        return "its stride or window is too large to unroll"
    return None


def _kernel(
    phases: Phases, outputs: int, volume: int, positions: int, lanes: int, epilogue: Epilogue
) -> Kernel:
    finish, stride, taps = finisher(epilogue), phases.stride, tuple(map(tuple, phases.taps))
    cells = tuple(itertools.product(range(positions), range(len(taps)), range(outputs)))

    @unrolled
    def locate(index: int, s: _Sizes) -> Axes:
        at = Axes(*unravel(index, s.grid))
        return at._replace(h=at.h * positions)

    @unrolled
    def begin(bias: Pointer, at: Axes) -> tuple[Vec, ...]:
        return tuple(bias[at.c * outputs + o] for _, _, o in cells)

    @unrolled
    def add_channel(
        totals: Sequence[Vec], x: Pointer, weight: Pointer, at: Axes, c: int, s: _Sizes
    ) -> tuple[Vec, ...]:
        channel = at.c * s.inputs + c
        plane, row = x + (at.n * s.x_strides.n + channel * s.x_strides.c), weight + channel * s.weight_pitch
        factors = [load(row + start, lanes) for start in range(0, outputs * volume, lanes)]

        @functools.cache
        def neighbour(shift: Space) -> Vec:
            place = [a + b for a, b in zip(at[2:], shift, strict=True)]
            nearest = [clamp(p, 0, size - 1) for p, size in zip(place, s.x, strict=True)]
            d, h, w = map(inside, place, s.x)
            value: Vec = where(d & h & w, plane[offset(nearest, s.x_strides[2:])], 0.0)
            return value

        sums = list(totals)
        for i, (m, phase, o) in enumerate(cells):
            for tap, shift in taps[phase]:
                vector, lane = divmod(o * volume + tap, lanes)
                sums[i] = fma(neighbour(shift._replace(h=shift.h + m)), factors[vector][lane], sums[i])
        return tuple(sums)

    @unrolled
    def end(totals: Sequence[Vec], out: Output, at: Axes, s: _Sizes) -> None:
        for total, (m, phase, o) in zip(totals, cells, strict=True):
            rd, rh, rw = unravel(phase, stride)
            d, h, w = at.d * stride.d + rd, (at.h + m) * stride.h + rh, at.w * stride.w + rw
            cell = at.n, at.c * outputs + o, d, h, w
            target = out[0] + offset(cell, s.y_strides), out[1] + offset(cell, s.residual_strides)
            when((d < s.y.d) & (h < s.y.h) & (w < s.y.w), functools.partial(finish, total, target))

    @kernel
    def conv_transpose_narrow(
        item: Item, x: Pointer, weight: Pointer, bias: Pointer, out: Output, s: _Sizes
    ) -> None:
        if item.get_global_id(0) < s.items:
            at = locate(item.get_global_id(0), s)
            totals = begin(bias, at)
            for c in range(s.inputs):
                totals = add_channel(totals, x, weight, at, c, s)
            end(totals, out, at, s)

    return conv_transpose_narrow


def plan_narrow(problem: ConvTranspose, plan: Plan) -> None:
    x, weight, (y, residual) = (
        packed(plan, problem.x, CHANNELS_FIRST),
        problem.weight,
        output(problem.y, problem.residual),
    )
    outputs, volume = problem.group_outputs, math.prod(weight.shape[2:])
    phases = Phases(problem, dense_strides(weight.shape[2:]))
    weight = in_chunks(plan, packed(plan, weight).reshaped((weight.shape[0], outputs * volume)), plan.real)
    flat = problem.windows[1].size == 1
    positions = 1 if flat else min(_MOST_TOTALS // (outputs * len(phases.taps)), 4)
    grid = (
        x.shape[0],
        problem.groups,
        phases.positions.d,
        ceil_div(phases.positions.h, positions),
        phases.positions.w,
    )
    sizes = _Sizes(
        math.prod(grid),
        tuple(map(divisor, grid)),
        problem.group_inputs,
        Space(*x.shape[2:]),
        Space(*y.shape[2:]),
        weight.strides[0],
        Axes(*x.strides),
        y.strides,
        residual.strides,
    )
    epilogue, size = Epilogue(problem.activation, problem.residual is not None), min(plan.group_size, 128)
    convolve = _kernel(phases, outputs, volume, positions, 16 // plan.real_bytes, epilogue)
    tensors = x, weight, parameter(plan, problem.bias, y.shape[1]), (y, residual)
    plan.launch_groups(convolve, ceil_div(sizes.items, size), *tensors, sizes=sizes, size=size, resident=4)

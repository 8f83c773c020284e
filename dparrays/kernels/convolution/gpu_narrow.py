"""Convolution on a GPU for few output channels, which would leave a matrix tile empty.

An item computes every phase and channel of a short column of positions, all in registers.

    for each slab of input channels, whose weights the work-group first copies to local memory:
        for each channel:  totals[position, phase, output] += sum over taps of input * weight    # unrolled

It takes 2 operations for each result, tap and input channel. An item loads each input that its column reads
once, and neighbours share those through the cache: device memory sees x and y about once.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from ... import language as lang
from ...language import Divisor, Kernel, NdItem, Pointer, Vec
from ...layout import CHANNELS_FIRST, Axes, Shape, Space, dense_strides
from ...planning.plan import NARROW_INDEX_LIMIT, DeviceInfo, Plan, ceil_div, round_up
from ...problems import Convolution
from ..blocks.copy import packed
from ..blocks.epilogue import Epilogue, Output, apart, finisher, output
from ..blocks.gemm.gpu.tiles import longest_sum
from ..blocks.padding import PlainSum, plain_writer, plan_plain_sum
from ..blocks.reduce.sums import is_finite
from .phases import Phases

_SLAB_SIZE = 4096  # weights that local memory holds at a time
_POSITIONS = 4  # for an item, at most
_MOST_OUTPUTS = 8
_MOST_TOTALS = 48  # for an item
_MOST_WEIGHTS = 256  # for each input channel


class _Sizes(NamedTuple):
    blocks: Divisor  # work-groups for each group of channels
    items: int  # likewise
    grid: tuple[Divisor, ...]  # (n, d, column's block, w)
    inputs: int
    x: Space
    y: Space
    x_strides: Axes
    y_strides: Shape
    residual_strides: Shape
    plain: PlainSum


def refuse(problem: Convolution, _device: DeviceInfo) -> str | None:
    outputs = problem.group_outputs
    if outputs > _MOST_OUTPUTS:
        return f"a group has more than {_MOST_OUTPUTS} output channels"
    totals = outputs * math.prod(window.up_stride for window in problem.windows)
    if totals > _MOST_TOTALS or math.prod(problem.weight.shape[2:]) > _MOST_WEIGHTS:
        return "its stride or window is too large to unroll"
    axes = zip(problem.windows, problem.padding, problem.y.shape[2:], strict=True)
    if any(
        (size + _POSITIONS) * w.down_stride + w.reach + abs(p) >= NARROW_INDEX_LIMIT for w, p, size in axes
    ):
        return "its taps lie too far apart for 32-bit positions"
    if ceil_div(problem.weight.size // problem.groups, totals) > longest_sum(problem.y.dtype):
        return "its sums would be long enough to drift"
    return None


def _nearest(d: int, h: int, w: int, size: Space) -> int:
    """Within a plane. Loads from there need no branch, so all of them can be under way at once."""
    return (lang.clamp(d, 0, size.d - 1) * size.h + lang.clamp(h, 0, size.h - 1)) * size.w + lang.clamp(
        w, 0, size.w - 1
    )


def _kernel(
    phases: Phases, outputs: int, volume: int, positions: int, items: int, real_bytes: int, epilogue: Epilogue
) -> Kernel:
    finish, stride, taps = finisher(epilogue), phases.stride, tuple(map(tuple, phases.taps))
    step, write_plainly = phases.step, plain_writer(epilogue)
    box = 1, outputs, stride.d, positions * stride.h, stride.w  # of an item's results
    cells = tuple(itertools.product(range(positions), range(len(taps)), range(outputs)))
    weights, pitch = outputs * volume, round_up(outputs * volume, 4)  # of one input channel
    slab_channels, slab_bytes = _SLAB_SIZE // pitch, _SLAB_SIZE * real_bytes

    @lang.unrolled
    def locate(work_group: int, member: int, s: _Sizes) -> tuple[Axes, bool]:
        group, block = lang.unravel(work_group, (0, s.blocks))
        n, d, h, w = lang.unravel(lang.minimum(block * items + member, s.items - 1), s.grid)
        return Axes(n, group, d, h * positions, w), block * items + member < s.items

    @lang.unrolled
    def begin(bias: Pointer, at: Axes) -> tuple[Vec, ...]:
        return tuple(bias[at.c * outputs + o] for _, _, o in cells)

    @lang.unrolled
    def add_channel(
        totals: Sequence[Vec], plane: Pointer, slab: Pointer, at: Axes, s: _Sizes
    ) -> tuple[Vec, ...]:
        factors = [lang.load(slab + start, 4) for start in range(0, pitch, 4)]

        @functools.cache
        def neighbour(shift: Space) -> Vec:
            d, h, w = (a * spacing + b for a, spacing, b in zip(at[2:], step, shift, strict=True))
            exists = lang.inside(d, s.x.d) & lang.inside(h, s.x.h) & lang.inside(w, s.x.w)
            return cast("Vec", lang.where(exists, plane[_nearest(d, h, w, s.x)], 0.0))

        sums = list(totals)
        for i, (m, phase, o) in enumerate(cells):
            for tap, shift in taps[phase]:
                vector, lane = divmod(o * volume + tap, 4)
                sums[i] = lang.fma(
                    neighbour(shift._replace(h=shift.h + m * step.h)), factors[vector][lane], sums[i]
                )
        return tuple(sums)

    @lang.unrolled
    def end(totals: Sequence[Vec], out: Output, at: Axes, s: _Sizes) -> None:
        for total, (m, phase, o) in zip(totals, cells, strict=True):
            rd, rh, rw = lang.unravel(phase, stride)
            d, h, w = at.d * stride.d + rd, (at.h + m) * stride.h + rh, at.w * stride.w + rw
            cell = at.n, at.c * outputs + o, d, h, w
            target = apart(out, lang.offset(cell, s.y_strides), lang.offset(cell, s.residual_strides))
            lang.when((d < s.y.d) & (h < s.y.h) & (w < s.y.w), functools.partial(finish, total, target))

    @lang.unrolled
    def looks_finite(totals: Sequence[Vec]) -> bool:
        """A weight that is not finite shows at every position, so the first is enough to look at."""
        return cast("bool", is_finite(sum(totals[1 : len(taps) * outputs], totals[0])))

    @lang.kernel
    def convolve_narrow(
        item: NdItem, x: Pointer, weight: Pointer, bias: Pointer, out: Output, s: _Sizes
    ) -> None:
        member, slab = item.get_local_id(0), lang.local_memory(slab_bytes)
        at, exists = locate(item.get_group().get_group_id(0), member, s)
        totals, stop = begin(bias, at), (at.c + 1) * s.inputs
        for first in range(at.c * s.inputs, stop, slab_channels):
            count = min(slab_channels, stop - first)
            lang.barrier()
            for index in range(member, count * weights, items):
                c, tap = lang.unravel(index, (0, weights))
                slab[c * pitch + tap] = weight[first * weights + index]
            lang.barrier()
            for c in range(count):
                plane = x + (at.n * s.x_strides.n + (first + c) * s.x_strides.c)
                totals = add_channel(totals, plane, slab + c * pitch, at, s)
        if exists and looks_finite(totals):
            end(totals, out, at, s)
        elif exists:
            corner = at.n, at.c * outputs, at.d * stride.d, at.h * stride.h, at.w * stride.w
            write_plainly(s.plain, out, corner, box, 0, 1)

    return convolve_narrow


def plan_narrow(problem: Convolution, plan: Plan) -> None:
    x, weight = packed(plan, problem.x, CHANNELS_FIRST), packed(plan, problem.weight)
    y, residual, outputs = problem.y, problem.residual or problem.y, problem.group_outputs
    phases, items = Phases(problem, dense_strides(weight.shape[3:])), min(plan.group_size, 128)
    positions = (
        1 if problem.windows[1].size == 1 else min(_MOST_TOTALS // (outputs * len(phases.taps)), _POSITIONS)
    )
    grid = x.shape[0], phases.positions.d, ceil_div(phases.positions.h, positions), phases.positions.w
    blocks, spaces = ceil_div(math.prod(grid), items), (Space(*x.shape[2:]), Space(*y.shape[2:]))
    sizes = _Sizes(
        lang.divisor(blocks),
        math.prod(grid),
        tuple(map(lang.divisor, grid)),
        problem.group_inputs,
        *spaces,
        Axes(*x.strides),
        y.strides,
        residual.strides,
        plan_plain_sum(plan, problem),
    )
    epilogue = Epilogue(problem.activation.function, problem.residual is not None)
    convolve = _kernel(
        phases, outputs, math.prod(weight.shape[3:]), positions, items, plan.real_bytes, epilogue
    )
    tensors = x, weight, sizes.plain.bias, output(y, residual, problem.activation.parameters)
    plan.launch_groups(convolve, problem.groups * blocks, *tensors, sizes=sizes, size=items, resident=4)

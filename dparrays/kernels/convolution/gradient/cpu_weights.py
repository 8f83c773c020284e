"""The weight gradient on the CPU: a GEMM whose K is the pixels.

    for each split of the spatial tiles, group, and block of input channels:  # a task
        for each of the split's spatial tiles:
            stage the block's x as [channel][pixel]                           # with its border
            for each panel of NR output channels:
                stage its gradient as [pixel][NR]
                partials[split, (input channel, tap), panel] += A B           # each line is a K segment
    add up the splits

A's row for an input channel and a tap is the staged channel from that tap's offset on. It takes
2 * pixels * weights operations. x is read once with each tile's halo, and the gradient once for each block.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from .... import language as lang
from ....language import Array, Kernel, Records
from ....layout import Axes, Space, Tensor
from ....planning.plan import Plan, ceil_div
from ....problems import Convolution, WeightGradient
from ...blocks.copy import with_unit_stride
from ...blocks.gemm.cpu.kernel import A, B, C, Microkernel, choose_microkernel, macro_kernel, spread_pitch
from ...blocks.gemm.cpu.schedule import Segment
from ...blocks.work import Address, claiming
from ..cpu_layer import merged_groups
from ..margins import stretches, within
from ..phases import Phases
from ..spatial_tiles import Extent, Footprint, Tiling, cut_tiles, locate
from ..splits import input_block, plan_splits, plan_weights
from ..staging import Staging, plan_staging, stager
from ..winograd import weights as winograd
from ..winograd.choice import choose, pays

_BLOCK_ROWS = 768  # to aim for: enough to pay for staging each panel
_MOST_POSITIONS = 256  # of a spatial tile


class _Side(NamedTuple):
    """x or the gradient."""

    image: Array
    channels: int  # of a group
    staging: Staging
    staged_strides: Extent  # from one position to the next


class _Work(NamedTuple):
    grid: tuple[int, int, int]  # of tasks: splits, groups and blocks
    wanted: Address  # whether to do anything
    block_size: int
    tiling: Tiling
    rows: Address  # A's index table
    lines: Records[Segment]  # room for those of a tile, for each worker
    partials: Array  # (split, group, input channel, tap, output channel)


@lang.device_func
def _list_lines(lines: Records[Segment], size: Extent, x: _Side, y: _Side) -> int:
    for line in range(size.n * size.d * size.h):
        at = lang.unravel(line, size[:3])
        lines[line] = Segment(
            a=lang.offset(at, x.staged_strides[:3]), b=lang.offset(at, y.staged_strides[:3]), depth=size.w
        )
    return size.n * size.d * size.h


@functools.cache
def _kernel(shape: Microkernel, x_last: bool, y_last: bool) -> Kernel:
    multiply_block, lanes, nr = macro_kernel(shape), shape.lanes, shape.nr
    stage_x = stager(lanes, from_last=x_last, to_last=False)
    stage_y = stager(lanes, from_last=y_last, to_last=True)

    @lang.device_func
    def add_split(task: int, worker: int, x: _Side, y: _Side, work: _Work) -> None:
        a = A(start=x.staging.memory.at(worker), rows=work.rows, step=x.staged_strides.w)
        b = B(start=y.staging.memory.at(worker), pitch=lanes, step=nr)
        lines, taps, splits = work.lines + worker * _MOST_POSITIONS, work.partials.shape[3], work.grid[0]
        split, group, block = lang.unravel(task, work.grid)
        first, stop = block * work.block_size, max(work.tiling.count, splits) * work.wanted[0]
        channels = min(work.block_size, x.channels - first)
        for index in range(split, stop, splits):  # even no tile gives zeros
            tile = locate(index % work.tiling.count, work.tiling)
            count = _list_lines(lines, tile.size, x, y) if index < work.tiling.count else 0
            stage_x(x.image, group * x.channels + first, channels, tile, worker, x.staging)
            for o in range(0, y.channels, nr):
                stage_y(y.image, group * y.channels + o, min(nr, y.channels - o), tile, worker, y.staging)
                c = C(start=work.partials.at(split, group, first, 0, o), rows=work.partials.strides[3])
                multiply_block(a, b, c, channels * taps, lines, count, index == split, False)

    return claiming("weight_gradient", add_split)


def plan_tiles(problem: WeightGradient, plan: Plan) -> None:
    """Winograd's algorithm if it pays, and plain sums if it does not or if it meets NaN or infinity."""
    conv, merged = problem.conv, merged_groups(problem.conv, plan.device)
    groups, inputs, outputs, *window = conv.weight.shape
    shape = groups // merged, inputs * merged, outputs * merged, *window
    whole = replace(conv, weight=plan.filled(shape))  # only its shape counts
    if conv.precision != "direct" and pays(conv, plan.device, "gradient"):
        choice, failed = choose(conv, plan.device, "gradient"), plan.counters(1)
        partials = _plan_plain_sums(whole, plan, failed, winograd.plan_partials(whole, plan, choice, failed))
    else:
        partials = _plan_plain_sums(whole, plan, plan.table([1], "int32"))
    plan_weights(plan, partials, conv.weight, merged)


def _plan_plain_sums(conv: Convolution, plan: Plan, wanted: Tensor, partials: Tensor | None = None) -> Tensor:
    (groups, inputs, outputs), phases = conv.weight.shape[:3], Phases(conv, (0, 0, 0))
    (x, x_last), (y, y_last) = with_unit_stride(plan, conv.x), with_unit_stride(plan, conv.y)
    shape = choose_microkernel(plan.device, plan.lanes, outputs)
    shifts = [t.shift for t in reversed(phases.taps[0])]
    block_size = input_block(plan, conv, ceil_div(inputs * len(shifts), _BLOCK_ROWS))
    blocks, budget = groups * ceil_div(inputs, block_size), plan.device.cache_bytes // 3 // plan.real_bytes

    def too_large(tiling: Tiling, pixels: int) -> bool:
        positions = math.prod(tiling.size)
        return positions > _MOST_POSITIONS or pixels * block_size > (
            budget if positions > 32 else 16 * budget
        )

    tiling, x_footprint = cut_tiles(
        Extent(x.shape[0], *phases.positions), phases.shifts, phases.step, too_large
    )
    y_footprint = Footprint(tiling.size, [(0,)] * 3, Space(1, 1, 1))
    pitch = spread_pitch(x_footprint.pixels, plan.lanes)
    partials = partials or plan_splits(plan, conv, blocks, tiling.count, shape.nr)
    tasks = plan.tasks(partials.shape[0] * blocks)
    splits, workers = partials.shape[0], tasks.workers
    x_side = _Side(
        image=x.array(Axes),
        channels=inputs,
        staging=plan_staging(
            plan, x_footprint, stretches(conv), pitch=pitch, lines=block_size, workers=workers
        ),
        staged_strides=x_footprint.position_strides(),
    )
    y_side = _Side(
        image=y.array(Axes),
        channels=outputs,
        staging=plan_staging(
            plan, y_footprint, within(y), pitch=shape.nr, lines=y_footprint.pixels, workers=workers
        ),
        staged_strides=y_footprint.position_strides(shape.nr),
    )
    taps = [x_footprint.pixel(shift) for shift in shifts]
    work = _Work(
        grid=(splits, groups, blocks // groups),
        wanted=wanted,
        block_size=block_size,
        tiling=tiling,
        rows=plan.table([c * pitch + tap for c in range(block_size) for tap in taps]),
        lines=plan.scratch_records(workers * _MOST_POSITIONS, Segment(0, 0, 0)),
        partials=partials.split(2, inputs).array(),
    )
    plan.launch_workers(_kernel(shape, x_last, y_last), tasks, tasks, sizes=(x_side, y_side, work))
    return partials

"""The weight gradient on the CPU: a GEMM whose K is the pixels.

    for each split of the spatial tiles, group, and block of input channels:  # a task
        for each of the split's spatial tiles:
            stage the block's x as [channel][pixel]                           # padded with zeros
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
from typing import NamedTuple

from ....lang import Array, Kernel, NdItem, Records, device_func, kernel, offset, unravel
from ....layout import Axes, Space
from ....plan import Plan, ceil_div, round_up
from ....problems import WeightGradient
from ...blocks.copy import with_unit_stride
from ...blocks.gemm.cpu.kernel import A, B, C, Microkernel, choose_microkernel, macro_kernel, spread_pitch
from ...blocks.gemm.cpu.schedule import KC, Segment
from ...blocks.work import Address, my_tasks
from ..phases import Phases
from ..spatial_tiles import Extent, Footprint, Tiling, cut_tiles, locate
from ..staging import Staging, plan_staging, stager
from .splits import plan_weights

_BLOCK_ROWS = 768  # to aim for: enough to pay for staging each panel
_MOST_POSITIONS = 256  # of a spatial tile


class _Side(NamedTuple):
    """x or the gradient."""

    image: Array
    channels: int  # of a group
    staging: Staging
    staged_strides: Extent  # from one position to the next
    staged: Array  # (worker, channel, pixel) for x, and (worker, pixel, NR) for the gradient


class _Work(NamedTuple):
    tasks: tuple[int, int, int]  # splits, groups and blocks
    tiling: Tiling
    rows: Address  # A's index table
    lines: Records[Segment]  # room for those of a tile, for each worker
    partials: Array  # (split, group, input channel, tap, output channel)


@device_func
def _list_lines(lines: Records[Segment], size: Extent, x: _Side, y: _Side) -> int:
    for line in range(size.n * size.d * size.h):
        at = unravel(line, size[:3])
        lines[line] = Segment(
            a=offset(at, x.staged_strides[:3]), b=offset(at, y.staged_strides[:3]), depth=size.w
        )
    return size.n * size.d * size.h


@functools.cache
def _kernel(shape: Microkernel, x_last: bool, y_last: bool) -> Kernel:
    multiply_block, lanes, nr = macro_kernel(shape), shape.lanes, shape.nr
    stage_x, stage_y = (
        stager(lanes, from_last=x_last, to_last=False),
        stager(lanes, from_last=y_last, to_last=True),
    )

    @kernel
    def weight_gradient(item: NdItem, x: _Side, y: _Side, work: _Work) -> None:
        worker, (splits, groups, blocks), block_size = item.get_global_id(0), work.tasks, x.staged.shape[1]
        a = A(start=x.staged.at(worker), rows=work.rows, step=x.staged_strides.w)
        b = B(start=y.staged.at(worker), pitch=lanes, step=nr, ahead=None)
        lines, taps = work.lines + worker * _MOST_POSITIONS, work.partials.shape[3]
        start, stop = my_tasks(item, splits * groups * blocks)
        for task in range(start, stop):
            split, group, block = unravel(task, work.tasks)
            first, channels = block * block_size, min(block_size, x.channels - block * block_size)
            for index in range(split, work.tiling.count, splits):
                tile = locate(index, work.tiling)
                count = _list_lines(lines, tile.size, x, y)
                stage_x(x.image, group * x.channels + first, channels, tile, a.start, x.staging)
                for o in range(0, y.channels, nr):
                    stage_y(
                        y.image, group * y.channels + o, min(nr, y.channels - o), tile, b.start, y.staging
                    )
                    c = C(start=work.partials.at(split, group, first, 0, o), rows=work.partials.strides[3])
                    multiply_block(a, b, c, channels * taps, lines, count, index == split, False)

    return weight_gradient


def plan_tiles(problem: WeightGradient, plan: Plan) -> None:
    conv, cores = problem.conv, plan.device.compute_units
    (groups, inputs, outputs), phases = conv.weight.shape[:3], Phases(conv, (0, 0, 0))
    (x, x_last), (y, y_last) = with_unit_stride(plan, conv.x), with_unit_stride(plan, conv.y)
    shape, shifts = (
        choose_microkernel(plan.device, plan.lanes, outputs),
        [t.shift for t in reversed(phases.taps[0])],
    )
    block_size = min(
        round_up(ceil_div(inputs, ceil_div(inputs * len(shifts), _BLOCK_ROWS)), plan.lanes), inputs
    )
    blocks, budget = groups * ceil_div(inputs, block_size), plan.device.cache_bytes // 3 // plan.real_bytes

    def too_large(tiling: Tiling, pixels: int) -> bool:
        positions = math.prod(tiling.size)
        return positions > _MOST_POSITIONS or pixels * block_size > (
            budget if positions > 32 else 16 * budget
        )

    tiling, x_footprint = cut_tiles(
        Extent(x.shape[0], *phases.positions), phases.shifts, phases.step, too_large
    )
    y_footprint, pitch = (
        Footprint(tiling.size, [(0,)] * 3, Space(1, 1, 1)),
        spread_pitch(x_footprint.pixels, plan.lanes),
    )
    # More splits keep the cores busy and the float32 sums short, but each holds a copy of the weights.
    most = max(min(tiling.count, (x.size + y.size) // conv.weight.size // 2), 1)
    splits = 1 if blocks >= 8 * cores else min(cores // math.gcd(cores, blocks), most)
    splits = max(splits, min(ceil_div(tiling.count, KC), most))
    partials, workers = (
        plan.scratch((splits, groups, inputs * len(shifts), round_up(outputs, shape.nr))),
        plan.workers(splits * blocks),
    )
    x_side = _Side(
        image=x.array(Axes),
        channels=inputs,
        staging=plan_staging(plan, x_footprint, pitch),
        staged_strides=x_footprint.position_strides(),
        staged=plan.scratch((workers, block_size, pitch)).array(),
    )
    y_side = _Side(
        image=y.array(Axes),
        channels=outputs,
        staging=plan_staging(plan, y_footprint, shape.nr),
        staged_strides=y_footprint.position_strides(shape.nr),
        staged=plan.scratch((workers, y_footprint.pixels, shape.nr)).array(),
    )
    taps = [x_footprint.pixel(shift) for shift in shifts]
    work = _Work(
        tasks=(splits, groups, blocks // groups),
        tiling=tiling,
        rows=plan.table([c * pitch + tap for c in range(block_size) for tap in taps]),
        lines=plan.scratch_records(workers * _MOST_POSITIONS, Segment(0, 0, 0)),
        partials=partials.split(2, inputs).array(),
    )
    plan.launch_workers(_kernel(shape, x_last, y_last), splits * blocks, x_side, y_side, sizes=work)
    plan_weights(plan, partials, conv.weight)

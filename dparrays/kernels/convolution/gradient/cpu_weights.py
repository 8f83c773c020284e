"""The weight gradient on the CPU: a product over pixels.

A tile's rows are pairs of an input channel and a tap, and its lanes are output channels. A task
takes a slab of input channels through its share of the boxes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ....lang import (
    Kernel,
    NdItem,
    Pointer,
    device_func,
    kernel,
    load,
    offset,
    private_array,
    splat,
    store,
    unravel,
    unrolled,
    when,
)
from ....plan import Plan, ceil_div, round_up
from ....problems import WeightGradient
from ...blocks.copy import with_unit_stride
from ...blocks.gemm.cpu.tile import Tile, TileShape, fitting_tile, multiplier, rows_at, zero_tile
from ...blocks.work import length_of, my_tasks
from ..boxes import Box, Boxes, cut_boxes, locate, stager
from ..phases import Phases
from .splits import plan_weights

_SLAB_ROWS = 768  # to aim for: enough to pay for staging each panel
_MOST_POSITIONS = 256  # of a box


class _Sizes(NamedTuple):
    grid: tuple[int, int, int]  # splits, groups, slabs
    x: Boxes
    y: Boxes
    inputs: int
    outputs: int
    taps: int
    slab: int  # input channels
    pitch: int  # between staged input channels
    columns: int  # of the partial sums
    workspace_size: int
    steps: int
    lengths: int  # stride


def _panel_multiplier(shape: TileShape) -> Callable[..., None]:
    multiply, height, vectors, lanes, width = multiplier(shape), *shape, shape.width

    @unrolled
    def add_tile(sums: Pointer, pitch: int, tile: Tile, rows: int) -> None:
        def add_row(i: int) -> None:
            for j, vector in enumerate(tile[i]):
                store(sums + i * pitch + j * lanes, load(sums + i * pitch + j * lanes, lanes) + vector)

        for i in range(height):
            when(i < rows, functools.partial(add_row, i))

    @device_func
    def multiply_panel(
        staged: Pointer,
        rows: Pointer,
        count: int,
        panel: Pointer,
        lines: Pointer,
        total: int,
        sums: Pointer,
        s: _Sizes,
    ) -> None:
        for top in range(0, count, height):
            tile = zero_tile(height, vectors, lanes)
            for at in range(0, 3 * total, 3):
                pixels = rows_at(staged + lines[at], rows + top, height)
                tile = multiply(tile, pixels, s.x.step.w, panel + lines[at + 1] * width, width, lines[at + 2])
            add_tile(sums + top * s.columns, s.columns, tile, count - top)

    return multiply_panel


@device_func
def _list_lines(lines: Pointer, lengths: Pointer, corner: Box, size: Box, s: _Sizes) -> int:
    """For each line with pixels before its length: where it starts in both staged boxes, and how many."""
    total = 0
    for line in range(size.n * size.d * size.h):
        n, d, h = unravel(line, (size.n, size.d, size.h))
        pixels = min(size.w, length_of(lengths, corner.n + n, s) - corner.w)
        if pixels > 0:
            lines[3 * total] = offset((n, d * s.x.step.d, h * s.x.step.h, 0), s.x.steps)
            lines[3 * total + 1], lines[3 * total + 2] = offset((n, d, h, 0), s.y.steps), pixels
            total += 1
    return total


@functools.cache
def _kernel(shape: TileShape, x_last: bool, y_last: bool) -> Kernel:
    stage_x, stage_y = stager(shape.lanes, x_last, False), stager(shape.lanes, y_last, True)
    multiply_panel = _panel_multiplier(shape)
    lanes = shape.lanes
    width = shape.width
    line_room = 3 * _MOST_POSITIONS

    @kernel
    def weight_gradient(
        item: NdItem,
        x: Pointer,
        y: Pointer,
        lengths: Pointer,
        rows: Pointer,
        partials: Pointer,
        workspace: Pointer,
        s: _Sizes,
    ) -> None:
        staged = workspace + item.get_global_id(0) * s.workspace_size
        lines = private_array(line_room, "int64")
        panel, (splits, groups, slabs) = staged + s.slab * s.pitch, s.grid
        start, stop = my_tasks(item, splits * groups * slabs)
        for task in range(start, stop):
            split, group, slab = unravel(task, s.grid)
            first, channels = group * s.inputs + slab * s.slab, min(s.slab, s.inputs - slab * s.slab)
            sums = partials + (split * groups * s.inputs + first) * s.taps * s.columns
            for at in range(0, channels * s.taps * s.columns, lanes):
                store(sums + at, splat(0.0, lanes))
            for box in range(split, s.x.count, splits):
                corner, size = locate(box, s.x)
                total = _list_lines(lines, lengths, corner, size, s)
                if total:
                    stage_x(x + first * s.x.x_strides.c, channels, corner, s.x, staged, s.pitch)
                    for o in range(0, s.outputs, width):
                        stage_y(
                            y + (group * s.outputs + o) * s.y.x_strides.c,
                            min(width, s.outputs - o),
                            corner,
                            s.y,
                            panel,
                            width,
                        )
                        multiply_panel(staged, rows, channels * s.taps, panel, lines, total, sums + o, s)

    return weight_gradient


def plan_tiles(problem: WeightGradient, plan: Plan) -> None:
    conv = problem.conv
    groups, inputs, outputs, *_ = problem.conv.weight.shape
    cores = plan.device.compute_units
    (x, x_last), (y, y_last) = with_unit_stride(plan, conv.x), with_unit_stride(plan, conv.y)
    shape, phases, lengths = fitting_tile(plan, outputs), Phases(conv, (0, 0, 0)), problem.lengths
    shifts = [tap.shift for tap in reversed(phases.taps[0])]
    slab = min(round_up(ceil_div(inputs, ceil_div(inputs * len(shifts), _SLAB_ROWS)), plan.lanes), inputs)
    budget = plan.device.cache_bytes // 3 // plan.real_bytes
    boxes = cut_boxes(
        x, phases, lambda count, pixels, _: count > _MOST_POSITIONS or (count > 32 and pixels * slab > budget)
    )
    pitch, slabs = round_up(math.prod(boxes.staged), 2 * plan.lanes) + plan.lanes, ceil_div(inputs, slab)
    rows = [c * pitch + boxes.shift_offset(shift) for c in range(slab) for shift in shifts] + [0] * shape.rows
    # More splits keep the cores busy, but each holds a copy of the weights.
    most = max(min(boxes.count, (x.size + y.size) // conv.weight.size // 2), 1)
    splits = 1 if groups * slabs >= 8 * cores else min(cores // math.gcd(cores, groups * slabs), most)
    splits = max(splits, min(boxes.count // 1024, most))  # and no float32 sum gets long
    tasks = splits * groups * slabs
    partials = plan.scratch((splits, groups, inputs * len(shifts), round_up(outputs, shape.width)))
    workspace = plan.scratch((plan.workers(tasks), slab * pitch + math.prod(boxes.size) * shape.width))
    sizes = _Sizes(
        (splits, groups, slabs),
        boxes,
        boxes.without_halo(y),
        inputs,
        outputs,
        len(shifts),
        slab,
        pitch,
        partials.shape[3],
        workspace.shape[1],
        y.shape[4],
        lengths.strides[0],
    )
    plan.launch_workers(
        _kernel(shape, x_last, y_last),
        tasks,
        x,
        y,
        lengths,
        plan.table(rows),
        partials,
        workspace,
        sizes=sizes,
    )
    plan_weights(plan, partials, conv.weight)

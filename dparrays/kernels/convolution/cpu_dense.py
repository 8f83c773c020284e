"""Convolution on the CPU as an implicit GEMM, with output channels in the lanes.

    for each group and spatial tile:                 # a task is one panel of one tile
        stage the tile's inputs as [pixel][channel]  # padded with zeros; once for all its panels
        for each panel of NR output channels:
            for each stride phase:                   # one, unless the convolution is transposed
                sums[position, :] = bias + A B       # K runs over the phase's taps and the input channels
            y = epilogue(sums)

A's row for a position starts at its staged pixel, and each tap is a K segment at a fixed offset from
there, so no im2col matrix is made. B is the packed weights. With channels last,
finished tiles go from the registers to y.

It takes 2 * outputs * taps * input channels operations, where a transposed convolution has only its
phase's taps. x is read once with each tile's halo, y is written once, and each tile reads all weights.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from ...lang import Kernel, NdItem, Pointer, device_func, kernel, offset, private_array, unravel, unrolled
from ...layout import dense_strides
from ...plan import DeviceInfo, Plan, ceil_div
from ...problems import Convolution
from ..blocks.gemm.cpu.epilogue import Result, tile_finisher
from ..blocks.gemm.cpu.kernel import A, B, choose_microkernel, multiplier
from ..blocks.gemm.cpu.packing import Panels, Term, is_finite, pack_panels
from ..blocks.gemm.cpu.schedule import KC, Schedule, Segment, plan_schedule
from ..blocks.work import claim_task, moved
from .cpu_layer import (
    Kind,
    Layer,
    Task,
    first_cell,
    held_phases,
    is_uneven,
    open_task,
    plan_layer,
    staged_pitch,
    sums_writer,
)
from .cpu_plain import plain_summer
from .phases import Phases, refuse_extremes
from .spatial_tiles import Extent, SpatialTile, Tiling, cut_tiles
from .staging import stager

_FEWEST_OUTPUTS = 12
_FEWEST_POSITIONS, _MOST_POSITIONS = 96, 512  # of a spatial tile: enough to pay for fetching its weights


def refuse(problem: Convolution, device: DeviceInfo) -> str | None:
    if problem.group_outputs < _FEWEST_OUTPUTS and all(window.down_stride == 1 for window in problem.windows):
        return f"fewer than {_FEWEST_OUTPUTS} output channels in a group would leave lanes idle"
    return refuse_extremes(problem, device)


class _Rows(NamedTuple):
    """Index tables: where each position of a tile lies, from the first one."""

    staged: Pointer
    sums: Pointer
    y: Pointer


@device_func
def _list_rows(rows: _Rows, size: Extent, layer: Layer) -> None:
    up = layer.up_stride
    for line in range(size.n * size.d * size.h):
        n, d, h = unravel(line, size[:3])
        for w in range(size.w):
            row = line * size.w + w
            rows.staged[row] = offset((n, d, h, w), layer.staged_strides)
            rows.sums[row] = offset((n, d, h, w), layer.sum_strides)
            rows.y[row] = offset((n, 0, d * up.d, h * up.h, w * up.w), layer.y.strides)


@unrolled
def _lies_within_y(tile: SpatialTile, layer: Layer) -> Any:
    axes = zip(tile.corner[1:], tile.size[1:], layer.up_stride, layer.y.shape[2:], strict=True)
    d, h, w = ((first + count) * stride <= cells for first, count, stride, cells in axes)
    return d & h & w


@functools.cache
def _kernel(kind: Kind, has_spare_lanes: bool) -> Kernel:
    shape, may_go_straight = kind.shape, kind.to_last
    stage = stager(shape.lanes, from_last=kind.from_last, to_last=True)
    multiply = multiplier(shape, tile_finisher(kind.epilogue if may_go_straight else None, has_spare_lanes))
    sum_plainly, write_sums, nr = plain_summer(shape), sums_writer(kind), shape.nr

    @device_func
    def convolve(task: Task, rows: _Rows, layer: Layer, panels: Panels, schedule: Schedule) -> None:
        size, finite = task.tile.size, is_finite(panels, task.group, task.panel)
        is_straight = may_go_straight and finite and _lies_within_y(task.tile, layer)
        a = A(start=task.staged, rows=rows.staged, step=1)
        b = B(start=panels.weights.at(task.group, task.panel), pitch=shape.lanes, step=nr, ahead=KC * nr)
        for index in range(layer.phase_count):
            phase = layer.phases[index]
            if finite:
                out = moved(task.out, offset(first_cell(task.tile, phase, layer), layer.y.strides))
                c = Result(
                    bias=task.bias,
                    sums=task.sums + phase.sums,
                    sum_rows=rows.sums,
                    out=out,
                    out_rows=rows.y,
                    columns=task.channels,
                    is_straight=is_straight,
                )
                multiply(a, b, c, size.n * size.d * size.h * size.w, schedule, index)
            else:
                sum_plainly(task, phase, layer)
            if phase.is_last_held and not is_straight:
                write_sums(task, phase, layer)

    @kernel
    def convolve_dense(
        item: NdItem, layer: Layer, panels: Panels, schedule: Schedule, claimed: Pointer
    ) -> None:
        rows = _Rows(
            staged=private_array(_MOST_POSITIONS, "int64"),
            sums=private_array(_MOST_POSITIONS, "int64"),
            y=private_array(_MOST_POSITIONS, "int64"),
        )
        tasks, inputs = layer.tasks[0] * layer.tasks[1] * layer.tasks[2], layer.weight.shape[1]
        index, staged, listed = claim_task(item, claimed, tasks), (-1, -1), Extent(0, 0, 0, 0)
        while index < tasks:
            task = open_task(index, item.get_global_id(0), shape, layer)
            if task.tile.size != listed:
                listed = task.tile.size
                _list_rows(rows, listed, layer)
            if (task.group, task.tile_index) != staged:
                staged = task.group, task.tile_index
                stage(layer.x, task.group * inputs, inputs, task.tile, task.staged, layer.staging)
            convolve(task, rows, layer, panels, schedule)
            index = claim_task(item, claimed, tasks)

    return convolve_dense


def plan_dense(problem: Convolution, plan: Plan) -> None:
    groups, inputs, outputs = problem.weight.shape[:3]
    shape = choose_microkernel(plan.device, plan.lanes, outputs)
    phases, pitch = Phases(problem, dense_strides(problem.weight.shape[3:])), staged_pitch(inputs, plan.lanes)
    budget, panel_count = (
        plan.device.cache_bytes // 2 // plan.real_bytes,
        groups * ceil_div(outputs, shape.nr),
    )

    def too_large(tiling: Tiling, pixels: int) -> bool:
        positions = math.prod(tiling.size)
        elements = pixels * pitch + positions * math.prod(held_phases(phases)) * shape.nr
        if positions <= _FEWEST_POSITIONS:
            return elements > 8 * budget
        uneven = is_uneven(tiling.count * panel_count, plan.device.compute_units)
        return elements > budget or positions > _MOST_POSITIONS or uneven

    tiling, footprint = cut_tiles(
        Extent(problem.x.shape[0], *phases.positions), phases.shifts, phases.step, too_large
    )
    # In the order of the staged pixels, so that neighbouring taps join into one segment.
    products: list[list[Segment]] = []
    blocks: list[list[Term]] = []
    for taps in phases.taps:
        products.append([])
        for index, shift in reversed(taps):
            products[-1].append(
                Segment(a=footprint.pixel(shift) * pitch, b=len(blocks) * inputs * shape.nr, depth=inputs)
            )
            blocks.append([Term(index)])
    schedule = plan_schedule(plan, products, a_step=1, b_step=shape.nr)
    panels = pack_panels(plan, problem.weight, blocks, shape.vectors)
    with plan_layer(problem, plan, shape, phases, tiling, footprint, pitch) as (kind, layer):
        convolve, tasks = (
            _kernel(kind, has_spare_lanes=kind.to_last and outputs % shape.nr > 0),
            math.prod(layer.tasks),
        )
        plan.launch_workers(
            convolve, tasks, layer, panels, schedule, sizes=plan.counters(plan.workers(tasks))
        )

"""Convolution on the CPU with output channels in the lanes.

A task is one box of positions by one panel of output channels. For each phase it multiplies
tiles of staged pixels by packed weights, and then moves finished lines into the result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from ...lang import Item, Kernel, Pointer, device_func, kernel, load, offset, unravel, unrolled
from ...layout import CHANNELS_LAST, Axes, Space
from ...plan import DeviceInfo, Plan, ceil_div, round_up
from ...problems import Convolution
from ..copies import image_order, packed, packed_result, parameter, with_unit_stride
from ..epilogue import Epilogue, Output, output
from ..movers import mover
from ..tile import Tile, TileShape, fitting_tile, multiplier, rows_at, store_tile
from ..work import moved, my_tasks
from .boxes import Box, Boxes, cut_boxes, locate, stager
from .phases import Phases, pack_weights

FEWEST_OUTPUTS = 12
_FEWEST_POSITIONS, _MOST_POSITIONS = 96, 512  # of a box: enough to pay for fetching its weights


class _Sizes(NamedTuple):
    tasks: int
    boxes: Boxes
    panels: int
    inputs: int  # channels of one group
    outputs: int
    taps: int
    stride: Space
    y: Axes
    y_strides: Axes
    pitch: int  # between staged pixels
    staged_size: int
    workspace_size: int
    most_rows: int


class _Workspace(NamedTuple):
    staged: Pointer
    sums: Pointer  # [position][phase along w][channel of the panel]
    rows: Pointer  # where each position lies in `staged`


def refuse(problem: Convolution, _device: DeviceInfo) -> str | None:
    few = problem.group_outputs < FEWEST_OUTPUTS and all(window.step == 1 for window in problem.windows)
    return f"fewer than {FEWEST_OUTPUTS} output channels in a group would leave lanes idle" if few else None


@device_func
def _list_rows(rows: Pointer, size: Box, s: _Sizes) -> None:
    row, step = 0, s.boxes.step
    for line in range(size.n * size.d * size.h):
        n, d, h = unravel(line, (size.n, size.d, size.h))
        for w in range(size.w):
            rows[row] = offset((n, d * step.d, h * step.h, w * step.w), s.boxes.steps) * s.pitch
            row += 1
    for spare in range(row, s.most_rows):
        rows[spare] = 0


def _phase_multiplier(shape: TileShape) -> Callable[..., None]:
    multiply, height, width = multiplier(shape), shape.rows, shape.width

    @unrolled
    def begin(bias: Pointer, channels: int) -> Tile:
        starts = range(0, width, shape.lanes)
        return (tuple(load(bias + start, shape.lanes, channels - start) for start in starts),) * height

    @device_func
    def multiply_phases(
        work: _Workspace,
        count: int,
        weights: Pointer,
        bias: Pointer,
        channels: int,
        taps: Pointer,
        shifts: Pointer,
        s: _Sizes,
    ) -> None:
        """The phases along w of one line phase, of which `taps` lists where each one's taps start."""
        for phase in range(s.stride.w):
            for row in range(0, count, height):
                tile = begin(bias, channels)
                for tap in range(taps[phase], taps[phase + 1]):
                    pixels = rows_at(work.staged + shifts[tap], work.rows + row, height)
                    tile = multiply(tile, pixels, 1, weights + tap * s.inputs * width, width, s.inputs)
                store_tile(work.sums + (row * s.stride.w + phase) * width, s.stride.w * width, tile)

    return multiply_phases


def _kernel(shape: TileShape, from_last: bool, to_last: bool, epilogue: Epilogue) -> Kernel:
    stage = stager(shape.lanes, from_last, True)
    multiply_phases = _phase_multiplier(shape)
    width = shape.width
    move = mover(shape.lanes, epilogue, transposed=not to_last)

    @device_func
    def emit(
        sums: Pointer, corner: Box, size: Box, phase: int, out: Output, channels: int, s: _Sizes
    ) -> None:
        phase_d, phase_h = unravel(phase, (0, s.stride.h))
        column, pitch = corner.w * s.stride.w, s.y_strides.w if to_last else s.y_strides.c
        for line in range(size.n * size.d * size.h):
            n, d, h = unravel(line, (size.n, size.d, size.h))
            depth, row = ((corner.d + d) * s.stride.d + phase_d, (corner.h + h) * s.stride.h + phase_h)
            if depth < s.y.d and row < s.y.h:
                target = moved(out, offset((corner.n + n, 0, depth, row, column), s.y_strides))
                pixels = size.w * s.stride.w
                move(
                    sums + line * pixels * width, width, target, pitch, min(pixels, s.y.w - column), channels
                )

    @kernel
    def convolve_dense(
        item: Item,
        x: Pointer,
        weights: Pointer,
        bias: Pointer,
        out: Output,
        taps: Pointer,
        shifts: Pointer,
        reals: Pointer,
        integers: Pointer,
        s: _Sizes,
    ) -> None:
        staged = reals + item.get_global_id(0) * s.workspace_size
        work = _Workspace(staged, staged + s.staged_size, integers + item.get_global_id(0) * s.most_rows)
        start, stop = my_tasks(item, s.tasks)
        for task in range(start, stop):
            group, box, panel = unravel(task, (0, s.boxes.count, s.panels))
            corner, size = locate(box, s.boxes)
            if task == start or panel == 0:
                stage(x + group * s.inputs * s.boxes.x_strides.c, s.inputs, corner, s.boxes, staged, s.pitch)
                _list_rows(work.rows, size, s)
            channel, channels = (group * s.outputs + panel * width, min(width, s.outputs - panel * width))
            slabs = weights + (group * s.panels + panel) * s.taps * s.inputs * width
            for phase in range(s.stride.d * s.stride.h):
                count, first_taps = size.n * size.d * size.h * size.w, taps + phase * s.stride.w
                multiply_phases(work, count, slabs, bias + channel, channels, first_taps, shifts, s)
                emit(work.sums, corner, size, phase, moved(out, channel * s.y_strides.c), channels, s)

    return convolve_dense


def plan_dense(problem: Convolution, plan: Plan) -> None:
    inputs = problem.group_inputs
    outputs = problem.group_outputs
    phases = Phases(problem, problem.weight.strides[3:])
    shape = fitting_tile(plan, outputs)
    x, from_last = with_unit_stride(plan, problem.x)
    to_order = image_order(problem.y)
    residual = problem.residual and packed(plan, problem.residual, to_order)
    pitch = inputs + plan.lanes * (inputs % 128 == 0)  # keeps a tile's rows in different cache sets
    panels, row_size = ceil_div(outputs, shape.width), phases.stride.w * shape.width
    budget = plan.device.cache_bytes // 2 * plan.lanes // plan.device.vector_bytes

    def too_large(positions: int, pixels: int, boxes: int) -> bool:
        size, tasks = pixels * pitch + positions * row_size, boxes * panels * problem.groups
        uneven = tasks < 8 * plan.device.compute_units and tasks % plan.device.compute_units > 0
        if positions <= _FEWEST_POSITIONS:
            return positions * row_size > 8 * budget
        return size > budget or positions > _MOST_POSITIONS or uneven

    boxes, taps = cut_boxes(x, phases, too_large), [tap for phase in phases.taps for tap in phase]
    channel_stride = problem.weight.strides[2]
    slabs = [
        [tap.weight_offset + o * channel_stride for o in range(first, min(first + shape.width, outputs))]
        for first in range(0, outputs, shape.width)
        for tap in taps
    ]
    weights = pack_weights(plan, problem, slabs, shape.width)
    bias = parameter(plan, problem.bias, problem.y.shape[1])
    first_taps = plan.table([0, *itertools.accumulate(map(len, phases.taps))])
    shifts = plan.table([boxes.shift_offset(tap.shift) * pitch for tap in taps])
    tasks, most_rows = (problem.groups * boxes.count * panels, round_up(math.prod(boxes.size), shape.rows))
    staged_size = round_up(math.prod(boxes.staged) * pitch, plan.lanes)
    reals = plan.scratch((plan.workers(tasks), staged_size + most_rows * row_size))
    integers = plan.scratch((plan.workers(tasks), most_rows), "int64")
    epilogue = Epilogue(problem.activation, residual is not None)
    convolve = _kernel(shape, from_last, to_order == CHANNELS_LAST, epilogue)
    with packed_result(plan, problem.y, to_order) as y:
        sizes = _Sizes(
            tasks,
            boxes,
            panels,
            inputs,
            outputs,
            len(taps),
            phases.stride,
            Axes(*y.shape),
            Axes(*y.strides),
            pitch,
            staged_size,
            reals.shape[1],
            most_rows,
        )
        tensors = x, weights, bias, output(y, residual), first_taps, shifts, reals, integers
        plan.launch_workers(convolve, tasks, *tensors, sizes=sizes)

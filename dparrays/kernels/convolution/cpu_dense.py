"""Convolution on the CPU with output channels in the lanes.

A task is one box of positions by one panel of output channels. For each phase it multiplies
tiles of staged pixels by packed weights, and then moves finished lines into the result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from ...lang import (
    Item,
    Kernel,
    Pointer,
    Vec,
    blocks_in,
    device_func,
    kernel,
    load,
    offset,
    store,
    unravel,
    unrolled,
)
from ...layout import CHANNELS_LAST, Axes, Space
from ...plan import DeviceInfo, Plan, ceil_div, round_up
from ...problems import Convolution
from ..copies import image_order, packed, packed_result, parameter, with_unit_stride
from ..epilogue import Epilogue, Output, output
from ..movers import mover
from ..tile import Tile, TileShape, fitting_tile, multiplier, rows_at, store_tile
from ..work import moved, my_tasks
from .boxes import Box, Boxes, cut_boxes, locate, stager
from .cpu_passes import FROM_BIAS, Schedule, Term, passes, pays_to_pair, schedule
from .phases import Phases, pack_weights

FEWEST_OUTPUTS = 12
_FEWEST_POSITIONS, _MOST_POSITIONS = 96, 512  # of a box: enough to pay for fetching its weights


class _Sizes(NamedTuple):
    tasks: int
    boxes: Boxes
    panels: int
    inputs: int  # channels of one group
    outputs: int
    slabs: int  # of one panel
    abreast: int  # positions in a tile's row: two if they go in pairs
    stride: Space
    y: Axes
    y_strides: Axes
    pitch: int  # between staged pixels
    staged_size: int  # of the inputs, which their differences follow
    workspace_size: int
    most_rows: int


class _Workspace(NamedTuple):
    staged: Pointer
    sums: Pointer  # [position][phase along w][channel of the panel]
    rows: Pointer  # where each row's first position lies in `staged`


def refuse(problem: Convolution, _device: DeviceInfo) -> str | None:
    few = problem.group_outputs < FEWEST_OUTPUTS and all(window.step == 1 for window in problem.windows)
    return f"fewer than {FEWEST_OUTPUTS} output channels in a group would leave lanes idle" if few else None


@device_func
def _list_rows(rows: Pointer, size: Box, s: _Sizes) -> int:
    row, step = 0, s.boxes.step
    for line in range(size.n * size.d * size.h):
        n, d, h = unravel(line, (size.n, size.d, size.h))
        for w in range(0, size.w, s.abreast):
            rows[row] = offset((n, d * step.d, h * step.h, w * step.w), s.boxes.steps) * s.pitch
            row += 1
    for spare in range(row, s.most_rows):
        rows[spare] = 0
    return row


def _phase_multiplier(shape: TileShape) -> Callable[..., None]:
    multiply, height, width = multiplier(shape), shape.rows, shape.width

    @unrolled
    def begin(source: Pointer, pitch: int, channels: int | None) -> Tile:
        def row(first: Pointer) -> tuple[Vec, ...]:
            counts = (
                (at, None if channels is None else channels - at) for at in range(0, width, shape.lanes)
            )
            return tuple(load(first + at, shape.lanes, count) for at, count in counts)

        return (
            tuple(row(source + i * pitch) for i in range(height))
            if channels is None
            else (row(source),) * height
        )

    @device_func
    def multiply_phases(
        work: _Workspace,
        count: int,
        weights: Pointer,
        bias: Pointer,
        channels: int,
        phase: int,
        t: Schedule,
        s: _Sizes,
    ) -> None:
        """All phases along w of one line phase."""
        pitch = s.abreast * s.stride.w * width
        for sweep in range(4 * t.firsts[phase], 4 * t.firsts[phase + 1], 4):
            source = t.sweeps[sweep]
            target = t.sweeps[sweep + 1]
            first = t.sweeps[sweep + 2]
            stop = t.sweeps[sweep + 3]
            for row in range(0, count, height):
                sums = work.sums + row * pitch
                tile = (
                    begin(bias, 0, channels)
                    if source == FROM_BIAS
                    else begin(sums + source * width, pitch, None)
                )
                for run in range(3 * first, 3 * stop, 3):
                    pixels = rows_at(work.staged + t.runs[run], work.rows + row, height)
                    tile = multiply(
                        tile, pixels, 1, weights + t.runs[run + 1] * width, width, t.runs[run + 2]
                    )
                store_tile(sums + target * width, pitch, tile)

    return multiply_phases


def _kernel(shape: TileShape, from_last: bool, to_last: bool, epilogue: Epilogue) -> Kernel:
    stage = stager(shape.lanes, from_last, True)
    multiply_phases = _phase_multiplier(shape)
    lanes, width = shape.lanes, shape.width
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
                pixels = blocks_in(size.w, s.abreast) * s.abreast * s.stride.w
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
        t: Schedule,
        reals: Pointer,
        integers: Pointer,
        s: _Sizes,
    ) -> None:
        staged = reals + item.get_global_id(0) * s.workspace_size
        sums, count = staged + s.abreast * s.staged_size, 0
        work = _Workspace(staged, sums, integers + item.get_global_id(0) * s.most_rows)
        start, stop = my_tasks(item, s.tasks)
        for task in range(start, stop):
            group, box, panel = unravel(task, (0, s.boxes.count, s.panels))
            corner, size = locate(box, s.boxes)
            if task == start or panel == 0:
                stage(x + group * s.inputs * s.boxes.x_strides.c, s.inputs, corner, s.boxes, staged, s.pitch)
                for at in range(0, (s.abreast - 1) * s.staged_size - s.pitch, lanes):
                    store(
                        staged + s.staged_size + at,
                        load(staged + at, lanes) - load(staged + at + s.pitch, lanes),
                    )
                count = _list_rows(work.rows, size, s)
            channel, channels = group * s.outputs + panel * width, min(width, s.outputs - panel * width)
            slabs = weights + (group * s.panels + panel) * s.slabs * s.inputs * width
            for phase in range(s.stride.d * s.stride.h):
                multiply_phases(work, count, slabs, bias + channel, channels, phase, t, s)
                emit(sums, corner, size, phase, moved(out, channel * s.y_strides.c), channels, s)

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
    abreast = 2 if pays_to_pair(phases, inputs, outputs) else 1
    budget = plan.device.cache_bytes // 2 // plan.real_bytes

    def too_large(positions: int, pixels: int, boxes: int) -> bool:
        size, tasks = pixels * pitch + positions * row_size, boxes * panels * problem.groups
        uneven = tasks < 8 * plan.device.compute_units and tasks % plan.device.compute_units > 0
        if positions <= abreast * _FEWEST_POSITIONS:
            return positions * row_size > 8 * budget
        return size > budget or positions > _MOST_POSITIONS or uneven

    boxes, terms = cut_boxes(x, phases, too_large, abreast), passes(phases, abreast == 2)
    channel_stride = problem.weight.strides[2]
    staged_size = round_up(math.prod(boxes.staged) * pitch, plan.lanes)
    slabs = [
        slab._replace(
            offsets=[
                slab.offsets[0] + o * channel_stride for o in range(first, min(first + shape.width, outputs))
            ]
        )
        for first in range(0, outputs, shape.width)
        for _, _, slab in itertools.chain(*terms)
    ]
    weights = pack_weights(plan, problem, slabs, shape.width)
    bias = parameter(plan, problem.bias, problem.y.shape[1])

    def start_of(term: Term) -> int:
        return boxes.shift_offset(term.shift) * pitch + term.of_differences * staged_size

    tables = schedule(terms, phases, start_of, inputs, deepest=budget // 2 // shape.width)
    tasks = problem.groups * boxes.count * panels
    most_rows = round_up(math.prod(boxes.size) // abreast, shape.rows)
    reals = plan.scratch((plan.workers(tasks), abreast * (staged_size + most_rows * row_size)))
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
            len(slabs) // panels,
            abreast,
            phases.stride,
            Axes(*y.shape),
            Axes(*y.strides),
            pitch,
            staged_size,
            reals.shape[1],
            most_rows,
        )
        tensors = (
            x,
            weights,
            bias,
            output(y, residual),
            Schedule._make(plan.table(table) for table in tables),
            reals,
            integers,
        )
        plan.launch_workers(convolve, tasks, *tensors, sizes=sizes)

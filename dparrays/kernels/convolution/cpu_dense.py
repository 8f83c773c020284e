"""Convolution on the CPU with output channels in the lanes.

A task is one box of positions by one panel of output channels. For each phase it multiplies
tiles of staged pixels by packed weights, and then moves finished lines into the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ...lang import (
    Kernel,
    NdItem,
    Pointer,
    blocks_in,
    device_func,
    kernel,
    load,
    offset,
    store,
    unravel,
    unrolled,
)
from ...layout import CHANNELS_LAST, Axes, Space, Tensor
from ...plan import DeviceInfo, Plan, ceil_div, round_up
from ...problems import Convolution
from ..blocks.copy import image_order, packed, packed_result, parameter, with_unit_stride
from ..blocks.copy.movers import mover
from ..blocks.epilogue import Epilogue, Output, output
from ..blocks.gemm.cpu.tile import TileShape, fitting_tile
from ..blocks.work import claim_task, moved
from .boxes import Box, Boxes, cut_boxes, locate, stager
from .cpu_panels import pack_panels
from .cpu_passes import Schedule, Term, passes, pays_to_pair, schedule
from .cpu_tiles import Line, Panel, Rows, line_multiplier
from .phases import Phases

FEWEST_OUTPUTS = 12
_MOST_PHASES = 9  # whose sums are held at once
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
    together: int  # phases along h that are finished at once: all or one


def refuse(problem: Convolution, _device: DeviceInfo) -> str | None:
    few = problem.group_outputs < FEWEST_OUTPUTS and all(
        window.down_stride == 1 for window in problem.windows
    )
    return f"fewer than {FEWEST_OUTPUTS} output channels in a group would leave lanes idle" if few else None


@unrolled
def _line_pixels(size: Box, s: _Sizes) -> int:
    return blocks_in(size.w, s.abreast) * s.abreast * s.stride.w


@device_func
def _list_rows(rows: Rows, size: Box, width: int, s: _Sizes) -> int:
    """The sums are [pixel, in the order of y][channel of the panel]."""
    row, step, stride, pixels = 0, s.boxes.step, s.stride, s.together * _line_pixels(size, s)
    for line in range(size.n * size.d * size.h):
        n, d, h = unravel(line, (size.n, size.d, size.h))
        for w in range(0, size.w, s.abreast):
            rows.staged[row] = offset((n, d * step.d, h * step.h, w * step.w), s.boxes.steps) * s.pitch
            rows.sums[row] = (line * pixels + w * stride.w) * width
            rows.y[row] = offset((n, 0, d * stride.d, h * stride.h, w * stride.w), s.y_strides)
            row += 1
    for spare in range(row, s.most_rows):  # a tile's last rows repeat
        rows.staged[spare], rows.sums[spare], rows.y[spare] = (
            rows.staged[row - 1],
            rows.sums[row - 1],
            rows.y[row - 1],
        )
    return row


@unrolled
def _is_uncropped(corner: Box, size: Box, s: _Sizes) -> bool:
    d, h = ((corner[axis] + size[axis]) * s.stride[axis - 1] <= s.y[axis + 1] for axis in (1, 2))
    return d & h & (corner.w * s.stride.w + _line_pixels(size, s) <= s.y.w)


def _emitter(shape: TileShape, to_last: bool, epilogue: Epilogue) -> Callable[..., None]:
    move, width = mover(shape.lanes, epilogue, transposed=not to_last), shape.width

    @device_func
    def emit(
        sums: Pointer, corner: Box, size: Box, phase: int, out: Output, channels: int, s: _Sizes
    ) -> None:
        """The lines of `together` phases, from this one on. Whole rows of y move as one line."""
        (phase_d, phase_h), pixels = unravel(phase, (0, s.stride.h)), _line_pixels(size, s)
        top, column, lines = corner.h * s.stride.h + phase_h, corner.w * s.stride.w, size.h * s.together
        spacing, pitch = s.stride.h // s.together, s.y_strides.w if to_last else s.y_strides.c
        rows = min(lines, blocks_in(max(s.y.h - top, 0), spacing))
        follow = pixels == s.y.w and spacing * s.y_strides.h == pixels * (pitch if to_last else 1)
        joined = max(rows, 1) if follow and column == 0 else 1
        for plane in range(size.n * size.d):
            n, d = unravel(plane, (0, size.d))
            depth = (corner.d + d) * s.stride.d + phase_d
            for row in range(0, rows if depth < s.y.d else 0, joined):
                target = moved(
                    out, offset((corner.n + n, 0, depth, top + row * spacing, column), s.y_strides)
                )
                source = sums + (plane * lines + row) * pixels * width
                move(source, width, target, pitch, joined * min(pixels, s.y.w - column), channels)

    return emit


def _box_convolver(shape: TileShape, to_last: bool, epilogue: Epilogue) -> Callable[..., None]:
    direct, width = to_last and epilogue.activation.is_cheap, shape.width
    multiply_line = line_multiplier(shape, epilogue if direct else None)
    emit = _emitter(shape, to_last, epilogue)

    @device_func
    def convolve_box(
        staged: Pointer,
        rows: Rows,
        count: int,
        box: tuple[Box, Box],
        panel: Panel,
        out: Output,
        t: Schedule,
        s: _Sizes,
    ) -> None:
        (corner, size), sums, stride = box, staged + s.abreast * s.staged_size, s.stride
        pitch = s.y_strides.w if direct and panel.channels == width and _is_uncropped(corner, size, s) else 0
        for first in range(0, stride.d * stride.h, s.together):
            for phase in range(first, first + s.together):
                d, h = unravel(phase, (0, stride.h))
                at = corner.n, 0, corner.d * stride.d + d, corner.h * stride.h + h, corner.w * stride.w
                line_sums = sums + (phase - first) * _line_pixels(size, s) * width
                multiply_line(
                    Line(staged, line_sums, moved(out, offset(at, s.y_strides)), pitch),
                    rows,
                    count,
                    panel,
                    phase,
                    t,
                )
            if not pitch:
                emit(sums, corner, size, first, out, panel.channels, s)

    return convolve_box


def _kernel(shape: TileShape, from_last: bool, to_last: bool, epilogue: Epilogue) -> Kernel:
    stage, convolve_box = stager(shape.lanes, from_last, True), _box_convolver(shape, to_last, epilogue)
    lanes, width = shape.lanes, shape.width

    @kernel
    def convolve_dense(
        item: NdItem,
        x: Pointer,
        weights: Pointer,
        bias: Pointer,
        out: Output,
        t: Schedule,
        reals: Pointer,
        integers: Pointer,
        claimed: Pointer,
        s: _Sizes,
    ) -> None:
        staged = reals + item.get_global_id(0) * s.workspace_size
        lists = integers + item.get_global_id(0) * 3 * s.most_rows
        rows = Rows(lists, lists + s.most_rows, lists + 2 * s.most_rows)
        task, held, count, listed = claim_task(item, claimed, s.tasks), -1, 0, Box(0, 0, 0, 0)
        while task < s.tasks:
            group, box, index = unravel(task, (0, s.boxes.count, s.panels))
            corner, size = locate(box, s.boxes)
            if size != listed:
                listed, count = size, _list_rows(rows, size, width, s)
            if held != task - index:
                held, apart = task - index, s.boxes.step.w * s.pitch
                stage(x + group * s.inputs * s.boxes.x_strides.c, s.inputs, corner, s.boxes, staged, s.pitch)
                for at in range(0, (s.abreast - 1) * s.staged_size - apart, lanes):
                    store(
                        staged + s.staged_size + at,
                        load(staged + at, lanes) - load(staged + at + apart, lanes),
                    )
            slabs = weights + (group * s.panels + index) * s.slabs * s.inputs * width
            channel = group * s.outputs + index * width
            panel = Panel(slabs, bias + channel, min(width, s.outputs - index * width))
            convolve_box(
                staged, rows, count, (corner, size), panel, moved(out, channel * s.y_strides.c), t, s
            )
            task = claim_task(item, claimed, s.tasks)

    return convolve_dense


def _together(phases: Phases) -> int:
    return phases.stride.h if phases.stride.h * phases.stride.w <= _MOST_PHASES else 1


def _cut_boxes(
    plan: Plan, x: Tensor, phases: Phases, pitch: int, width: int, panels: int, abreast: int
) -> Boxes:
    """`panels` counts those of all groups."""
    budget, cores = plan.device.cache_bytes // 2 // plan.real_bytes, plan.device.compute_units

    def too_large(positions: int, pixels: int, boxes: int) -> bool:
        sums, tasks = positions * _together(phases) * phases.stride.w * width, boxes * panels
        if positions <= abreast * _FEWEST_POSITIONS:
            return sums > 8 * budget
        uneven = tasks < 8 * cores and tasks % cores > 0
        return pixels * pitch + sums > budget or positions > _MOST_POSITIONS or uneven

    return cut_boxes(x, phases, too_large, abreast)


def plan_dense(problem: Convolution, plan: Plan) -> None:
    groups, inputs, outputs = problem.weight.shape[:3]
    phases, shape = Phases(problem, problem.weight.strides[3:]), fitting_tile(plan, outputs)
    (x, from_last), to_order = with_unit_stride(plan, problem.x), image_order(problem.y)
    from_last |= inputs == 1  # then there is nothing to transpose
    residual = problem.residual and packed(plan, problem.residual, to_order)
    pitch = inputs + plan.lanes * (inputs % 128 == 0)  # keeps a tile's rows in different cache sets
    abreast = 2 if pays_to_pair(phases, inputs, outputs) else 1
    (terms, slabs), panels = passes(phases, abreast == 2), ceil_div(outputs, shape.width)
    boxes = _cut_boxes(plan, x, phases, pitch, shape.width, groups * panels, abreast)
    staged_size = round_up(math.prod(boxes.staged) * pitch, plan.lanes)

    def start_of(term: Term) -> int:
        return boxes.shift_offset(term.shift) * pitch + term.of_differences * staged_size

    deepest = plan.device.cache_bytes // 4 // plan.real_bytes // shape.width
    tables = Schedule._make(map(plan.table, schedule(terms, phases, start_of, inputs, deepest)))
    workers = plan.workers(groups * boxes.count * panels)
    most_rows = round_up(math.prod(boxes.size) // abreast, shape.rows)
    sums_size = math.prod(boxes.size) * _together(phases) * phases.stride.w * shape.width
    reals = plan.scratch((workers, abreast * staged_size + sums_size))
    integers = plan.scratch((workers, 3, most_rows), "int64")
    bias = parameter(plan, problem.bias, problem.y.shape[1])
    convolve = _kernel(
        shape, from_last, to_order == CHANNELS_LAST, Epilogue(problem.activation.function, bool(residual))
    )
    weights = pack_panels(plan, problem.weight, slabs, shape)
    with packed_result(plan, problem.y, to_order) as y:
        sizes = _Sizes(
            groups * boxes.count * panels,
            boxes,
            panels,
            inputs,
            outputs,
            len(slabs),
            abreast,
            phases.stride,
            Axes(*y.shape),
            Axes(*y.strides),
            pitch,
            staged_size,
            reals.shape[1],
            most_rows,
            _together(phases),
        )
        tensors = (
            x,
            weights,
            bias,
            output(y, residual, problem.activation.parameters),
            tables,
            reals,
            integers,
            plan.counters(workers),
        )
        plan.launch_workers(convolve, sizes.tasks, *tensors, sizes=sizes)

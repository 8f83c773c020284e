"""Convolution on the CPU with positions in the lanes, for few output channels.

A tile's rows are pairs of a phase and an output channel that read the same inputs: a job. Its
lanes run over the flattened staged box, and what they compute in the halo is dropped.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ...lang import (
    Kernel,
    NdItem,
    Pointer,
    device_func,
    interleave,
    kernel,
    load,
    offset,
    splat,
    unravel,
    unrolled,
)
from ...layout import CHANNELS_FIRST, CHANNELS_LAST, Axes, Space
from ...plan import DeviceInfo, Plan, ceil_div, round_up
from ...problems import Convolution
from ..blocks.copy import image_order, packed, packed_result, parameter
from ..blocks.copy.movers import mover
from ..blocks.epilogue import Epilogue, Output, finisher, output
from ..blocks.gemm.cpu.tile import Tile, TileShape, accumulators, multiplier, store_row
from ..blocks.work import moved, my_tasks
from .boxes import Box, Boxes, cut_boxes, locate, stager
from .phases import Phases, Slab, pack_columns

_MOST_OUTPUTS = 32
_MOST_ROWS = 6
_WIDEST_SHUFFLE = 8  # more strands than this are woven by transposing


class _Sizes(NamedTuple):
    tasks: int
    boxes: Boxes
    jobs: int
    inputs: int  # channels of one group
    outputs: int
    slabs: int
    stride: Space
    lead: Space
    y: Axes
    y_strides: Axes
    pitch: int  # between channels of the staged box, and between strands of the sums
    workspace_size: int


class _Jobs(NamedTuple):
    first_slabs: Pointer
    shifts: Pointer  # of each slab
    channels: Pointer  # of each job's rows
    strands: Pointer  # where each job's rows go among the sums


def refuse(problem: Convolution, _device: DeviceInfo) -> str | None:
    if any(window.down_stride > 1 for window in problem.windows):
        return "its lanes need adjacent inputs, which a convolution's stride parts"
    many = problem.group_outputs > _MOST_OUTPUTS
    return f"a group has more than {_MOST_OUTPUTS} output channels" if many else None


def _box_multiplier(shape: TileShape) -> Callable[..., None]:
    multiply, height, width = multiplier(shape), shape.rows, shape.width

    @unrolled
    def begin(bias: Pointer, channels: Pointer) -> Tile:
        return tuple((splat(bias[channels[i]], shape.lanes),) * shape.vectors for i in range(height))

    @unrolled
    def side_by_side(slab: Pointer) -> tuple[Pointer, ...]:
        return tuple(slab + i for i in range(height))

    @unrolled
    def end(tile: Tile, sums: Pointer, strands: Pointer, pitch: int) -> None:
        for i, row in enumerate(tile):
            store_row(sums + strands[i] * pitch, row)

    @device_func
    def multiply_box(
        staged: Pointer, count: int, weights: Pointer, bias: Pointer, jobs: _Jobs, sums: Pointer, s: _Sizes
    ) -> None:
        for position in range(0, count, width):
            for job in range(s.jobs):
                tile = begin(bias, jobs.channels + job * height)
                for slab in range(jobs.first_slabs[job], jobs.first_slabs[job + 1]):
                    rows = side_by_side(weights + slab * s.inputs * height)
                    tile = multiply(
                        tile, rows, height, staged + position + jobs.shifts[slab], s.pitch, s.inputs
                    )
                end(tile, sums + position, jobs.strands + job * height, s.pitch)

    return multiply_box


def _weaver(lanes: int, strands: int, epilogue: Epilogue) -> Callable[[Pointer, int, Output, int], None]:
    """Writes `count` results, taking one from each strand in turn."""
    finish, move = finisher(epilogue), mover(lanes, epilogue, transposed=True)

    @unrolled
    def weave_vectors(source: Pointer, pitch: int, out: Output, count: int) -> None:
        for i, vector in enumerate(interleave([load(source + r * pitch, lanes) for r in range(strands)])):
            finish(vector, out, i * lanes, count - i * lanes)

    @device_func
    def weave_by_shuffles(source: Pointer, pitch: int, out: Output, count: int) -> None:
        for at in range(0, count, strands * lanes):
            weave_vectors(source + at // strands, pitch, moved(out, at), count - at)

    @device_func
    def weave_by_squares(source: Pointer, pitch: int, out: Output, count: int) -> None:
        whole = count // strands
        move(source, pitch, out, strands, strands, whole)
        for strand in range(count - whole * strands):
            finish(source[strand * pitch + whole], out, whole * strands + strand)

    return weave_by_shuffles if strands <= _WIDEST_SHUFFLE else weave_by_squares


def _kernel(shape: TileShape, from_last: bool, to_last: bool, strands: int, epilogue: Epilogue) -> Kernel:
    stage, multiply_box = stager(shape.lanes, from_last, False), _box_multiplier(shape)
    weave, height = _weaver(shape.lanes, strands, epilogue), shape.rows

    @device_func
    def emit(sums: Pointer, corner: Box, size: Box, out: Output, s: _Sizes) -> None:
        planes, column = 1 if to_last else s.outputs, corner.w * s.stride.w
        count = min(size.w * s.stride.w, s.y.w - column) * (s.outputs if to_last else 1)
        for plane in range(planes):
            for line in range(size.n * size.d * s.stride.d * size.h * s.stride.h):
                n, d, phase_d, h, phase_h = unravel(line, (size.n, size.d, s.stride.d, size.h, s.stride.h))
                depth, row = ((corner.d + d) * s.stride.d + phase_d, (corner.h + h) * s.stride.h + phase_h)
                depth, row = depth - s.lead.d, row - s.lead.h
                if 0 <= depth < s.y.d and 0 <= row < s.y.h:
                    strand = ((phase_d * s.stride.h + phase_h) * planes + plane) * strands
                    source = sums + strand * s.pitch + offset((n, d, h, 0), s.boxes.steps)
                    target = offset((corner.n + n, plane, depth, row, column), s.y_strides)
                    weave(source, s.pitch, moved(out, target), count)

    @kernel
    def convolve_narrow(
        item: NdItem,
        x: Pointer,
        weights: Pointer,
        bias: Pointer,
        out: Output,
        jobs: _Jobs,
        workspace: Pointer,
        s: _Sizes,
    ) -> None:
        staged = workspace + item.get_global_id(0) * s.workspace_size
        sums = staged + s.inputs * s.pitch
        start, stop = my_tasks(item, s.tasks)
        for task in range(start, stop):
            group, box = unravel(task, (0, s.boxes.count))
            corner, size = locate(box, s.boxes)
            stage(x + group * s.inputs * s.boxes.x_strides.c, s.inputs, corner, s.boxes, staged, s.pitch)
            count = offset((size.n - 1, size.d - 1, size.h - 1, size.w), s.boxes.steps)
            slabs = weights + group * s.slabs * s.inputs * height
            multiply_box(staged, count, slabs, bias + group * s.outputs, jobs, sums, s)
            emit(sums, corner, size, moved(out, group * s.outputs * s.y_strides.c), s)

    return convolve_narrow


Row = tuple[int, int]  # a phase and an output channel


def _cut_jobs(phases: Phases, outputs: int, vectors: int) -> tuple[int, list[list[Row]]]:
    """The tile height that wastes least, and the jobs of at most that many rows."""
    alike: dict[tuple[Space, ...], list[Row]] = {}
    for phase, taps in enumerate(phases.taps):
        alike.setdefault(tuple(tap.shift for tap in taps), []).extend((phase, o) for o in range(outputs))

    def cycles(height: int) -> int:  # an unaligned vector load costs two
        steps = sum(ceil_div(len(rows), height) * len(shifts) for shifts, rows in alike.items())
        return steps * max(height * vectors, 2 * vectors + height)

    height = min(range(_MOST_ROWS, 0, -1), key=cycles)
    return height, [rows[i : i + height] for rows in alike.values() for i in range(0, len(rows), height)]


def _lead(problem: Convolution) -> Space:
    """Phases that count from the unpadded start all read the same inputs, and so fill taller tiles."""
    d, h = (
        p % w.up_stride * (w.size % w.up_stride == 0)
        for w, p in zip(problem.windows[:2], problem.padding, strict=False)
    )
    return Space(d, h, 0)


def plan_narrow(problem: Convolution, plan: Plan) -> None:
    inputs = problem.group_inputs
    outputs = problem.group_outputs
    lead = _lead(problem)
    phases = Phases(problem, problem.weight.strides[3:], lead)
    # A group's few channels would be read or written across the grain of a channels-last array.
    from_order = image_order(problem.x) if problem.groups == 1 or inputs >= plan.lanes else CHANNELS_FIRST
    to_order = image_order(problem.y) if problem.groups == 1 else CHANNELS_FIRST
    x = packed(plan, problem.x, from_order)
    residual = problem.residual and packed(plan, problem.residual, to_order)
    to_last, vectors, stride = (to_order == CHANNELS_LAST, accumulators(plan) // _MOST_ROWS, phases.stride.w)
    height, jobs = _cut_jobs(phases, outputs, vectors)
    shape, total_strands = TileShape(height, vectors, plan.lanes), len(phases.taps) * outputs
    budget = plan.device.cache_bytes // 3 // plan.real_bytes

    def too_large(positions: int, pixels: int, boxes: int) -> bool:
        uneven = boxes * problem.groups < 4 * plan.device.compute_units
        return positions > 4 * shape.width and (pixels * (inputs + total_strands) > budget or uneven)

    def strand(phase: int, channel: int) -> int:
        if to_last:
            return phase * outputs + channel
        return (phase // stride * outputs + channel) * stride + phase % stride

    boxes = cut_boxes(x, phases, too_large)
    slabs, first_slabs, shifts, channels, strands = [], [0], [], [], []
    for job in jobs:
        for i, tap in enumerate(phases.taps[job[0][0]]):
            slabs.append(
                Slab(
                    [phases.taps[phase][i].weight_offset + o * problem.weight.strides[2] for phase, o in job]
                )
            )
            shifts.append(boxes.shift_offset(tap.shift))
        first_slabs.append(len(slabs))
        channels += [o for _, o in job] + [0] * (height - len(job))
        strands += [strand(*row) for row in job] + [total_strands] * (height - len(job))  # a spare strand
    with plan.packing(problem.weight, x.shape[1] * len(slabs) * height) as weights:
        pack_columns(plan, problem.weight, slabs, height, weights)
    bias = parameter(plan, problem.bias, problem.y.shape[1])
    tables = _Jobs(*map(plan.table, (first_slabs, shifts, channels, strands)))  # type: ignore[arg-type]
    pitch = (
        round_up(math.prod(boxes.staged) + shape.width, 2 * plan.lanes) + plan.lanes
    )  # odd: spreads over cache sets
    tasks = problem.groups * boxes.count
    workspace = plan.scratch((plan.workers(tasks), (inputs + total_strands + 1) * pitch))
    epilogue = Epilogue(problem.activation.function, residual is not None)
    convolve = _kernel(
        shape, from_order == CHANNELS_LAST, to_last, stride * (outputs if to_last else 1), epilogue
    )
    with packed_result(plan, problem.y, to_order) as y:
        sizes = _Sizes(
            tasks,
            boxes,
            len(jobs),
            inputs,
            outputs,
            len(slabs),
            phases.stride,
            lead,
            Axes(*y.shape),
            Axes(*y.strides),
            pitch,
            workspace.shape[1],
        )
        plan.launch_workers(
            convolve,
            tasks,
            x,
            weights,
            bias,
            output(y, residual, problem.activation.parameters),
            tables,
            workspace,
            sizes=sizes,
        )

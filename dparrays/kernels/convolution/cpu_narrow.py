"""Convolution on the CPU with positions in the lanes, for few output channels.

    for each group and spatial tile:                 # a task
        stage the tile's inputs as [channel][pixel]  # padded with zeros
        for each NR staged pixels:                   # what the halo's pixels give is dropped
            for each job:                            # up to MR (phase, channel) pairs with like shifts
                planes[job's rows, pixels] = bias + A B
        y = epilogue(the phase planes, interleaved)

A is the packed weights, and B the staged pixels, in which each tap is a K segment at a fixed offset.
It takes 2 * taps * input channels operations for each output and staged pixel. x is read once with each
tile's halo, and y is written once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ... import language as lang
from ...language import Array, Kernel, NdItem, Pointer, Records
from ...layout import CHANNELS_FIRST, CHANNELS_LAST, Axes, Shape, Space, Tensor
from ...planning.plan import DeviceInfo, Plan, Tasks, ceil_div
from ...problems import Convolution
from ..blocks.copy import image_order, packed, packed_result, parameter
from ..blocks.copy.movers import mover
from ..blocks.epilogue import Epilogue, Output, finisher, output
from ..blocks.gemm.cpu import kernel as gemm
from ..blocks.gemm.cpu.kernel import A, B, Microkernel, Placement, Row, Tile
from ..blocks.gemm.cpu.schedule import Schedule, Segment, Span, plan_schedule, spans
from ..blocks.padding import PlainSum, finite_checker, plain_writer, plan_plain_sum, plan_suspects
from ..blocks.reduce import load_values
from ..blocks.work import first_tasks, moved, my_tasks, next_tasks
from .lookahead import Lookahead, plan_inputs_lookahead, prefetch_part
from .margins import within
from .phases import Phases, Tap, common_lead, refuse_extremes
from .pieces import plan_in_pieces
from .spatial_tiles import Extent, SpatialTile, Tiling, cut_tiles, locate
from .staging import Staging, plan_staging, stager

_MOST_OUTPUTS = 32
_MOST_ROWS = 6
_WIDEST_SHUFFLE = 8  # more planes than this are interleaved by transposing


def refuse(problem: Convolution, device: DeviceInfo) -> str | None:
    if any(window.down_stride > 1 for window in problem.windows):
        return "its lanes need adjacent inputs, which a convolution's stride parts"
    if problem.group_outputs > _MOST_OUTPUTS:
        return f"a group has more than {_MOST_OUTPUTS} output channels"
    return refuse_extremes(problem, device)


class _JobRow(NamedTuple):
    channel: int
    plane: int


class _Layer(NamedTuple):
    x: Array
    weights: Array  # (group, job and tap, input channel, MR)
    bias: Array  # (group, output channel)
    y: Array
    out: Output
    tiling: Tiling
    staging: Staging
    jobs: Records[Span]  # of rows
    job_count: int
    rows: Records[_JobRow]
    schedule: Schedule  # with a product for each job
    up_stride: Space
    lead: Space
    staged_strides: Extent  # from one position to the next
    lookahead: Lookahead  # for the inputs of the next tile
    planes: Array  # (worker, plane, pixel): those that interleave in a row of y are neighbours
    tasks: Tasks
    plain: PlainSum
    suspects: Array


class _Planes(NamedTuple):
    """The GEMM's C."""

    start: Pointer
    pitch: int
    rows: Records[_JobRow]
    bias: Pointer


@lang.unrolled
def _add_to_planes(c: _Planes, tile: Tile, at: Placement) -> None:
    def put(index: int, row: Row) -> None:
        target = c.start + c.rows[index].plane * c.pitch
        with_bias = lambda: tuple(vector + c.bias[c.rows[index].channel] for vector in row)  # noqa: E731
        gemm.store_row(target, lang.branch(at.is_first, with_bias, lambda: gemm.added(row, target)))

    gemm.each_row(tile, at, put)


def _interleaver(lanes: int, planes: int, epilogue: Epilogue) -> Callable[[Pointer, int, Output, int], None]:
    """Writes `count` results, taking one from each plane in turn."""
    finish, move = finisher(epilogue), mover(lanes, epilogue, transposed=True)

    @lang.unrolled
    def interleave_vectors(source: Pointer, pitch: int, out: Output, count: int) -> None:
        for i, vector in enumerate(lang.interleave(load_values(source, pitch, planes, lanes))):
            finish(vector, out, i * lanes, count - i * lanes)

    @lang.device_func
    def by_shuffles(source: Pointer, pitch: int, out: Output, count: int) -> None:
        for at in range(0, count, planes * lanes):
            interleave_vectors(source + at // planes, pitch, moved(out, at), count - at)

    @lang.device_func
    def by_transposing(source: Pointer, pitch: int, out: Output, count: int) -> None:
        whole = count // planes
        move(source, pitch, out, planes, planes, whole)
        for plane in range(count - whole * planes):
            finish(source[plane * pitch + whole], out, whole * planes + plane)

    return by_shuffles if planes <= _WIDEST_SHUFFLE else by_transposing


@functools.cache
def _kernel(
    shape: Microkernel, from_last: bool, to_last: bool, interleaved: int, epilogue: Epilogue
) -> Kernel:
    mr, nr, lanes = shape.mr, shape.nr, shape.lanes
    stage, multiply = (
        stager(lanes, from_last=from_last, to_last=False),
        gemm.multiplier(shape, _add_to_planes),
    )
    write_row = _interleaver(lanes, interleaved, epilogue)
    are_finite, write_plainly = finite_checker(lanes), plain_writer(epilogue)

    @lang.device_func
    def write_planes(planes: Array, tile: SpatialTile, out: Output, layer: _Layer) -> None:
        (corner, size), up, y, outputs = tile, layer.up_stride, layer.y.shape, layer.bias.shape[1]
        channels, column = 1 if to_last else outputs, corner.w * up.w
        count = min(size.w * up.w, y.w - column) * (outputs if to_last else 1)
        for channel in range(channels):
            for line in range(size.n * size.d * up.d * size.h * up.h):
                n, d, phase_d, h, phase_h = lang.unravel(line, (size.n, size.d, up.d, size.h, up.h))
                depth = (corner.d + d) * up.d + phase_d - layer.lead.d
                row = (corner.h + h) * up.h + phase_h - layer.lead.h
                if 0 <= depth < y.d and 0 <= row < y.h:
                    plane = ((phase_d * up.h + phase_h) * channels + channel) * interleaved
                    source = planes.at(plane) + lang.offset((n, d, h, 0), layer.staged_strides)
                    target = moved(
                        out, lang.offset((corner.n + n, channel, depth, row, column), layer.y.strides)
                    )
                    write_row(source, planes.strides[0], target, count)

    @lang.device_func
    def convolve_tile(task: int, worker: int, layer: _Layer) -> None:
        (groups, outputs), inputs, planes = layer.bias.shape, layer.weights.shape[2], layer.planes[worker]
        group, index = lang.unravel(task, (groups, layer.tiling.count))
        next_group, next_index = lang.unravel(task + 1, (groups, layer.tiling.count))
        tile, following = locate(index, layer.tiling), locate(next_index, layer.tiling).corner
        staged = stage(layer.x, group * inputs, inputs, tile, worker, layer.staging)
        wanted = layer.x.at(following.n, next_group * inputs, following.d, following.h, following.w)
        last = tile.size.n - 1, tile.size.d - 1, tile.size.h - 1, tile.size.w - 1
        for pixel in range(0, lang.offset(last, layer.staged_strides) + 1, nr):
            prefetch_part((wanted,), layer.lookahead, pixel // nr)
            a = A(start=layer.weights.at(group), rows=1, step=mr)
            b = B(start=staged + pixel, pitch=lanes, step=layer.staging.pitch)
            for job in range(layer.job_count):
                rows, bias = layer.jobs[job], layer.bias.at(group)
                c = _Planes(planes.at(0) + pixel, planes.strides[0], layer.rows + rows.start, bias)
                multiply(a, b, c, min(rows.stop - rows.start, mr), layer.schedule, job)
        write_planes(planes, tile, moved(layer.out, group * outputs * layer.y.strides.c), layer)

    @lang.kernel
    def convolve_narrow(item: NdItem, layer: _Layer) -> None:
        worker = item.get_global_id(0)
        if not are_finite(layer.suspects):
            write_plainly(
                layer.plain, layer.out, (0, 0, 0, 0, 0), layer.y.shape, worker, item.get_global_range(0)
            )
            return
        start, stop = first_tasks(item, layer.tasks)
        while start < stop:
            for task in range(start, stop):
                convolve_tile(task, worker, layer)
            start, stop = next_tasks(item, layer.tasks, start)

    return convolve_narrow


@lang.kernel
def pack_rows(item: NdItem, weight: Array, offsets: Array, packed: Array) -> None:
    groups, blocks, inputs, height = packed.shape
    start, stop = my_tasks(item, groups * inputs)
    for task in range(start, stop):
        group, c = lang.unravel(task, (groups, inputs))
        for block in range(blocks):
            for row in range(height):
                packed.at(group, block, c)[row] = weight.at(group, c)[offsets.at(block)[row]]


class _Job(NamedTuple):
    rows: Sequence[tuple[int, int]]  # each a phase and an output channel
    shifts: Sequence[Space]


def _vectors(mr: int, widest: int) -> int:
    """With AVX2, a low tile needs a third vector to hide the multiply-adds' latency."""
    return 3 if widest == 2 and mr <= 4 else widest


@functools.lru_cache(16)
def _cut_jobs(
    taps: Sequence[Sequence[Tap]], outputs: int, output_stride: int, widest: int
) -> tuple[list[_Job], np.ndarray]:
    """With the MR that wastes least. Also, for each job's taps, where the MR rows' weights lie."""
    alike: dict[tuple[Space, ...], list[tuple[int, int]]] = {}
    for phase, own in enumerate(taps):
        alike.setdefault(tuple(tap.shift for tap in own), []).extend((phase, o) for o in range(outputs))

    def cycles(mr: int) -> float:  # an unaligned vector load costs two
        steps = sum(ceil_div(len(rows), mr) * len(shifts) for shifts, rows in alike.items())
        return steps * max(mr, 2 + mr / _vectors(mr, widest))

    mr = min(range(_MOST_ROWS, 0, -1), key=cycles)
    jobs = [_Job(rows[i : i + mr], shifts) for shifts, rows in alike.items() for i in range(0, len(rows), mr)]
    offsets = [
        [taps[phase][i].weight_offset + o * output_stride for phase, o in ([*job.rows] * mr)[:mr]]
        for job in jobs
        for i in range(len(job.shifts))
    ]
    return jobs, np.array(offsets)


def _pack_weights(plan: Plan, weight: Tensor, offsets: np.ndarray) -> Array:
    (groups, inputs), (blocks, mr) = weight.shape[:2], offsets.shape
    with plan.packing(weight, groups * inputs * offsets.size) as memory:
        weights = memory.reshaped((groups, blocks, inputs, mr)).array()
        plan.launch_workers(
            pack_rows, groups * inputs, weight.array(), plan.table(offsets).array(), sizes=weights
        )
    return weights


def _orders(problem: Convolution, plan: Plan) -> tuple[Shape, Shape]:
    """Of x and y. A group's few channels would be read or written across the grain with channels last."""
    groups, inputs = problem.weight.shape[:2]
    return (
        image_order(problem.x) if groups == 1 or inputs >= plan.lanes else CHANNELS_FIRST,
        image_order(problem.y) if groups == 1 else CHANNELS_FIRST,
    )


def _is_written_in_place(problem: Convolution, order: Shape) -> bool:
    """Whole rows of y are stored at once. A residual needs the same strides, which are then dense."""
    rows = problem.y.pick(order[3:] if order == CHANNELS_LAST else [4])
    return problem.y.is_dense(order) or (rows.is_dense() and not problem.residual)


def plan_narrow(problem: Convolution, plan: Plan) -> None:
    from_order, to_order = _orders(problem, plan)

    def copied(part: Convolution) -> int:
        y_copies = 0 if _is_written_in_place(part, to_order) else 1
        y_copies += bool(part.residual and not part.residual.is_dense(to_order))
        return part.x.size * (not part.x.is_dense(from_order)) + part.y.size * y_copies

    plan_in_pieces(_plan_piece, problem, plan, copied)


def _plan_piece(problem: Convolution, plan: Plan) -> None:
    weight, widest = problem.weight, gemm.widest_panel(plan.device)
    groups, inputs, outputs = weight.shape[:3]
    # Phases with the same shifts fill taller tiles. Along w, a lead would misalign y's rows.
    d, h, _ = (
        p * (w.size % w.up_stride == 0) for w, p in zip(problem.windows, common_lead(problem), strict=True)
    )
    phases = Phases(problem, weight.strides[3:], lead=Space(d, h, 0))
    jobs, offsets = _cut_jobs(phases.taps, outputs, weight.strides[2], widest)
    shape = Microkernel(offsets.shape[1:], _vectors(offsets.shape[1], widest), plan.lanes)
    plane_count = len(phases.taps) * outputs
    up = phases.stride.w
    from_order, to_order = _orders(problem, plan)
    to_last, budget = to_order == CHANNELS_LAST, plan.device.cache_bytes // 3 // plan.real_bytes

    def too_large(tiling: Tiling, pixels: int) -> bool:
        if math.prod(tiling.size) <= 4 * shape.nr:
            return pixels * (inputs + plane_count) > 16 * budget
        return (
            pixels * (inputs + plane_count) > budget or tiling.count * groups < 4 * plan.device.compute_units
        )

    def job_row(phase: int, channel: int) -> _JobRow:
        plane = phase * outputs + channel if to_last else (phase // up * outputs + channel) * up + phase % up
        return _JobRow(channel=channel, plane=plane)

    tiling, footprint = cut_tiles(
        Extent(problem.x.shape[0], *phases.positions), phases.shifts, phases.step, too_large
    )
    pitch, tasks = (
        gemm.spread_pitch(footprint.pixels + shape.nr, plan.lanes),
        plan.tasks(groups * tiling.count),
    )
    workers, bias = tasks.workers, parameter(plan, problem.bias, groups * outputs)
    products = [
        [
            Segment(a=block * inputs * shape.mr, b=footprint.pixel(shift), depth=inputs)
            for block, shift in zip(range(*span), job.shifts, strict=True)
        ]
        for job, span in zip(jobs, spans(job.shifts for job in jobs), strict=True)
    ]
    x = packed(plan, problem.x, from_order)
    residual = problem.residual and packed(plan, problem.residual, to_order)
    weights = _pack_weights(plan, weight, offsets)
    epilogue = Epilogue(problem.activation.function, residual is not None)
    convolve = _kernel(
        shape, from_order == CHANNELS_LAST, to_last, up * (outputs if to_last else 1), epilogue
    )
    staged_strides, is_direct = footprint.position_strides(), _is_written_in_place(problem, to_order)
    turns = ceil_div(lang.offset([n - 1 for n in tiling.size], staged_strides) + 1, shape.nr)  # of NR pixels
    with nullcontext(problem.y) if is_direct else packed_result(plan, problem.y, to_order) as y:
        layer = _Layer(
            x=x.array(Axes),
            weights=weights,
            bias=bias.reshaped((groups, outputs)).array(),
            y=y.array(Axes),
            out=output(y, residual, problem.activation.parameters),
            tiling=tiling,
            staging=plan_staging(
                plan, footprint, within(problem.x), pitch=pitch, lines=inputs, workers=workers
            ),
            jobs=plan.records(spans(job.rows for job in jobs)),
            job_count=len(jobs),
            rows=plan.records([job_row(*row) for job in jobs for row in job.rows]),
            schedule=plan_schedule(plan, products, a_step=shape.mr, b_step=pitch),
            up_stride=phases.stride,
            lead=phases.lead,
            staged_strides=staged_strides,
            lookahead=plan_inputs_lookahead(plan, x, inputs, footprint, parts=turns),
            planes=plan.scratch((workers, plane_count, pitch)).array(),
            tasks=tasks,
            plain=plan_plain_sum(plan, replace(problem, y=y, residual=residual), bias),
            suspects=plan_suspects(plan, problem, weights.data),
        )
        plan.launch_workers(convolve, tasks, sizes=layer)

"""Convolution on a GPU as a gathered product: rows are positions.

Columns are pairs of an output channel and a phase along w. Phases that read the same inputs share
jobs, which fills the tile when channels are few, and makes results adjacent when they are first.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ...lang import Divisor, Pointer, divisor, minimum, offset, unravel, unrolled, where
from ...lang._hardware import CHUNK_BYTES
from ...layout import CHANNELS_LAST, Axes, Shape, Space
from ...plan import Plan, ceil_div
from ...problems import Convolution
from ..blocks.copy import image_order, packed, packed_result, parameter
from ..blocks.epilogue import Epilogue, output
from ..blocks.gemm.gpu import JobList, in_chunks, operand_type
from ..blocks.gemm.gpu.kernel import NOWHERE, Column, Job, Row, Rows, Sizes, Tap, Writing, product_kernel
from ..blocks.gemm.gpu.tiles import choose_tile
from .phases import Phases


class _Positions(NamedTuple):
    total: int
    grid: tuple[Divisor, ...]
    stride: Space
    step: Space
    y: Space
    x_strides: Shape
    y_strides: Shape


@unrolled
def _describe(_: Pointer, index: int, job: Job, s: _Positions) -> Row:
    n, d, h, w = unravel(minimum(index, s.total - 1), s.grid)
    cell = n, d * s.stride.d + job.phase_d, h * s.stride.h + job.phase_h, w * s.stride.w
    stored = (index < s.total) & (cell[1] < s.y.d) & (cell[2] < s.y.h)
    room = where(stored, minimum(s.y.w - cell[3], NOWHERE), 0)
    source = d * s.step.d, h * s.step.h, w * s.step.w
    return Row(offset((n, *source), s.x_strides), offset(cell, s.y_strides), room, *source)


@unrolled
def _always(_extra: Pointer, _index: int) -> bool:
    return True


def _alike_phases(phases: Phases) -> list[list[int]]:
    """Runs of consecutive phases of one line that read the same inputs."""
    runs: list[list[int]] = []
    for phase, taps in enumerate(phases.taps):
        if phase % phases.stride.w and [t.shift for t in taps] == [t.shift for t in phases.taps[phase - 1]]:
            runs[-1].append(phase)
        else:
            runs.append([phase])
    return runs


def plan_dense(problem: Convolution, plan: Plan) -> None:
    dtype = operand_type(plan, problem.x, problem.weight)
    outputs = problem.group_outputs
    order = image_order(problem.y)
    x = in_chunks(plan, problem.x.split(1, problem.groups).pick([1, 0, 3, 4, 5, 2]), dtype)  # channels last
    reversed_taps = [axis for axis in (2, 3, 4) if problem.weight.strides[axis + 1] < 0]
    weight = problem.weight.pick([0, 2, 3, 4, 5, 1]).flipped(reversed_taps)  # as in memory, for a quick copy
    weight = in_chunks(plan, weight, dtype).flipped(reversed_taps)
    phases, last = Phases(problem, weight.strides[2:5]), order == CHANNELS_LAST
    runs, residual = _alike_phases(phases), problem.residual and packed(plan, problem.residual, order)
    tile = choose_tile(plan, dtype, outputs * max(map(len, runs)), x.shape[-1])
    bias, jobs = parameter(plan, problem.bias, problem.y.shape[1]), JobList(tile)
    with packed_result(plan, problem.y, order) as y:
        strides, out = Axes(*y.strides), output(y, residual, problem.activation.parameters)
        for run in runs:
            taps, pairs = phases.taps[run[0]], [(phase, o) for phase in run for o in range(outputs)]
            firsts = {phase: phases.taps[phase][0].weight_offset if taps else 0 for phase in run}
            columns = [
                Column(firsts[phase] + o * weight.strides[1], o * strides.c + r * strides.w, r, o)
                for phase, o in (pairs if last else sorted(pairs, key=lambda pair: pair[1]))
                for r in [phase % phases.stride.w]
            ]
            shifts = [
                Tap(*t.shift, offset(t.shift, x.strides[2:5]), t.weight_offset - firsts[run[0]]) for t in taps
            ]
            jobs.add(columns, shifts, *divmod(run[0] // phases.stride.w, phases.stride.h))
        # The longest runs of results that are adjacent in memory, and the vectors that they allow.
        adjacent = outputs if last else math.gcd(phases.stride.w, *map(len, runs))
        lanes = math.gcd(CHUNK_BYTES // y.itemsize, adjacent)
        lanes = lanes if all(t.has_vectors(1 if last else 4, lanes) for t in (y, residual or y)) else 1
        run_length = tile.columns if last else math.gcd(adjacent, tile.columns)
        writing = Writing(run_length, lanes, Epilogue(problem.activation.function, residual is not None))
        grid = (y.shape[0], *phases.positions)
        positions = _Positions(
            math.prod(grid),
            tuple(map(divisor, grid)),
            phases.stride,
            phases.step,
            Space(*y.shape[2:]),
            x.strides[1:5],
            (strides.n, *strides[2:]),
        )
        blocks = problem.groups, ceil_div(positions.total, tile.rows), len(jobs.jobs)
        by_group = x.strides[0], weight.strides[0], outputs, outputs * strides.c
        sizes = Sizes._make(
            (tuple(map(divisor, blocks)), x.shape[-1], Space(*x.shape[2:5]), *by_group, positions)
        )
        product = product_kernel(tile, writing, Rows(_describe, _always))
        tensors = x, weight, bias, out, jobs.tables(plan)
        plan.launch_groups(
            product, math.prod(blocks), *tensors, sizes=sizes, size=tile.items, resident=tile.resident
        )

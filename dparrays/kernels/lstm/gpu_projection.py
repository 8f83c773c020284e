"""The input projection on a GPU: a gathered product whose rows are the steps that exist, then the rest."""

from __future__ import annotations

import functools
import math
from contextlib import nullcontext
from typing import NamedTuple

from ...lang import (
    Divisor,
    Kernel,
    NdItem,
    Pointer,
    barrier,
    carve,
    divisor,
    kernel,
    local_memory,
    minimum,
    offset,
    unravel,
    unrolled,
    where,
)
from ...layout import Shape, Space
from ...plan import Plan, ceil_div
from ...problems import Projection
from ..blocks.copy import packed_result, parameter
from ..blocks.epilogue import PLAIN, output
from ..blocks.gemm.gpu import JobList, in_chunks, operand_type
from ..blocks.gemm.gpu.kernel import NOWHERE, Column, Job, Row, Rows, Sizes, Tap, Writing, product_kernel
from ..blocks.gemm.gpu.tiles import choose_tile
from ..blocks.work import length_of, vector_lanes


class _Listing(NamedTuple):
    batch: int
    steps: int
    lengths: int  # stride
    span: int  # sequences for each work-group


@functools.cache
def _listing_kernel(group_size: int) -> Kernel:
    shared_bytes = 8 * group_size

    @kernel
    def list_steps(item: NdItem, lengths: Pointer, steps: Pointer, s: _Listing) -> None:
        """Writes how many steps exist, and then each one's index; the others follow, from the end back."""
        member, first = item.get_local_id(0), item.get_group().get_group_id(0) * s.span
        counts, before = carve(local_memory(shared_bytes), 0, "int64"), 0
        for sequence in range(member, first, group_size):
            before += length_of(lengths, sequence, s)
        counts[member] = before
        barrier()
        before = 0
        for other in range(min(first, group_size)):
            before += counts[other]
        for sequence in range(first, min(first + s.span, s.batch)):
            length = length_of(lengths, sequence, s)
            for time in range(member, s.steps, group_size):
                absent = sequence * s.steps - before + time - length
                steps[1 + (before + time if time < length else s.batch * s.steps - 1 - absent)] = (
                    sequence * s.steps + time
                )
            before += length
        if member == 0 and first + s.span >= s.batch:
            steps[0] = before

    return list_steps


class _Steps(NamedTuple):
    total: int
    steps: Divisor
    zero_fill: int
    x_strides: Shape
    y_strides: Shape


@unrolled
def _exists(steps: Pointer, index: int) -> bool:
    exists: bool = index < steps[0]
    return exists


@unrolled
def _describe(steps: Pointer, index: int, _: Job, s: _Steps) -> Row:
    at, exists = unravel(steps[1 + minimum(index, s.total - 1)], (0, s.steps)), _exists(steps, index)
    room = where(exists, 1, where(index < s.total, s.zero_fill, 0))
    return Row(offset(at, s.x_strides), offset(at, s.y_strides), room, 0, 0, where(exists, 0, NOWHERE))


def plan_projection(problem: Projection, plan: Plan) -> None:
    (batch, steps, directions, gates), dtype = problem.y.shape, operand_type(plan, problem.x, problem.weight)
    x, weight = in_chunks(plan, problem.x, dtype), in_chunks(plan, problem.weight, dtype)
    listed, span = plan.scratch((1 + batch * steps,), "int64"), ceil_div(batch, 4 * plan.device.compute_units)
    listing = _Listing(batch, steps, problem.lengths.strides[0], span)
    plan.launch_groups(
        _listing_kernel(plan.group_size), ceil_div(batch, span), problem.lengths, listed, sizes=listing
    )
    tile = choose_tile(plan, dtype, gates, x.shape[3])
    bias = parameter(plan, problem.bias, directions * gates)
    jobs = JobList(tile)
    blocks = (directions, ceil_div(batch * steps, tile.rows), ceil_div(gates, tile.columns))
    jobs.add([Column(gate * weight.strides[1], gate, 0, gate) for gate in range(gates)], [Tap(0, 0, 0, 0, 0)])
    with nullcontext(problem.y) if problem.y.strides[3] == 1 else packed_result(plan, problem.y) as y:
        rows = _Steps(batch * steps, divisor(steps), problem.zero_fill, x.strides[:2], y.strides[:2])
        by_direction = x.strides[2], weight.strides[0], gates, y.strides[2]
        sizes = Sizes._make((tuple(map(divisor, blocks)), x.shape[3], Space(1, 1, 1), *by_direction, rows))
        writing = Writing(tile.columns, vector_lanes(3, y), PLAIN, blanks=True)
        product, tables = product_kernel(tile, writing, Rows(_describe, _exists)), jobs.tables(plan, listed)
        plan.launch_groups(
            product,
            math.prod(blocks),
            x,
            weight,
            bias,
            output(y),
            tables,
            sizes=sizes,
            size=tile.items,
            resident=tile.resident,
        )

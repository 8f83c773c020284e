"""Sequences of many lengths as a product's rows: those that exist come first, so whole tiles can rest."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from .....lang import (
    Divisor,
    Kernel,
    NdItem,
    Pointer,
    barrier,
    carve,
    div_mod,
    divisor,
    kernel,
    load,
    local_memory,
    offset,
    store,
    unravel,
)
from .....lang._hardware import CHUNK_BYTES
from .....layout import Shape, Tensor
from .....plan import Plan, ceil_div
from ...work import length_of


class _Sizes(NamedTuple):
    batch: int
    steps: int
    lengths: int  # stride
    share: int  # sequences for each work-group


@functools.cache
def _kernel(items: int) -> Kernel:
    local_bytes = 8 * items

    @kernel
    def list_steps(item: NdItem, lengths: Pointer, listed: Pointer, s: _Sizes) -> None:
        member, first = item.get_local_id(0), item.get_group().get_group_id(0) * s.share
        counts, before, rows = carve(local_memory(local_bytes), 0, "int64"), 0, s.batch * s.steps
        for sequence in range(member, first, items):
            before += length_of(lengths, sequence, s)
        counts[member], before = before, 0
        barrier()
        for other in range(min(first, items)):
            before += counts[other]
        for sequence in range(first, min(first + s.share, s.batch)):
            length = length_of(lengths, sequence, s)
            for time in range(member, s.steps, items):
                row = sequence * s.steps + time
                listed[before + time if time < length else rows - 1 - (row - before - length)] = row
            before += length
        if member == 0 and first + s.share >= s.batch:
            listed[rows] = before

    return list_steps


def list_rows(plan: Plan, lengths: Tensor, steps: int) -> Tensor:
    """The indices of the rows that exist, then of the others, and last how many exist."""
    batch = lengths.shape[0]
    listed, share = (
        plan.scratch((batch * steps + 1,), "int64"),
        ceil_div(batch, 4 * plan.device.compute_units),
    )
    sizes = _Sizes(batch=batch, steps=steps, lengths=lengths.strides[0], share=share)
    plan.launch_groups(_kernel(plan.group_size), ceil_div(batch, share), lengths, listed, sizes=sizes)
    return listed


class _Copying(NamedTuple):
    chunks: int
    grid: tuple[Divisor, ...]  # groups, rows, chunks of a row
    steps: Divisor
    x_strides: Shape  # of groups, sequences and steps


@functools.cache
def _copying_kernel(lanes: int) -> Kernel:
    @kernel
    def copy_steps(item: NdItem, x: Pointer, listed: Pointer, copy: Pointer, s: _Copying) -> None:
        index = item.get_global_id(0)
        group, row, chunk = unravel(index, s.grid)
        if index < s.chunks and row < listed[s.grid[1].value]:
            sequence, step = div_mod(listed[row], s.steps)
            source = x + offset((group, sequence, step), s.x_strides) + chunk * lanes
            store(copy + index * lanes, load(source, lanes))

    return copy_steps


def in_listed_order(plan: Plan, x: Tensor, listed: Tensor) -> Tensor:
    """A product's x, in whole chunks, as one sequence. Its absent rows hold anything."""
    (groups, batch, _, _, steps, depth), lanes = x.shape, CHUNK_BYTES // x.itemsize
    copy = plan.scratch((groups if x.strides[0] else 1, 1, 1, 1, batch * steps, depth), x.dtype)
    grid = copy.shape[0], batch * steps, depth // lanes
    sizes = _Copying(
        chunks=math.prod(grid),
        grid=tuple(map(divisor, grid)),
        steps=divisor(steps),
        x_strides=x.pick([0, 1, 4]).strides,
    )
    plan.launch_groups(
        _copying_kernel(lanes), ceil_div(sizes.chunks, plan.group_size), x, listed, copy, sizes=sizes
    )
    return copy.view((groups, *copy.shape[1:]), (x.strides[0] and copy.strides[0], *copy.strides[1:]))

"""Sequences of many lengths as a product's rows: it takes only those that exist, in the order of a list.

for each sequence, a few work-groups:
    add up the lengths before it, which is where its rows start in the list
    list its steps, and copy those of x in that order if the product cannot gather them
    fill its absent steps of y with zeros
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from .....lang import (
    Divisor,
    Kernel,
    NdItem,
    Pointer,
    barrier,
    carve,
    device_func,
    div_mod,
    divisor,
    kernel,
    load,
    local_memory,
    minimum,
    offset,
    splat,
    store,
    unravel,
    unrolled,
    when,
)
from .....lang._hardware import CHUNK_BYTES
from .....layout import Shape, Tensor
from .....plan import Plan, ceil_div
from ...work import Address, length_of, vector_lanes
from .product import Product

_LOADS, _RESIDENT = 4, 4  # that an item has under way; work-groups on a compute unit


class Listing(NamedTuple):
    rows: Tensor  # `sequence * steps + step` of those that exist
    present: Tensor  # their number
    x: Tensor  # as one sequence in that order, if it was copied. Its spare rows hold anything.


class _Steps(NamedTuple):
    """An array of sequences, as vectors."""

    data: Address
    vectors: int  # of a step, or zero if there is nothing to do
    grid: tuple[Divisor, ...]  # steps, groups, and vectors of a row
    strides: Shape  # of sequences, and of those three


class _Sizes(NamedTuple):
    batch: int
    steps: int
    lengths: int  # stride
    share: int  # sequences for each work-group
    parts: Divisor  # or else work-groups for each sequence
    x: _Steps
    copy: _Steps
    y: _Steps


@unrolled
def _find(array: _Steps, sequence: int, index: int) -> Pointer:
    found: Pointer = array.data + offset((sequence, *unravel(index, array.grid)), array.strides)
    return found


@functools.cache
def _kernel(items: int, x_lanes: int, y_lanes: int) -> Kernel:
    local_bytes = 8 * items

    @device_func
    def count_rows_before(first: int, lengths: Pointer, member: int, s: _Sizes) -> int:
        counts, before = carve(local_memory(local_bytes), 0, "int64"), 0
        for sequence in range(member, first, items):
            before += length_of(lengths, sequence, s)
        counts[member], before = before, 0
        barrier()
        for other in range(min(first, items)):
            before += counts[other]
        return before

    @unrolled
    def copy_vectors(sequence: int, before: int, first: int, stop: int, s: _Sizes) -> None:
        indices = [minimum(first + i * items, stop - 1) for i in range(_LOADS)]
        values = [load(_find(s.x, sequence, index), x_lanes) for index in indices]
        for i, (index, value) in enumerate(zip(indices, values, strict=True)):
            when(
                first + i * items < stop,
                functools.partial(store, _find(s.copy, 0, before * s.x.vectors + index), value),
            )

    @kernel
    def list_steps(item: NdItem, lengths: Pointer, rows: Pointer, present: Pointer, s: _Sizes) -> None:
        member, (block, part) = item.get_local_id(0), div_mod(item.get_group().get_group_id(0), s.parts)
        first, rank, ranks = block * s.share, part * items + member, s.parts.value * items
        before = count_rows_before(first, lengths, member, s)
        for sequence in range(first, min(first + s.share, s.batch)):
            length = length_of(lengths, sequence, s)
            for time in range(rank, length, ranks):
                rows[before + time] = sequence * s.steps + time
            for index in range(part * _LOADS * items + member, length * s.x.vectors, _LOADS * ranks):
                copy_vectors(sequence, before, index, length * s.x.vectors, s)
            for index in range(length * s.y.vectors + rank, s.steps * s.y.vectors, ranks):
                store(_find(s.y, sequence, index), splat(0.0, y_lanes))
            before += length
        if rank == 0 and first + s.share >= s.batch:
            present[0] = before

    return list_steps


def _steps(tensor: Tensor, lanes: int, wanted: bool) -> _Steps:
    """From (sequence, step, group, feature)."""
    groups, features = tensor.shape[2:]
    grid, strides = (1, groups, features // lanes), (*tensor.strides[:3], tensor.strides[3] * lanes)
    return _Steps(tensor, wanted * groups * features // lanes, tuple(map(divisor, grid)), strides)


def list_rows(plan: Plan, product: Product, copies: bool) -> Listing:
    """The product's x is of whole chunks."""
    assert product.lengths is not None
    x, y = (tensor.pick([1, 4, 0, 5]) for tensor in (product.x, product.y))
    (batch, steps, groups, depth), shared = x.shape, not x.strides[2]
    x, x_lanes, y_lanes = x.cut(2, 0, 1 if shared else groups), CHUNK_BYTES // x.itemsize, vector_lanes(3, y)
    rows, present = plan.scratch((batch * steps,), "int64"), plan.scratch((1,), "int64")
    copy, at_once = (
        plan.scratch((batch * steps * copies, *x.shape[2:]), x.dtype),
        _RESIDENT * plan.device.compute_units,
    )
    share, parts = ceil_div(batch, at_once), min(at_once // batch, steps) or 1
    sizes = _Sizes(
        batch=batch,
        steps=steps,
        lengths=product.lengths.strides[0],
        share=share,
        parts=divisor(parts),
        x=_steps(x, x_lanes, copies),
        copy=_steps(copy.pick([None, 0, 1, 2]), x_lanes, copies),
        y=_steps(y, y_lanes, product.zero_fill),
    )
    run, count = _kernel(plan.group_size, x_lanes, y_lanes), ceil_div(batch, share) * parts
    plan.launch_groups(run, count, product.lengths, rows, present, sizes=sizes, resident=_RESIDENT)
    strides = 0 if shared else copy.strides[1], 0, 0, 0, copy.strides[0], 1
    return Listing(rows, present, copy.view((groups, 1, 1, 1, batch * steps, depth), strides))

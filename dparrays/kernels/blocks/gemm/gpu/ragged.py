"""Sequences of many lengths as a product's rows: it takes only those that exist, in the order of a list.

    for each sequence, a few work-groups:
        add up the lengths before it, which is where its rows start in the list
        list its steps, and copy those of x in that order if the product cannot gather them

Absent steps of y become zeros apart from that: by a launch of their own, or by Hopper's idle warps.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ..... import language as lang
from .....dtypes import itemsize
from .....language import Divisor, NdItem, Pointer
from .....language._hardware import CHUNK_BYTES
from .....layout import Shape, Tensor
from .....planning.plan import Plan, ceil_div
from ...work import Address, length_of, vector_lanes
from .product import Product

_LOADS, _RESIDENT = 4, 4  # that an item has under way; work-groups on a compute unit
_CLEARERS = 32  # items that share an absent step


class Listing(NamedTuple):
    rows: Tensor  # `sequence * steps + step` of those that exist
    present: Tensor  # their number
    x: Tensor  # as one sequence in that order, if it was copied. Its spare rows hold anything.


class _Sizes(NamedTuple):
    batch: int
    steps: int
    lengths: int  # stride
    share: int  # sequences for each work-group
    parts: Divisor  # or else work-groups for each sequence
    chunks: int  # that are copied for each step
    copy_stride: int  # of steps
    grid: tuple[Divisor, ...]  # steps, groups, and chunks of a row
    x_strides: Shape  # of sequences, steps and groups


class Absent(NamedTuple):
    y: Address
    given_lengths: Address
    lengths: int  # stride
    steps: int
    rows: int
    grid: tuple[Divisor, ...]  # of the rows: sequences, steps and groups
    vectors: int  # of a row
    strides: Shape  # of those four
    zeros: tuple[float, ...]  # a vector


@lang.unrolled
def _copy_chunks(x: Pointer, copy: Pointer, first: int, ranks: int, stop: int, s: _Sizes) -> None:
    indices, lanes, values = [first + i * ranks for i in range(_LOADS)], CHUNK_BYTES // itemsize(x.dtype), []
    for index in indices:
        *row, chunk = lang.unravel(lang.minimum(index, stop - 1), s.grid)
        values.append(lang.load(x + (lang.offset(row, s.x_strides[1:]) + chunk * lanes), lanes))
    for index, value in zip(indices, values, strict=True):
        lang.when(index < stop, functools.partial(lang.store, copy + index * lanes, value))


@lang.kernel
def list_steps(
    item: NdItem, lengths: Pointer, rows: Pointer, present: Pointer, x: Pointer, copy: Pointer, s: _Sizes
) -> None:
    (block, part), items = lang.div_mod(item.get_group().get_group_id(0), s.parts), item.get_local_range(0)
    rank = part * items + item.get_local_id(0)
    ranks = s.parts.value * items
    first = block * s.share
    before = 0
    for sequence in range(lang.sub_group_rank(), first, lang.sub_group_size()):
        before += length_of(lengths, sequence, s)
    before = lang.sub_group_sum(before)
    for sequence in range(first, min(first + s.share, s.batch)):
        length = length_of(lengths, sequence, s)
        source, target = x + sequence * s.x_strides[0], copy + before * s.copy_stride
        for index in range(rank, length * s.chunks, _LOADS * ranks):
            _copy_chunks(source, target, index, ranks, length * s.chunks, s)
        for time in range(rank, length, ranks):
            rows[before + time] = sequence * s.steps + time
        before += length
    if rank == 0 and first + s.share >= s.batch:
        present[0] = before


def list_rows(plan: Plan, product: Product, copies: bool) -> Listing:
    """The product's x is of whole chunks."""
    assert product.lengths is not None
    x, lanes = product.x.pick([1, 4, 0, 5]), CHUNK_BYTES // product.x.itemsize
    (batch, steps, groups, depth), shared = x.shape, not x.strides[2]
    x, at_once = x.cut(2, 0, 1 if shared else groups), _RESIDENT * plan.device.compute_units
    rows, present = plan.scratch((batch * steps,), "int64"), plan.scratch((1,), "int64")
    copy = plan.scratch((batch * steps * copies, *x.shape[2:]), x.dtype)
    share, parts = ceil_div(batch, at_once), min(at_once // batch, steps * copies) or 1
    sizes = _Sizes(
        batch=batch,
        steps=steps,
        lengths=product.lengths.strides[0],
        share=share,
        parts=lang.divisor(parts),
        chunks=copies * x.shape[2] * depth // lanes,
        copy_stride=copy.strides[0],
        grid=tuple(map(lang.divisor, (steps, x.shape[2], depth // lanes))),
        x_strides=x.strides[:3],
    )
    count = ceil_div(batch, share) * parts
    plan.launch_groups(
        list_steps, count, product.lengths, rows, present, x, copy, sizes=sizes, resident=_RESIDENT
    )
    strides = 0 if shared else copy.strides[1], 0, 0, 0, copy.strides[0], 1
    return Listing(rows, present, copy.view((groups, 1, 1, 1, batch * steps, depth), strides))


def absent_steps(product: Product) -> Absent:
    assert product.lengths is not None
    y, lengths = product.y.pick([1, 4, 0, 5]), product.lengths
    lanes = vector_lanes(3, y)
    return Absent(
        y=y,
        given_lengths=lengths,
        lengths=lengths.strides[0],
        steps=y.shape[1],
        rows=math.prod(y.shape[:3]),
        grid=tuple(map(lang.divisor, y.shape[:3])),
        vectors=y.shape[3] // lanes,
        strides=(*y.strides[:3], y.strides[3] * lanes),
        zeros=(0.0,) * lanes,
    )


@lang.unrolled
def clear_absent(rank: int, ranks: int, a: Absent) -> None:
    """This item's share, if there are any. `ranks` is a multiple of `_CLEARERS`."""
    (team, member), teams = lang.div_mod(rank, _CLEARERS), ranks // _CLEARERS

    def clear_row(turn: int) -> None:
        sequence, step, group = lang.unravel(team + turn * teams, a.grid)
        target = a.y + lang.offset((sequence, step, group, member), a.strides)
        left = lang.where(
            step < length_of(a.given_lengths, sequence, a), 0, lang.maximum(a.vectors - member, 0)
        )
        zeros, pitch = lang.splat(0.0, len(a.zeros)), _CLEARERS * a.strides[3]
        lang.repeat(0, lang.blocks_in(left, _CLEARERS), lambda i: lang.store(target + i * pitch, zeros))

    if a:
        lang.repeat(0, lang.blocks_in(lang.maximum(a.rows - team, 0), teams), clear_row)


@lang.kernel
def clear_steps(item: NdItem, absent: Absent) -> None:
    clear_absent(item.get_global_id(0), item.get_global_range(0), absent)


def plan_clearing(plan: Plan, product: Product) -> None:
    absent = absent_steps(product)
    plan.launch_groups(clear_steps, ceil_div(absent.rows * _CLEARERS, plan.group_size), sizes=absent)

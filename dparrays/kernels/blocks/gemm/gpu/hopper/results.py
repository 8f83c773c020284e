"""A consumer's totals: how they begin, and how they are stored.

Four items share a row of a `wgmma`. The weights' columns are packed in an order that gives each item
runs of adjacent columns, so results go out in whole chunks without passing through local memory.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ......lang import (
    Divisor,
    Pointer,
    Vec,
    div_mod,
    join,
    load,
    minimum,
    offset,
    store,
    unravel,
    unrolled,
    when,
    where,
)
from ......lang._hardware import prefetch
from ......lang._hopper import WGMMA_ROWS
from ......layout import Shape
from ....epilogue import Epilogue, Output
from .tiling import Tile

QUAD = 4  # items that share a row
_LINE = 32  # elements that surely share a cache line


class Place(NamedTuple):
    """Where a tile lies."""

    corner: Shape
    box: tuple[Divisor, ...]
    positions: Shape  # that its phase has
    first_result: int  # of its phase
    first_tap: int  # likewise
    stop_tap: int
    group: int
    column_tile: int


class Results(NamedTuple):
    out: Output
    bias: Pointer
    lengths: Pointer
    columns: int
    column_stride: int
    strides: Shape  # from position to position, along each of the box's axes
    length_strides: Shape
    is_step: Shape  # 1 for the axis that lengths count along


class Storing(NamedTuple):
    epilogue: Epilogue
    run: int  # adjacent columns that an item holds
    lanes: int  # of one access
    has_lengths: bool
    diagonal: bool  # see `diagonal.py`


class Row(NamedTuple):
    at: Shape
    start: int  # in y
    stored: bool


class _Due(NamedTuple):
    value: Vec
    at: int  # in y
    stored: bool


@unrolled
def column_of(quad_rank: int, index: int, run: int) -> int:
    """Which of a tile's columns is an item's `index`th total of a row."""
    return (index // run * QUAD + quad_rank) * run + index % run


@unrolled
def find_row(place: Place, index: int, member: int, r: Results) -> Row:
    """An item has two rows of each strip, eight apart: `index` counts those through all strips."""
    (strip, half), (warp, line, _) = div_mod(index, 2), unravel(member, (0, 8, QUAD))
    within = unravel(strip * WGMMA_ROWS + warp * 16 + half * 8 + line, place.box)
    at = tuple(map(operator.add, place.corner, within))
    stored = functools.reduce(
        operator.and_, map(operator.lt, at, place.positions), within[0] < place.box[0].value
    )
    return Row(at, where(stored, place.first_result + offset(at, r.strides), 0), stored)


def result_functions(
    tile: Tile, storing: Storing
) -> tuple[Callable[..., tuple[Vec, ...]], Callable[..., None]]:
    epilogue, run, lanes, has_lengths, _ = storing
    each = tile.columns // 8
    batch_size = 1 if not epilogue.has_residual else 8 if tile.registers[1] > 128 else 2

    def rows(place: Place, consumer: int, member: int, r: Results) -> list[Row]:
        return [find_row(place, 2 * tile.strips * consumer + i, member, r) for i in range(2 * tile.strips)]

    def is_present(row: Row, r: Results) -> bool:
        return (
            not has_lengths
            or offset(row.at, r.is_step) < r.lengths[where(row.stored, offset(row.at, r.length_strides), 0)]
        )

    def columns(place: Place, member: int) -> list[int]:
        """The first of each of the item's vectors in a row."""
        first = place.column_tile * tile.columns + column_of(member % QUAD, 0, run)
        return [first + column_of(0, index, run) for index in range(0, 2 * each, lanes)]

    @unrolled
    def begin(place: Place, consumer: int, member: int, r: Results) -> tuple[Vec, ...]:
        """The totals start as the bias. The residual sets out for the L2 cache."""
        for row in rows(place, consumer, member, r) if epilogue.has_residual and lanes > 1 else ():
            for first in range(0, tile.columns, QUAD * _LINE):
                column = place.column_tile * tile.columns + first + member % QUAD * min(_LINE, each * 2)
                prefetch(r.out.residual + (row.start + minimum(column, r.columns - 1)))
        bias = r.bias + place.group * r.columns
        biases = [load(bias + minimum(column, r.columns - lanes), lanes) for column in columns(place, member)]
        line = [vector[lane] for vector in biases for lane in range(lanes)]
        return tuple(join(line[i : i + 2] * 2) for i in range(0, 2 * each, 2)) * tile.strips

    def vectors(
        totals: Sequence[Vec], place: Place, consumer: int, member: int, r: Results
    ) -> Iterator[_Due]:
        for index, row in enumerate(rows(place, consumer, member, r)):
            (strip, half), present = divmod(index, 2), is_present(row, r)
            line = [t[2 * half + i] for t in totals[strip * each : (strip + 1) * each] for i in range(2)]
            for first, column in zip(range(0, len(line), lanes), columns(place, member), strict=True):
                value = where(present, join(line[first : first + lanes]), 0.0)
                at = row.start + minimum(column, r.columns - lanes) * (1 if lanes > 1 else r.column_stride)
                yield _Due(value, at, row.stored & (column < r.columns))

    @unrolled
    def finish(totals: Sequence[Vec], place: Place, consumer: int, member: int, r: Results) -> None:
        """In batches, whose loads of the residual are under way together."""
        due = vectors(totals, place, consumer, member, r)
        while batch := list(itertools.islice(due, batch_size)):
            addends = [epilogue.has_residual and load(r.out.residual + vector.at, lanes) for vector in batch]
            for vector, addend in zip(batch, addends, strict=True):
                result = epilogue.apply(vector.value, addend, r.out.scalars)
                when(vector.stored, functools.partial(store, r.out.y + vector.at, result))

    return begin, finish

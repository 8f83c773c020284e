"""A row of some arrays, as a program sees it: the elements along one axis, which it reduces and writes.

    def softmax(row, scalars):
        (top,) = row.reduce(MAXIMUM, lambda e: (e.x,))
        (total,) = row.reduce(SUM, lambda e: (exp(e.x - top),))
        row.write(lambda e: {"y": exp(e.x - top) / total})

The lanes of a vector run along the row if its elements are adjacent. Otherwise each lane has its own row.
On a GPU several items share a row, and hold it in registers if it is short. Either way memory sees it once,
as long as it fits a cache.

A few long rows are split into pieces, so that they fill the device. The program then runs once for each
reduction and once more. Each launch combines the pieces' partial results of the reductions before, works out
those of the next, and skips the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from .... import language as lang
from ....language import Divisor, Pointer, Vec
from ....language._hardware import prefetch
from ..loops import fold, iterate
from . import (
    Reduction,
    Values,
    across_items,
    across_lanes,
    combine_stored,
    include_if,
    shared_reals,
    start,
    store_values,
)

T = TypeVar("T")
DEPTH = 4  # vectors that are read before any is needed
MOST_FIELDS = 12  # of all of a program's reductions together


class Tiling(NamedTuple):
    """What a program is compiled for."""

    names: tuple[str, ...]  # of the arrays
    uniform: tuple[str, ...]  # those that are the same in every lane
    lanes: int
    along: bool  # whether the lanes run along the row
    group_size: int  # zero unless items share a row. If they do, all vectors are whole.
    held: int  # vectors that each item keeps in registers; zero if every pass reads them again
    levels: int  # of `fold`
    known: int = 0  # if rows are split, how many reductions the launches before have made

    @property
    def state_lanes(self) -> int:
        """Of a reduction's result."""
        return 1 if self.along else self.lanes


class Share(NamedTuple):
    """An item's part of a row."""

    rank: int
    width: Divisor  # items for a row
    member: int  # of the work-group
    is_needed: Any  # false for the items that only fill the last work-group
    memory: Pointer  # local


class Split(NamedTuple):
    """A task's piece of a row."""

    piece: int
    pieces: int
    partials: Pointer  # of the row's first piece: [field of any reduction][lane]
    pitch: int  # from there to those of the next
    count: int  # type: ignore[assignment]  # of the whole row's elements


class Elements:
    """A vector from each array, as an attribute of its name that is read when first needed."""

    def __init__(self, row: Row, index: int, count: int | None) -> None:
        self._row, self._index, self._count = row, index, count

    def __getattr__(self, name: str) -> Vec:
        tiling, source = self._row.tiling, self._address(name)
        value = (
            lang.load(source, 1) if name in tiling.uniform else lang.load(source, tiling.lanes, self._count)
        )
        setattr(self, name, value)
        return value

    def _address(self, name: str) -> Pointer:
        (first, step), tiling = self._row.arrays[name], self._row.tiling
        if tiling.along:
            step = 0 if name in tiling.uniform else tiling.lanes
        return first + self._index * step

    def fetch_next_row(self) -> None:
        """On a CPU, if rows lie end to end."""
        tiling = self._row.tiling
        for name in tiling.names if tiling.along and not tiling.group_size else ():
            prefetch(self._address(name) + self._row.length)

    def store(self, results: dict[str, Vec]) -> None:
        tiling = self._row.tiling
        for name, value in results.items():
            if name in tiling.uniform:  # one element, even if the value was worked out in every lane
                lang.store(self._address(name), value[0])
            elif name in tiling.names:
                lang.store(self._address(name), lang.splat(value, tiling.lanes), self._count)


class Row:
    """Results for arrays that the launch lacks are dropped."""

    def __init__(
        self,
        tiling: Tiling,
        arrays: dict[str, tuple[Pointer, int]],
        length: int,
        rows: int | None,
        share: Share | None,
        split: Split | None,
    ) -> None:
        """Each array is its first element and its stride. If `rows` is given, only so many lanes have one."""
        self.tiling, self.arrays, self.length = tiling, arrays, length
        self.count = split.count if split else length
        self._rows, self._share, self._split = rows, share, split
        self._reductions = self._fields = 0  # that the program has asked for so far
        lanes = tiling.lanes if tiling.along else 1
        vectors = lang.blocks_in(length, lanes)
        self._mine, self._whole = vectors, length // lanes  # this item's vectors, and those that are full
        self._held: list[tuple[Elements, Any]] = []
        if share:
            self._mine = self._whole = lang.div_mod(
                vectors - share.rank + share.width.value - 1, share.width
            )[0]
            places = (share.rank + k * share.width.value for k in range(tiling.held))
            self._held = [
                (Elements(self, lang.minimum(at, vectors - 1), None), at < vectors) for at in places
            ]

    @property
    def first(self) -> Elements:
        """For arrays that have one element for each row."""
        return Elements(self, 0, self._rows)

    @property
    def _leads(self) -> Any:
        return (self._share.rank == 0) & self._share.is_needed if self._share else True

    @property
    def _has_paused(self) -> bool:
        """Whether the program has reached a result that only a later launch will have."""
        return self._split is not None and self._reductions > self.tiling.known

    def _elements(self, k: int, is_whole: bool = True) -> Elements:
        """This item's k-th vector."""
        if self._share:
            return Elements(self, self._share.rank + k * self._share.width.value, None)
        partial = None if is_whole else self.length - k * self.tiling.lanes
        return Elements(self, k, partial if self.tiling.along else self._rows)

    def reduce(self, reduction: Reduction, entry: Callable[[Elements], Values]) -> Values:
        """Every item of the row gets the result."""
        split, field, lanes = self._split, self._fields, self.tiling.state_lanes
        is_late = self._has_paused
        self._reductions, self._fields = self._reductions + 1, field + len(reduction.identity)
        assert self._fields <= MOST_FIELDS or not (split or self._share)
        if not split:
            return self._reduce_piece(reduction, entry, field)
        partials, empty = split.partials + field * lanes, start(reduction, lanes)

        def include_piece(state: Values, piece: int) -> Values:
            return combine_stored(reduction, state, partials + piece * split.pitch, lanes)

        if not self._has_paused:
            return iterate(0, split.pieces, empty, include_piece)
        if not is_late:
            state = self._reduce_piece(reduction, entry, field)
            lang.when(self._leads, lambda: store_values(partials + split.piece * split.pitch, lanes, state))
        return empty  # nothing that is stored depends on it

    def _reduce_piece(self, reduction: Reduction, entry: Callable[[Elements], Values], field: int) -> Values:
        tiling, share, blocks = self.tiling, self._share, self._whole // DEPTH
        state = empty = start(reduction, tiling.lanes)

        def include_block(state: Values, block: int) -> Values:
            entries = [entry(self._elements(block * DEPTH + k)) for k in range(DEPTH)]
            return reduction.combine(state, functools.reduce(reduction.include, entries, empty))

        def include_one(state: Values, k: int) -> Values:
            masked = tiling.along and not share
            wanted = lang.lanes_between(0, self.length - k * tiling.lanes, tiling.lanes) if masked else True
            return include_if(wanted, reduction, state, entry(self._elements(k, is_whole=False)))

        for elements, exists in self._held:
            state = include_if(exists, reduction, state, entry(elements))
        if not self._held:
            state = fold(0, blocks, empty, include_block, reduction.combine, tiling.levels)
            state = iterate(blocks * DEPTH, self._mine, state, include_one)
        if tiling.along:
            state = across_lanes(reduction, state)
        if share:  # each reduction has local memory of its own, which spares a barrier
            memory = share.memory + shared_reals(field * tiling.state_lanes, tiling.group_size)
            state = across_items(reduction, state, share.member, share.width.value, memory)
        return state

    def attempt(self, quick: Callable[[], tuple[T, Any]], careful: Callable[[], T]) -> T:
        """The result of `quick` if its flag says that it will do. Rows that run in step are all careful."""
        if self._share or self._split or not self.tiling.along:
            return careful()
        result, will_do = quick()
        return lang.branch(will_do, lambda: result, careful)

    def write(self, results: Callable[[Elements], dict[str, Vec]]) -> None:
        share = self._share

        def write_some(vectors: Sequence[tuple[Elements, Any]]) -> Values:
            found = [results(elements) for elements, _ in vectors]  # all loads come before the stores
            for (elements, exists), values in zip(vectors, found, strict=True):
                lang.when(
                    exists & share.is_needed if share else True, functools.partial(elements.store, values)
                )
            return ()

        def write_block(_: Values, block: int) -> Values:
            return write_some([(self._elements(block * depth + k), True) for k in range(depth)])

        if self._has_paused:
            return
        if self._held:
            write_some(self._held)
            return
        depth = DEPTH if share else 1  # a CPU reads ahead by itself
        blocks = self._whole // depth
        iterate(0, blocks, (), write_block)
        if share or self.tiling.along:
            iterate(
                blocks * depth, self._mine, (), lambda _, k: write_some([(self._elements(k, False), True)])
            )

    def record(self, results: dict[str, Vec]) -> None:
        """Write arrays that have one element for each row."""
        if not self._has_paused:
            lang.when(self._leads, functools.partial(self.first.store, results))

"""A GPU's scatter into few bins, through tables in local memory.

    for each piece of the indices, and each column:         one work-group
        for each element of a team's share of the piece:    every item of the team reads it
            the item that owns its bin combines it into the team's table
        combine the teams' tables, and store that one

An item owns up to 32 bins, so a team has bins / 32 items. Nobody else touches those, which takes no atomics,
and the time is the same however skewed the indices are. Indices and values come from memory once.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from ... import language as lang
from ...dtypes import itemsize
from ...language import Divisor, Kernel, NdItem, Pointer
from ...language.typed import store_typed
from ...planning.plan import Plan, ceil_div
from ..blocks.combining import Combiner
from .operands import Arrays, Scatter, bin_at
from .sorting import plan_merging

_OWNED = 32
MOST_BINS = 1024  # the time grows with the size of a team
_AHEAD = 16  # elements that an item loads at once
_MOST_GROUPS, _SHORTEST_PIECE = 3072, 4096


class _Sizes(NamedTuple):
    grid: tuple[Divisor, ...]  # outer, pieces, columns
    piece: int
    shift: int  # a team has 2**shift items
    team: int


@functools.cache
def _kernel(by: Combiner, size: int) -> Kernel:
    @lang.unrolled
    def run(group: int, me: int, a: Arrays, tables: Pointer, s: _Sizes) -> None:
        outer, piece, column = lang.unravel(group, s.grid)
        a, (_, bins, inner) = a.of_column(outer, column), a.shape
        # A row for each of an item's bins, so that items never meet in a bank.
        local = lang.carve(lang.local_memory(_OWNED * size * itemsize(by.dtype)), 0, by.dtype)
        teams, start = size // s.team, piece * s.piece
        stop = lang.minimum(start + s.piece, a.count)

        def update(at: Any, value: Any) -> None:
            by.update(local + ((at >> s.shift) * size + me), value)

        def take(batch: int) -> None:
            places = [start + (batch * _AHEAD + i) * teams + (me >> s.shift) for i in range(_AHEAD)]
            safe = [lang.minimum(i, stop - 1) for i in places]
            loaded = [(bin_at(a, i), by.load(a.values + i * a.value_strides[1])) for i in safe]
            for i, (at, value) in zip(places, loaded, strict=True):
                is_mine = (i < stop) & (at >= 0) & ((at ^ me) & (s.team - 1) == 0)
                lang.when(is_mine, functools.partial(update, at, value))

        def merge(turn: int) -> None:
            at, total = turn * size + me, lang.private_array(1, by.dtype)
            row = at >> s.shift

            def include(team: int) -> None:  # each row starts at another team, and so in another bank
                by.update(total, by.load(local + (row * size + ((at + team * s.team) & (size - 1)))))

            store_typed(total, by.empty())
            lang.repeat(0, teams, include)
            table = tables + (outer * s.grid[1].value + piece) * bins * inner
            store_typed(table + (at * inner + column), by.load(total))

        lang.repeat(0, _OWNED, lambda row: store_typed(local + (row * size + me), by.empty()))
        lang.repeat(0, lang.blocks_in(lang.maximum(stop - start, 0), _AHEAD * teams), take)
        lang.barrier()
        lang.repeat(0, (bins + (size - 1) - me) // size, merge)

    @lang.kernel
    def scatter_in_teams(item: NdItem, a: Arrays, tables: Pointer, s: _Sizes) -> None:
        run(item.get_group().get_group_id(0), item.get_local_id(0), a, tables, s)

    return scatter_in_teams


def plan_teams(plan: Plan, problem: Scatter) -> None:
    (outer, bins, inner), count, by = problem.y.shape, problem.index.size, problem.combiner
    piece = max(ceil_div(count * outer * inner, _MOST_GROUPS), _SHORTEST_PIECE)
    grid, shift = (outer, ceil_div(count, piece), inner), (ceil_div(bins, _OWNED) - 1).bit_length()
    tables, size = plan.scratch((outer, grid[1], bins * inner), by.dtype), min(plan.group_size, 128)
    sizes = _Sizes(tuple(map(lang.divisor, grid)), piece, shift, 1 << shift)
    plan.launch_groups(
        _kernel(by, size), tables.size // bins, problem.arrays(), tables, sizes=sizes, size=size
    )
    plan_merging(plan, problem.y, tables, by)

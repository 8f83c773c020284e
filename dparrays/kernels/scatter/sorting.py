"""A GPU's scatter of any floats into any number of bins: a radix sort, and then sums over runs.

An entry is an int64 with its bin, plus one, above its position.

    for every five bits of the bins:                        a stable sort: 24 bytes move for each entry
        count the digits in each tile of entries, and scan the counts
        sort each tile by its digits in local memory, and write each digit's entries to their place
    until no entry is left:                                 a sixteenth remains each time
        for each chunk of 16 entries, and each column:      one item
            combine each run of one bin into y, but pass the first run on, since it may have begun earlier

So no two items of a launch write one element, and the time is the same however skewed the indices are.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from ... import language as lang
from ...language import Divisor, Kernel, NdItem, Pointer
from ...language.storage import dense_array
from ...language.typed import as_index, cast, load_typed, store_typed
from ...layout import Tensor
from ...planning.plan import Plan, ceil_div
from ...scalars.formulas import Steps, parametrized
from ..blocks.combining import Combiner
from ..blocks.fused import POSITIONS, Fused, plan_fused
from ..blocks.scan import Scan, plan_scan
from .operands import Arrays, Scatter

POSITION_BITS = 31
_DIGIT_BITS, _GROUP = 5, 64
_DIGITS = 1 << _DIGIT_BITS
_SHARE = 32  # of a tile's entries, for each item
_TILE = _SHARE * _GROUP
_CHUNK = 16


class _Pass(NamedTuple):
    count: int  # type: ignore[assignment]
    tiles: int
    shift: int

    def entry(self, source: Pointer, at: int) -> Any:
        """Past the end, one that sorts last."""
        return lang.where(at < self.count, load_typed(source + lang.minimum(at, self.count - 1), 1), -1)

    def digit(self, entry: Any) -> Any:
        return as_index(cast((entry >> cast(self.shift, "int64")) & (_DIGITS - 1), lang.index_type()))


@lang.unrolled
def _count_digits(tile: int, me: int, source: Pointer, ends: Pointer, s: _Pass) -> None:
    counts = dense_array(lang.carve(lang.local_memory(4 * _DIGITS), 0, "int32"), (_DIGITS,))
    entries = [s.entry(source, tile * _TILE + i * _GROUP + me) for i in range(_SHARE)]
    lang.when(me < _DIGITS, lambda: counts.__setitem__(me, 0))
    lang.barrier()
    for entry in entries:
        lang.AtomicRef(counts, s.digit(entry)).fetch_add(1)
    lang.barrier()
    lang.when(me < _DIGITS, lambda: ends.__setitem__(me * s.tiles + tile, counts[me]))


@lang.kernel
def count_digits(item: NdItem, source: Pointer, ends: Pointer, s: _Pass) -> None:
    _count_digits(item.get_group().get_group_id(0), item.get_local_id(0), source, ends, s)


def _skewed(at: int) -> int:
    """With a gap after every 32 elements, so that items which take 32 each meet in no bank."""
    return at + (at >> 5)


@lang.unrolled
def _move_entries(tile: int, me: int, source: Pointer, target: Pointer, ends: Pointer, s: _Pass) -> None:
    """Each item counts the digits of its adjacent entries, and a scan of those counts keeps their order."""
    counts_at = 8 * _TILE
    totals_at = counts_at + 4 * _skewed(_DIGITS * _GROUP)
    memory = lang.local_memory(totals_at + 4 * _GROUP)
    ordered = lang.carve(memory, 0, "int64")
    counts, totals = (lang.carve(memory, start, "int32") for start in (counts_at, totals_at))
    entries = [s.entry(source, tile * _TILE + me * _SHARE + i) for i in range(_SHARE)]
    mine = [counts + _skewed(s.digit(entry) * _GROUP + me) for entry in entries]
    for digit in range(_DIGITS):
        counts[_skewed(digit * _GROUP + me)] = 0
    for counter in mine:
        counter[0] += 1
    lang.barrier()
    run = counts + _skewed(me * _DIGITS)
    sums = list(itertools.accumulate(run[i] for i in range(_DIGITS)))
    totals[me] = sums[-1]
    lang.barrier()
    before = sum(lang.where(me > other, totals[other], 0) for other in range(_GROUP - 1))
    for i, total in enumerate(sums):
        run[i] = before + total
    lang.barrier()
    # What to add to a place in the tile, for each digit: its entries end together in both.
    digit = me % _DIGITS
    totals[me] = ends[digit * s.tiles + tile] - counts[_skewed(digit * _GROUP + _GROUP - 1)]
    lang.barrier()
    for entry, counter in reversed([*zip(entries, mine, strict=True)]):
        counter[0] = at = counter[0] - 1
        store_typed(ordered + at, entry)
    lang.barrier()

    def write(turn: int) -> None:
        entry = load_typed(ordered + (turn * _GROUP + me), 1)
        lang.when(
            entry >= 0, lambda: store_typed(target + (totals[s.digit(entry)] + turn * _GROUP + me), entry)
        )

    lang.repeat(0, _SHARE, write)


@lang.kernel
def move_entries(item: NdItem, source: Pointer, target: Pointer, ends: Pointer, s: _Pass) -> None:
    _move_entries(item.get_group().get_group_id(0), item.get_local_id(0), source, target, ends, s)


def _plan_entries(plan: Plan, index: Tensor, bins: int) -> Tensor:
    """Sorted."""
    source, target = (plan.scratch(index.shape, "int64") for _ in range(2))
    steps = Steps()
    one, step = (steps.add("number", "int64", detail=n) for n in (1, 1 << POSITION_BITS))
    key = steps.add("mul", "int64", steps.add("add", "int64", steps.input(0, index.dtype), one), step)
    formula = steps.finish(steps.add("add", "int64", key, steps.input(1, "int64")))
    positions = Tensor(POSITIONS, "int64", index.shape, (1,))
    plan_fused(
        plan, "gpu" if plan.for_gpu else "cpu", Fused(*parametrized(formula), [index, positions], [source])
    )
    tiles = ceil_div(index.size, _TILE)
    ends = plan.scratch((1, _DIGITS * tiles, 1), "int32")
    for bit in range(0, bins.bit_length(), _DIGIT_BITS):
        sizes = _Pass(index.size, tiles, POSITION_BITS + bit)
        plan.launch_groups(count_digits, tiles, source, ends, sizes=sizes, size=_GROUP)
        with plan.passing_scratch():
            plan_scan("gpu", Scan(ends, ends, Combiner("add", "int32")), plan)
        plan.launch_groups(move_entries, tiles, source, target, ends, sizes=sizes, size=_GROUP)
        source, target = target, source
    return source


class _Chunks(NamedTuple):
    items: int
    grid: tuple[Divisor, ...]  # outer, chunks, columns


@functools.cache
def _runs_kernel(by: Combiner) -> Kernel:
    @lang.unrolled
    def run(me: int, a: Arrays, later: Arrays, s: _Chunks) -> None:
        outer, chunk, column = lang.unravel(me, s.grid)
        a, later = a.of_column(outer, column), later.of_column(outer, column)
        places = [chunk * _CHUNK + i for i in range(_CHUNK)]
        entries = [load_typed(a.index + lang.minimum(at, a.count - 1), 1) for at in places]
        stride = cast(a.value_strides[1], "int64")
        values = [by.load(a.values + as_index((e & (2**POSITION_BITS - 1)) * stride)) for e in entries]
        keys = [
            lang.where(at < a.count, e >> POSITION_BITS, -1) for at, e in zip(places, entries, strict=True)
        ]

        def update(key: Any, total: Any) -> None:
            by.update(a.y + as_index((key - 1) * cast(a.shape[2], "int64")), total)

        def pass_on() -> None:
            store_typed(later.values + (chunk - 1) * later.value_strides[1], head)
            entry = (keys[0] << POSITION_BITS) + cast(chunk - 1, "int64")
            lang.when((outer | column) == 0, lambda: store_typed(later.index + (chunk - 1), entry))

        head = total = values[0]
        for i, key in enumerate(keys):
            if i:
                total = lang.where(key == keys[i - 1], by.combine(total, values[i]), values[i])
                head = lang.where(key == keys[0], total, head)
            is_due = (key > 0) & ((key != keys[0]) | (chunk == 0)) & (i == _CHUNK - 1 or key != keys[i + 1])
            lang.when(is_due, functools.partial(update, key, total))
        lang.when(chunk > 0, pass_on)

    @lang.kernel
    def combine_runs(item: NdItem, a: Arrays, later: Arrays, s: _Chunks) -> None:
        if item.get_global_id(0) < s.items:
            run(item.get_global_id(0), a, later, s)

    return combine_runs


def _plan_runs(plan: Plan, problem: Scatter) -> None:
    """Its index holds sorted entries."""
    y, _, values, by, _ = problem
    outer, count, inner = values.shape
    grid = outer, ceil_div(count, _CHUNK), inner
    left = grid[1] - 1
    later = Scatter(y, plan.scratch([left], "int64"), plan.scratch((outer, left, inner), by.dtype), by)
    sizes = _Chunks(math.prod(grid), tuple(map(lang.divisor, grid)))
    groups = ceil_div(sizes.items, _GROUP)
    plan.launch_groups(_runs_kernel(by), groups, problem.arrays(), later.arrays(), sizes=sizes, size=_GROUP)
    if left:
        _plan_runs(plan, later)


def plan_sorted(plan: Plan, problem: Scatter) -> None:
    _plan_runs(plan, problem._replace(index=_plan_entries(plan, problem.index, problem.y.shape[1])))


def plan_merging(plan: Plan, y: Tensor, tables: Tensor, by: Combiner) -> None:
    """Combines (outer, pieces, cells) into y, as rows that all go to one bin."""
    outer, pieces, cells = tables.shape
    entries = plan.table(np.arange(pieces) + (1 << POSITION_BITS))
    _plan_runs(plan, Scatter(y.reshaped((outer, 1, cells)), entries, tables, by))

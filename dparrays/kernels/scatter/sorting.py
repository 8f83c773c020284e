"""A GPU's scatter of any floats into any number of bins: a radix sort, and then sums over runs.

An entry is an int64 with its bin, plus one, above its position.

    for every five bits of the bins:                        a stable sort: 24 bytes move for each entry
        count the digits in each item's 64 entries, scan the counts, and move each entry to its place
    until no entry is left:                                 a sixteenth remains each time
        for each chunk of 16 entries, and each column:      one item
            combine each run of one bin into y, but pass the first run on, since it may have begun earlier

So no two items of a launch write one element, and the time is the same however skewed the indices are.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ... import language as lang
from ...language import Divisor, Kernel, NdItem, Pointer
from ...language.typed import as_index, cast, load_typed, shifted_right, store_typed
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
_SHARE, _AHEAD = 64, 8  # entries of an item, and those that it loads at once
_CHUNK = 16


class _Pass(NamedTuple):
    count: int  # type: ignore[assignment]
    items: int
    shift: int


@functools.cache
def _digit_kernel(moves: bool) -> Kernel:
    """Counts each item's digits, or else moves its entries, backwards from the `ends` of their places."""

    @lang.unrolled
    def run(me: int, source: Pointer, target: Pointer, ends: Pointer, s: _Pass) -> None:
        mine = lang.carve(lang.local_memory(4 * _DIGITS * _GROUP), 0, "int32") + me % _GROUP

        def start(digit: int) -> None:
            mine[digit * _GROUP] = ends[digit * s.items + me] if moves else 0

        def place(entry: Any) -> None:
            digit = shifted_right(entry, cast(s.shift, "int64")) & (_DIGITS - 1)
            counter = mine + as_index(digit * _GROUP)
            counter[0] = at = counter[0] + (-1 if moves else 1)
            if moves:
                store_typed(target + at, entry)

        def take(batch: int) -> None:
            places = [(me + 1) * _SHARE - 1 - batch * _AHEAD - i for i in range(_AHEAD)]
            entries = [load_typed(source + lang.minimum(at, s.count - 1), 1) for at in places]
            for at, entry in zip(places, entries, strict=True):
                lang.when(at < s.count, functools.partial(place, entry))

        def report(digit: int) -> None:
            ends[digit * s.items + me] = mine[digit * _GROUP]

        lang.repeat(0, _DIGITS, start)
        lang.repeat(0, _SHARE // _AHEAD, take)
        if not moves:
            lang.repeat(0, _DIGITS, report)

    @lang.kernel
    def sort_digits(item: NdItem, source: Pointer, target: Pointer, ends: Pointer, s: _Pass) -> None:
        run(item.get_global_id(0), source, target, ends, s)

    return sort_digits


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
    groups = ceil_div(index.size, _SHARE * _GROUP)
    ends = plan.scratch((1, _DIGITS * groups * _GROUP, 1), "int32")
    for bit in range(0, bins.bit_length(), _DIGIT_BITS):
        sizes = _Pass(index.size, groups * _GROUP, POSITION_BITS + bit)
        plan.launch_groups(_digit_kernel(False), groups, source, target, ends, sizes=sizes, size=_GROUP)
        with plan.passing_scratch():
            plan_scan("gpu", Scan(ends, ends, Combiner("add", "int32")), plan)
        plan.launch_groups(_digit_kernel(True), groups, source, target, ends, sizes=sizes, size=_GROUP)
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

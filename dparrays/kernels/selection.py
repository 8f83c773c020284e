"""The first or last few positions of a stable sort along the middle axis of (outer, length, inner).

    for each line, or on a GPU for every n-th element of it:        a task or an item
        for each element that beats the worst of the best k so far:
            insert it into their sorted list
    on a GPU, repeat that on the lists, until each line has one

x is read once. Of n random elements about k ln(n / k) are inserted, and at worst all are. NaN sorts last.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .. import language as lang
from ..language import Array, Divisor, Kernel, NdItem
from ..layout import Tensor
from ..planning.plan import Plan, ceil_div
from ..planning.selector import by_family
from .blocks.work import claiming, streaming_tasks

MOST_SELECTED = 64
_SLOTS = MOST_SELECTED + 1  # the last takes what drops out
_ENOUGH_ITEMS, _GROUP = 1 << 18, 64


@dataclass(frozen=True)
class Selection:
    x: Tensor
    y: Tensor  # (outer, k, inner), from the sort's end inwards
    last: bool


class _Sizes(NamedTuple):
    tasks: int
    grid: tuple[Divisor, ...]  # outer, lists, inner
    length: int
    k: int


@lang.device_func
def _sorts_before(a: float, i: int, b: float, j: int) -> bool:
    if a < b or (b != b and a == a):
        return True
    return i < j and (a == b or (a != a and b != b))


def _selector(last: bool, of_lists: bool) -> Callable[..., None]:
    @lang.device_func
    def beats(a: float, i: int, b: float, j: int) -> bool:
        return _sorts_before(b, j, a, i) if last else _sorts_before(a, i, b, j)

    @lang.device_func
    def select(task: int, _worker: int, x: Array, lists: Array, y: Array, s: _Sizes) -> None:
        outer, mine, column = lang.unravel(task, s.grid)
        step, filled, worst = s.grid[1].value, 0, x[outer, 0, column]
        values = lang.PrivateArray(_SLOTS, x.dtype)
        places = lang.PrivateArray(_SLOTS, "int64")
        for j in range(mine, s.length, step):
            at = lists[outer, j, column] if of_lists else j
            value = x[outer, at, column]
            if filled == s.k and (value < worst if last else value > worst):
                continue
            slot = filled
            while slot > 0 and beats(value, at, values[slot - 1], places[slot - 1]):
                values[slot], places[slot] = values[slot - 1], places[slot - 1]
                slot -= 1
            values[slot], places[slot] = value, at
            filled = min(filled + 1, s.k)
            worst = values[filled - 1]
        for slot in range(s.k):  # each list's best come first, so that the next round inserts few
            y[outer, slot * step + mine, column] = places[slot]

    return select


@functools.cache
def _cpu_kernel(last: bool) -> Kernel:
    return claiming("select", _selector(last, of_lists=False))


@functools.cache
def _item_kernel(last: bool, of_lists: bool) -> Kernel:
    select_one = _selector(last, of_lists)

    @lang.kernel
    def select(item: NdItem, x: Array, lists: Array, y: Array, s: _Sizes) -> None:
        if item.get_global_id(0) < s.tasks:
            select_one(item.get_global_id(0), 0, x, lists, y, s)

    return select


def _plan(family: str, problem: Selection, plan: Plan) -> None:
    x, y = problem.x, problem.y
    (outer, length, inner), k, source = x.shape, y.shape[1], y
    while y.size:
        wanted = ceil_div(_ENOUGH_ITEMS, outer * inner) if family == "gpu" else 1
        grid = outer, max(min(length // (8 * max(k, 16)), wanted), 1), inner
        target = y if grid[1] == 1 else plan.scratch((outer, k * grid[1], inner), "int64")
        arrays = x.array(), source.array(), target.array()
        sizes = _Sizes(math.prod(grid), tuple(map(lang.divisor, grid)), length, k)
        if family == "cpu":
            tasks = streaming_tasks(plan, sizes.tasks, x.size)
            plan.launch_workers(_cpu_kernel(problem.last), tasks, tasks, sizes=(*arrays, sizes))
        else:
            kernel = _item_kernel(problem.last, of_lists=source is not y)
            plan.launch_groups(kernel, ceil_div(sizes.tasks, _GROUP), *arrays, sizes=sizes, size=_GROUP)
        if target is y:
            return
        source, length = target, target.shape[1]


IMPLEMENTATIONS = by_family(_plan, cpu="cpu_lists", gpu="gpu_lists")

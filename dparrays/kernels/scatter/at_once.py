"""A GPU's scatters with one item for each value, where the order of the items changes nothing.

That is so if no index repeats, and for integer atomics. For an assignment, the last position that names a
bin wins: each notes itself in the bin's int32, an atomic maximum settles disputes, and the winners write.
Only the bins that are named are touched.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Divisor, Kernel, NdItem, Pointer
from ...language.storage import dense_array
from ...language.typed import as_index, cast
from ...layout import Tensor
from ...planning.plan import Plan, ceil_div
from ..blocks.combining import Combiner
from .operands import Arrays, Scatter, bin_at

ATOMICS = {"add": "add", "maximum": "max", "minimum": "min"} | {
    f"bitwise_{n}": n for n in ("and", "or", "xor")
}


class _Element(NamedTuple):
    position: int
    target: Pointer
    source: Pointer
    winner: Pointer


def _atomically(operation: str, target: Pointer, value: Any) -> None:
    getattr(lang.AtomicRef(dense_array(target, (1,)), 0), f"fetch_{operation}")(value)


def update(by: Combiner, e: _Element) -> None:
    by.update(e.target, by.load(e.source))


def update_atomically(by: Combiner, e: _Element) -> None:
    _atomically(ATOMICS[by.primitive], e.target, as_index(cast(by.load(e.source), "int64")))


def _claim(_by: Combiner, e: _Element) -> None:
    e.winner[0] = e.position


def _dispute(_by: Combiner, e: _Element) -> None:
    lang.when(e.winner[0] < e.position, lambda: _atomically("max", e.winner, e.position))


def _update_if_last(by: Combiner, e: _Element) -> None:
    lang.when(e.winner[0] == e.position, lambda: update(by, e))


class _Sizes(NamedTuple):
    items: int
    shape: tuple[Divisor, ...]  # of the values


@functools.cache
def _kernel(by: Combiner, action: Callable[[Combiner, _Element], None]) -> Kernel:
    @lang.unrolled
    def run(me: int, a: Arrays, winners: Pointer, s: _Sizes) -> None:
        outer, i, column = lang.unravel(me, s.shape)
        a, at = a.of_column(outer, column), bin_at(a, i)
        element = _Element(i, a.y + at * a.shape[2], a.values + i * a.value_strides[1], winners + at)
        lang.when(at >= 0, lambda: action(by, element))

    @lang.kernel
    def scatter_at_once(item: NdItem, a: Arrays, winners: Pointer, s: _Sizes) -> None:
        if item.get_global_id(0) < s.items:
            run(item.get_global_id(0), a, winners, s)

    return scatter_at_once


def plan_each(
    plan: Plan, problem: Scatter, action: Callable[..., None], winners: Tensor | None = None
) -> None:
    shape, winners = problem.values.shape, winners or plan.scratch([1], "int32")
    sizes, kernel = (
        _Sizes(math.prod(shape), tuple(map(lang.divisor, shape))),
        _kernel(problem.combiner, action),
    )
    plan.launch_groups(kernel, ceil_div(sizes.items, plan.group_size), problem.arrays(), winners, sizes=sizes)


def plan_assignment(plan: Plan, problem: Scatter) -> None:
    winners, index = plan.scratch([problem.y.shape[1]], "int32"), problem.index
    positions = Scatter(winners.pick([None, 0, None]), index, index.pick([None, 0, None]), Combiner("", ""))
    plan_each(plan, positions, _claim, winners)
    plan_each(plan, positions, _dispute, winners)
    plan_each(plan, problem, _update_if_last, winners)

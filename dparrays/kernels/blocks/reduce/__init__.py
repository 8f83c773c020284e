"""Reductions. Each combines its values in a fixed order, so results repeat.

This file has the `Reduction`, and combines states within a work item, across lanes, and across items.

    sums, moments  compensated and overflow-safe sums, means and variances
    row, rows      programs that reduce and write the rows of some arrays, and their launch
    axes           reductions over any axes, made of those
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .... import language as lang
from ....language import Pointer, Vec
from ..loops import Values as Values
from ..loops import fold


class Reduction(NamedTuple):
    """A state of a few reals, lane by lane."""

    identity: tuple[float, ...]
    combine: Callable[[Values, Values], Values]  # two states; it is associative and commutative
    include: Callable[[Values, Values], Values]  # a state, and what an element brings
    quick: Reduction | None = None  # a cheaper one, which will do wherever it stays finite
    widen: Callable[[Values], Values] = tuple  # of such a one: makes a state of the full reduction


def each(function: Callable[[Vec, Vec], Vec], *identity: float) -> Reduction:
    """The same function for every field, of states and of elements alike."""

    def combine(first: Values, second: Values) -> Values:
        return tuple(map(function, first, second))

    return Reduction(identity, combine, combine)


@lang.unrolled
def start(reduction: Reduction, lanes: int = 1) -> Values:
    return tuple(lang.splat(value, lanes) for value in reduction.identity)


def combined(reduction: Reduction, count: int, entry: Callable[[int], Values], levels: int = 5) -> Values:
    """Of `count` states, by one work item."""
    combine = reduction.combine
    return fold(0, count, start(reduction), lambda state, i: combine(state, entry(i)), combine, levels)


@lang.unrolled
def include_if(wanted: Any, reduction: Reduction, state: Values, results: Values) -> Values:
    return tuple(
        lang.where(wanted, *pair) for pair in zip(reduction.include(state, results), state, strict=True)
    )


@lang.unrolled
def across_lanes(reduction: Reduction, state: Values) -> Values:
    while half := state[0].lanes // 2:
        low, high = (
            tuple(lang.shuffle(v, v, range(first, first + half)) for v in state) for first in (0, half)
        )
        state = reduction.combine(low, high)
    return state


@lang.unrolled
def load_values(first: Pointer, pitch: int, count: int, lanes: int = 1) -> Values:
    """`count` vectors that lie `pitch` elements apart."""
    return tuple(lang.load(first + i * pitch, lanes) for i in range(count))


@lang.unrolled
def store_values(first: Pointer, pitch: int, values: Values) -> None:
    for i, value in enumerate(values):
        lang.store(first + i * pitch, value)


@lang.unrolled
def combine_stored(reduction: Reduction, state: Values, first: Pointer, pitch: int) -> Values:
    return reduction.combine(load_values(first, pitch, len(state), state[0].lanes), state)


def shared_reals(reals: int, group_size: int) -> int:
    """How many `across_items` needs: a state of so many reals for each sub-group, of at least 16 items."""
    return reals * group_size // 16


@lang.unrolled
def across_items(reduction: Reduction, state: Values, item: int, width: int, shared: Pointer) -> Values:
    """Every item gets the states of its aligned run of `width` items, a power of two, combined.

    Shuffles do it within a sub-group, and again over the sub-groups' results. The whole work-group must call,
    and `width` is at most the square of a sub-group's size.
    """
    size, fields, lanes = lang.sub_group_size(), len(state), state[0].lanes

    def butterfly(state: Values, width: int) -> Values:
        for distance in (1 << bit for bit in range(size.bit_length() - 1)):
            combined = reduction.combine(
                state, lang.sub_group_shuffle(state, lang.sub_group_rank() ^ distance)
            )
            state = tuple(lang.where(distance < width, *pair) for pair in zip(combined, state, strict=True))
        return state

    def across_sub_groups() -> Values:
        lang.when(
            lang.sub_group_rank() == 0,
            lambda: store_values(shared + item // size * fields * lanes, lanes, within),
        )
        lang.barrier()
        source = (item & -width) // size + (lang.sub_group_rank() & (width // size - 1))
        return butterfly(load_values(shared + source * fields * lanes, lanes, fields, lanes), width // size)

    within = butterfly(state, width)
    return lang.branch(width > size, across_sub_groups, lambda: within)

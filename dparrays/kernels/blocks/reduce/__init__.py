"""Reductions. Each combines its values in a fixed order, so results repeat.

This file has the `Reduction`, and combines states within a work item, across lanes, and across items.

    sums, moments  compensated and overflow-safe sums, means and variances
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .... import language as lang
from ....dtypes import itemsize
from ....language import Pointer, Vec
from ....language.typed import cast, load_typed, store_typed
from ..loops import Values as Values
from ..loops import fold

_WORD_BYTES, _LEAST_SUB_GROUP = 8, 16  # the widest field of a state; items, as on SYCL devices


class Reduction(NamedTuple):
    """A state of a few reals, lane by lane."""

    identity: tuple[float, ...]
    combine: Callable[[Values, Values], Values]  # two states; it is associative and commutative
    include: Callable[[Values, Values], Values]  # a state, and what an element brings
    quick: Reduction | None = None  # a cheaper one, which will do wherever it stays finite
    widen: Callable[[Values], Values] = tuple  # of such a one: makes a state of the full reduction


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
def across_lanes(reduction: Any, state: Values) -> Values:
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


def shared_bytes_for(fields: int, group_size: int) -> int:
    """The local memory that `across_items` needs: a state for each sub-group."""
    return fields * group_size // _LEAST_SUB_GROUP * _WORD_BYTES


@lang.unrolled
def across_items(reduction: Any, state: Values, item: int, width: int, shared: Pointer | None) -> Values:
    """Every item gets the states of its aligned run of `width` items, a power of two, combined.

    Shuffles do it within a sub-group, and again over the sub-groups' results. The whole work-group must call.
    `width` is at most the square of a sub-group's size. Without `shared` memory it is at most that size, and
    only then may the state have several lanes.
    """
    size, rank, kinds = lang.sub_group_size(), lang.sub_group_rank(), [v.kind for v in state]

    def typed(words: Sequence[Vec]) -> Values:
        return tuple(map(cast, words, kinds))

    def exchange(state: Values, distance: int) -> Values:
        words = tuple(v if v.kind == "real" else cast(v, "int64") for v in state)
        return reduction.combine(state, typed(lang.sub_group_shuffle(words, rank ^ distance)))  # type: ignore[no-any-return]

    def butterfly(state: Values, width: int) -> Values:
        for distance in (1 << bit for bit in range(size.bit_length() - 1)):
            grown = functools.partial(exchange, state, distance)
            if size > _LEAST_SUB_GROUP:
                state = lang.branch(distance < width, grown, functools.partial(tuple, state))
            else:  # not on NVIDIA: PoCL never ends with so many shuffles under conditions
                state = tuple(
                    lang.where(distance < width, *pair) for pair in zip(grown(), state, strict=True)
                )
        return state

    def slots(sub_group: int) -> list[Pointer]:
        assert shared
        starts = (shared if kind == "real" else lang.carve(shared, 0, "int64") for kind in kinds)
        return [
            p + (sub_group * len(kinds) + i) * (_WORD_BYTES // itemsize(p.dtype))
            for i, p in enumerate(starts)
        ]

    def publish() -> None:
        for slot, value in zip(slots(item // size), within, strict=True):
            store_typed(slot, value)

    def across_sub_groups() -> Values:
        lang.when(rank == 0, publish)
        lang.barrier()
        source = (item & -width) // size + (rank & (width // size - 1))
        return butterfly(typed([load_typed(slot, 1) for slot in slots(source)]), width // size)

    within = butterfly(state, width)
    return lang.branch(shared is not None and width > size, across_sub_groups, lambda: within)

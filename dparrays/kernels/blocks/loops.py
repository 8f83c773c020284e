"""Run-time loops that carry a tuple of vectors, for unrolled functions."""

from __future__ import annotations

from collections.abc import Callable

from ... import language as lang
from ...language import Pointer, Vec
from ...language.typed import cast, load_typed, store_typed

Values = tuple[Vec, ...]
RUN = 32  # additions in a row, before a sum starts afresh


def iterate(start: int, stop: int, state: Values, step: Callable[[Values, int], Values]) -> Values:
    """`state = step(state, i)` for each i of the range. The compiler keeps the state in registers."""
    types = [{"real": None, "mask": "bool"}.get(value.kind, value.kind) for value in state]
    slots = [(lang.private_array(v.lanes, dtype), v.lanes) for v, dtype in zip(state, types, strict=True)]

    def save(values: Values) -> None:
        for (slot, lanes), value in zip(slots, values, strict=True):
            store_typed(slot, cast(value, slot.dtype, lanes))

    def restore() -> Values:
        return tuple(load_typed(slot, lanes) for slot, lanes in slots)

    save(state)
    lang.repeat(start, stop, lambda index: save(step(restore(), index)))
    return restore()


def over_vectors(length: int, lanes: int, step: Callable[[int, int | None], None]) -> None:
    """`step(start, None)` for each whole vector, and then `step(start, count)` for a partial one."""
    whole = length // lanes
    lang.repeat(0, whole, lambda vector: step(vector * lanes, None))
    lang.when(whole * lanes < length, lambda: step(whole * lanes, length - whole * lanes))


@lang.unrolled
def store_zeros(target: Pointer, count: int, lanes: int) -> None:
    over_vectors(count, lanes, lambda at, left: lang.store(target + at, lang.splat(0.0, lanes), left))


def fold(
    start: int,
    stop: int,
    empty: Values,
    step: Callable[[Values, int], Values],
    combine: Callable[[Values, Values], Values],
    levels: int = 5,
) -> Values:
    """`iterate` in runs, runs of runs and so on, so that rounding errors grow with the logarithm."""
    if levels == 1:
        return iterate(start, stop, empty, step)
    span = RUN ** (levels - 1)

    def include_run(state: Values, run: int) -> Values:
        first = start + run * span
        return combine(state, fold(first, lang.minimum(first + span, stop), empty, step, combine, levels - 1))

    return iterate(0, lang.blocks_in(stop - start, span), empty, include_run)

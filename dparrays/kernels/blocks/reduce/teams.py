"""Reductions within a work-group, over teams of any size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ....lang import Pointer, Vec, barrier, device_func, load, store, unrolled


class Seat(NamedTuple):
    """An item's place in its team, whose members sit `spacing` items apart."""

    item: int
    rank: int
    size: int
    spacing: int


@unrolled
def add_up(a: Sequence[Vec], b: Sequence[Vec]) -> tuple[Vec, ...]:
    return tuple(first + second for first, second in zip(a, b, strict=True))


def team_reducer(group_size: int, combine: Callable[[Any, Any], Any]) -> Callable[[Any, Pointer, Seat], Any]:
    """`reduce(values, shared, seat)` gives rank 0 its team's values, combined pairwise in a fixed order.

    Every item of the work-group must call it, with the same team size. `shared` holds all their values.
    """

    @unrolled
    def publish(shared: Pointer, item: int, values: Sequence[Vec]) -> None:
        for i, value in enumerate(values):
            store(shared + (i * group_size + item) * value.lanes, value)

    @unrolled
    def collect(shared: Pointer, item: int, like: Sequence[Vec]) -> tuple[Vec, ...]:
        return tuple(load(shared + (i * group_size + item) * v.lanes, v.lanes) for i, v in enumerate(like))

    @device_func
    def reduce(values: Any, shared: Pointer, seat: Seat) -> Any:
        left = seat.size
        while left > 1:
            half = (left + 1) >> 1
            if half <= seat.rank < left:
                publish(shared, seat.item, values)
            barrier()
            if seat.rank + half < left:
                values = combine(values, collect(shared, seat.item + half * seat.spacing, values))
            left = half
        return values

    return reduce

"""Lays buffers out in one block of memory, where those that are never alive together share bytes."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Mapping, Sequence

from ..planning.plan import ALIGNMENT, round_up


def plan_arena(steps: Sequence[Collection[str]], sizes: Mapping[str, int]) -> tuple[dict[str, int], int]:
    """The offset of each buffer in `sizes` that a step uses, and the arena's size.

    A buffer takes the lowest gap that fits, which is the likeliest to be in a cache still.
    """
    last_use = {name: at for at, names in enumerate(steps) for name in names}
    offsets: dict[str, int] = {}
    alive: list[tuple[int, int, str]] = []  # start, stop and name, in order
    total = 0
    for at, names in enumerate(steps):
        new = (name for name in names if name in sizes and name not in offsets)
        for name in sorted(new, key=lambda name: (-last_use[name], -sizes[name], name)):
            size, start = round_up(sizes[name], ALIGNMENT), 0
            for taken, stop, _ in alive:
                if start + size <= taken:
                    break
                start = max(start, stop)
            offsets[name], total = start, max(total, start + size)
            bisect.insort(alive, (start, start + size, name))
        alive = [block for block in alive if last_use[block[2]] > at]
    return offsets, total

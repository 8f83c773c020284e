"""Lays buffers out in blocks of memory, where those that are never alive together share bytes."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from ..planning.plan import ALIGNMENT, round_up


class Arena(NamedTuple):
    homes: dict[Hashable, tuple[int, int]]  # of each buffer: a block, and an offset in it
    sizes: dict[int, int]  # of the blocks


def plan_arena(
    steps: Sequence[Collection[Hashable]], sizes: Mapping[Hashable, int], largest: int = sys.maxsize
) -> Arena:
    """For the buffers in `sizes` that the steps use. Neither they nor a block may have over `largest` bytes.

    A buffer takes the lowest gap that fits, which is the likeliest to be in a cache still.
    """
    last_use = {name: at for at, names in enumerate(steps) for name in names}
    arena, largest = Arena({}, {}), largest - largest % ALIGNMENT
    alive: list[tuple[int, int, int]] = []  # start, stop and last use, as if the blocks lay end to end

    def within_a_block(start: int, size: int) -> int:
        return start if start % largest + size <= largest else round_up(start, largest)

    for at, names in enumerate(steps):
        new = [name for name in dict.fromkeys(names) if name in sizes and name not in arena.homes]
        for name in sorted(new, key=lambda name: (-last_use[name], -sizes[name])):
            size, start = round_up(sizes[name], ALIGNMENT), 0
            if size > largest:
                raise MemoryError(
                    f"the device has no room for {size:,} bytes in one piece, but for {largest:,}"
                )
            for taken, stop, _ in alive:
                if start + size <= taken:
                    break
                start = within_a_block(max(start, stop), size)
            block, offset = arena.homes[name] = divmod(start, largest)
            arena.sizes[block] = max(arena.sizes.get(block, 0), offset + size)
            bisect.insort(alive, (start, start + size, last_use[name]))
        alive = [buffer for buffer in alive if buffer[2] > at]
    return arena

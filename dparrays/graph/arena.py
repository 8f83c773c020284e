"""Lays buffers out in blocks of memory, where those that are never alive together share bytes."""

from __future__ import annotations

import bisect
import itertools
import sys
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..planning.plan import ALIGNMENT, round_up

Steps = Sequence[Collection[Hashable]]  # the buffers that each uses
Sizes = Mapping[Hashable, int]


class Arena(NamedTuple):
    homes: dict[Hashable, tuple[int, int]]  # of each buffer: a block, and an offset in it
    sizes: dict[int, int]  # of the blocks

    def place(
        self, name: Hashable, size: int, taken: Iterable[Sequence[int]], largest: int
    ) -> tuple[int, int]:
        """In the lowest gap between the sorted spans that are `taken`, as if the blocks lay end to end."""
        size, start, largest = round_up(size, ALIGNMENT), 0, largest - largest % ALIGNMENT
        if size > largest:
            raise MemoryError(f"the device has no room for {size:,} bytes in one piece, but for {largest:,}")
        for span in taken:
            if start + size <= span[0]:
                break
            start = max(start, span[1])
            start = start if start % largest + size <= largest else round_up(start, largest)
        block, offset = self.homes[name] = divmod(start, largest)
        self.sizes[block] = max(self.sizes.get(block, 0), offset + size)
        return start, start + size


def _last_uses(steps: Steps) -> dict[Hashable, int]:
    return {name: at for at, names in enumerate(steps) for name in names}


def _first_uses(steps: Steps) -> dict[Hashable, int]:
    return {name: len(steps) - 1 - at for name, at in _last_uses(steps[::-1]).items()}


def plan_arena(steps: Steps, sizes: Sizes, largest: int = sys.maxsize) -> Arena:
    """For the buffers in `sizes` that the steps use. Neither they nor a block may have over `largest` bytes.

    They are placed as they come, so the lowest gap is the likeliest to be in a cache still.
    """
    arena, last = Arena({}, {}), _last_uses(steps)
    alive: list[tuple[int, int, int]] = []  # start, stop and last use
    for at, names in enumerate(steps):
        new = [name for name in dict.fromkeys(names) if name in sizes and name not in arena.homes]
        for name in sorted(new, key=lambda name: (-last[name], -sizes[name])):
            bisect.insort(alive, (*arena.place(name, sizes[name], alive, largest), last[name]))
        alive = [buffer for buffer in alive if buffer[2] > at]
    return arena


def plan_tight_arena(steps: Steps, sizes: Sizes, largest: int = sys.maxsize) -> Arena:
    """The same with the largest buffers placed first, if that leaves fewer gaps."""
    arena, first, last = Arena({}, {}), _first_uses(steps), _last_uses(steps)
    names = sorted(filter(sizes.__contains__, last), key=lambda name: -sizes[name])
    births, deaths = (np.array([uses[name] for name in names]) for uses in (first, last))
    spans = np.zeros((len(names), 2), np.int64)
    for at, name in enumerate(names):
        taken = spans[:at][(births[:at] <= last[name]) & (deaths[:at] >= first[name])]
        spans[at] = arena.place(name, sizes[name], sorted(taken.tolist()), largest)
    return min(plan_arena(steps, sizes, largest), arena, key=lambda arena: sum(arena.sizes.values()))


def find_lodgers(steps: Steps, sizes: Sizes, hosts: Sizes) -> dict[Hashable, Hashable]:
    """Buffers that can lie in one of the `hosts` before it is first used, with their hosts.

    Each host takes the largest that fits, of those that are alive when the most bytes are.
    """
    first, changes = _first_uses(steps), np.zeros(len(steps) + 1)
    last = {name: at for name, at in _last_uses(steps).items() if name in sizes}
    for name, at in last.items():
        changes[[first[name], at + 1]] += sizes[name], -sizes[name]
    peak, lodgers = changes.cumsum().argmax(), dict[Hashable, Hashable]()
    alive = [name for name, at in last.items() if first[name] <= peak <= at]
    alive.sort(key=lambda name: (-sizes[name], first[name] - last[name]))
    for host, room in hosts.items():
        moves_in = first.get(host, 0)
        fitting = (x for x in alive if x not in lodgers and sizes[x] <= room and last[x] < moves_in)
        lodgers |= dict.fromkeys(itertools.islice(fitting, 1), host)
    return lodgers

"""Launches bound to a device, with the memory that each run needs: an eager call's, a graph's or a user's.

A run has a list of addresses, and beside it the arrays that lie at them. A launch's pointer is one of those
slots plus an offset. The caller's arrays take the first slots, and the executable's own count from the end.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..backends.place import Memory, Place, Runner
from ..layout import Shape, Tensor
from ..planning.plan import ALIGNMENT, round_up

NewArray = Callable[[Shape, Shape, str], Memory]
Stage = Callable[[list[int], list[Any]], None]  # takes a run's addresses and arrays

ABSOLUTE = "absolute"  # the slot that holds zero, for memory that never moves


class Slots(dict[object, int]):
    """Gives each name a slot when it is first asked for. Names that were given none count from the end."""

    own = 0

    def __missing__(self, name: object) -> int:
        self.own += 1
        self[name] = -self.own
        return -self.own


def launching(runner: Runner) -> Stage:
    return lambda addresses, _arrays: runner(addresses)


class Executable:
    def __init__(self, place: Place, new_array: NewArray, slots: Slots) -> None:
        self.place, self.new_array, self.slots = place, new_array, slots
        self.stages: list[Stage] = []
        self._results: list[tuple[int, Shape, Shape, str]] = []
        self._blocks: list[tuple[int, int]] = []  # a slot and its bytes
        self._pieces: list[tuple[int, int]] = []  # or its offset in one small block
        self._counters = 0, 0

    def add_result(self, name: object, layout: Tensor) -> None:
        """Each run makes this array anew."""
        self._results.append((self.slots[name], layout.shape, layout.strides, layout.dtype))

    def reserve(
        self, sizes: Sequence[tuple[object, int]], counters: tuple[object, int], lent: bool = False
    ) -> None:
        """Memory for each run, by name: any contents, and zeroed counters. Others see it if `lent`."""
        self._counters = self.slots[counters[0]], counters[1]
        self._blocks = [(self.slots[name], size) for name, size in (*sizes, counters) if size]
        starts = [0]
        for _, size in self._blocks:
            starts.append(starts[-1] + round_up(size, ALIGNMENT))
        if starts[-1] <= self.place.small_bytes and not lent:
            self._pieces, self._blocks = (
                [(slot, at) for (slot, _), at in zip(self._blocks, starts, strict=False)],
                [],
            )

    def allocate(self, size: int) -> Memory:
        return self.place.allocate(size)

    def execute(self, arrays: Sequence[Any], given: Sequence[int]) -> list[Any]:
        """The array in each slot, after a run on the caller's. Every step here shows in a short call."""
        blank = [0] * self.slots.own
        addresses, held = [*given, *blank], [*arrays, *blank]
        for slot, shape, strides, dtype in self._results:
            held[slot], addresses[slot] = self.new_array(shape, strides, dtype)
        for slot, size in self._blocks:
            held[slot], addresses[slot] = self.allocate(size)
        if self._pieces:
            block, idle = self.place.borrow_small()
            for slot, start in self._pieces:
                addresses[slot] = block[1] + start
        slot, size = self._counters
        if size:
            self.place.clear((held[slot], addresses[slot]), size)
        for stage in self.stages:
            stage(addresses, held)
        if self._pieces:
            idle.append(block)
        return held

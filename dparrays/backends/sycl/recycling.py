"""Small results, handed out again once they are dead. Making one anew takes a third of a short call."""

from __future__ import annotations

from collections.abc import Hashable
from sys import getrefcount
from typing import Any

LARGEST_BYTES, LIMIT_BYTES, LIMIT_RESULTS = 8 << 20, 32 << 20, 128
_ALIKE = 4  # results of one kind: a loop still holds the last call's, and a call may make two


class _Result:
    def __init__(self, array: Any, address: int) -> None:
        self.array, self.address, self.memory = array, address, array.usm_data
        template, self.shape, self.strides = self.memory.lease.block.template, array.shape, array.strides
        self.keeper, self.references = template.keeper, template.references + 2  # its own, and `memory`'s


class Recycler:
    """Takes no lock: a thread holds a result before it counts who does, so two never take the same."""

    def __init__(self) -> None:
        self._results: dict[Hashable, tuple[_Result, ...]] = {}
        self._bytes = self._count = 0  # of all that were noted since the last clearing

    def take(self, kind: Hashable) -> tuple[Any, int] | None:
        """A `usm_ndarray` that nobody else has, and its address.

        Views hold its memory, dpnp's queued work the array, and copies of the memory object their keeper.
        """
        for result in self._results.get(kind, ()):
            array = result.array
            if (
                getrefcount(result.array) == 3  # the result's, this thread's and the question's
                and getrefcount(result.memory) == 3  # the result's, the array's and the question's
                and getrefcount(result.keeper) <= result.references
                and array.shape == result.shape
                and array.strides == result.strides
                and array.flags.writable
            ):
                return array, result.address
        return None

    def clear(self) -> None:
        self._results, self._bytes, self._count = {}, 0, 0

    def note(self, kind: Hashable, array: Any, address: int) -> None:
        """`array` is new, and lies in leased memory."""
        if (size := array.nbytes) > LARGEST_BYTES:
            return
        if self._bytes + size > LIMIT_BYTES or self._count >= LIMIT_RESULTS:
            self.clear()
        self._bytes, self._count = self._bytes + size, self._count + 1
        self._results[kind] = *self._results.get(kind, ())[1 - _ALIKE :], _Result(array, address)

"""Small results, handed out again once they are dead. Making one anew takes a third of a short call."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from sys import getrefcount
from typing import Any

LARGEST_BYTES, LIMIT_BYTES, LIMIT_RESULTS = 8 << 20, 32 << 20, 128
_ALIKE = 4  # results of one kind: a loop still holds the last call's, and a call may make two


class _Result:
    def __init__(self, array: Any, address: int) -> None:
        self.array, self.address, self.memory = array, address, array.usm_data
        self.template, self.layout = self.memory.lease.block.template, (array.shape, array.strides)

    def is_as_new(self) -> bool:
        """Views hold the memory, and dpnp's queued work the array. Each count includes the one asking."""
        return (
            getrefcount(self.array) == 2
            and getrefcount(self.memory) == 3  # the array's too
            and not self.template.has_copies(beyond=1)
            and (self.array.shape, self.array.strides) == self.layout
            and self.array.flags.writable
        )


class Recycler:
    """Takes no lock: a result is out of its queue while a thread looks at it."""

    def __init__(self) -> None:
        self._results: dict[Hashable, deque[_Result]] = {}
        self._bytes = self._count = 0  # of all that were noted since the last clearing

    def take(self, kind: Hashable) -> tuple[Any, int] | None:
        """A `usm_ndarray` that nobody else has, and its address."""
        alike = self._results.get(kind) or deque()
        for _ in range(len(alike)):
            try:
                result = alike.pop()
            except IndexError:  # another thread was quicker
                break
            if result.is_as_new():
                taken = result.array, result.address
                alike.append(result)
                return taken
            alike.appendleft(result)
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
        self._results.setdefault(kind, deque(maxlen=_ALIKE)).appendleft(_Result(array, address))

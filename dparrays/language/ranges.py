"""The work items of a launch."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex


def _size(given: Any, name: str) -> int:
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise TypeError(f"{name} of a Range must be an integer, not {type(given).__name__}")
    if operator.index(given) < 0:
        raise ValueError(f"{name} of a Range must not be negative, but is {given}")
    return operator.index(given)


class Range(tuple[int, ...]):
    """One, two or three dimensions of work items, which run in any order.

    The last changes fastest, so let it run along the arrays' last axis. A size of zero runs nothing.

    >>> Range(3, 4).size()
    12
    """

    def __new__(
        cls, dim0: SupportsIndex, dim1: SupportsIndex | None = None, dim2: SupportsIndex | None = None
    ) -> Range:
        given = (dim0, dim1, dim2) if dim2 is not None else (dim0,) if dim1 is None else (dim0, dim1)
        return tuple.__new__(
            cls, [n if type(n) is int and n >= 0 else _size(n, f"dim{i}") for i, n in enumerate(given)]
        )

    def __getnewargs__(self) -> tuple[int, ...]:
        return tuple(self)

    def get(self, index: int) -> int:
        """The size of a dimension."""
        return self[index]

    def size(self) -> int:
        """The number of items."""
        return math.prod(self)

    @property
    def ndim(self) -> int:
        """1, 2 or 3."""
        return len(self)

    @property
    def dim0(self) -> int:
        """The size of the first dimension."""
        return self[0]

    @property
    def dim1(self) -> int:
        """The size of the second dimension, or -1 if there is none."""
        return (*self, -1)[1]

    @property
    def dim2(self) -> int:
        """The size of the third dimension, or -1 if there is none."""
        return (*self, -1, -1)[2]


def _as_range(sizes: Iterable[SupportsIndex], name: str) -> Range:
    if isinstance(sizes, Range):
        return sizes
    if not isinstance(sizes, Iterable):
        raise TypeError(f"{name} must be a Range or a tuple of integers, not {type(sizes).__name__}")
    if not 1 <= len(sizes := tuple(sizes)) <= 3:
        raise ValueError(f"{name} must have 1, 2 or 3 dimensions, not {len(sizes)}")
    return Range(*sizes)


class NdRange:
    """`global_size` work items, cut into work-groups of `local_size`, which share local memory and barriers.

    >>> NdRange((8, 64), (1, 32)).local_range
    (1, 32)
    """

    def __init__(self, global_size: Iterable[SupportsIndex], local_size: Iterable[SupportsIndex]) -> None:
        self._sizes = whole, group = (
            _as_range(global_size, "global_size"),
            _as_range(local_size, "local_size"),
        )
        if len(whole) != len(group):
            raise ValueError(f"global_size {whole} and local_size {group} must have the same dimensions")
        if 0 in group or any(map(operator.mod, whole, group)):
            raise ValueError(f"local_size {group} must divide global_size {whole} in every dimension")

    @property
    def global_range(self) -> Range:
        """All the work items."""
        return self._sizes[0]

    @property
    def local_range(self) -> Range:
        """Those of one work-group."""
        return self._sizes[1]

    def get_global_range(self) -> Range:
        """The same as `global_range`."""
        return self.global_range

    def get_local_range(self) -> Range:
        """The same as `local_range`."""
        return self.local_range

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NdRange) and self._sizes == other._sizes

    def __hash__(self) -> int:
        return hash(self._sizes)

    def __repr__(self) -> str:
        return f"NdRange{self._sizes}"

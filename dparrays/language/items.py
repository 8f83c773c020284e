"""A kernel's first argument, which tells a work item where it stands.

Devices see every launch as a line of work-groups, each a line of items. Coordinates are worked out from
those two ids, with the last dimension changing fastest, so no dimension has a limit of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .control import Divisor, unravel, unravel_narrow, where
from .values import EMITTER, Struct


class DimensionError(TypeError):
    """A constant names a dimension that the launch lacks."""


def _along(numbers: Sequence[int], dimension: Any) -> int:
    if isinstance(dimension, int):
        if not 0 <= dimension < len(numbers):
            raise DimensionError(f"there is no dimension {dimension}: the launch has {len(numbers)}")
        return numbers[dimension]
    chosen = numbers[0]
    for other in range(1, len(numbers)):
        chosen = where(dimension == other, numbers[other], chosen)
    return chosen


def _linear(ids: Sequence[int], sizes: Sequence[int]) -> int:
    return sum(at * math.prod(sizes[axis + 1 :]) for axis, at in enumerate(ids))


def _ask(name: str) -> Any:
    return EMITTER.get().work_item(name)


class _Placed(Struct):
    parts, facts = ("_inner_groups",), ("_local",)

    def __init__(self, inner_groups: tuple[Divisor, ...] = (), local: tuple[int, ...] = ()) -> None:
        """The work-groups along each dimension but the first, and their shape if it is not a line."""
        self._inner_groups, self._local = inner_groups, local

    @property
    def dimensions(self) -> int:
        """1, 2 or 3."""
        return len(self._inner_groups) + 1

    def _group_ids(self) -> Sequence[int]:
        return unravel_narrow(_ask("group_id"), self._inner_groups)

    def _groups(self) -> list[int]:
        inner = [size.value for size in self._inner_groups]
        return [_ask("groups") // math.prod(inner), *inner]

    def _local_range(self) -> Sequence[int]:
        return self._local or [_ask("group_size")]

    def _local_ids(self) -> list[int]:
        """An id along a dimension of size 1 is plainly zero, so a CPU driver can see adjacent accesses."""
        wide = [size for size in self._local if size > 1]
        ids = iter(unravel(_ask("local_id"), wide))
        return [next(ids) if size > 1 else 0 for size in self._local] or [_ask("local_id")]

    def _global_ids(self) -> list[int]:
        axes = zip(self._group_ids(), self._local_range(), self._local_ids(), strict=True)
        return [group * size + local for group, size, local in axes]


class Group(_Placed):
    """A work-group: the items that share local memory and barriers."""

    def get_group_id(self, dim: int) -> int:
        """Which work-group this is, along a dimension."""
        return _along(self._group_ids(), dim)

    def get_group_linear_id(self) -> int:
        """Which work-group this is, counting through all dimensions."""
        return _ask("group_id")  # type: ignore[no-any-return]

    def get_group_range(self, dim: int) -> int:
        """The number of work-groups along a dimension."""
        return _along(self._groups(), dim)

    def get_group_linear_range(self) -> int:
        """The number of work-groups."""
        return _ask("groups")  # type: ignore[no-any-return]

    def get_local_range(self, dim: int) -> int:
        """The size of a work-group along a dimension."""
        return _along(self._local_range(), dim)

    def get_local_linear_range(self) -> int:
        """The number of items in a work-group."""
        return math.prod(self._local_range())

    @property
    def leader(self) -> bool:
        """Whether this item is the work-group's first."""
        return _ask("local_id") == 0  # type: ignore[no-any-return]


class NdItem(_Placed):
    """A work item of a launch over an `NdRange`."""

    def get_global_id(self, idx: int) -> int:
        """Its place in the whole range, along a dimension."""
        return _along(self._global_ids(), idx)

    def get_global_linear_id(self) -> int:
        """Its place in the whole range, in C order."""
        return _linear(self._global_ids(), [self.get_global_range(d) for d in range(self.dimensions)])

    def get_local_id(self, idx: int) -> int:
        """Its place in its work-group, along a dimension."""
        return _along(self._local_ids(), idx)

    def get_local_linear_id(self) -> int:
        """Its place in its work-group, in C order."""
        return _ask("local_id")  # type: ignore[no-any-return]

    def get_global_range(self, idx: int) -> int:
        """The size of the whole range along a dimension."""
        return _along(self._groups(), idx) * self.get_local_range(idx)

    def get_global_linear_range(self) -> int:
        """The number of items."""
        return self.get_group().get_group_linear_range() * self.get_local_linear_range()

    def get_local_range(self, idx: int) -> int:
        """The size of a work-group along a dimension."""
        return _along(self._local_range(), idx)

    def get_local_linear_range(self) -> int:
        """The number of items in a work-group."""
        return math.prod(self._local_range())

    def get_group(self) -> Group:
        """Its work-group."""
        return Group(self._inner_groups, self._local)


class Item(Struct):
    """A work item of a launch over a `Range`."""

    parts = ("_ids", "_range")

    def __init__(self, ids: tuple[int, ...], extent: tuple[int, ...]) -> None:
        self._ids, self._range = ids, extent

    @property
    def dimensions(self) -> int:
        """1, 2 or 3."""
        return len(self._ids)

    def get_id(self, idx: int) -> int:
        """Its place along a dimension."""
        return _along(self._ids, idx)

    def get_linear_id(self) -> int:
        """Its place in C order."""
        return _linear(self._ids, self._range)

    def get_range(self, idx: int) -> int:
        """The size of the range along a dimension."""
        return _along(self._range, idx)

    def get_linear_range(self) -> int:
        """The number of items."""
        return math.prod(self._range)

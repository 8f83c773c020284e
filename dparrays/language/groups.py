"""What the items of a work-group or of a sub-group do together."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .control import larger, smaller
from .functions import unrolled
from .items import Group
from .orders import MemoryScope
from .values import EMITTER, Pointer, Vec

T = TypeVar("T")


@unrolled
def local_memory(size: int) -> Pointer:
    """The work-group's `size` bytes, as reals. A kernel asks once, and cuts it up with `carve`."""
    return EMITTER.get().local_memory(size)


@unrolled
def carve(memory: Pointer, start: int, dtype: str) -> Pointer:
    """The memory from byte `start` on, as elements of another type."""
    return EMITTER.get().carve(memory, start, dtype)


def index_type() -> str:
    """The type that holds this kernel's indices: "int32" or "int64"."""
    return f"int{EMITTER.get().target.index_bits}"


@unrolled
def barrier(fences_global: bool = False) -> None:
    """Wait for the whole work-group, and see what it has written to local memory, or to any."""
    EMITTER.get().barrier(fences_global)


@unrolled
def group_barrier(group: Group, fence_scope: MemoryScope = MemoryScope.WORK_GROUP) -> None:
    """Wait until every item of the work-group is here, and see what they have written.

    With a `fence_scope` of `DEVICE` or more, this item's writes are also ordered for other work-groups.
    """
    if not isinstance(group, Group):
        raise TypeError("group_barrier takes a work-group: launch over an NdRange, and pass item.get_group()")
    if not isinstance(fence_scope, int) or fence_scope > MemoryScope.WORK_GROUP:
        EMITTER.get().fence(MemoryScope.DEVICE)
    barrier(True)


@unrolled
def sub_group_size() -> int:
    """The items of a sub-group, a constant: 32 on NVIDIA's GPUs, and 16 on other devices."""
    return EMITTER.get().sub_group_size


def _need_groups() -> None:
    if EMITTER.get().target.over_range:
        raise TypeError("sub-groups belong to a work-group: launch over an NdRange")


@unrolled
def sub_group_rank() -> int:
    """This item's place in its sub-group, which is a run of consecutive local linear ids."""
    _need_groups()
    return cast("int", EMITTER.get().work_item("local_id") % sub_group_size())


@unrolled
def sub_group_shuffle(value: T, rank: int) -> T:
    """The `value` of the item of this rank: a number, a vector or a tuple. The whole sub-group must call."""
    _need_groups()
    if isinstance(value, tuple):
        return cast("T", getattr(type(value), "_make", tuple)(sub_group_shuffle(v, rank) for v in value))
    return cast("T", EMITTER.get().from_rank(cast("Vec", value), rank))


def sub_group_reduce(value: T, combine: Callable[[Any, Any], Any], width: int | None = None) -> T:
    """Every item gets the values of its aligned run of `width` items, combined pairwise in a fixed order.

    Only the first of a run is sure of its result's last bit, unless `combine` is commutative.
    """
    distance = (width or sub_group_size()) // 2
    while distance:
        value = combine(value, sub_group_shuffle(value, sub_group_rank() ^ distance))
        distance //= 2
    return value


@unrolled
def sub_group_sum(value: T) -> T:
    """The sum of the sub-group's values, for each of its items. The whole sub-group must call."""
    return sub_group_reduce(value, operator.add)


@unrolled
def sub_group_max(value: T) -> T:
    """The largest of the sub-group's values, or NaN if any is. The whole sub-group must call."""
    return sub_group_reduce(value, larger)


@unrolled
def sub_group_min(value: T) -> T:
    """The smallest of the sub-group's values, or NaN if any is. The whole sub-group must call."""
    return sub_group_reduce(value, smaller)

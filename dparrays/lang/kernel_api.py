"""The names that numba-dpex keeps in a module of this name. Each is also in `dparrays.lang`."""

from .atomics import AtomicRef, atomic_fence
from .groups import group_barrier
from .items import Group, Item, NdItem
from .orders import AddressSpace, MemoryOrder, MemoryScope
from .ranges import NdRange, Range
from .storage import LocalAccessor, PrivateArray

__all__ = [
    "AddressSpace",
    "AtomicRef",
    "Group",
    "Item",
    "LocalAccessor",
    "MemoryOrder",
    "MemoryScope",
    "NdItem",
    "NdRange",
    "PrivateArray",
    "Range",
    "atomic_fence",
    "group_barrier",
]

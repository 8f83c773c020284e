"""The names that numba-dpex keeps in a module of this name. Each is also in `dparrays.lang`."""

from collections.abc import Callable
from typing import Any

from ..language.atomics import AtomicRef, atomic_fence
from ..language.functions import Kernel
from ..language.groups import group_barrier
from ..language.items import Group, Item, NdItem
from ..language.orders import AddressSpace, MemoryOrder, MemoryScope
from ..language.ranges import NdRange, Range
from ..language.storage import LocalAccessor, PrivateArray
from . import launching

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
    "call_kernel",
    "group_barrier",
]


def call_kernel(kernel_fn: Callable[..., None], index_range: Range | NdRange, *kernel_args: Any) -> None:
    """Also takes a plain function. numba-dpex would interpret it; here it is compiled like any kernel."""
    marked = kernel_fn if isinstance(kernel_fn, Kernel) else Kernel(kernel_fn)
    launching.call_kernel(marked, index_range, *kernel_args)

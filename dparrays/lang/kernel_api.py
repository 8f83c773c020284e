"""The names that numba-dpex keeps in a module of this name. Each is also in `dparrays.lang`."""

from collections.abc import Callable
from typing import Any

from . import launching
from .atomics import AtomicRef, atomic_fence
from .functions import Kernel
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
    "call_kernel",
    "group_barrier",
]


def call_kernel(kernel_fn: Callable[..., None], index_range: Range | NdRange, *kernel_args: Any) -> None:
    """Also takes a plain function. numba-dpex would interpret it; here it is compiled like any kernel."""
    marked = kernel_fn if isinstance(kernel_fn, Kernel) else Kernel(kernel_fn)
    launching.call_kernel(marked, index_range, *kernel_args)

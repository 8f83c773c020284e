"""Kernels in Python for CPUs, Intel GPUs and NVIDIA GPUs: numba-dpex's kernel API, and more.

`__all__` is the supported part. The other names serve the library's own kernels, and may change.
Importing it loads no compiler: backends give these names meaning.
"""

import importlib
from typing import TYPE_CHECKING

from . import kernel_api
from .arrays import Array
from .atomics import AtomicRef, atomic_fence
from .control import (
    Divisor,
    blocks_in,
    branch,
    clamp,
    div_mod,
    divisor,
    inside,
    larger,
    maximum,
    minimum,
    offset,
    repeat,
    smaller,
    unravel,
    when,
    where,
)
from .functions import Kernel, device_func, kernel, unrolled
from .groups import (
    barrier,
    carve,
    group_barrier,
    index_type,
    local_memory,
    sub_group_max,
    sub_group_min,
    sub_group_rank,
    sub_group_reduce,
    sub_group_shuffle,
    sub_group_size,
    sub_group_sum,
)
from .items import Group, Item, NdItem
from .lanes import (
    every_nth,
    interleave,
    join,
    lane_max,
    lane_min,
    lane_reduce,
    lane_sum,
    lanes_between,
    shuffle,
    splat,
    transpose,
)
from .launching import call_kernel, call_kernel_async
from .maths import builtin, fabs, fast_divide, fast_erfc, fast_exp, fma, sqrt
from .memory import atomic_add, atomic_load, atomic_max, load, load_between, private_array, store
from .orders import AddressSpace, MemoryOrder, MemoryScope
from .ranges import NdRange, Range
from .records import Records
from .storage import LocalAccessor, PrivateArray
from .values import Number, Pointer, Vec

__all__ = [
    "AddressSpace",
    "Array",
    "AtomicRef",
    "Group",
    "Item",
    "Kernel",
    "LocalAccessor",
    "MemoryOrder",
    "MemoryScope",
    "NdItem",
    "NdRange",
    "PrivateArray",
    "Range",
    "Vec",
    "atomic_fence",
    "call_kernel",
    "call_kernel_async",
    "device_func",
    "fma",
    "group_barrier",
    "kernel",
    "kernel_api",
    "lane_max",
    "lane_min",
    "lane_sum",
    "splat",
    "sub_group_max",
    "sub_group_min",
    "sub_group_rank",
    "sub_group_shuffle",
    "sub_group_size",
    "sub_group_sum",
    "where",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        """Numba's scalar types, which numba-dpex programs import from it for casts and signatures."""
        if name not in (
            "boolean",
            "double",
            "float32",
            "float64",
            "int32",
            "int64",
            "uint32",
            "uint64",
            "void",
        ):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("numba"), name)

"""Kernels in Python for CPUs, Intel GPUs and NVIDIA GPUs: numba-dpex's kernel API, and more.

This is the supported part of `dparrays.language`, with the launcher.
"""

import importlib
from typing import TYPE_CHECKING

from ..language import (
    AddressSpace,
    Array,
    AtomicRef,
    Group,
    Item,
    Kernel,
    LocalAccessor,
    MemoryOrder,
    MemoryScope,
    NdItem,
    NdRange,
    PrivateArray,
    Range,
    Vec,
    atomic_fence,
    device_func,
    fma,
    group_barrier,
    kernel,
    lane_max,
    lane_min,
    lane_sum,
    splat,
    sub_group_max,
    sub_group_min,
    sub_group_rank,
    sub_group_shuffle,
    sub_group_size,
    sub_group_sum,
    where,
)
from . import kernel_api
from .launching import call_kernel, call_kernel_async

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

"""The calls of the CUDA driver that a launch makes, without cuda-bindings, whose objects are slow to fill."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_int, c_uint, c_uint64, c_void_p
from typing import Any

from cuda.bindings import driver

_SIZES = [
    (name, c_uint)
    for name in ("groups", "groups_y", "groups_z", "items", "items_y", "items_z", "local_bytes")
]


class Config(ctypes.Structure):
    """A `CUlaunchConfig`."""

    _fields_ = (*_SIZES, ("stream", c_void_p), ("attributes", c_void_p), ("count", c_uint))


class Node(ctypes.Structure):
    """A `CUDA_KERNEL_NODE_PARAMS`."""

    _fields_ = (("function", c_void_p), *_SIZES, *[(n, c_void_p) for n in ("each", "block", "_k", "_c")])


class Attribute(ctypes.Structure):
    """A `CUlaunchAttribute` whose value is a flag."""

    _fields_ = (("id", c_uint64), ("flag", c_int), ("_rest", c_int * 15))


COOPERATIVE, STARTS_EARLY = Attribute(2, 1), Attribute(6, 1)

asserted: set[str] = set()  # the rules that loaded kernels assert


@functools.cache
def cuda() -> Any:
    """Its functions take ctypes' objects, and Python's integers as C's `int`."""
    return ctypes.CDLL("libcuda.so.1")


def raise_for(error: int) -> None:
    """Unless it is zero."""
    if error == driver.CUresult.CUDA_ERROR_ASSERT and asserted:
        rules = " or ".join(map(repr, sorted(asserted)))
        raise RuntimeError(f"a kernel's assertion failed, which ends this process's use of CUDA: {rules}")
    if error:
        raise RuntimeError(f"the CUDA driver reports {driver.CUresult(error).name}")


def check(answer: tuple[Any, ...]) -> Any:
    """What a function of cuda-bindings gave."""
    if answer[0]:
        raise_for(answer[0])
    return answer[-1]

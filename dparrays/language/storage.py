"""Arrays that last only as long as a work-group, or a work item."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..dtypes import KERNEL_TYPES, itemsize, type_name
from .arrays import Array, ElementType
from .control import repeat
from .functions import unrolled
from .memory import private_array
from .values import Pointer

_MOST_PRIVATE_BYTES = 64 << 10  # more overflows the stacks of a CPU driver's threads


def _element_type(dtype: Any) -> str:
    if isinstance(dtype, ElementType):
        return dtype.name
    name = str(dtype).removeprefix("torch.")  # as PyTorch's and Numba's types print
    name = name if name in KERNEL_TYPES else type_name(np.dtype(dtype))
    if name not in KERNEL_TYPES:
        raise TypeError(f"dtype must be one of {', '.join(KERNEL_TYPES)}, not {name}")
    return name


def _shape(given: Any) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, (tuple, list)) else (given,)
    if not sizes or not all(hasattr(size, "__index__") for size in sizes):
        raise TypeError("shape must be an integer or a tuple of them, and a constant inside a kernel")
    if min(sizes) < 1:
        raise ValueError(f"shape must be positive, not {given}")
    return tuple(map(operator.index, sizes))


def dense_array(data: Pointer, shape: tuple[int, ...]) -> Array:
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Array(data, shape, strides, adjacent=True)


@dataclass(frozen=True, init=False)
class LocalAccessor:
    """An argument for a launch over an `NdRange`: an array that each work-group has to itself.

    It starts with any contents. A new shape compiles the kernel again.

    >>> LocalAccessor((4, 8), "float32").nbytes
    128
    """

    shape: tuple[int, ...]
    dtype: str

    def __init__(self, shape: int | Iterable[int], dtype: Any) -> None:
        vars(self).update(shape=_shape(shape), dtype=_element_type(dtype))

    @property
    def nbytes(self) -> int:
        """The local memory that it takes."""
        return math.prod(self.shape) * itemsize(self.dtype)


@unrolled
def PrivateArray(shape: int | tuple[int, ...], dtype: Any, fill_zeros: bool = False) -> Array:
    """Inside a kernel: an array of a constant shape, up to 64 KiB, that this work item has to itself.

    Without `fill_zeros` it starts with any contents.
    """
    shape, dtype = _shape(shape), _element_type(dtype)
    if (size := math.prod(shape)) * itemsize(dtype) > _MOST_PRIVATE_BYTES:
        raise TypeError(
            f"a PrivateArray may have {_MOST_PRIVATE_BYTES:,} bytes, not {size * itemsize(dtype):,}"
        )
    data = private_array(size, dtype)
    if fill_zeros:
        repeat(0, size, lambda i: dense_array(data, (size,)).__setitem__(i, 0))
    return dense_array(data, shape)

"""Element types, by name: NumPy has no bfloat16 of its own."""

from __future__ import annotations

import ctypes
import functools
import importlib
import sys
from typing import Any, cast

import numpy as np

HALF_TYPES = ("float16", "bfloat16")
FLOAT_TYPES = (*HALF_TYPES, "float32", "float64")
QUANTIZED_TYPES = ("int8", "uint8")
PIXEL_TYPES = (*QUANTIZED_TYPES, "int16", "uint16")  # kernels see their values as reals
IMAGE_TYPES = (*FLOAT_TYPES, *PIXEL_TYPES)
INDEX_TYPES = ("int32", "int64")
INTEGER_TYPES = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
GRAPH_TYPES = ("bool", *INTEGER_TYPES, *FLOAT_TYPES)  # that formulas compute with
KERNEL_TYPES = (*GRAPH_TYPES, "complex64", "complex128")  # that a user's kernel takes


@functools.cache
def itemsize(dtype: str) -> int:
    return storage_type(dtype).itemsize


@functools.cache
def storage_type(dtype: str) -> np.dtype[Any]:
    """What holds the bits."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


@functools.cache
def numpy_type(dtype: str) -> np.dtype[Any]:
    if dtype != "bfloat16":
        return np.dtype(dtype)
    try:
        return cast("np.dtype[Any]", np.dtype(importlib.import_module("ml_dtypes").bfloat16))
    except ImportError:
        raise TypeError("NumPy arrays of bfloat16 need the ml_dtypes package") from None


@functools.cache
def torch_type(dtype: str) -> Any:
    return getattr(sys.modules["torch"], dtype)


@functools.cache
def type_name(dtype: Any) -> str:
    """Of a NumPy or PyTorch type. Cached, since asking NumPy takes microseconds."""
    name = str(dtype).removeprefix("torch.")
    return name if name == "bfloat16" or str(dtype) != name else np.dtype(dtype).name


_word_at, _OBJECT_HEAD = ctypes.c_size_t.from_address, object.__basicsize__


def address_of(array: np.ndarray[Any, Any]) -> int:
    """The first field of the struct in NumPy's C interface. `array.ctypes.data` takes ten times as long."""
    return _word_at(id(array) + _OBJECT_HEAD).value


class _TensorMemory:
    """Shows NumPy a tensor. `Tensor.numpy` would forbid resizing its storage for good."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, kind = tensor, storage_type(type_name(tensor.dtype))
        strides = tuple(stride * kind.itemsize for stride in tensor.stride())
        layout = {"shape": tuple(tensor.shape), "strides": strides, "typestr": kind.str}
        self.__array_interface__ = {"version": 3, "data": (tensor.data_ptr(), False), **layout}


def tensor_bits(tensor: Any, lasting: bool = False) -> np.ndarray[Any, Any]:
    """A PyTorch tensor as a NumPy array of its storage type: a view if it is on the CPU.

    Only a `lasting` view may be kept, since the tensor could be resized under any other.
    """
    tensor = tensor.detach().resolve_neg().resolve_conj().cpu()
    if not lasting and tensor.data_ptr():
        return np.asarray(_TensorMemory(tensor))
    bits = tensor.view(torch_type("uint16")) if type_name(tensor.dtype) == "bfloat16" else tensor
    return np.asarray(bits.numpy(force=True))

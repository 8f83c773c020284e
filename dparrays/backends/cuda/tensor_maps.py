"""Tensor maps, which a kernel takes by value: they hold addresses, and those change from call to call."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from ...layout import Tensor, TensorMap
from ...planning.plan import Launch, Variable
from ..arguments import Arguments

PARAMETER = "tensor_maps"  # the kernel's last, which holds them all
_MAP_BYTES, _ALIGNMENT = 128, 64


def count_maps(launch: Launch) -> int:
    return sum(isinstance(tensor, TensorMap) for tensor in launch.tensors)


def declare(ptx: str, launch: Launch) -> str:
    """Adds the parameter if the launch needs it, since Numba has no type for it."""
    if not count_maps(launch):
        return ptx
    end = ptx.index(")", ptx.index(".entry"))
    parameter = f".param .align {_ALIGNMENT} .b8 {PARAMETER}[{_MAP_BYTES * count_maps(launch)}]"
    return f"{ptx[:end].rstrip()},\n\t{parameter}\n{ptx[end:]}"


class TensorMaps:
    """The parameter's value. In place of its tensor's address, a kernel is told where in it each map lies."""

    def __init__(self, launch: Launch, given: Arguments, check: Callable[[Any], Any]) -> None:
        self._memory = ctypes.create_string_buffer(_MAP_BYTES * count_maps(launch) + _ALIGNMENT)
        self.address = -(-ctypes.addressof(self._memory) // _ALIGNMENT) * _ALIGNMENT
        self.given, self.check, self.maps = given, check, list[tuple[Any, int, int]]()
        placed = [leaf for leaf in launch.leaves if isinstance(leaf, (Tensor, Variable))]
        for tensor, (word, _, _) in zip(placed, given.places, strict=True):
            if isinstance(tensor, TensorMap):
                start = _MAP_BYTES * len(self.maps)
                encoded = check(_encode(tensor, self.address))  # any aligned address will do for now
                ctypes.memmove(self.address + start, encoded.getPtr(), _MAP_BYTES)
                self.maps.append((driver.CUtensorMap(_ptr=self.address + start), word, start))

    def fill(self, addresses: Sequence[int]) -> None:
        self.given.fill(addresses)
        words = self.given.words
        for tensor_map, word, start in self.maps:
            self.check(driver.cuTensorMapReplaceAddress(tensor_map, words[word]))
            words[word] = start


def _encode(tensor: TensorMap, address: int) -> Any:
    kind = "TFLOAT32" if tensor.rounds_to_tf32 else tensor.dtype.upper()
    extents = [size * step for size, step in zip(tensor.box, tensor.steps, strict=True)]
    strides = [stride * tensor.itemsize for stride in tensor.strides[:-1]]
    return driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        len(tensor.shape),
        address,
        *([driver.cuuint64_t(n) for n in reversed(numbers)] for numbers in (tensor.shape, strides)),
        *([driver.cuuint32_t(n) for n in reversed(numbers)] for numbers in (extents, tensor.steps)),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{tensor.box[-1] * tensor.itemsize}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )

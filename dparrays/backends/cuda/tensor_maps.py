"""Tensor maps, which a kernel takes by value: they hold addresses, and those change from call to call."""

from __future__ import annotations

import ctypes
from ctypes import c_uint32, c_uint64, c_void_p

from ...layout import TensorMap
from ...planning.launch import Launch
from .library import cuda, raise_for

PARAMETER = "tensor_maps"  # the kernel's last, which holds them all
_MAP_BYTES, _ALIGNMENT = 128, 64
# From cuda.h: the types of element, the swizzles by the bytes of a box's row, and the other options.
_TYPES = {"float16": 6, "float32": 7, "bfloat16": 9, "tfloat32": 11}
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_ZEROS = 0, 2, 0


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

    def __init__(self, launch: Launch) -> None:
        notes = vars(launch)  # like a cached property
        if PARAMETER not in notes:
            maps = {i: leaf for i, leaf in enumerate(launch.leaves) if isinstance(leaf, TensorMap)}
            starts = {i: _MAP_BYTES * n for n, i in enumerate(maps)}
            notes[PARAMETER] = starts, b"".join(map(_encode, maps.values()))
        self.starts, encoded = notes[PARAMETER]
        self._memory, self.address = _aligned(len(encoded))
        ctypes.memmove(self.address, encoded, len(encoded))

    def __setitem__(self, argument: int, address: int) -> None:
        raise_for(
            cuda().cuTensorMapReplaceAddress(
                c_void_p(self.address + self.starts[argument]), c_void_p(address)
            )
        )


def _aligned(size: int) -> tuple[object, int]:
    memory = (ctypes.c_char * (size + _ALIGNMENT))()
    return memory, -(-ctypes.addressof(memory) // _ALIGNMENT) * _ALIGNMENT


def _encode(tensor: TensorMap) -> bytes:
    (_memory, address), rank, size = _aligned(_MAP_BYTES), len(tensor.shape), tensor.itemsize
    extents = [count * step for count, step in zip(tensor.box, tensor.steps, strict=True)]
    strides = [stride * size for stride in tensor.strides[:-1]]
    error = cuda().cuTensorMapEncodeTiled(
        c_void_p(address),
        _TYPES["tfloat32" if tensor.rounds_to_tf32 else tensor.dtype],
        rank,
        c_void_p(address),  # any aligned one will do for now
        *[(c_uint64 * rank)(*reversed(numbers)) for numbers in (tensor.shape, strides)],
        *[(c_uint32 * rank)(*reversed(numbers)) for numbers in (extents, tensor.steps)],
        _NO_INTERLEAVE,
        _SWIZZLES[tensor.box[-1] * size],
        _PROMOTE_128_BYTES,
        _FILL_ZEROS,
    )
    raise_for(error)
    return ctypes.string_at(address, _MAP_BYTES)

"""A bounded pool of memory. Fresh pages cost more than most kernels take to fill them."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import sys
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..dtypes import address_of, numpy_type, storage_type, torch_type
from ..layout import Shape
from ..planning.plan import ALIGNMENT, round_up

if TYPE_CHECKING:
    from .place import Memory

IDLE_LIMIT_BYTES = 512 << 20
IDLE_LIMIT_BLOCKS = 64
SMALL_BYTES = 64 << 10
_ANY = sys.maxsize


@dataclass(eq=False)
class Block:
    kind: Hashable
    size: int
    owner: Any
    address: int
    template: Any = None  # whatever a backend makes once to show the memory
    retired: bool = False


class Lease:
    """The use of a block. Every view of the memory holds it, and the block is idle once it dies."""

    def __init__(self, pool: Pool, block: Block) -> None:
        self.pool, self.block = pool, block

    def __del__(self) -> None:
        self.pool.give_back(self.block)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = (self.block.address, False)
        return {"version": 3, "data": data, "shape": (self.block.size,), "typestr": "|u1"}


@functools.lru_cache(maxsize=1024)
def _block_size(size: int, largest: int) -> int:
    rounded = round_up(max(size, 1), 1 << max(size.bit_length() - 4, 8))  # at most an eighth is wasted
    return max(size, min(rounded, largest))


class Pool:
    """Takes no lock, since a lease may die on a driver's thread or inside the collector."""

    def __init__(self, limit: int = IDLE_LIMIT_BYTES) -> None:
        self.limit = limit
        self._idle: deque[Block] = deque(maxlen=IDLE_LIMIT_BLOCKS)

    @property
    def idle_bytes(self) -> int:
        return sum(block.size for block in self._idle.copy())

    def lease(
        self, kind: Hashable, size: int, allocate: Callable[[int], Memory], largest: int = _ANY
    ) -> Lease:
        """At least `size` bytes, rounded up at most to `largest`: this kind's latest block, or a new one."""
        size = _block_size(size, largest)
        for block in reversed(self._idle.copy()):
            if block.size == size and block.kind == kind:
                try:
                    self._idle.remove(block)
                except (ValueError, IndexError):  # another thread was quicker
                    continue
                return Lease(self, block)
        try:
            memory = allocate(size)
        except MemoryError:
            self.release_idle()
            memory = allocate(size)
        return Lease(self, Block(kind, size, *memory))

    def release_idle(self) -> None:
        self._idle.clear()

    def give_back(self, block: Block) -> None:
        if block.size <= self.limit and not block.retired:
            self._idle.append(block)
            try:
                while block.size >= SMALL_BYTES and self.idle_bytes > self.limit:
                    self._idle.popleft()
            except IndexError:  # another thread emptied it
                return


_LARGE, _SMALL = Pool(), Pool()  # apart, so that many small blocks do not push out the large ones


def lease(kind: Hashable, size: int, allocate: Callable[[int], Memory], largest: int = _ANY) -> Lease:
    return (_SMALL if size < SMALL_BYTES else _LARGE).lease(kind, size, allocate, largest)


def release_idle() -> None:
    _LARGE.release_idle()


def prefer_huge_pages(address: int, size: int) -> None:
    """Makes the first touch of host memory several times cheaper. Failure is harmless."""
    start = round_up(address, mmap.PAGESIZE)
    if size >= 2 << 20:
        length = ctypes.c_size_t(address + size - start)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, mmap.MADV_HUGEPAGE)


def host_memory(size: int) -> Memory:
    leased = lease("host", size, _allocate_host)
    return leased, leased.block.address


def host_array(shape: Shape, strides: Shape, dtype: str) -> Memory:
    kind = numpy_type(dtype)
    size, byte_strides = math.prod(shape) * kind.itemsize, [stride * kind.itemsize for stride in strides]
    if size < SMALL_BYTES:  # NumPy recycles these well itself
        array: Any = np.ndarray(shape, kind, strides=byte_strides if size else None)
        return array, address_of(array)
    leased, address = host_memory(size)
    return np.ndarray(shape, kind, np.asarray(leased), 0, byte_strides), address


def host_tensor(shape: Shape, strides: Shape, dtype: str) -> Memory:
    """From PyTorch's allocator, since only its own storage can be resized."""
    size = math.prod(shape) * storage_type(dtype).itemsize
    try:
        tensor = sys.modules["torch"].empty_strided(shape, strides, dtype=torch_type(dtype), device="cpu")
    except RuntimeError:
        raise MemoryError(f"the host has no room for {size:,} bytes") from None
    prefer_huge_pages(tensor.data_ptr(), size)
    return tensor, tensor.data_ptr()


def _allocate_host(size: int) -> Memory:
    owner = np.empty(size + ALIGNMENT, np.uint8)
    address = round_up(owner.ctypes.data, ALIGNMENT)
    prefer_huge_pages(address, size)
    return owner, address

"""Pooled blocks as dpctl's memory objects, which keep a lease while any array or queued work has them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

import dpctl.memory

from .. import pool
from ..interrupts import import_whole
from ..place import Memory

MEMORY_TYPES = {
    "device": dpctl.memory.MemoryUSMDevice,
    "shared": dpctl.memory.MemoryUSMShared,
    "host": dpctl.memory.MemoryUSMHost,
}


@functools.cache
def _leased_type(usm_type: str) -> type:
    """Derived from dpnp's own class, since an array's `data` refuses any other heir of dpctl's."""
    name = MEMORY_TYPES[usm_type].__name__
    return type(name, (getattr(import_whole("dpnp").memory, name),), {"__slots__": ["lease"]})


class _Template:
    """A memory object that does not own its block. Making one is slow, and copying it is quick.

    dpnp's queued work holds such an object itself. Of an owning one it would hold only the allocation.
    """

    def __init__(self, owner: Any) -> None:
        interface = owner.__sycl_usm_array_interface__
        self.keeper = SimpleNamespace(owner=owner, __sycl_usm_array_interface__=interface)
        self.memory = dpctl.memory.as_usm_memory(self.keeper)
        self.references = sys.getrefcount(self.keeper)

    def has_copies(self) -> bool:
        return sys.getrefcount(self.keeper) > self.references


def leased_memory(
    queue: Hashable, usm_type: str, size: int, allocate: Callable[[int], Memory], largest: int
) -> Memory:
    lease = pool.lease((queue, usm_type, "result"), size, allocate, largest)
    block = lease.block
    if block.template is None:
        block.template = _Template(block.owner)
    elif block.template.has_copies():  # a caller's own, which has no lease: the block is theirs for good
        block.retired = True
        return leased_memory(queue, usm_type, size, allocate, largest)
    memory = _leased_type(usm_type)(block.template.memory)
    memory.lease = lease
    return memory, block.address

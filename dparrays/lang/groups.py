"""What the items of a work-group do together: local memory, barriers and matrix instructions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from .functions import unrolled
from .values import EMITTER, Pointer, Vec

CHUNK_BYTES = 16  # the widest access that every GPU makes at once


@unrolled
def local_memory(size: int) -> Pointer:
    """The work-group's `size` bytes, as reals. A kernel asks once, and cuts it up with `carve`."""
    return cast("Pointer", EMITTER.get().local_memory(size))


@unrolled
def carve(memory: Pointer, start: int, dtype: str) -> Pointer:
    """The memory from byte `start` on, as elements of another type."""
    return cast("Pointer", EMITTER.get().carve(memory, start, dtype))


def index_type() -> str:
    """The type that holds this kernel's indices: "int32" or "int64"."""
    return f"int{EMITTER.get().target.index_bits}"


@unrolled
def barrier() -> None:
    """Wait for the whole work-group, and see what it has written."""
    EMITTER.get().barrier()


@unrolled
def start_copy(target: Pointer, source: Pointer, wanted: bool) -> None:
    """Begin copying one aligned chunk to local memory, or zeros if it is not `wanted`."""
    EMITTER.get().start_copy(target, source, wanted)


@unrolled
def commit_copies() -> None:
    """Close a batch of this item's copies."""
    EMITTER.get().commit_copies()


@unrolled
def await_copies(pending: int) -> None:
    """Wait until at most `pending` batches are under way. Other items see them after a barrier."""
    EMITTER.get().await_copies(pending)


@unrolled
def meet(counter: Pointer, arrivals: int) -> None:
    """Count one arrival, and wait until there have been `arrivals`. Needs `cooperative_groups`."""
    EMITTER.get().meet(counter, arrivals)


def load_fragments(row: Pointer, transposed: bool) -> tuple[Vec, ...]:
    """Four 8 x 8 matrices of halves, whose rows the sub-group's items point to. Needs `tensor_cores`."""
    return cast("tuple[Vec, ...]", EMITTER.get().load_fragments(row, transposed))


def mma(dtype: str, a: Sequence[Vec], b: Sequence[Vec], total: Vec) -> Vec:
    """The sub-group's 16 x 8 totals, plus four fragments (16 x 16) times two (8 x 16) transposed."""
    return cast("Vec", EMITTER.get().mma(dtype, a, b, total))

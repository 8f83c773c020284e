"""Instructions of particular hardware, for the library's own kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .functions import unrolled
from .values import EMITTER, Pointer, Vec

CHUNK_BYTES = 16  # the widest access that every GPU makes at once


@unrolled
def prefetch(pointer: Pointer) -> None:
    """Start to fetch a cache line. On a CPU it seldom pays for one plain stream of reads."""
    EMITTER.get().prefetch(pointer)


def either(condition: Any, yes: Pointer, no: Pointer) -> Pointer:
    """`where` for two addresses of one type."""
    if not isinstance(condition, Vec):
        return yes if condition else no
    return Pointer(EMITTER.get().builder.select(condition.code, yes.code, no.code), yes.dtype, yes.space)


def load_masked(source: Pointer, mask: Vec) -> Vec:
    """For `cpu` kernels: `load_between` with a mask that several loads share."""
    return EMITTER.get().load_masked(source, mask)


@unrolled
def last_use(pointer: Pointer) -> Pointer:
    """The same address, with a hint that what passes through it need not stay in cache."""
    return Pointer(pointer.code, pointer.dtype, pointer.space, streaming=True, writable=pointer.writable)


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
def grid_barrier(counter: Pointer, arrivals: int) -> None:
    """Count one arrival, and wait until there have been `arrivals`. Needs `cooperative_groups`."""
    EMITTER.get().grid_barrier(counter, arrivals)


def load_fragments(row: Pointer, transposed: bool) -> tuple[Vec, ...]:
    """Four 8 x 8 matrices of halves, whose rows the sub-group's items point to. Needs `tensor_cores`."""
    return EMITTER.get().load_fragments(row, transposed)


def mma(dtype: str, a: Sequence[Vec], b: Sequence[Vec], total: Vec) -> Vec:
    """The sub-group's 16 x 8 totals, plus four fragments (16 x 16) times two (8 x 16) transposed.

    For float64, which needs `hopper`, fragments are single reals and the depth is 8.
    """
    return EMITTER.get().mma(dtype, a, b, total)

"""Instructions of NVIDIA's Hopper GPUs, for the library's own kernels. They need `DeviceInfo.hopper`.

The tensor memory accelerator (TMA) copies to local memory in the background, and reports to an
mbarrier there. A warpgroup, which is four warps in a row, multiplies with `wgmma`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

from .functions import unrolled
from .values import EMITTER, Pointer, Vec

if TYPE_CHECKING:
    from ..backends.cuda.emitter import PtxEmitter
    from ..backends.cuda.hopper import HopperInstructions

WARP, WARPGROUP = 32, 128
WGMMA_ROWS, WGMMA_BYTES = 64, 32  # of its left operand
SWIZZLE_BYTES = 1024  # a swizzled matrix starts on a multiple of this
LONGEST_BOX, LONGEST_BOX_STEP = 256, 8  # along an axis; the first includes what the steps skip


class Matrix(NamedTuple):
    """An operand of `wgmma` in local memory: swizzled rows, `skip` bytes after `start`."""

    start: Pointer
    skip: int
    row_bytes: int
    # If set, rows run across the product's depth, and the next block of their columns is so many bytes on.
    transposed_pitch: int | None = None


class Split(NamedTuple):
    capped: Vec  # the value, but no larger than a finite bfloat16 can be
    high: Vec  # the TF32 nearest to that
    low: Vec  # the value minus `high`


def _hopper() -> HopperInstructions:
    return cast("PtxEmitter", EMITTER.get()).hopper


@unrolled
def swizzled(at: int, row_bytes: int) -> int:
    """Where the TMA and `wgmma` keep a matrix's byte `at`, so that eight rows in turn share no bank."""
    return at ^ (((at >> 7) & (row_bytes // 16 - 1)) << 4)


@unrolled
def init_mbarrier(mbarrier: Pointer, arrivals: int) -> None:
    """Make an int64 of local memory a barrier, each phase of which ends after so many arrivals."""
    _hopper().init_mbarrier(mbarrier, arrivals)


@unrolled
def publish() -> None:
    """Let the TMA and `wgmma` see what this item has written to local memory, after the next barrier."""
    _hopper().publish()


@unrolled
def arrive(mbarrier: Pointer) -> None:
    """Count one arrival."""
    _hopper().arrive(mbarrier)


@unrolled
def arrive_expecting(mbarrier: Pointer, size: int) -> None:
    """Count one arrival, and keep the phase open until copies have brought `size` bytes."""
    _hopper().arrive_expecting(mbarrier, size)


@unrolled
def await_phase(mbarrier: Pointer, parity: int) -> None:
    """Wait for the end of the phase of this parity. On a new barrier, parity 1 has just ended."""
    _hopper().await_phase(mbarrier, parity)


def await_barrier(number: int, items: int) -> None:
    """Wait until so many items, these included, have come to one of the work-group's barriers 1 to 15."""
    _hopper().meet("sync", number, items)


def arrive_at_barrier(number: int, items: int) -> None:
    """Come to it without waiting."""
    _hopper().meet("arrive", number, items)


@unrolled
def start_box_copy(target: Pointer, tensor_map: Pointer, corner: Sequence[int], mbarrier: Pointer) -> None:
    """Copy a box of a `TensorMap`. What lies outside the tensor arrives as zeros, and its bytes count."""
    _hopper().start_box_copy(target, tensor_map, corner, mbarrier)


@unrolled
def start_bulk_copy(target: Pointer, source: Pointer, size: int, mbarrier: Pointer) -> None:
    """Copy `size` bytes, in whole aligned chunks, as they are."""
    _hopper().start_bulk_copy(target, source, size, mbarrier)


@unrolled
def prefetch_map(tensor_map: Pointer) -> None:
    """Start to fetch a `TensorMap` itself, which the first copy would otherwise wait for."""
    _hopper().prefetch_map(tensor_map)


@unrolled
def release_registers(keep: int) -> None:
    """Each item of this warpgroup gives up all but so many registers."""
    _hopper().set_registers("dec", keep)


@unrolled
def claim_registers(count: int) -> None:
    """Wait until each item of this warpgroup can have so many, from those that others have released."""
    _hopper().set_registers("inc", count)


def fresh(index: int) -> int:
    """The same, but the compiler may not work out what follows from it early, and keep that in registers."""
    return cast("int", _hopper().fresh(index))


def begin_wgmmas(totals: Sequence[Vec], fragments: Sequence[Vec] = ()) -> tuple[Vec, ...]:
    """Hand both to the tensor cores, in this order. Until `await_wgmmas`, only `wgmma` may touch them."""
    return _hopper().begin_wgmmas(totals, fragments)


def wgmma(
    dtype: str, a: Matrix | Vec, b: Matrix, totals: Sequence[Vec], adds: bool = True
) -> tuple[Vec, ...]:
    """Start to add `a` times `b` transposed to the totals, or to replace them. float32 is read as TF32.

    `a` has 64 rows of 32 bytes, or is a fragment of four words. `b` has eight rows for each of the
    totals, which have four lanes: item 4 r + q of warp w holds columns 2 q and 2 q + 1 of the eight,
    for row 16 w + r and then for the one eight below. Its fragment is words q and q + 4 of those rows.
    """
    return _hopper().wgmma(dtype, a, b, totals, adds)


def commit_wgmmas() -> None:
    """Close a batch of this warp's `wgmma`s."""
    _hopper().commit_wgmmas()


def await_wgmmas(totals: Sequence[Vec], pending: int = 0) -> tuple[Vec, ...]:
    """Wait until at most `pending` batches are under way."""
    return _hopper().await_wgmmas(totals, pending)


def split_tf32(value: Vec) -> Split:
    """Takes a float32, or a fragment that holds one."""
    return _hopper().split_tf32(value)


def round_to_tf32(value: Vec) -> Vec:
    """The nearest, since `wgmma` would cut the spare bits off."""
    return _hopper().round_to_tf32(value)


def half_pair(dtype: str, first: Vec, second: Vec) -> Vec:
    """A real whose bits are those of two float16s or bfloat16s."""
    return _hopper().half_pair(dtype, first, second)


def bfloat16_pair(first: Vec, second: Vec) -> Vec:
    return half_pair("bfloat16", first, second)


def exp2(value: Vec) -> Vec:
    """One instruction for each lane, good to two units in the last place. Subnormal results are zero."""
    return _hopper().exp2(value)

"""A work-group as one producer and some consumers, on a ring of stages in local memory.

    producer:  await a vacant stage, announce its bytes, and start the copies that fill it
    consumer:  await a filled stage, multiply, and vacate it

Nobody waits for ever: both sides count the same stages, whatever the data, and a copy always brings the
bytes that were announced.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ...... import language as lang
from ......language import NdItem, Pointer
from ......language._hopper import (
    WARP,
    WARPGROUP,
    arrive,
    arrive_expecting,
    await_phase,
    claim_registers,
    init_mbarrier,
    publish,
    release_registers,
)
from .tile import MOST_STAGES, Tile

ASSISTANTS = WARPGROUP - WARP
Role = Callable[..., None]


class Stages(NamedTuple):
    count: int  # type: ignore[assignment]
    size: int  # in bytes


class Ring(NamedTuple):
    """A place in the ring."""

    memory: Pointer
    filled: Pointer  # an mbarrier for each stage, like the next
    vacant: Pointer
    stages: Stages
    stage: int
    parity: int  # of the laps so far


@lang.unrolled
def advanced(ring: Ring) -> Ring:
    last = ring.stage == ring.stages.count - 1
    return ring._replace(
        stage=lang.where(last, 0, ring.stage + 1), parity=ring.parity ^ lang.where(last, 1, 0)
    )


@lang.unrolled
def await_vacant(ring: Ring, size: int) -> tuple[Pointer, Pointer]:
    """The stage, and the mbarrier for copies of `size` bytes in all."""
    await_phase(ring.vacant + ring.stage, ring.parity ^ 1)
    arrive_expecting(ring.filled + ring.stage, size)
    return ring.memory + ring.stage * ring.stages.size, ring.filled + ring.stage


@lang.unrolled
def await_filled(ring: Ring) -> Pointer:
    await_phase(ring.filled + ring.stage, ring.parity)
    return ring.memory + ring.stage * ring.stages.size


@lang.unrolled
def vacate(ring: Ring, member: int) -> Ring:
    lang.when(member % WARP == 0, lambda: arrive(ring.vacant + ring.stage))
    return advanced(ring)


@lang.unrolled
def _rest(*_: Any) -> None:
    pass


def share_roles(tile: Tile, produce: Role, consume: Role, assist: Role = _rest) -> Role:
    """One item runs `produce(work_group, ring, operands, sizes)`.

    Each item of the other warpgroups runs `consume(work_group, consumer, member, ring, operands, sizes)`,
    and each of the producer's spare warps `assist(work_group, rank, operands, sizes)`.
    """
    (producer_registers, consumer_registers), warps = tile.registers, tile.consumers * WARPGROUP // WARP

    @lang.unrolled
    def new_ring(stages: Stages) -> Ring:
        memory = lang.local_memory(tile.local_bytes)
        mbarriers = lang.carve(memory, tile.ring_bytes, "int64")
        return Ring(lang.carve(memory, 0, "uint8"), mbarriers, mbarriers + MOST_STAGES, stages, 0, 0)

    @lang.device_func
    def take_role(item: NdItem, operands: Any, sizes: Any) -> None:
        work_group, ring = item.get_group().get_group_id(0), new_ring(sizes.stages)
        warpgroup, member = lang.div_mod(item.get_local_id(0), WARPGROUP)
        warpgroup = lang.sub_group_shuffle(
            warpgroup, 0
        )  # so that the compiler knows that a warp agrees on it
        if item.get_local_id(0) < sizes.stages.count:
            init_mbarrier(ring.filled + member, 1)
            init_mbarrier(ring.vacant + member, warps)
            publish()
        lang.barrier()
        if warpgroup == 0:
            release_registers(producer_registers)
            if lang.sub_group_shuffle(member, 0) >= WARP:
                assist(work_group, member - WARP, operands, sizes)
            elif member == 0:
                produce(work_group, ring, operands, sizes)
        else:
            claim_registers(consumer_registers)
            consume(work_group, warpgroup - 1, member, ring, operands, sizes)

    return take_role

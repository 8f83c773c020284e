"""The loop over k that every portable product shares.

    for each K block, and a few before the first:
        wait until that block's stage has arrived, and everyone is done with the oldest stage
        start copying a later block into the oldest stage           (the loader's `fetch`)
        totals += the stage's rows x its columns                    (the tile's `multiply`)
    leave the totals in local memory, for an epilogue to read in whatever order suits it

An R x N tile takes 2 R N operations for each k, and reads R + N elements.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..... import language as lang
from .....language import Pointer
from .....language._hardware import commit_copies
from .tiles import Tile, Totals

# fetch(stage, cursor, member, source) starts this item's copies of one K block, and returns the next cursor.
Fetch = Callable[[Pointer, Any, int, Any], Any]


@lang.unrolled
def carry_over(kept: Totals, totals: Totals) -> tuple[Totals, Totals]:
    """Moves the totals into `kept`, if there is any. What rounding leaves behind stays, if it is finite."""
    sums = [a + b for a, b in zip(kept, totals, strict=False)]
    rests = [(a - total) + b for a, b, total in zip(kept, totals, sums, strict=False)]
    return tuple(sums), tuple(lang.where(rest * 0.0 == 0.0, rest, 0.0) for rest in rests) or totals


def pipeline(tile: Tile, fetch: Fetch, long: bool) -> Callable[[int, Pointer, int, Any, Any], None]:
    """If the sum is `long`, it is taken in short runs."""
    ahead = tile.stages - tile.stages_in_use
    stage_size = tile.stage_size
    ring_size = tile.stages * tile.stage_size
    run = tile.longest_sum // 2 // tile.depth if long else 1 << 30

    @lang.unrolled
    def begin(memory: Pointer) -> tuple[Pointer, Totals, Totals]:
        return lang.carve(memory, tile.stages_start, tile.dtype), tile.zeros() * long, tile.zeros()

    @lang.unrolled
    def await_stage() -> None:
        tile.await_stage(ahead - 1)
        lang.barrier()

    @lang.unrolled
    def multiply(totals: Totals, stage: Pointer, member: int, memory: Pointer) -> Totals:
        return tile.multiply(totals, stage, member, memory)

    @lang.unrolled
    def end_run(kept: Totals, totals: Totals) -> tuple[Totals, Totals]:
        return carry_over(kept, tile.settled(totals))

    @lang.unrolled
    def spill(kept: Totals, totals: Totals, memory: Pointer, member: int) -> None:
        lang.barrier()
        tile.spill(kept or totals, memory, member)
        lang.barrier()

    @lang.device_func
    def multiply_tile(member: int, memory: Pointer, blocks: int, cursor: Any, source: Any) -> None:
        (stages, kept, totals), filling, reading = begin(memory), 0, 0
        for first in range(-ahead, blocks, run):
            for block in range(first, min(first + run, blocks)):
                await_stage()
                if block + ahead < blocks:
                    cursor = fetch(stages + filling, cursor, member, source)
                commit_copies()
                filling = filling + stage_size if filling + stage_size < ring_size else 0
                if block >= 0:
                    totals = multiply(totals, stages + reading, member, memory)
                    reading = reading + stage_size if reading + stage_size < ring_size else 0
            kept, totals = end_run(kept, totals)
        spill(kept, totals, memory, member)

    return multiply_tile

"""The Hopper kernel: persistent work-groups, each with a producer and some consumers on a ring of stages.

    for each tile (a box of positions, a phase, some columns), taking turns with the other work-groups:
        totals = bias + residual
        for each block of k, and each segment of the phase's taps:
            the producer has the TMA copy a patch of x, and a panel of weights for each tap, into a stage
            for each tap:  each consumer adds (its rows of the patch, moved down by the tap) x (the panel)
        each consumer activates its totals, and stores them from its registers

A segment is taps along one axis, whose boxes overlap and so make one patch. The TMA fills in the padding.
A tile of R rows and N columns takes 2 R N operations for each tap and k. For each k, a segment of T taps
reads R elements of x with their halo, and T N weights, from the L2 cache: 256 x 64 with three taps makes as
good use of it as 128 x 256 with one. Device memory sees x, the weights and y about once.

Nobody waits for ever: the producer and the consumers count the same stages, whatever the data, and a copy
always brings the bytes that were announced.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ......lang import (
    Divisor,
    Kernel,
    NdItem,
    Pointer,
    Records,
    Vec,
    barrier,
    carve,
    device_func,
    div_mod,
    kernel,
    local_memory,
    offset,
    sub_group_shuffle,
    unravel,
    unrolled,
    where,
)
from ......lang._hardware import CHUNK_BYTES, load_fragments
from ......lang._hopper import (
    WARP,
    WARPGROUP,
    WGMMA_BYTES,
    WGMMA_ROWS,
    Matrix,
    arrive,
    arrive_expecting,
    await_phase,
    await_wgmmas,
    begin_wgmmas,
    claim_registers,
    commit_wgmmas,
    init_mbarrier,
    publish,
    release_registers,
    start_box_copy,
    start_bulk_copy,
    swizzled,
    wgmma,
)
from ......layout import Shape
from ....work import Address
from .arithmetic import add_split_product
from .diagonal import PlainSum, has_nan, plain_finisher
from .results import Place, Results, Storing, is_present, result_functions
from .tiling import MOST_STAGES, Tile

Totals = tuple[Vec, ...]  # by strip, then by eight columns


class Segment(NamedTuple):
    shift: Shape  # of its first tap, along each of the box's axes
    first_tap: int  # among the packed weights
    taps: int


class PhaseEntry(NamedTuple):
    first_segment: int
    stop_segment: int
    first_tap: int
    stop_tap: int
    positions: Shape
    first_result: int


class Operands(NamedTuple):
    x: Address  # a tensor map
    panels: Address
    phases: Records[PhaseEntry]
    segments: Records[Segment]
    plain: PlainSum  # empty unless the weights are block diagonal


class Sizes(NamedTuple):
    tiles: int
    work_groups: int
    grid: tuple[Divisor, ...]  # boxes along each axis, phases, tiles of columns
    box: tuple[Divisor, ...]
    down_stride: Shape
    is_group: Shape  # 1 for the box's axis that counts groups, if any
    blocks: int  # of k
    panel_strides: Shape  # of the group, tile of columns, block of k and tap
    stages: int
    stage_bytes: int  # a patch, then the panels
    patch_bytes: int
    panels_start: int
    tap_bytes: int  # from one tap's rows of the patch to the next one's


class Ring(NamedTuple):
    """A place in the ring of stages."""

    memory: Pointer
    filled: Pointer  # an mbarrier for each stage, like the next
    emptied: Pointer
    stage: int
    parity: int  # of the laps so far


@device_func
def _advanced(ring: Ring, s: Sizes) -> Ring:
    last = ring.stage == s.stages - 1
    return Ring(ring.memory, ring.filled, ring.emptied, 0 if last else ring.stage + 1, ring.parity ^ last)


@unrolled
def _locate(index: int, o: Operands, r: Results, s: Sizes) -> tuple[Place, PhaseEntry]:
    *boxes, phase_index, column_tile = unravel(index, s.grid)
    corner, phase = tuple(i * side.value for i, side in zip(boxes, s.box, strict=True)), o.phases[phase_index]
    place = Place(
        corner=corner,
        box=s.box,
        positions=phase.positions,
        first_result=phase.first_result,
        first_tap=phase.first_tap,
        stop_tap=phase.stop_tap,
        group=offset(corner, s.is_group),
        column_tile=column_tile,
        blocks=where(is_present(corner, r), s.blocks, 0),
    )
    return place, phase


def _producer(tile: Tile) -> Callable[[int, Ring, Operands, Results, Sizes], None]:
    @unrolled
    def fetch(ring: Ring, place: Place, block: int, segment: Segment, o: Operands, s: Sizes) -> None:
        stage, filled = ring.memory + ring.stage * s.stage_bytes, ring.filled + ring.stage
        axes = zip(place.corner, s.down_stride, segment.shift, strict=True)
        corner = *(at * stride + shift for at, stride, shift in axes), block * tile.depth
        panels = o.panels + offset(
            (place.group, place.column_tile, block, segment.first_tap), s.panel_strides
        )
        arrive_expecting(filled, s.patch_bytes + segment.taps * tile.panel_bytes)
        start_box_copy(stage, o.x, corner, filled)
        start_bulk_copy(stage + s.panels_start, panels, segment.taps * tile.panel_bytes, filled)

    @device_func
    def produce(first: int, ring: Ring, o: Operands, results: Results, s: Sizes) -> None:
        for index in range(first, s.tiles, s.work_groups):
            place, phase = _locate(index, o, results, s)
            for block in range(place.blocks):
                for entry in range(phase.first_segment, phase.stop_segment):
                    segment = o.segments[entry]
                    await_phase(ring.emptied + ring.stage, ring.parity ^ 1)
                    fetch(ring, place, block, segment, o, s)
                    ring = _advanced(ring, s)

    return produce


def _multiplier(tile: Tile) -> Callable[[Totals, Pointer, int, int, int, Sizes], Totals]:
    row_bytes, panel_bytes, each = tile.row_bytes, tile.panel_bytes, tile.columns // 8
    strip_bytes, steps = WGMMA_ROWS * row_bytes, range(0, row_bytes, WGMMA_BYTES)

    @unrolled
    def start_tap(totals: Totals, stage: Pointer, rows: int, panel: Pointer, _member: int) -> Totals:
        sums = list(begin_wgmmas(totals))
        for k in steps:
            for strip in range(tile.strips):
                a, own = (
                    Matrix(stage + rows, strip * strip_bytes + k, row_bytes),
                    slice(strip * each, (strip + 1) * each),
                )
                sums[own] = wgmma(tile.dtype, a, Matrix(panel, k, row_bytes), sums[own])
        commit_wgmmas()
        return tuple(sums)

    @unrolled
    def add_split_tap(totals: Totals, stage: Pointer, rows: int, panel: Pointer, member: int) -> Totals:
        warp, chunk, row = unravel(member, (0, 2, 16))  # each item points to 16 bytes of its warp's rows
        at = swizzled(rows + (warp * 16 + row) * row_bytes + chunk * CHUNK_BYTES, row_bytes)
        sums: list[Vec] = []
        for strip in range(tile.strips):
            fragments = [load_fragments(stage + ((at ^ k) + strip * strip_bytes), False) for k in steps]
            sums += add_split_product(totals[strip * each : (strip + 1) * each], fragments, panel, row_bytes)
        return tuple(sums)

    @unrolled
    def settle(totals: Sequence[Vec]) -> Totals:
        return tuple(totals) if tile.split else await_wgmmas(totals)

    add_tap, consumer_bytes = add_split_tap if tile.split else start_tap, tile.strips * strip_bytes

    @device_func
    def multiply(totals: Totals, stage: Pointer, taps: int, consumer: int, member: int, s: Sizes) -> Totals:
        for tap in range(taps):
            rows = consumer * consumer_bytes + tap * s.tap_bytes
            totals = add_tap(totals, stage, rows, stage + (s.panels_start + tap * panel_bytes), member)
        return settle(totals)  # meanwhile, another consumer keeps the tensor cores busy

    return multiply


def _consumer(
    tile: Tile, storing: Storing
) -> Callable[[int, int, int, Ring, Operands, Results, Sizes], None]:
    multiply, (begin, finish) = _multiplier(tile), result_functions(tile, storing)
    finish_plainly = plain_finisher(tile, storing)

    @device_func
    def finish_all(
        totals: Totals, place: Place, consumer: int, member: int, results: Results, _: Operands
    ) -> None:
        finish(totals, place, consumer, member, results)

    @device_func
    def finish_diagonal(
        totals: Totals, place: Place, consumer: int, member: int, results: Results, o: Operands
    ) -> None:
        if has_nan(totals):
            finish_plainly(place, consumer, member, results, o.plain)
        else:
            finish(totals, place, consumer, member, results)

    conclude = finish_diagonal if storing.diagonal else finish_all

    @device_func
    def consume(
        first: int, consumer: int, member: int, ring: Ring, o: Operands, results: Results, s: Sizes
    ) -> None:
        for index in range(first, s.tiles, s.work_groups):
            place, phase = _locate(index, o, results, s)
            totals = begin(place, consumer, member, results)
            for _ in range(place.blocks):
                for entry in range(phase.first_segment, phase.stop_segment):
                    stage, taps = ring.memory + ring.stage * s.stage_bytes, o.segments[entry].taps
                    await_phase(ring.filled + ring.stage, ring.parity)
                    totals = multiply(totals, stage, taps, consumer, member, s)
                    if member % WARP == 0:
                        arrive(ring.emptied + ring.stage)
                    ring = _advanced(ring, s)
            conclude(totals, _locate(index, o, results, s)[0], consumer, member, results, o)

    return consume


@functools.cache
def product_kernel(tile: Tile, storing: Storing) -> Kernel:
    produce, consume = _producer(tile), _consumer(tile, storing)
    (producer_registers, consumer_registers), warps = tile.registers, tile.consumers * WARPGROUP // WARP

    @unrolled
    def new_ring() -> Ring:
        memory = local_memory(tile.local_bytes)
        mbarriers = carve(memory, tile.ring_bytes, "int64")
        return Ring(carve(memory, 0, "uint8"), mbarriers, mbarriers + MOST_STAGES, 0, 0)

    @kernel
    def hopper_product(item: NdItem, o: Operands, results: Results, s: Sizes) -> None:
        first, ring = item.get_group().get_group_id(0), new_ring()
        warpgroup, member = div_mod(item.get_local_id(0), WARPGROUP)
        warpgroup = sub_group_shuffle(warpgroup, 0)  # so that the compiler knows that a warp agrees on it
        if item.get_local_id(0) < s.stages:
            init_mbarrier(ring.filled + member, 1)
            init_mbarrier(ring.emptied + member, warps)
            publish()
        barrier()
        if warpgroup == 0:
            release_registers(producer_registers)
            if member == 0:
                produce(first, ring, o, results, s)
        else:
            claim_registers(consumer_registers)
            consume(first, warpgroup - 1, member, ring, o, results, s)

    return hopper_product

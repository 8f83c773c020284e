"""The Hopper kernel: persistent work-groups, each with a producer and some consumers on a ring of stages.

    for each tile (a box of positions, a phase, some columns), taking turns with the other work-groups:
        totals = bias
        for each block of k, and each segment of the phase's taps:
            the producer has the TMA copy a patch of x, and a panel of weights for each tap, into a stage
            for each tap:  each consumer adds (its rows of the patch, moved down by the tap) x (the panel)
        each consumer applies the epilogue to its totals, and stores them from its registers

A segment is taps along one axis, whose boxes overlap and so make one patch. The TMA fills in the padding.
A tile of R rows and N columns takes 2 R N operations for each tap and k. For each k, a segment of T taps
reads R elements of x with their halo, and T N weights, from the L2 cache: 110 multiply-adds an element for
256 x 64 with three taps, and 85 for 128 x 256 with one. Device memory sees x, the weights and y about once.

`tile.py` has the sizes. At 128 x 256 in float16, two consumers each have a strip of 64 rows, whose totals
take 128 registers of every item. A block of k is 64 deep, so a stage has 48 KiB, and the ring four of them.
An x without channels last is copied into that order first. Float32 is split in two (`arithmetic.py`), which
doubles the `wgmma`s and the panels' bytes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ...... import language as lang
from ......language import Divisor, Kernel, NdItem, Pointer, Records, Vec
from ......language._hardware import CHUNK_BYTES, load_fragments, prefetch
from ......language._hopper import (
    WGMMA_BYTES,
    WGMMA_ROWS,
    Matrix,
    await_wgmmas,
    begin_wgmmas,
    commit_wgmmas,
    prefetch_map,
    start_box_copy,
    start_bulk_copy,
    swizzled,
    wgmma,
)
from ......layout import Shape
from ....loops import iterate
from ....work import Address
from ..ragged import Absent, clear_absent
from ..tiles import Totals
from .arithmetic import add_split_product
from .fallback import Fallback, fallback_functions
from .results import Place, Results, Storing, is_present, result_functions
from .ring import ASSISTANTS, Ring, Stages, advanced, await_filled, await_vacant, share_roles, vacate
from .tile import Tile


class Segment(NamedTuple):
    shift: Shape  # of its first tap, along each of the box's axes
    first_tap: int  # among the packed weights
    taps: int


class PhaseEntry(NamedTuple):
    """Where a `Phase` lies in the tables, and in y."""

    first_segment: int
    stop_segment: int
    positions: Shape
    first_result: int


class Operands(NamedTuple):
    x: Address  # a tensor map
    panels: Address
    phases: Any  # records of `PhaseEntry`; or for a plain product, which needs no tables, just its positions
    segments: Any  # records of `Segment`, or else ()
    results: Results
    absent: Absent  # empty unless rows are listed, and the others must become zeros
    fallback: Fallback  # empty unless `Storing.zeros` is set


class Sizes(NamedTuple):
    tiles: int
    work_groups: int
    grid: tuple[Divisor, ...]  # boxes along each axis, phases, tiles of columns
    box: tuple[Divisor, ...]
    down_stride: Shape
    is_group: Shape  # 1 for the box's axis that counts groups, if any
    blocks: int  # of k
    panel_strides: Shape  # of the group, tile of columns, block of k and tap
    stages: Stages  # each a patch, then the panels
    patch_bytes: int
    panels_start: int
    tap_bytes: int  # from one tap's rows of the patch to the next one's


@lang.unrolled
def _segment(o: Operands, entry: int) -> Segment:
    """Small tiles would wait for a table: the producer is one item, and each of its loads a delay."""
    return o.segments[entry] if isinstance(o.segments, Records) else Segment((0,) * len(o.phases), 0, 1)


@lang.unrolled
def _locate(index: int, o: Operands, s: Sizes) -> tuple[Place, PhaseEntry]:
    *boxes, phase_index, column_tile = lang.unravel(index, s.grid)
    corner = tuple(i * side.value for i, side in zip(boxes, s.box, strict=True))
    phase = o.phases[phase_index] if isinstance(o.phases, Records) else PhaseEntry(0, 1, o.phases, 0)
    place = Place(
        corner=corner,
        box=s.box,
        positions=phase.positions,
        first_result=phase.first_result,
        group=lang.offset(corner, s.is_group),
        column_tile=column_tile,
    )
    return place, phase


def _producer(tile: Tile) -> Callable[[int, Ring, Operands, Sizes], None]:
    @lang.unrolled
    def fetch(ring: Ring, place: Place, block: int, segment: Segment, o: Operands, s: Sizes) -> None:
        axes = zip(place.corner, s.down_stride, segment.shift, strict=True)
        corner = *(at * stride + shift for at, stride, shift in axes), block * tile.depth
        first = place.group, place.column_tile, block, segment.first_tap
        panels = o.panels + lang.offset(first, s.panel_strides)
        stage, filled = await_vacant(ring, s.patch_bytes + segment.taps * tile.panel_bytes)
        start_box_copy(stage, o.x, corner, filled)
        start_bulk_copy(stage + s.panels_start, panels, segment.taps * tile.panel_bytes, filled)

    @lang.unrolled
    def prefetch_tables(o: Operands) -> None:
        """Together, or else each would miss the cache in turn before the first copy."""
        prefetch_map(o.x)
        if isinstance(o.segments, Records):
            prefetch(o.segments.data)

    @lang.device_func
    def produce(index: int, ring: Ring, o: Operands, s: Sizes) -> None:
        prefetch_tables(o)
        while index < s.tiles:
            place, phase = _locate(index, o, s)
            for block in range(s.blocks if is_present(place.corner, o.results) else 0):
                for entry in range(phase.first_segment, phase.stop_segment):
                    fetch(ring, place, block, _segment(o, entry), o, s)
                    ring = advanced(ring)
            index += s.work_groups

    return produce


def _multiplier(tile: Tile) -> Callable[..., tuple[Totals, Ring]]:
    row_bytes, panel_bytes = tile.row_bytes, tile.panel_bytes
    each = tile.columns // 8  # an item's vectors of four totals, in a strip
    strip_bytes, steps = WGMMA_ROWS * row_bytes, range(0, row_bytes, WGMMA_BYTES)

    def start_tap(totals: Totals, stage: Pointer, rows: int, panel: Pointer, _member: int) -> Totals:
        sums = list(begin_wgmmas(totals))
        for k in steps:
            for strip in range(tile.strips):
                a = Matrix(stage + rows, strip * strip_bytes + k, row_bytes)
                own = slice(strip * each, (strip + 1) * each)
                sums[own] = wgmma(tile.dtype, a, Matrix(panel, k, row_bytes), sums[own])
        commit_wgmmas()
        return tuple(sums)

    def add_split_tap(totals: Totals, stage: Pointer, rows: int, panel: Pointer, member: int) -> Totals:
        warp, chunk, row = lang.unravel(member, (0, 2, 16))  # it points to one of 2 chunks in one of 16 rows
        at = swizzled(rows + (warp * 16 + row) * row_bytes + chunk * CHUNK_BYTES, row_bytes)
        sums: list[Vec] = []
        # The swizzle XORs a row's chunk number with bits of the row's number. `at` points into the row's
        # first two chunks, so the swizzled place k bytes further along it is `at ^ k`, and not `at + k`.
        for strip in range(tile.strips):
            fragments = [load_fragments(stage + ((at ^ k) + strip * strip_bytes), False) for k in steps]
            sums += add_split_product(totals[strip * each : (strip + 1) * each], fragments, panel, row_bytes)
        return tuple(sums)

    lag = int(tile.lags)  # then a stage is `held` while the next one's `wgmma`s start, and vacated late
    add_tap, consumer_bytes = add_split_tap if tile.split else start_tap, tile.strips * strip_bytes

    @lang.unrolled
    def multiply(totals: Totals, stage: Pointer, taps: int, consumer: int, member: int, s: Sizes) -> Totals:
        def step(totals: Totals, tap: int) -> Totals:
            rows = consumer * consumer_bytes + tap * s.tap_bytes
            return add_tap(totals, stage, rows, stage + (s.panels_start + tap * panel_bytes), member)

        totals = iterate(0, taps, totals, step)
        return totals if tile.split else await_wgmmas(totals, pending=lag)

    @lang.unrolled
    def settled(totals: Totals) -> Totals:
        return await_wgmmas(totals)

    @lang.unrolled
    def release(ring: Ring, stage: int, member: int) -> None:
        vacate(ring._replace(stage=stage), member)

    @lang.device_func
    def multiply_tile(
        totals: Totals, phase: PhaseEntry, consumer: int, member: int, ring: Ring, o: Operands, s: Sizes
    ) -> tuple[Totals, Ring]:
        entry, steps, held = phase.first_segment, s.blocks * (phase.stop_segment - phase.first_segment), -1
        while steps:  # as one loop without `range`, whose upkeep would leave the tensor cores idle
            taps = _segment(o, entry).taps
            totals = multiply(totals, await_filled(ring), taps, consumer, member, s)
            if held >= 0 or not lag:
                release(ring, held if lag else ring.stage, member)
            held, ring, steps = ring.stage, advanced(ring), steps - 1
            entry = entry + 1 if entry + 1 < phase.stop_segment else phase.first_segment
        if lag:
            totals = settled(totals)
            if held >= 0:
                release(ring, held, member)
        return totals, ring

    return multiply_tile


def _consumer(tile: Tile, storing: Storing) -> Callable[[int, int, int, Ring, Operands, Sizes], None]:
    multiply, (begin, finish) = _multiplier(tile), result_functions(tile, storing)
    is_spoiled, finish_plainly = fallback_functions(tile, storing)

    @lang.device_func
    def finish_all(totals: Totals, place: Place, consumer: int, member: int, o: Operands) -> None:
        finish(totals, place, consumer, member, o.results)

    @lang.device_func
    def finish_checked(totals: Totals, place: Place, consumer: int, member: int, o: Operands) -> None:
        if is_spoiled(totals, place, consumer, member, o.results):  # NaN, perhaps only from the padding
            finish_plainly(place, consumer, member, o.results, o.fallback)
        else:
            finish(totals, place, consumer, member, o.results)

    conclude: Callable[..., None] = finish_checked if storing.zeros else finish_all

    @lang.device_func
    def consume(index: int, consumer: int, member: int, ring: Ring, o: Operands, s: Sizes) -> None:
        while index < s.tiles:
            place, phase = _locate(index, o, s)
            if is_present(place.corner, o.results):
                totals = begin(place, consumer, member, o.results)
                totals, ring = multiply(totals, phase, consumer, member, ring, o, s)
                conclude(totals, _locate(index, o, s)[0], consumer, member, o)  # anew, to spare registers
            index += s.work_groups

    return consume


@functools.cache
def product_kernel(tile: Tile, storing: Storing) -> Kernel:
    @lang.device_func
    def assist(work_group: int, rank: int, o: Operands, s: Sizes) -> None:
        """For the items of the producer's three idle warps."""
        clear_absent(work_group * ASSISTANTS + rank, s.work_groups * ASSISTANTS, o.absent)

    take_role = share_roles(tile, _producer(tile), _consumer(tile, storing), assist)

    @lang.kernel
    def hopper_product(item: NdItem, o: Operands, s: Sizes) -> None:
        take_role(item, o, s)

    return hopper_product

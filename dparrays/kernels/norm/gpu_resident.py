"""Both of group norm's passes in one launch, for long channels that come first.

A work-group keeps its piece in registers while it waits for the sums of the group's other pieces, so the
images are read only once. Whole groups run side by side, one work-group to a compute unit.
"""

from __future__ import annotations

import functools
from typing import Any

from ...lang import (
    Kernel,
    NdItem,
    Pointer,
    Vec,
    barrier,
    device_func,
    fma,
    kernel,
    lane_sum,
    local_memory,
    splat,
    unravel,
    unrolled,
    when,
    where,
)
from ...lang._hardware import grid_barrier
from ..blocks.reduce.teams import Seat, add_up, team_reducer
from .formulas import Images, Pass, Tables
from .gpu_passes import Grid, Shape, Work, locator, mean_of, reader, term_finder
from .gpu_totals import Totalling
from .totals import join_partials, store_partial

COUNTER_PITCH = 32  # a cache line each


def _measurer(shape: Shape) -> tuple[Any, Any, Any]:
    """What gives an item's sums, what combines them, and what stores a piece's."""

    @unrolled
    def measure(held: Any, _t: Tables, _work: Work, _s: Grid) -> tuple[Vec, ...]:
        sample = mean_of([values.x for values, _ in held])
        centre = mean_of([sample[lane] for lane in range(shape.lanes)])
        count, total, squares = splat(0.0), splat(0.0), splat(0.0)
        for values, exists in held:
            d = where(exists, values.x - centre, 0.0)
            count = count + where(exists, float(shape.lanes), 0.0)
            total = total + d
            squares = fma(d, d, squares)
        return count, centre, lane_sum(total), lane_sum(squares)

    @unrolled
    def publish(t: Tables, piece: int, partial: Any, s: Grid) -> None:
        store_partial(t, 0, piece, partial, s.norm)

    return measure, join_partials, publish


def _gradient_adder(shape: Shape, formula: Pass) -> tuple[Any, Any, Any]:
    find_terms, use = term_finder(shape, formula), formula.use

    @unrolled
    def add(held: Any, t: Tables, work: Work, s: Grid) -> tuple[Vec, ...]:
        terms, plain, weighted = find_terms(t, work.row, s), splat(0.0), splat(0.0)
        for values, exists in held:
            g, d = use(values, None, None, terms)
            g = where(exists, g, 0.0)
            plain, weighted = plain + g, fma(g, d, weighted)
        return lane_sum(plain), lane_sum(weighted)

    @unrolled
    def publish(t: Tables, piece: int, sums: Any, _s: Grid) -> None:
        t.sums[2 * piece], t.sums[2 * piece + 1] = sums

    return add, add_up, publish


def resident_kernel(
    shape: Shape, summing: Pass | None, totalling: Totalling, writing: Pass, meets: bool
) -> Kernel:
    """Without `summing`, the first pass measures x. Unless it `meets`, a group is a single piece."""
    add, combine, publish = _gradient_adder(shape, summing) if summing else _measurer(shape)
    locate = locator(shape)
    read_ahead = reader(shape, streaming=True)
    find_terms = term_finder(shape, writing)
    reduce = team_reducer(shape.group_size, combine)
    entry = totalling.entry
    record = totalling.record
    use = writing.use
    group_size, shared_bytes = shape.group_size, totalling.fields * shape.group_size * shape.real_bytes

    @unrolled
    def hold(images: Images, work: Work) -> Any:
        return tuple((values, exists) for values, _, exists in read_ahead(images, work, work.seat.rank))

    @unrolled
    def write(held: Any, images: Images, t: Tables, work: Work, s: Grid) -> None:
        terms, places = find_terms(t, work.row, s), read_ahead(images, work, work.seat.rank)
        for (values, _), (_, place, exists) in zip(held, places, strict=True):
            when(exists, functools.partial(use, values, place, None, terms))

    @unrolled
    def await_group(counter: Pointer, arrivals: int) -> None:
        if meets:
            grid_barrier(counter, arrivals)

    @device_func
    def take_piece(
        piece: int, member: int, images: Images, t: Tables, counters: Pointer, shared: Pointer, s: Grid
    ) -> None:
        work, pieces = locate(piece, member, t, s), s.norm.chunks
        held, group = hold(images, work), unravel(work.row, (0, s.per_group))[0]
        sums = reduce(add(held, t, work, s), shared, work.seat)
        if member == 0:
            publish(t, piece, sums, s)
            await_group(counters + group * COUNTER_PITCH, pieces)
            if piece == group * pieces:  # lets the next group start, if it is waiting to
                await_group(counters + group * COUNTER_PITCH + 1, 0)
        barrier(True)
        # Every piece records its group's totals, with the same values.
        totals = reduce(entry(t, group, min(member, pieces - 1), s), shared, Seat(member, member, pieces, 1))
        if member == 0:
            record(t, group, totals, s.norm)
        barrier(True)
        write(held, images, t, work, s)

    @kernel
    def group_norm_resident(item: NdItem, images: Images, t: Tables, counters: Pointer, s: Grid) -> None:
        shared, piece = local_memory(shared_bytes), item.get_group().get_group_id(0)
        group = piece // s.norm.chunks
        if group % 2 and item.get_local_id(0) == 0:  # a late start: then half compute while half move data
            await_group(counters + (group - 1) * COUNTER_PITCH + 1, s.norm.chunks + 1)
        barrier(True)
        while piece < s.work_groups:
            take_piece(piece, item.get_local_id(0), images, t, counters, shared, s)
            piece += item.get_global_range(0) // group_size

    return group_norm_resident

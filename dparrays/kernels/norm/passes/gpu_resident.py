"""A reducing pass, its groups' totals and a writing pass in one launch, for long lines that come first.

    for each of this work-group's pieces:
        read it into registers, and store its partial
        wait for the partials of the group's other pieces (a grid barrier), and record their total
        apply the second pass to the registers

The images are read once and not twice. Whole groups run side by side, one work-group to a compute unit.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from .... import language as lang
from ....language import NdItem, Pointer
from ....language._hardware import grid_barrier
from ....planning.plan import TABLES, Plan
from ...blocks.copy import plan_copy
from ...blocks.reduce import across_items, across_lanes, shared_bytes_for, start
from . import Context, Images, Pass, Stages, Total
from .gpu_pieces import Grid, Tiling, apply_to, find_terms, locate, read_ahead
from .lines import Lines, store_partial
from .totals import entry_of

_CACHED_BYTES = 64 << 20  # below this, a second pass finds much of the images in cache
_HELD_BYTES = 512  # of each item's registers
_FULL = 0.85  # with emptier pieces, the waiting costs more than a second read
_COUNTER_PITCH = 32  # a cache line each


def held_vectors(plan: Plan, stages: Stages, images: Images, lines: Lines, tiling: Tiling) -> int:
    """How many each item would hold of each image, or zero if one launch does not suit these stages."""
    match stages:
        case Pass(), Total(by_channel=False), Pass(reduction=None, inputs=inputs):
            x = images[0]
        case _:
            return 0
    has_lengths = lines.lengths.buffer != TABLES or lines.steps > 1
    # With halves, the waiting costs more than a second read.
    if x.itemsize < 4 or x.size * x.itemsize * inputs < _CACHED_BYTES or has_lengths:
        return 0
    vectors = 1 << ((_HELD_BYTES // (inputs * tiling.lanes * plan.real_bytes)).bit_length() - 1)
    filled = lines.pixels / (tiling.lanes * vectors * tiling.group_size)
    most = min(plan.device.compute_units // 4, tiling.group_size) if plan.device.cooperative_groups else 1
    suits = filled >= _FULL * math.ceil(filled) and lines.per_group * math.ceil(filled) <= most
    return vectors if suits and tiling.lanes > 1 and not tiling.channels_last else 0


def plan_resident(
    plan: Plan, tiling: Tiling, stages: Any, images: Images, context: Context, grid: Grid
) -> None:
    """`tiling.depth` is `held_vectors`, for which the grid was cut."""
    (reducing, total, writing), group_size = stages, tiling.group_size
    reduction, waits = total.reduction, grid.partials.of_group > 1
    shared_bytes = shared_bytes_for(len(reduction.identity), group_size)

    @lang.unrolled
    def arrive(counter: Pointer, arrivals: int) -> None:
        if waits:
            grid_barrier(counter, arrivals)

    @lang.unrolled
    def take_piece(
        index: int,
        item: int,
        images: Images,
        context: Context,
        counters: Pointer,
        shared: Pointer,
        grid: Grid,
    ) -> None:
        piece, partials = locate(tiling, index, item, grid), grid.partials
        cells = read_ahead(tiling, images, piece._replace(team_size=group_size), item, streaming=True)
        terms = find_terms(tiling, reducing, context, piece, item, shared, grid)
        state = apply_to(cells, reducing, terms, context, start(reduction))
        state = across_items(reduction, across_lanes(reduction, state), item, group_size, shared)
        group = lang.div_mod(piece.line, grid.lines_per_group)[0]

        def publish() -> None:
            counter = counters + group * _COUNTER_PITCH
            store_partial(partials, piece.line, piece.number, state)
            arrive(counter, partials.of_group)
            lang.when(
                index == group * partials.of_group, lambda: arrive(counter + 1, 0)
            )  # the next may start

        lang.when(item == 0, publish)
        lang.barrier(fences_global=True)
        # Every piece records its group's total, with the same values.
        entry = functools.partial(entry_of, total, context, partials, group, item)
        whole = lang.branch(item < partials.of_group, entry, lambda: start(reduction))
        whole = across_items(reduction, whole, item, group_size, shared)
        lang.when(item == 0, lambda: total.record(context, group, whole))
        lang.barrier(fences_global=True)
        apply_to(cells, writing, find_terms(tiling, writing, context, piece, item, shared, grid), context)

    @lang.kernel
    def reduce_and_write(
        item: NdItem, images: Images, context: Context, counters: Pointer, grid: Grid
    ) -> None:
        shared, index = lang.local_memory(shared_bytes), item.get_group().get_group_id(0)
        group = index // grid.partials.of_group
        if group % 2 and item.get_local_id(0) == 0:  # a late start: then half compute while half move data
            arrive(counters + (group - 1) * _COUNTER_PITCH + 1, grid.partials.of_group + 1)
        lang.barrier()
        while index < grid.work_groups:
            take_piece(index, item.get_local_id(0), images, context, counters, shared, grid)
            index += item.get_global_range(0) // group_size

    groups, pieces = grid.lines.samples * grid.lines.groups, grid.partials.of_group
    counters = plan.scratch((groups, _COUNTER_PITCH), "float32")  # a real zero has the bits of an integer one
    if waits:
        plan_copy(plan, plan.filled(counters.shape), counters)
    side_by_side = min(max(plan.device.compute_units // pieces, 1), groups)
    plan.launch_groups(
        reduce_and_write, side_by_side * pieces, images, context, counters, sizes=grid, cooperative=waits
    )

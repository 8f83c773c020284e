"""The stages on a GPU: a launch for each, unless `gpu_resident` or `gpu_groups` can join some.

    terms = those of the line (with channels last, worked out once and shared through local memory)
    for each of the item's vectors of its team's piece, `depth` at a time, all loads first:
        store the results, or include them in the item's state
    combine the items' states into the piece's partial: by shuffles, or with channels last in local memory

A pass reads each element once, in chunks of 16 bytes where the images' alignment allows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from .... import language as lang
from ....language import Kernel, NdItem, Pointer
from ....planning.plan import Plan
from ...blocks.loops import iterate
from ...blocks.reduce import (
    Values,
    across_items,
    across_lanes,
    combine_stored,
    shared_bytes_for,
    start,
    store_values,
)
from ...blocks.work import moved
from . import Context, Images, Pass, Stages, Total, clear, gpu_groups
from .gpu_pieces import Grid, Piece, Tiling, apply_to, cut_lines, find_terms, lanes_for, locate, read_ahead
from .gpu_resident import held_vectors, plan_resident
from .lines import Lines, store_partial
from .totals import plan_total


@functools.lru_cache(256)
def _kernel(tiling: Tiling, step: Pass, real_bytes: int) -> Kernel:
    reduction, (channels_last, lanes, group_size, depth, _) = step.reduction, tiling
    fields, pitch = len(reduction.identity) if reduction else 0, group_size * lanes
    table_size = step.term_count * group_size * channels_last
    state_bytes = fields * pitch * real_bytes if channels_last else shared_bytes_for(fields, group_size)
    shared_bytes = max(table_size, 1) * real_bytes + state_bytes
    assert not (reduction and step.writes)

    @lang.unrolled
    def take_piece(
        images: Images, context: Context, piece: Piece, item: int, table: Pointer, grid: Grid
    ) -> Values:
        """The first loads are under way while the terms are worked out."""
        streaming, stride = not reduction and step.inputs == 1, depth * piece.team_size
        first = read_ahead(tiling, images, piece, piece.rank, streaming)
        terms = find_terms(tiling, step, context, piece, item, table, grid)

        def take_turn(state: Values, turn: int) -> Values:
            cells = read_ahead(tiling, images, piece, piece.rank + turn * stride, streaming)
            return apply_to(cells, step, terms, context, state)

        state = apply_to(first, step, terms, context, start(reduction, lanes) if reduction else ())
        return iterate(
            1, lang.div_mod(piece.valid + stride - 1, grid.team_size)[0] // depth, state, take_turn
        )

    @lang.device_func
    def store_line(state: Values, piece: Piece, item: int, shared: Pointer, grid: Grid) -> None:
        total = across_items(reduction, across_lanes(reduction, state), item, piece.team_size, shared)
        if piece.vectors and piece.rank == 0:
            store_partial(grid.partials, piece.line, piece.number, total)

    @lang.device_func
    def store_lines(state: Values, piece: Piece, item: int, shared: Pointer, grid: Grid) -> None:
        store_values(shared + item * lanes, pitch, state)
        lang.barrier()
        if item < piece.block_lines:
            total, apart = start(reduction), grid.teams.value * lanes
            for rank in range(piece.team_size):
                total = combine_stored(reduction, total, shared + (rank * apart + item), pitch)
            store_partial(grid.partials, piece.line + item, piece.number, total)

    store_partials: Callable[..., None] = store_lines if channels_last else store_line

    @lang.kernel
    def reduce_pieces(item: NdItem, images: Images, context: Context, grid: Grid) -> None:
        shared, member = lang.local_memory(shared_bytes), item.get_local_id(0)
        piece = locate(tiling, item.get_group().get_group_id(0), member, grid)
        state = take_piece(images, context, piece, member, shared, grid)
        store_partials(state, piece, member, shared + table_size, grid)

    @lang.kernel
    def write_pieces(item: NdItem, images: Images, context: Context, grid: Grid) -> None:
        # Backwards, since what the pass before read last is still in cache.
        work_group, member = grid.work_groups - 1 - item.get_group().get_group_id(0), item.get_local_id(0)
        piece = locate(tiling, work_group, member, grid)
        take_piece(images, context, piece, member, lang.local_memory(shared_bytes), grid)
        at = piece.valid + piece.rank
        while at < piece.vectors:
            clear(step, moved(images, piece.start + at * piece.step), lanes)
            at += piece.team_size

    return reduce_pieces if reduction else write_pieces


def _tiling(plan: Plan, step: Pass, lines: Lines, images: Images) -> Tiling:
    """With channels last each lane has terms of its own in registers, so several images get fewer lanes."""
    lanes, is_light = lanes_for(plan, lines, images), step.inputs == 1
    if not lines.channels_last:
        return Tiling(False, lanes, plan.group_size, 4 if is_light else 2)
    lanes = lanes if is_light else min(lanes, 4)
    return Tiling(
        True, lanes, plan.group_size, 8 if is_light else 4, 3 if lanes * plan.real_bytes <= 16 else 2
    )


def plan_stages(plan: Plan, stages: Stages, images: Images, context: Context) -> None:
    lines, partials = context.lines, None
    if gpu_groups.suits_batch_norm(plan, stages, lines):
        gpu_groups.plan_stages(plan, stages, images, context, lanes_for(plan, lines, images))
        return
    while stages:
        stage, held = stages[0], 0
        if isinstance(stage, Total):
            plan_total(plan, stage, context, partials)
        else:
            tiling = _tiling(plan, stage, lines, images)
            held = held_vectors(plan, stages[:3], images, lines, tiling)
            grid = cut_lines(plan, lines, stage.reduction, tiling, held)
            partials = grid.partials if stage.reduction else partials
            if held:
                plan_resident(plan, tiling._replace(depth=held), stages[:3], images, context, grid)
            else:
                run = _kernel(tiling, stage, plan.real_bytes)
                plan.launch_groups(
                    run, grid.work_groups, images, context, sizes=grid, resident=tiling.resident
                )
        stages = stages[3 if held else 1 :]

"""The stages on a GPU: a launch for each, unless `gpu_resident` or `gpu_channels` can join some.

    terms = those of the line (with channels last, worked out once and shared through local memory)
    for every `width`-th vector of the piece, `depth` at a time, all loads first:
        store the results, or include them in the item's state
    combine the items' states into the piece's partial: by shuffles, or with channels last in local memory

A pass reads each element once, in chunks of 16 bytes where the images' alignment allows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ....language import Kernel, NdItem, Pointer, barrier, device_func, kernel, local_memory, unrolled
from ....planning.plan import Plan
from ...blocks.reduce import (
    Reduction,
    Values,
    across_items,
    across_lanes,
    combine_stored,
    include_if,
    shared_reals,
    start,
    store_values,
)
from ...blocks.work import moved
from . import Context, Images, Pass, Stage, Total, clear, gpu_channels
from .gpu_pieces import Grid, Piece, Tiling, cut_lines, find_terms, locate, read_ahead, tiling_for, write_cell
from .gpu_resident import held_vectors, plan_resident
from .lines import Lines, Partials, store_partial
from .totals import plan_total


def _partial_storer(
    tiling: Tiling, reduction: Reduction
) -> Callable[[Values, Piece, int, Pointer, Grid], None]:
    lanes, pitch = tiling.lanes, tiling.group_size * tiling.lanes

    @device_func
    def store_line(state: Values, piece: Piece, item: int, shared: Pointer, grid: Grid) -> None:
        total = across_items(reduction, across_lanes(reduction, state), item, grid.width.value, shared)
        if piece.extent and piece.rank == 0:
            store_partial(grid.partials, piece.line, piece.number, total)

    @device_func
    def store_lines(state: Values, piece: Piece, item: int, shared: Pointer, grid: Grid) -> None:
        store_values(shared + item * lanes, pitch, state)
        barrier()
        if item < piece.lines:
            total = start(reduction)
            for rank in range(grid.width.value):
                total = combine_stored(
                    reduction, total, shared + (rank * grid.abreast.value * lanes + item), pitch
                )
            store_partial(grid.partials, piece.line + item, piece.number, total)

    return store_lines if tiling.last else store_line


def _reducing_kernel(tiling: Tiling, step: Pass, real_bytes: int) -> Kernel:
    reduction, lanes, depth = step.reduction, tiling.lanes, tiling.depth
    store_partials, table_size = (
        _partial_storer(tiling, reduction),
        step.term_count * tiling.group_size * tiling.last,
    )
    states = len(reduction.identity) * tiling.group_size * lanes
    shared_bytes = (
        table_size + (states if tiling.last else shared_reals(len(reduction.identity), tiling.group_size))
    ) * real_bytes

    @unrolled
    def include(
        state: Values, images: Images, terms: Values, context: Context, piece: Piece, first: int
    ) -> Values:
        for cell in read_ahead(tiling, images, piece, first, streaming=False):
            state = include_if(cell.exists, reduction, state, step.apply(cell.elements, terms, context))
        return state

    @kernel
    def reduce_pieces(item: NdItem, images: Images, context: Context, grid: Grid) -> None:
        shared, member = local_memory(shared_bytes), item.get_local_id(0)
        piece = locate(tiling, item.get_group().get_group_id(0), member, grid)
        terms = find_terms(tiling, step, context, piece, member, shared, grid)
        state, first = start(reduction, lanes), piece.rank
        while first < piece.length:
            state, first = include(state, images, terms, context, piece, first), first + depth * piece.width
        store_partials(state, piece, member, shared + table_size, grid)

    assert not step.writes
    return reduce_pieces


def _writing_kernel(tiling: Tiling, step: Pass, real_bytes: int) -> Kernel:
    lanes, depth = tiling.lanes, tiling.depth
    shared_bytes = (step.term_count * tiling.group_size if tiling.last else 1) * real_bytes

    @unrolled
    def write_some(images: Images, terms: Values, context: Context, piece: Piece, first: int) -> None:
        for cell in read_ahead(tiling, images, piece, first, streaming=step.inputs == 1):
            write_cell(step, cell, terms, context)

    @kernel
    def write_pieces(item: NdItem, images: Images, context: Context, grid: Grid) -> None:
        # Backwards, since what the pass before read last is still in cache.
        work_group, member = grid.work_groups - 1 - item.get_group().get_group_id(0), item.get_local_id(0)
        piece = locate(tiling, work_group, member, grid)
        terms = find_terms(tiling, step, context, piece, member, local_memory(shared_bytes), grid)
        first = piece.rank
        while first < piece.length:
            write_some(images, terms, context, piece, first)
            first += depth * piece.width
        first = piece.length + piece.rank
        while first < piece.extent:
            clear(step, moved(images, piece.start + first * piece.step), lanes)
            first += piece.width

    return write_pieces


def plan_stages(plan: Plan, stages: Sequence[Stage], images: Images, context: Context, lines: Lines) -> None:
    if gpu_channels.suits(plan, stages, lines):
        gpu_channels.plan_stages(plan, stages, images, context, lines)
        return
    partials, left = Partials.of(plan, lines, 1, None), list(stages)
    while left:
        stage = left.pop(0)
        if isinstance(stage, Total):
            plan_total(plan, stage, context, lines, partials)
            continue
        tiling = tiling_for(plan, lines, images, stage)
        held = held_vectors(plan, (stage, *left[:2]), images, lines, tiling)
        grid = cut_lines(plan, lines, stage.reduction, tiling, held)
        if held:
            plan_resident(
                plan, tiling._replace(depth=held), (stage, left.pop(0), left.pop(0)), images, context, grid
            )
        else:
            run = (_reducing_kernel if stage.reduction else _writing_kernel)(tiling, stage, plan.real_bytes)
            plan.launch_groups(run, grid.work_groups, images, context, sizes=grid)
        partials = grid.partials if stage.reduction else partials

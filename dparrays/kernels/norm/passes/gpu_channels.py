"""Batch norm of small maps with channels first: one work-group takes a channel through all stages.

    for each stage:
        a pass:   each item takes every `group_size`-th vector of the channel's lines, `depth` at a time
        a total:  the items combine their states, and the first records them

Short lines would otherwise each need a pivot, a partial and a share of the launches. The images come from
memory once, and later passes find them in cache.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from .... import language as lang
from ....language import Divisor, Kernel, NdItem, Pointer
from ....planning.plan import Plan
from ...blocks.loops import Values, iterate
from ...blocks.reduce import across_items, across_lanes, shared_reals, start
from ...blocks.work import moved
from . import Context, Images, Pass, Stages, Total, read
from .gpu_pieces import Cell, Tiling, apply_to, tiling_for
from .lines import Lines, line_start

_MOST_ELEMENTS = 64  # for each item
_DEPTH = 4


class _Sizes(NamedTuple):
    lines: Lines
    length: Divisor  # of a line, in vectors
    vectors: int  # of a channel


def suits(plan: Plan, stages: Stages, lines: Lines) -> bool:
    """A channel's lines are those of all samples, and there are channels enough to fill the device."""
    reduces = any(isinstance(stage, Pass) and stage.reduction for stage in stages)
    is_small = lines.per_group * lines.pixels <= _MOST_ELEMENTS * plan.group_size
    return reduces and is_small and lines.repeats.value > 1 and lines.groups >= plan.device.compute_units


def _run_pass(
    tiling: Tiling, step: Pass, images: Images, context: Context, channel: int, item: int, s: _Sizes
) -> Values:
    """Returns the item's state, if the pass reduces."""
    terms = step.terms(context, step.of_group(context, channel), channel * s.lines.per_group)

    def cell(index: int) -> Cell:
        line, vector = lang.div_mod(lang.minimum(index, s.vectors - 1), s.length)
        place = moved(images, line_start(s.lines, channel, line) + vector * tiling.lanes)
        return Cell(place, read(place, tiling.lanes), index < s.vectors)

    def visit(state: Values, turn: int) -> Values:
        cells = [cell((turn * _DEPTH + i) * tiling.group_size + item) for i in range(_DEPTH)]
        return apply_to(cells, step, terms, context, state)

    empty = start(step.reduction, tiling.lanes) if step.reduction else ()
    return iterate(0, lang.blocks_in(s.vectors, _DEPTH * tiling.group_size), empty, visit)


@functools.lru_cache(256)
def _kernel(tiling: Tiling, stages: Stages, real_bytes: int) -> Kernel:
    fields = max(len(stage.reduction.identity) for stage in stages if isinstance(stage, Total))
    shared_bytes = shared_reals(fields, tiling.group_size) * real_bytes

    @lang.unrolled
    def run_stages(
        images: Images, context: Context, channel: int, item: int, shared: Pointer, s: _Sizes
    ) -> None:
        for stage in stages:
            if isinstance(stage, Pass):
                state = _run_pass(tiling, stage, images, context, channel, item, s)
                continue
            state = across_lanes(stage.reduction, state)
            sums = across_items(stage.reduction, state, item, tiling.group_size, shared)
            lang.when(item == 0, functools.partial(stage.record, context, channel, sums))
            lang.barrier(fences_global=True)

    @lang.kernel
    def normalize_channels(item: NdItem, images: Images, context: Context, s: _Sizes) -> None:
        channel = item.get_group().get_group_id(0)
        run_stages(images, context, channel, item.get_local_id(0), lang.local_memory(shared_bytes), s)

    return normalize_channels


def plan_stages(plan: Plan, stages: Stages, images: Images, context: Context) -> None:
    lines = context.lines
    tiling = tiling_for(plan, lines, images, next(stage for stage in stages if isinstance(stage, Pass)))
    length = lines.pixels // tiling.lanes
    sizes = _Sizes(lines, lang.divisor(length), length * lines.per_group)
    plan.launch_groups(_kernel(tiling, stages, plan.real_bytes), lines.groups, images, context, sizes=sizes)

"""Small groups on a GPU: one work-group takes a group through all stages, in one launch.

    for each stage:
        a pass:   each item takes every `group_size`-th vector of the group, `depth` at a time
        a total:  the items combine their states, and the first records them

The images come from memory once, and later passes find them in cache. It serves batch norm of small maps,
whose short lines would otherwise each need a pivot and a partial, and arrays that are over before three
launches would be. It knows no lengths, and its reductions do not tell a group's lines apart.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from .... import language as lang
from ....language import Divisor, Kernel, NdItem
from ....planning.plan import Plan
from ...blocks.loops import Values, iterate
from ...blocks.reduce import across_items, across_lanes, shared_bytes_for, start
from ...blocks.work import moved
from . import Context, Images, Pass, Stages, Total, read
from .gpu_pieces import Cell, Tiling, apply_to
from .lines import Lines, element_at

_MOST_ELEMENTS = 64  # for each item
_DEPTH = 4


class _Runs(NamedTuple):
    """A group's adjacent elements: its lines, or with channels last its share of each pixel."""

    length: Divisor  # in vectors
    pitch: int  # elements from one to the next
    vectors: int  # of them all


def suits_batch_norm(plan: Plan, stages: Stages, lines: Lines) -> bool:
    """A channel's lines are those of all samples, and there are channels enough to fill the device."""
    reduces = any(isinstance(stage, Pass) and stage.reduction for stage in stages)
    is_small = lines.per_group * lines.pixels <= _MOST_ELEMENTS * plan.group_size
    return reduces and is_small and lines.repeats.value > 1 and lines.groups >= plan.device.compute_units


@functools.lru_cache(256)
def _kernel(tiling: Tiling, stages: Stages, is_one_channel: bool) -> Kernel:
    channels_last, lanes, group_size, depth, _ = tiling
    fields = max(len(stage.reduction.identity) for stage in stages if isinstance(stage, Total))

    def run_pass(step: Pass, images: Images, context: Context, group: int, item: int, runs: _Runs) -> Values:
        """Returns the item's state, if the pass reduces."""
        lines, known = context.lines, step.of_group(context, group)
        sample, within = lang.div_mod(group, lines.groups)
        first, channel = moved(images, element_at(lines, sample, within, 0, 0)), within * lines.per_group
        common = step.terms(context, known, channel) if is_one_channel else ()

        def fetch(index: int) -> tuple[Cell, Values]:
            run, vector = lang.div_mod(lang.minimum(index, runs.vectors - 1), runs.length)
            place = moved(first, run * runs.pitch + vector * lanes)
            terms = common or step.terms(context, known, channel + (vector if channels_last else run))
            return Cell(place, read(place, lanes), index < runs.vectors), terms

        def take_turn(state: Values, turn: int) -> Values:
            for cell, terms in [fetch((turn * depth + i) * group_size + item) for i in range(depth)]:
                state = apply_to([cell], step, terms, context, state)
            return state

        empty = start(step.reduction, lanes) if step.reduction else ()
        return iterate(0, lang.blocks_in(runs.vectors, depth * group_size), empty, take_turn)

    @lang.unrolled
    def run_stages(images: Images, context: Context, group: int, item: int, runs: _Runs) -> None:
        shared = lang.local_memory(shared_bytes_for(fields, group_size))
        for stage in stages:
            if isinstance(stage, Pass):
                state = run_pass(stage, images, context, group, item, runs)
                continue
            sums = across_items(
                stage.reduction, across_lanes(stage.reduction, state), item, group_size, shared
            )
            lang.when(item == 0, functools.partial(stage.record, context, group, sums))
            lang.barrier(fences_global=True)

    @lang.kernel
    def normalize_groups(item: NdItem, images: Images, context: Context, runs: _Runs) -> None:
        run_stages(images, context, item.get_group().get_group_id(0), item.get_local_id(0), runs)

    return normalize_groups


def plan_stages(plan: Plan, stages: Stages, images: Images, context: Context, lanes: int = 1) -> None:
    """More than one lane needs channels first."""
    lines, last = context.lines, bool(context.lines.channels_last)
    length, pitch = (lines.per_group, lines.channels) if last else (lines.pixels // lanes, lines.line_pitch)
    runs = _Runs(lang.divisor(length), pitch, lines.per_group * lines.pixels // lanes)
    tiling = Tiling(last, lanes, plan.group_size, _DEPTH)
    run = _kernel(tiling, stages, lines.repeats.value > 1)
    plan.launch_groups(run, lines.samples * lines.groups, images, context, sizes=runs)

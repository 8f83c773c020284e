"""The stages on a CPU: one kernel, which takes one unit (a group or a sample) through them all.

    for each of this worker's units:
        for each stage:  run the pass over the unit, or record the totals of its groups

If a unit fits the cache, the later passes find it there, and the images come from memory once. A reduction
tries plain sums first, and is redone with care if they are not finite. With too few units for the cores,
workers take parts of them, and then need each other's partials: a launch ends at each reduction.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from ....language import NdItem, device_func, div_mod, kernel, unrolled
from ....planning.plan import Plan
from ...blocks.work import my_tasks, worth_waking
from . import Context, Images, Pass, Stage, Total, cpu_first, cpu_last
from .cpu_units import Cut, Step
from .lines import Lines, Partials
from .totals import plan_total, total_recorder

_BATCH_ELEMENTS = 1 << 13  # small units take each stage together, so that their waits overlap


class _Schedule(NamedTuple):
    first_stage: int
    stop_stage: int
    batch: int  # units
    cuts: tuple[Cut, ...]


def _totalling_step(total: Total) -> Step:
    record = total_recorder(total)

    @device_func
    def total_groups(
        _images: Images, context: Context, cut: Cut, _worker: int, unit: int, _part: int
    ) -> None:
        """Every part records its unit's totals. They are the same for all, and it spares a launch."""
        groups = cut.lines.groups if cut.lines.channels_last else 1
        for group in range(unit * groups, (unit + 1) * groups):
            record(context, cut.partials, group, cut.partials.of_group)

    return total_groups


def _reducing_step(make: Callable[[int, Pass], Step], lanes: int, step: Pass) -> Step:
    full = make(lanes, step)
    if not step.reduction.quick:
        return full
    quick = make(lanes, step._replace(reduction=step.reduction.quick))

    @device_func
    def reduce_part(images: Images, context: Context, cut: Cut, worker: int, unit: int, part: int) -> None:
        if not quick(images, context, cut, worker, unit, part):
            full(images, context, cut, worker, unit, part)

    return reduce_part


def _then(before: Callable[..., None], number: int, step: Step, cut: int) -> Callable[..., None]:
    @device_func
    def run_stages(
        images: Images, context: Context, s: _Schedule, worker: int, units: Any, part: int
    ) -> None:
        before(images, context, s, worker, units, part)
        if s.first_stage <= number < s.stop_stage:
            for unit in range(units[0], units[1]):
                step(images, context, s.cuts[cut], worker, unit, part)

    return run_stages


def _plan_together(
    plan: Plan, stages: Sequence[Stage], images: Images, context: Context, lines: Lines
) -> Cut:
    """Returns the cut of the last reduction."""
    order, cuts, ends = cpu_last if lines.channels_last else cpu_first, list[Cut](), {0, len(stages)}
    run: Callable[..., None] = unrolled(lambda _images, _context, _s, _worker, _units, _part: None)
    grouped = False  # whether the last cut may have joined each group's lines
    for number, stage in enumerate(stages):
        if isinstance(stage, Pass) and stage.reduction:
            cuts.append(order.cut_lines(plan, lines, stage.reduction, stage.by_group))
            grouped = stage.by_group
            step = _reducing_step(order.reducing_step, plan.lanes, stage)
            ends |= {number + 1} if cuts[0].parts > 1 else set()
        else:
            if not cuts or (isinstance(stage, Pass) and grouped):
                cuts.append(order.cut_lines(plan, lines, None, by_group=False))
            step = (
                _totalling_step(stage) if isinstance(stage, Total) else order.writing_step(plan.lanes, stage)
            )
        run = _then(run, number, step, len(cuts) - 1)

    @kernel
    def run_units(item: NdItem, images: Images, context: Context, s: _Schedule) -> None:
        first, stop = my_tasks(item, s.cuts[0].units * s.cuts[0].parts)
        for task in range(first, stop, s.batch):
            unit, part = div_mod(task, s.cuts[0].parts)
            run(images, context, s, item.get_global_id(0), (unit, unit + min(s.batch, stop - task)), part)

    units, parts = cuts[0].units, cuts[0].parts
    batch = max(_BATCH_ELEMENTS * units // images[0].size, 1) if parts == 1 else 1
    for launch in itertools.pairwise(sorted(ends)):
        plan.launch_workers(
            run_units,
            worth_waking(units * parts, images[0].size),
            images,
            context,
            sizes=_Schedule(*launch, batch, tuple(cuts)),
        )
    return cuts[-1]


def plan_stages(plan: Plan, stages: Sequence[Stage], images: Images, context: Context, lines: Lines) -> None:
    """A channel's total needs every sample, so it is a launch of its own."""
    partials = Partials.of(plan, lines, 1, None)
    for _, run in itertools.groupby(stages, lambda stage: isinstance(stage, Total) and stage.by_channel):
        first, *others = run
        if isinstance(first, Total) and first.by_channel:
            for total in (first, *others):
                plan_total(plan, cast("Total", total), context, lines, partials)
        else:
            partials = _plan_together(plan, [first, *others], images, context, lines).partials

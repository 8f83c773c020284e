"""The stages on a CPU: one kernel, which takes one unit (a group or a sample) through them all.

    for each unit that this worker claims:
        for each stage:  run the pass over the unit, or record the totals of its groups

If a unit fits the cache, the later passes find it there, and the images come from memory once. A reduction
tries plain sums first, and is redone with care if they are not finite. With too few units for the cores,
workers take parts of them, and then need each other's partials: a launch ends at each reduction.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from .... import language as lang
from ....language import Kernel, NdItem
from ....planning.plan import Plan, Tasks
from ...blocks.work import first_tasks, next_tasks, streaming_tasks
from . import Context, Images, Pass, Stages, Total, cpu_first, cpu_last
from .cpu_units import Cut, Step, portion
from .totals import plan_total, total_recorder

_BATCH_ELEMENTS = 1 << 13  # small units take each stage together, so that their waits overlap
_MOST_REPEATS = 4  # parts that each work out all their unit's totals, which spares a launch


class _Schedule(NamedTuple):
    tasks: Tasks  # the units' parts
    first_stage: int
    stop_stage: int
    batch: int  # units
    cuts: tuple[Cut, ...]


def _totalling_step(total: Total) -> Step:
    record = total_recorder(total)

    @lang.device_func
    def total_groups(_images: Images, context: Context, cut: Cut, _worker: int, unit: int, part: int) -> None:
        groups = cut.lines.groups if cut.lines.channels_last else 1
        first, stop = portion(groups, part, cut) if cut.parts > _MOST_REPEATS else (0, groups)
        for group in range(unit * groups + first, unit * groups + stop):
            record(context, cut.partials, group, cut.partials.of_group)

    return total_groups


def _reducing_step(make: Callable[[int, Pass], Step], lanes: int, step: Pass) -> Step:
    full = make(lanes, step)
    if not step.reduction.quick:
        return full
    quick = make(lanes, step._replace(reduction=step.reduction.quick))

    @lang.device_func
    def reduce_part(images: Images, context: Context, cut: Cut, worker: int, unit: int, part: int) -> None:
        if not quick(images, context, cut, worker, unit, part):
            full(images, context, cut, worker, unit, part)

    return reduce_part


def _then(before: Callable[..., None], number: int, step: Step, cut: int) -> Callable[..., None]:
    @lang.device_func
    def run_stages(
        images: Images, context: Context, s: _Schedule, worker: int, units: Any, part: int
    ) -> None:
        before(images, context, s, worker, units, part)
        if s.first_stage <= number < s.stop_stage:
            for unit in range(units[0], units[1]):
                step(images, context, s.cuts[cut], worker, unit, part)

    return run_stages


def _cutting_stages(stages: Stages) -> list[int]:
    """For each stage, the one whose cut it uses. A cut that joins a group's lines does not suit a writer."""
    owners: list[int] = []
    for number, stage in enumerate(stages):
        last = stages[owners[-1]] if owners else None
        joined = isinstance(last, Pass) and last.by_group
        cuts_anew = not last or (isinstance(stage, Pass) and (stage.reduction or joined))
        owners.append(number if cuts_anew else owners[-1])
    return owners


@functools.lru_cache(256)
def _kernel(stages: Stages, channels_last: bool, lanes: int) -> Kernel:
    order, owners = cpu_last if channels_last else cpu_first, _cutting_stages(stages)
    run: Callable[..., None] = lang.unrolled(lambda _images, _context, _s, _worker, _units, _part: None)
    for number, stage in enumerate(stages):
        if isinstance(stage, Total):
            step = _totalling_step(stage)
        elif stage.reduction:
            step = _reducing_step(order.reducing_step, lanes, stage)
        else:
            step = order.writing_step(lanes, stage)
        run = _then(run, number, step, sorted(set(owners)).index(owners[number]))

    @lang.kernel
    def run_units(item: NdItem, images: Images, context: Context, s: _Schedule) -> None:
        first, stop = first_tasks(item, s.tasks)
        while first < stop:
            for task in range(first, stop, s.batch):
                unit, part = lang.div_mod(task, s.cuts[0].parts)
                run(images, context, s, item.get_global_id(0), (unit, unit + min(s.batch, stop - task)), part)
            first, stop = next_tasks(item, s.tasks, first)

    return run_units


def plan_stages(plan: Plan, stages: Stages, images: Images, context: Context) -> None:
    """A total by channel, which comes last if at all, needs every sample. So it is a launch of its own."""
    lines, last, size = context.lines, stages[-1], images[0].size
    by_channel = last if isinstance(last, Total) and last.by_channel else None
    stages, order = stages[:-1] if by_channel else stages, cpu_last if lines.channels_last else cpu_first
    cutting = (stages[number] for number in sorted(set(_cutting_stages(stages))))
    cuts = tuple(
        order.cut_lines(plan, lines, s if isinstance(s, Pass) and s.reduction else None) for s in cutting
    )
    units, parts = cuts[0].units, cuts[0].parts
    batch = max(_BATCH_ELEMENTS * units // size, 1) if parts == 1 else 1
    ends = [  # of the stages whose results other parts need
        number + 1
        for number, stage in enumerate(stages[:-1])
        if stage.reduction and parts > (_MOST_REPEATS if isinstance(stage, Total) else 1)
    ]
    run = _kernel(stages, bool(lines.channels_last), plan.lanes)
    for first, stop in itertools.pairwise([0, *ends, len(stages)]):
        tasks = streaming_tasks(plan, units * parts, size)
        plan.launch_workers(run, tasks, images, context, sizes=_Schedule(tasks, first, stop, batch, cuts))
    if by_channel:
        plan_total(plan, by_channel, context, cuts[-1].partials)

"""Group norm on the CPU.

With enough units for the cores, one launch does all steps of a unit in a row, and the later ones
find it in cache. With few, each step is a launch of the same kernel, with units cut into parts.
"""

from __future__ import annotations

import math
from types import ModuleType

from ...lang import Item, Kernel, Pointer, kernel, unravel, unrolled
from ...layout import CHANNELS_LAST, Axes
from ...plan import Plan
from ...problems import GroupNorm, GroupNormBackward
from ..copies import image_order
from ..work import my_tasks
from . import cpu_first, cpu_last
from .cpu_steps import Schedule, portion
from .formulas import Images, Tables, epilogue_of, gradient_passes, normalizing_pass
from .totals import dense_images, merge, moment_recorder, plan_parameter_gradients, plan_tables, record_drift

MEASURE, RECORD_MOMENTS, ADD_GRADIENTS, RECORD_DRIFT, WRITE = 1, 2, 4, 8, 16
_SMALLEST_SHARED = 1 << 16  # elements: below this, more launches cost more than idle cores


@unrolled
def _skip(_images: Images, _t: Tables, _workspace: Pointer, _unit: int, _part: int, _s: Schedule) -> None:
    pass


def _kernel(order: ModuleType, lanes: int, problem: GroupNorm, backward: bool) -> Kernel:
    measure = order.measuring_step(lanes)
    record_moments = moment_recorder(problem.eps)
    add_gradients = _skip
    if backward:
        summing, writing = gradient_passes(epilogue_of(problem))
        add_gradients = order.summing_step(lanes, summing)
    else:
        writing = normalizing_pass(problem)
    write = order.writing_step(lanes, writing)

    @kernel
    def group_norm(item: Item, images: Images, t: Tables, workspaces: Pointer, s: Schedule) -> None:
        workspace = workspaces + item.get_global_id(0) * cpu_last.WORKSPACE_ROWS * s.width
        groups = s.norm.samples * s.norm.groups // s.units
        start, stop = my_tasks(item, s.units * s.parts)
        for task in range(start, stop):
            unit, part = unravel(task, (0, s.parts))
            first, last = portion(groups, part, s)
            if s.steps & MEASURE:
                measure(images, t, workspace, unit, part, s)
            if s.steps & RECORD_MOMENTS:
                for group in range(unit * groups + first, unit * groups + last):
                    partials = t.partials + 4 * group * s.norm.chunks
                    record_moments(t, group, merge(partials, (s.norm.chunks, 1), (4, 1), 1), s.norm)
            if backward and s.steps & ADD_GRADIENTS:
                add_gradients(images, t, workspace, unit, part, s)
            if backward and s.steps & RECORD_DRIFT:
                for group in range(unit * groups + first, unit * groups + last):
                    record_drift(t, group, s.norm)
            if s.steps & WRITE:
                write(images, t, workspace, unit, part, s)

    return group_norm


def _plan(plan: Plan, problem: GroupNorm, backward: GroupNormBackward | None) -> None:
    shape, cores, order = Axes(*problem.x.shape), plan.device.compute_units, image_order(problem.x)
    steps_of, units = (cpu_last, shape.n) if order == CHANNELS_LAST else (cpu_first, problem.count.size)
    together = units % cores == 0 or units >= 8 * cores or problem.x.size < _SMALLEST_SHARED
    parts = 1 if together else cores // math.gcd(cores, units)
    span, chunks, pieces, width = steps_of.cut(problem, plan.lanes, parts)
    tables, sizes = plan_tables(plan, problem, backward, chunks, pieces)
    steps = [] if problem.given else [MEASURE, RECORD_MOMENTS]
    steps += [ADD_GRADIENTS, RECORD_DRIFT] if backward else []
    steps += [WRITE] if problem.y or (backward and backward.x_grad) else []
    normalize = _kernel(steps_of, plan.lanes, problem, backward is not None)
    workspaces = plan.scratch((plan.workers(units * parts), cpu_last.WORKSPACE_ROWS, width))
    with dense_images(plan, problem, backward, order) as images:
        for launched in [sum(steps)] if together else steps:
            schedule = Schedule(sizes, launched, units, parts, span, width)
            plan.launch_workers(normalize, units * parts, images, tables, workspaces, sizes=schedule)
    if backward:
        plan_parameter_gradients(plan, backward, tables, sizes)


def plan_forward(problem: GroupNorm, plan: Plan) -> None:
    _plan(plan, problem, None)


def plan_backward(problem: GroupNormBackward, plan: Plan) -> None:
    _plan(plan, problem.forward, problem)

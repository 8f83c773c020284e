"""Group norm on the CPU.

With enough units for the cores, one launch does all steps of a unit in a row, and the later ones
find it in cache. With few, units are cut into parts, and each pass is a launch of the same kernel.
"""

from __future__ import annotations

import math
from types import ModuleType

from ...lang import Kernel, NdItem, Pointer, kernel, unravel, unrolled
from ...layout import CHANNELS_LAST, Axes
from ...plan import Plan
from ...problems import GroupNorm, GroupNormBackward
from ..blocks.copy import image_order
from ..blocks.work import my_tasks
from . import cpu_first, cpu_last
from .cpu_steps import Schedule
from .formulas import Images, Tables, gradient_passes, normalizing_pass
from .totals import (
    Given,
    dense_images,
    given_operands,
    given_recorder,
    merge,
    moment_recorder,
    plan_tables,
    record_drift,
    record_parameter_gradients,
)

TAKE_GIVEN, MEASURE, RECORD_MOMENTS, ADD_GRADIENTS, RECORD_DRIFT, WRITE, PARAMETERS = (
    1 << i for i in range(7)
)
_BATCH_ELEMENTS = 1 << 13  # small units take each step together, so that their waits overlap
_SMALLEST_SHARED = 1 << 16  # elements: below this, more launches cost more than idle cores


@unrolled
def _skip(_images: Images, _t: Tables, _workspace: Pointer, _unit: int, _part: int, _s: Schedule) -> None:
    pass


def _kernel(order: ModuleType, lanes: int, problem: GroupNorm, backward: bool, parks: bool) -> Kernel:
    measure = order.measuring_step(lanes)
    record_moments, record_given = moment_recorder(problem.eps), given_recorder(problem.eps)
    add_gradients = _skip
    if backward:
        summing, writing = gradient_passes(problem, parks)
        add_gradients = order.summing_step(lanes, summing)
    else:
        writing = normalizing_pass(problem)
    write = order.writing_step(lanes, writing)

    @kernel
    def group_norm(
        item: NdItem, images: Images, t: Tables, given: Given, workspaces: Pointer, s: Schedule
    ) -> None:
        workspace = workspaces + item.get_global_id(0) * cpu_last.WORKSPACE_ROWS * s.width
        groups = s.norm.samples * s.norm.groups // s.units
        start, stop = my_tasks(item, s.units * s.parts)
        for task in range(start, stop, s.batch):
            first, part = unravel(task, (0, s.parts))
            last = first + min(s.batch, stop - task)
            for unit in range(first, last if s.steps & MEASURE else 0):
                measure(images, t, workspace, unit, part, s)
            # Every part records its unit's totals. They write the same values, and it spares a launch.
            for group in range(first * groups, last * groups):
                if s.steps & TAKE_GIVEN:
                    record_given(t, group, given, s.given, s.norm)
                if s.steps & RECORD_MOMENTS:
                    partials = t.partials + 4 * group * s.norm.chunks
                    record_moments(t, group, merge(partials, (s.norm.chunks, 1), (4, 1), 1), s.norm)
            for unit in range(first, last if backward and s.steps & ADD_GRADIENTS else 0):
                add_gradients(images, t, workspace, unit, part, s)
            if backward and s.steps & RECORD_DRIFT:
                for group in range(first * groups, last * groups):
                    record_drift(t, group, s.norm)
            for unit in range(first, last if s.steps & WRITE else 0):
                write(images, t, workspace, unit, part, s)
        if backward and s.steps & PARAMETERS:
            start, stop = my_tasks(item, s.norm.groups)
            for group in range(start, stop):
                for within in range(s.norm.per_group):
                    record_parameter_gradients(t, group, within, s.norm)

    return group_norm


def _launches(problem: GroupNorm, backward: GroupNormBackward | None, together: bool) -> list[int]:
    """The steps of each launch."""
    launches = [TAKE_GIVEN] if problem.given else [MEASURE, RECORD_MOMENTS]
    if backward:
        launches[-1] |= ADD_GRADIENTS
        launches.append(RECORD_DRIFT | WRITE if backward.x_grad else 0)
    elif problem.y:
        launches[-1] |= WRITE
    if together:
        launches = [sum(launches), 0]
    if backward and (backward.weight_grad or backward.bias_grad):
        launches[-1] |= PARAMETERS
    return [steps for steps in launches if steps]


def _plan(plan: Plan, problem: GroupNorm, backward: GroupNormBackward | None) -> None:
    shape, cores, order = Axes(*problem.x.shape), plan.device.compute_units, image_order(problem.x)
    steps_of, units = (cpu_last, shape.n) if order == CHANNELS_LAST else (cpu_first, problem.count.size)
    together = units % cores == 0 or units >= 8 * cores or problem.x.size < _SMALLEST_SHARED
    parts = 1 if together else cores // math.gcd(cores, units)
    batch = max(_BATCH_ELEMENTS * units // max(problem.x.size, 1), 1) if together else 1
    span, chunks, pieces, width = steps_of.cut(problem, plan.lanes, parts)
    tables, sizes = plan_tables(plan, problem, backward, chunks, pieces)
    given, strides = given_operands(plan, problem)
    x_grad = backward and backward.x_grad
    parks = bool(x_grad and x_grad.dtype == plan.real and not problem.activation.is_identity)
    normalize = _kernel(steps_of, plan.lanes, problem, backward is not None, parks)
    workspaces = plan.scratch((plan.workers(units * parts), cpu_last.WORKSPACE_ROWS, width))
    with dense_images(plan, problem, backward, order) as images:
        for steps in _launches(problem, backward, together):
            schedule = Schedule(sizes, strides, steps, units, parts, batch, span, width)
            plan.launch_workers(normalize, units * parts, images, tables, given, workspaces, sizes=schedule)


def plan_forward(problem: GroupNorm, plan: Plan) -> None:
    _plan(plan, problem, None)


def plan_backward(problem: GroupNormBackward, plan: Plan) -> None:
    _plan(plan, problem.forward, problem)

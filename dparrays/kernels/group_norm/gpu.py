"""Group norm on a GPU. A group is split over many work-groups, so even a single one fills the device."""

from __future__ import annotations

from ...lang import Kernel, divisor
from ...layout import CHANNELS_LAST, Axes
from ...plan import Plan, ceil_div
from ...problems import GroupNorm, GroupNormBackward
from ..copies import image_order
from ..work import vector_lanes
from . import gpu_passes, gpu_totals
from .formulas import epilogue_of, gradient_passes, normalizing_pass
from .totals import dense_images, plan_given, plan_tables

_FEWEST_VECTORS, _MOST_VECTORS = 4, 32  # for each item
_MOST_TEAMS = 16  # channels last: side by side; fewer teams are larger, and leave fewer partials
_GROUPS_PER_UNIT = 2  # work-groups for each compute unit, before pieces grow


def _plan(plan: Plan, problem: GroupNorm, backward: GroupNormBackward | None) -> None:
    size, order, group_size = Axes(*problem.x.shape), image_order(problem.x), plan.group_size
    pixels, last, groups = size.d * size.h * size.w, order == CHANNELS_LAST, problem.count.size
    with dense_images(plan, problem, backward, order) as images:
        lines = (image.view((size.c if last else pixels // problem.steps,), (1,)) for image in images)
        lanes = vector_lanes(0, *lines)
        wanted = problem.x.size // (lanes * group_size * _GROUPS_PER_UNIT * plan.device.compute_units)
        vectors = min(max(1 << max(wanted.bit_length() - 1, 0), _FEWEST_VECTORS), _MOST_VECTORS)
        if last:
            length, sides = pixels, ceil_div(size.c // lanes, _MOST_TEAMS)
            teams = ceil_div(size.c // lanes, sides)
            team = group_size // teams
        else:
            length, sides = pixels // lanes, 1
            team = min(1 << (ceil_div(length, vectors) - 1).bit_length(), group_size)
            teams = group_size // team
        span = team * vectors
        pieces = ceil_div(length, span)
        work_groups = size.n * pieces * sides if last else ceil_div(size.n * size.c * pieces, teams)
        tables, norm = plan_tables(plan, problem, backward, size.c // problem.groups * pieces, pieces)
        plan_given(plan, problem, tables, norm)
        divisors = map(divisor, (teams, team, sides, pieces, size.c, norm.per_group))
        grid = gpu_passes.Grid._make((norm, work_groups, *divisors, length, span))
        shape = gpu_passes.Shape(last, lanes, 4, group_size, plan.real_bytes)

        def launch(step: Kernel) -> None:
            plan.launch_groups(step, work_groups, images, tables, sizes=grid)

        if not problem.given:
            launch(gpu_passes.measuring_kernel(shape))
            gpu_totals.plan_totals(plan, gpu_totals.moments(problem.eps), tables, norm, groups, norm.chunks)
        if backward:
            shape = shape._replace(depth=2)  # it reads two or three images
            summing, differentiating = gradient_passes(epilogue_of(problem))
            launch(gpu_passes.summing_kernel(shape, summing))
            if backward.x_grad:
                gpu_totals.plan_totals(plan, gpu_totals.DRIFTS, tables, norm, groups, norm.chunks)
                launch(gpu_passes.writing_kernel(shape, differentiating, streaming=False))
            if backward.weight_grad or backward.bias_grad:
                gpu_totals.plan_totals(
                    plan, gpu_totals.PARAMETER_GRADIENTS, tables, norm, size.c, size.n * pieces
                )
        elif problem.y:
            launch(gpu_passes.writing_kernel(shape, normalizing_pass(problem), streaming=True))


def plan_forward(problem: GroupNorm, plan: Plan) -> None:
    _plan(plan, problem, None)


def plan_backward(problem: GroupNormBackward, plan: Plan) -> None:
    _plan(plan, problem.forward, problem)

"""Group norm on a GPU. A group is split over many work-groups, so even a single one fills the device."""

from __future__ import annotations

import math
from typing import Any

from ...lang import Kernel, divisor
from ...layout import CHANNELS_LAST, Axes
from ...plan import Plan, ceil_div
from ...problems import GroupNorm, GroupNormBackward
from ..blocks.copy import image_order, plan_copy
from ..blocks.work import vector_lanes
from . import gpu_passes, gpu_totals
from .formulas import Pass, gradient_passes, normalizing_pass
from .gpu_resident import COUNTER_PITCH, resident_kernel
from .gpu_totals import Totalling
from .totals import dense_images, plan_given, plan_tables

_FEWEST_VECTORS, _MOST_VECTORS = 4, 32  # for each item
_HELD_BYTES = 512  # of each item's registers, in a single launch
_CACHED_BYTES = 64 << 20  # below this, a second pass finds much of the images in cache
_MOST_TEAMS = 16  # channels last: side by side; fewer teams are larger, and leave fewer partials
_GROUPS_PER_UNIT = 2  # work-groups for each compute unit, before pieces grow


def _resident_vectors(plan: Plan, problem: GroupNorm, lanes: int, images: int) -> int:
    """How many each item would hold of each of so many images, or zero if a single launch does not suit."""
    size = Axes(*problem.x.shape)
    # With halves, or with pieces that are not nearly full, the waiting costs more than a second read.
    large = problem.x.itemsize >= 4 and problem.x.size * problem.x.itemsize * images >= _CACHED_BYTES
    if not large or image_order(problem.x) == CHANNELS_LAST or problem.lengths or lanes == 1:
        return 0
    vectors = 1 << ((_HELD_BYTES // (images * lanes * plan.real_bytes)).bit_length() - 1)
    filled = size.d * size.h * size.w / (lanes * vectors * plan.group_size)
    most = min(plan.device.compute_units // 4, plan.group_size) if plan.device.cooperative_groups else 1
    return (
        vectors
        if filled >= 0.85 * math.ceil(filled) and size.c // problem.groups * math.ceil(filled) <= most
        else 0
    )


class _Passes:
    """Cuts dense images into pieces, and launches passes over them."""

    def __init__(
        self, plan: Plan, problem: GroupNorm, backward: GroupNormBackward | None, images: Any
    ) -> None:
        size = Axes(*problem.x.shape)
        group_size = plan.group_size
        last = image_order(problem.x) == CHANNELS_LAST
        pixels = size.d * size.h * size.w
        lanes = vector_lanes(
            0, *(image.view((size.c if last else pixels // problem.steps,), (1,)) for image in images)
        )
        twice = backward.x_grad if backward else problem.y and not problem.given
        self.held = (
            _resident_vectors(plan, problem, lanes, 1 + bool(backward) + bool(problem.residual))
            if twice
            else 0
        )
        wanted = problem.x.size // (lanes * group_size * _GROUPS_PER_UNIT * plan.device.compute_units)
        vectors = self.held or min(max(1 << max(wanted.bit_length() - 1, 0), _FEWEST_VECTORS), _MOST_VECTORS)
        if last:
            length, sides = pixels, ceil_div(size.c // lanes, _MOST_TEAMS)
            teams = ceil_div(size.c // lanes, sides)
            team = group_size // teams
        else:
            length, sides = pixels // lanes, 1
            team = min(1 << (ceil_div(length, vectors) - 1).bit_length(), group_size)
            teams = group_size // team
        pieces = ceil_div(length, team * vectors)
        work_groups = size.n * pieces * sides if last else ceil_div(size.n * size.c * pieces, teams)
        self.plan, self.images, self.groups = plan, images, problem.count.size
        self.tables, self.norm = plan_tables(
            plan, problem, backward, size.c // problem.groups * pieces, pieces
        )
        divisors = map(divisor, (teams, team, sides, pieces, size.c, self.norm.per_group))
        self.grid = gpu_passes.Grid._make((self.norm, work_groups, *divisors, length, team * vectors))
        self.shape = gpu_passes.Shape(last, lanes, 4, group_size, plan.real_bytes)

    def launch(self, step: Kernel) -> None:
        self.plan.launch_groups(step, self.grid.work_groups, self.images, self.tables, sizes=self.grid)

    def total_groups(self, totalling: Totalling) -> None:
        gpu_totals.plan_totals(self.plan, totalling, self.tables, self.norm, self.groups, self.norm.chunks)

    def launch_resident(self, summing: Pass | None, totalling: Totalling, writing: Pass) -> None:
        plan, meets = self.plan, self.norm.chunks > 1
        counters = plan.scratch(
            (self.groups, COUNTER_PITCH), "float32"
        )  # a real zero has the bits of an integer one
        if meets:
            plan_copy(plan, plan.filled(counters.shape), counters)
        both = resident_kernel(self.shape._replace(depth=self.held), summing, totalling, writing, meets)
        abreast = min(max(plan.device.compute_units // self.norm.chunks, 1), self.groups) * self.norm.chunks
        plan.launch_groups(
            both, abreast, self.images, self.tables, counters, sizes=self.grid, cooperative=meets
        )


def _plan(plan: Plan, problem: GroupNorm, backward: GroupNormBackward | None) -> None:
    with dense_images(plan, problem, backward, image_order(problem.x)) as images:
        passes, moments = _Passes(plan, problem, backward, images), gpu_totals.moments(problem.eps)
        plan_given(plan, problem, passes.tables, passes.norm)
        if passes.held and not backward:
            passes.launch_resident(None, moments, normalizing_pass(problem))
            return
        if not problem.given:
            passes.launch(gpu_passes.measuring_kernel(passes.shape))
            passes.total_groups(moments)
        if backward:
            _plan_gradients(passes, backward)
        elif problem.y:
            passes.launch(gpu_passes.writing_kernel(passes.shape, normalizing_pass(problem), streaming=True))


def _plan_gradients(passes: _Passes, problem: GroupNormBackward) -> None:
    shape, norm = passes.shape._replace(depth=2), passes.norm  # it reads two or three images
    summing, differentiating = gradient_passes(problem.forward)
    if passes.held:
        passes.launch_resident(summing, gpu_totals.DRIFTS, differentiating)
    else:
        passes.launch(gpu_passes.summing_kernel(shape, summing))
        if problem.x_grad:
            passes.total_groups(gpu_totals.DRIFTS)
            passes.launch(gpu_passes.writing_kernel(shape, differentiating, streaming=False))
    if problem.weight_grad or problem.bias_grad:
        entries = norm.samples * norm.pieces
        gpu_totals.plan_totals(
            passes.plan, gpu_totals.PARAMETER_GRADIENTS, passes.tables, norm, norm.channels, entries
        )


def plan_forward(problem: GroupNorm, plan: Plan) -> None:
    _plan(plan, problem, None)


def plan_backward(problem: GroupNormBackward, plan: Plan) -> None:
    _plan(plan, problem.forward, problem)

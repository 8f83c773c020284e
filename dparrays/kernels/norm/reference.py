"""Group norm as its formula: one work item for each group, channel or result."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...lang import Kernel, NdItem, Pointer, kernel, offset, splat, unravel, unrolled
from ...layout import Axes, Shape
from ...plan import Plan
from ...problems import GroupNorm, GroupNormBackward
from .formulas import Images, Pass, Sizes, Tables, gradient_passes, normalizing_pass, valid_pixels
from .totals import (
    add,
    empty_sum,
    moment_recorder,
    plan_given,
    plan_parameter_gradients,
    plan_tables,
    record_drift,
)


class _Sizes(NamedTuple):
    total: int
    norm: Sizes
    shape: Axes
    strides: tuple[Shape, ...]  # of each of the images


@unrolled
def _element(images: Images, index: int, s: _Sizes) -> Images:
    """Where the images have the element that is `index`-th in (n, c, d, h, w) order."""
    position = unravel(index, s.shape)
    pairs: list[tuple[Pointer, Shape]] = list(zip(images, s.strides, strict=True))
    return Images(*(image + offset(position, strides) for image, strides in pairs))


def _statistics_kernel(eps: float) -> Kernel:
    record = moment_recorder(eps)

    @kernel
    def group_statistics(item: NdItem, images: Images, t: Tables, s: _Sizes) -> None:
        for group in range(item.get_global_id(0), s.total, item.get_global_range(0)):
            first = group * s.norm.per_group * s.norm.pixels
            valid = valid_pixels(t, group // s.norm.groups, s.norm)
            count, total, squares = s.norm.per_group * valid, empty_sum(), empty_sum()
            centre = _element(images, first, s).x[0] if count else splat(0.0)
            for _ in range(2):  # the second time about the mean, where nothing cancels
                centre, total, squares = centre + total[0] / max(count, 1), empty_sum(), empty_sum()
                for channel in range(s.norm.per_group):
                    for pixel in range(valid):
                        d = _element(images, first + channel * s.norm.pixels + pixel, s).x[0] - centre
                        total, squares = add(total, d), add(squares, d * d)
            record(t, group, (splat(count), centre, total[0], squares[0]), s.norm)

    return group_statistics


def _elementwise_kernel(formula: Pass) -> Kernel:
    terms, element, clear = formula.terms, formula.element, formula.clear

    @kernel
    def group_norm(item: NdItem, images: Images, t: Tables, s: _Sizes) -> None:
        for index in range(item.get_global_id(0), s.total, item.get_global_range(0)):
            row, pixel = unravel(index, (0, s.norm.pixels))
            if pixel < valid_pixels(t, row // s.norm.channels, s.norm):
                constants = terms(t, row // s.norm.per_group, row % s.norm.channels, s.norm)
                element(_element(images, index, s), 1, None, constants)
            else:
                clear(_element(images, index, s), 1, None)

    return group_norm


def _gradient_sums_kernel(formula: Pass) -> Kernel:
    terms, element = formula.terms, formula.element

    @kernel
    def gradient_sums(item: NdItem, images: Images, t: Tables, s: _Sizes) -> None:
        for group in range(item.get_global_id(0), s.total, item.get_global_range(0)):
            for row in range(group * s.norm.per_group, (group + 1) * s.norm.per_group):
                constants = terms(t, group, row % s.norm.channels, s.norm)
                plain = empty_sum()
                weighted = empty_sum()
                for pixel in range(valid_pixels(t, group // s.norm.groups, s.norm)):
                    g, d = element(_element(images, row * s.norm.pixels + pixel, s), 1, None, constants)
                    plain, weighted = add(plain, g), add(weighted, g * d)
                t.sums[2 * row], t.sums[2 * row + 1] = plain[0], weighted[0]
            record_drift(t, group, s.norm)

    return gradient_sums


def _plan(plan: Plan, problem: GroupNorm, backward: GroupNormBackward | None) -> None:
    x, groups = problem.x, problem.count.size
    tables, sizes = plan_tables(plan, problem, backward, 1, 1)
    plan_given(plan, problem, tables, sizes)
    written = (
        (backward.grad, backward.x_grad, backward.residual_grad) if backward else (None, problem.y, None)
    )
    images: list[Any] = [image or x for image in (x, problem.residual, *written)]
    strides = tuple(image.strides for image in images)

    def launch(step: Kernel, total: int) -> None:
        plan.launch_items(
            step, total, Images(*images), tables, sizes=_Sizes(total, sizes, Axes(*x.shape), strides)
        )

    if not problem.given:
        launch(_statistics_kernel(problem.eps), groups)
    if backward:
        summing, differentiating = gradient_passes(problem)
        launch(_gradient_sums_kernel(summing), groups)
        if backward.x_grad:
            launch(_elementwise_kernel(differentiating), x.size)
        plan_parameter_gradients(plan, backward, tables, sizes)
    elif problem.y:
        launch(_elementwise_kernel(normalizing_pass(problem)), x.size)


def plan_forward(problem: GroupNorm, plan: Plan) -> None:
    _plan(plan, problem, None)


def plan_backward(problem: GroupNormBackward, plan: Plan) -> None:
    _plan(plan, problem.forward, problem)

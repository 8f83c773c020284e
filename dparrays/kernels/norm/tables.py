"""What group norm's stages are given, and what they leave for each other."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from ... import language as lang
from ...language import Pointer, Vec
from ...layout import Shape
from ...planning.plan import Plan
from ...problems import GivenStats, GroupNorm, GroupNormBackward
from ..blocks.copy import image_order, packed, packed_result, parameter
from ..blocks.reduce import load_values, store_values
from ..blocks.reduce.moments import Statistics, samples_among
from ..blocks.reduce.sums import is_finite
from .passes.lines import Lines, element_at, parameter_of, valid_pixels

_LARGEST_ROOT = 1.8e19  # of a finite float32


class Images(NamedTuple):
    """The arrays of the shape of x. Those that a call lacks repeat x."""

    x: Any
    residual: Any
    grad: Any
    result: Any  # y or dx
    residual_grad: Any


class Group(NamedTuple):
    pivot: Vec
    mean: Vec
    remainder: Vec
    scale: Vec  # r
    level: Vec
    slope: Vec


class Given(NamedTuple):
    """A caller's `GivenStats`: just the mean and variance, or all four with zeros for one that it lacks."""

    arrays: tuple[Any, ...]
    strides: tuple[Shape, ...]

    @classmethod
    def of(cls, plan: Plan, stats: GivenStats | None, shape: Shape) -> Given:
        has_hidden = stats and (stats.remainder or stats.deviation)
        arrays = tuple(tensor or plan.filled(shape) for tensor in stats or () if tensor or has_hidden)
        return cls(arrays, tuple(tensor.strides for tensor in arrays))


class Tables(NamedTuple):
    lines: Lines
    x: Any  # for the pivots
    samples: Shape  # where theirs lie, from a whole group's start
    weight: Any
    bias: Any
    eps: Any
    out_scale: float
    activation: tuple[float, ...]  # its parameters
    given: Given
    groups: Any  # a `Group` for each of the batch's
    moments: Any  # [field of `Statistics`][group of the batch]
    counts: Any
    weight_grad: Any
    bias_grad: Any


@contextmanager
def plan_operands(
    plan: Plan, problem: GroupNorm, backward: GroupNormBackward | None
) -> Iterator[tuple[Images, Tables]]:
    """For the launches inside the block. The images are dense, in the nearer of two orders to that of x."""
    order, channels = image_order(problem.x), problem.x.shape[1]
    inputs = problem.x, problem.residual, backward.grad if backward else None
    results = (backward.x_grad, backward.residual_grad) if backward else (problem.y, None)
    lines = Lines.of(plan, problem.x, problem.groups, problem.lengths, problem.steps)
    lines = lines.across_batch() if problem.across_batch else lines
    samples = zip(samples_among(lines.per_group), samples_among(lines.pixels), strict=True)
    with ExitStack() as stack:
        dense = [image and packed(plan, image, order) for image in inputs]
        dense += [image and stack.enter_context(packed_result(plan, image, order)) for image in results]
        tables = Tables(
            lines=lines,
            x=dense[0],
            samples=tuple(element_at(lines, 0, 0, *place) for place in samples),
            weight=parameter(plan, problem.weight, channels, default=1.0),
            bias=parameter(plan, problem.bias, channels),
            eps=float(problem.eps),
            out_scale=float(problem.out_scale),
            activation=problem.activation.parameters,
            given=Given.of(plan, problem.given, problem.count.shape),
            groups=plan.scratch((problem.count.size, len(Group._fields))),
            moments=problem.moments,
            counts=problem.count,
            weight_grad=(backward.weight_grad or plan.scratch((channels,))) if backward else (),
            bias_grad=(backward.bias_grad or plan.scratch((channels,))) if backward else (),
        )
        yield Images._make(image or dense[0] for image in dense), tables


@lang.unrolled
def load_group(t: Tables, group: int) -> Group:
    """The compiler drops the loads of the fields that a stage does not use."""
    return Group._make(load_values(t.groups + group * len(Group._fields), 1, len(Group._fields)))


def store_group(t: Tables, group: int, **fields: Vec) -> None:
    for name, value in fields.items():
        t.groups[group * len(Group._fields) + Group._fields.index(name)] = value


@lang.unrolled
def load_parameters(t: Tables, channel: int) -> tuple[Vec, Vec]:
    at = parameter_of(t.lines, channel)
    return t.weight[at], t.bias[at]


def count_of(t: Tables, group: int) -> int:
    return t.lines.per_group * valid_pixels(t.lines, group // t.lines.groups)


def store_moments(moments: Pointer, groups: int, group: int, found: Statistics) -> None:
    """If they are narrower than the launch's reals, the remainder takes what that rounds off the mean."""
    moments[group] = found.mean
    lost = lang.where(is_finite(found.mean), found.mean - moments[group], 0.0)
    store_values(moments + group, groups, found._replace(remainder=found.remainder + lost))


def load_moments(given: Given, at: tuple[int, int]) -> Statistics:
    """The remainder and the deviation count only while they agree with what the caller may have edited."""
    values = [array[lang.offset(at, strides)] for array, strides in zip(*given, strict=True)]
    if len(values) == 2:
        return Statistics(values[0], lang.splat(0.0), values[1], lang.sqrt(values[1]))
    mean, remainder, var, deviation = values
    limits = np.finfo("float64" if given.arrays[2].dtype == "float64" else "float32")
    square, step = deviation * deviation, float(limits.smallest_subnormal)
    overflowed = (var == math.inf) & (deviation > _LARGEST_ROOT)
    is_root = overflowed | ((deviation > 0.0) & (lang.fabs(square - var) <= 2 * step))
    remainder = lang.where(lang.fabs(remainder) <= lang.fabs(mean) * float(limits.epsneg), remainder, 0.0)
    return Statistics(
        mean, remainder, lang.where(is_root, square, var), lang.where(is_root, deviation, lang.sqrt(var))
    )


def record_statistics(t: Tables, group: int, found: Statistics, count: int) -> None:
    store_group(t, group, mean=found.mean, remainder=found.remainder, scale=found.inverse_deviation(t.eps))
    store_moments(t.moments, t.lines.samples * t.lines.groups, group, found)
    t.counts[group] = count

"""The small steps between passes, from partial sums to each group's and channel's totals."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...lang import (
    Item,
    Kernel,
    Pointer,
    Vec,
    device_func,
    kernel,
    maximum,
    offset,
    splat,
    sqrt,
    unravel,
    unrolled,
    where,
)
from ...layout import Shape, Tensor
from ...plan import Plan
from ...problems import GroupNorm, GroupNormBackward
from ..copy import parameter
from .formulas import Sizes, Tables

Sum = tuple[Vec, Vec]  # a total, and what rounding has added to it
Partial = tuple[Vec, Vec, Vec, Vec]  # count, centre, and the sums of d and d * d about the centre


@unrolled
def empty_sum() -> Sum:
    return splat(0.0), splat(0.0)


@unrolled
def add(total: Sum, value: Vec) -> Sum:
    """Kahan's summation: a long float32 sum would otherwise drift."""
    corrected = value - total[1]
    grown = total[0] + corrected
    return grown, (grown - total[0]) - corrected


@device_func
def merge(partials: Pointer, shape: tuple[int, int], strides: tuple[int, int], field: int) -> Partial:
    """One partial for a grid of them, whose four numbers lie `field` apart."""
    first, count, total = partials[field], empty_sum(), empty_sum()
    for i in range(shape[0]):
        for j in range(shape[1]):
            p = partials + offset((i, j), strides)
            count, total = add(count, p[0]), add(total, (p[field] - first) * p[0] + p[2 * field])
    centre, total, squares = first + total[0] / count[0], empty_sum(), empty_sum()
    for i in range(shape[0]):
        for j in range(shape[1]):
            p = partials + offset((i, j), strides)
            d = p[field] - centre
            total = add(total, p[2 * field] + p[0] * d)
            squares = add(squares, p[3 * field] + d * (2 * p[2 * field] + p[0] * d))
    return count[0], centre, total[0], squares[0]


@unrolled
def store_partial(t: Tables, group: int, chunk: int, partial: Partial, s: Sizes) -> None:
    for i, value in enumerate(partial):
        t.partials[4 * (group * s.chunks + chunk) + i] = value


def _recorder(eps: float) -> Any:
    @unrolled
    def record(t: Tables, group: int, mean: Vec, remainder: Vec, var: Vec, s: Sizes) -> None:
        for row, value in enumerate((mean, remainder, var)):
            t.moments[row * s.samples * s.groups + group] = value
        t.count[group] = s.per_group * s.pixels
        t.scales[group] = 1.0 / sqrt(var + eps)

    return record


def moment_recorder(eps: float) -> Any:
    """`record(tables, group, partial, sizes)`, for the partial of a whole group."""
    record = _recorder(eps)

    @unrolled
    def record_moments(t: Tables, group: int, partial: Partial, s: Sizes) -> None:
        count, centre, total, squares = partial
        shift = total / maximum(count, 1.0)
        mean, var = centre + shift, maximum(squares / maximum(count, 1.0) - shift * shift, 0.0)
        record(t, group, mean, (centre - mean) + shift, var, s)

    return record_moments


@device_func
def _channel_sums(t: Tables, group: int, row: int, s: Sizes) -> tuple[Vec, Vec]:
    """The sums of g and of g * d * r over one sample's channel."""
    plain, weighted = empty_sum(), empty_sum()
    for piece in range(row * s.pieces, (row + 1) * s.pieces):
        plain, weighted = add(plain, t.sums[2 * piece]), add(weighted, t.sums[2 * piece + 1])
    return plain[0], (weighted[0] - t.moments[s.samples * s.groups + group] * plain[0]) * t.scales[group]


@device_func
def record_drift(t: Tables, group: int, s: Sizes) -> None:
    level, slope = empty_sum(), empty_sum()
    if not s.constant_stats:
        for row in range(group * s.per_group, (group + 1) * s.per_group):
            plain, weighted = _channel_sums(t, group, row, s)
            weight = t.weight[row % s.channels]
            level, slope = add(level, plain * weight), add(slope, weighted * weight)
    count = s.per_group * s.pixels
    steepness = slope[0] / count * t.scales[group]
    t.drifts[2 * group] = level[0] / count - t.moments[s.samples * s.groups + group] * steepness
    t.drifts[2 * group + 1] = steepness


@kernel
def _parameter_gradients(item: Item, t: Tables, s: Sizes) -> None:
    for channel in range(item.get_global_id(0), s.channels, item.get_global_range(0)):
        bias_grad, weight_grad = empty_sum(), empty_sum()
        for n in range(s.samples if s.pixels else 0):
            plain, weighted = _channel_sums(
                t, n * s.groups + channel // s.per_group, n * s.channels + channel, s
            )
            bias_grad, weight_grad = add(bias_grad, plain), add(weight_grad, weighted)
        t.bias_grad[channel], t.weight_grad[channel] = bias_grad[0], weight_grad[0]


def plan_parameter_gradients(plan: Plan, problem: GroupNormBackward, tables: Tables, sizes: Sizes) -> None:
    if problem.weight_grad or problem.bias_grad:
        plan.launch_items(_parameter_gradients, sizes.channels, tables, sizes=sizes)


class _Given(NamedTuple):
    norm: Sizes
    mean: Shape
    remainder: Shape
    var: Shape


def _given_kernel(eps: float) -> Kernel:
    record = _recorder(eps)

    @kernel
    def take_statistics(
        item: Item, means: Pointer, remainders: Pointer, var: Pointer, t: Tables, s: _Given
    ) -> None:
        for group in range(item.get_global_id(0), s.norm.samples * s.norm.groups, item.get_global_range(0)):
            at = unravel(group, (0, s.norm.groups))
            mean, remainder = means[offset(at, s.mean)], remainders[offset(at, s.remainder)]
            remainder = where(mean + remainder == mean, remainder, 0.0)  # else the mean was edited
            record(t, group, mean, remainder, var[offset(at, s.var)], s.norm)

    return take_statistics


def plan_tables(
    plan: Plan, problem: GroupNorm, backward: GroupNormBackward | None, chunks: int, pieces: int
) -> tuple[Tables, Sizes]:
    """The tables of a call, with any given statistics taken in."""
    samples, channels, depth, height, width = problem.x.shape
    groups, constant = samples * problem.groups, bool(backward and backward.constant_stats)
    per_group, pixels = channels // problem.groups, depth * height * width
    sizes = Sizes(samples, channels, problem.groups, per_group, pixels, chunks, pieces, constant)
    tensors: list[Any] = [
        parameter(plan, problem.weight, channels, default=1.0),
        parameter(plan, problem.bias, channels),
        problem.moments,
        problem.count,
        plan.scratch((groups,)),
        plan.scratch((groups, chunks, 4)),
    ]
    if backward:
        gradients: tuple[Tensor | None, ...] = (backward.weight_grad, backward.bias_grad)
        tensors += [plan.scratch((samples, channels, pieces, 2)), plan.scratch((groups, 2))]
        tensors += [gradient or plan.scratch((channels,)) for gradient in gradients]
    else:
        tensors += [problem.moments] * 4  # never touched
    tables = Tables(*tensors)
    if problem.given:
        mean, remainder, var = problem.given
        remainder = remainder or plan.table([0.0], plan.real).view(mean.shape, (0, 0))
        strides = _Given(sizes, mean.strides, remainder.strides, var.strides)
        plan.launch_items(_given_kernel(problem.eps), groups, mean, remainder, var, tables, sizes=strides)
    return tables, sizes

"""The small steps between passes, from partial sums to each group's and channel's totals."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from ...lang import (
    NdItem,
    Pointer,
    Vec,
    device_func,
    fast_divide,
    join,
    kernel,
    maximum,
    offset,
    splat,
    sqrt,
    store,
    unravel,
    unrolled,
    where,
)
from ...layout import Shape, Tensor
from ...plan import Plan
from ...problems import GroupNorm, GroupNormBackward
from ..blocks.copy import packed, packed_result, parameter
from .formulas import Images, Sizes, Tables, valid_pixels

_PLAIN_RUN = 16  # terms that are added without compensation, which is four times as quick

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


@unrolled
def _about(partial: Partial, centre: Vec) -> tuple[Vec, Vec]:
    """A partial's two sums about another centre."""
    count, old_centre, total, squares = partial
    d = old_centre - centre
    return total + count * d, squares + d * (2.0 * total + count * d)


@device_func
def merge(partials: Pointer, shape: tuple[int, int], strides: tuple[int, int], field: int) -> Partial:
    """One partial for a grid of them, whose four numbers lie `field` apart."""
    first, count, total = partials[field], empty_sum(), empty_sum()
    for i in range(shape[0]):
        for start in range(0, shape[1], _PLAIN_RUN):
            a = b = splat(0.0)
            for j in range(start, min(start + _PLAIN_RUN, shape[1])):
                p = partials + offset((i, j), strides)
                a, b = a + p[0], b + ((p[field] - first) * p[0] + p[2 * field])
            count, total = add(count, a), add(total, b)
    centre, total, squares = first + total[0] / maximum(count[0], 1.0), empty_sum(), empty_sum()
    for i in range(shape[0]):
        for start in range(0, shape[1], _PLAIN_RUN):
            a = b = splat(0.0)
            for j in range(start, min(start + _PLAIN_RUN, shape[1])):
                p = partials + offset((i, j), strides)
                sums = _about((p[0], p[field], p[2 * field], p[3 * field]), centre)
                a, b = a + sums[0], b + sums[1]
            total, squares = add(total, a), add(squares, b)
    return count[0], centre, total[0], squares[0]


@unrolled
def join_partials(a: Partial, b: Partial) -> Partial:
    """One partial for two, either of which may be empty."""
    count = a[0] + b[0]
    share = fast_divide(b[0] * (b[1] - a[1]) + a[2] + b[2], maximum(count, 1.0))
    centre = where(a[0] > 0.0, a[1] + share, b[1])
    (total_a, squares_a), (total_b, squares_b) = _about(a, centre), _about(b, centre)
    return count, centre, total_a + total_b, squares_a + squares_b


@unrolled
def store_partial(t: Tables, group: int, chunk: int, partial: Partial, s: Sizes) -> None:
    store(t.partials + 4 * (group * s.chunks + chunk), join(partial))


@unrolled
def moments_of(partial: Partial) -> tuple[Vec, Vec, Vec]:
    """The mean, its remainder and the variance."""
    count, centre, total, squares = partial
    shift = total / maximum(count, 1.0)
    mean, var = centre + shift, maximum(squares / maximum(count, 1.0) - shift * shift, 0.0)
    return mean, (centre - mean) + shift, var


@unrolled
def trusted_remainder(mean: Vec, remainder: Vec) -> Vec:
    """Zero if the caller has edited the mean that it belonged to."""
    trusted: Vec = where(mean + remainder == mean, remainder, 0.0)
    return trusted


def _recorder(eps: float) -> Any:
    @unrolled
    def record(t: Tables, group: int, mean: Vec, remainder: Vec, var: Vec, s: Sizes) -> None:
        for row, value in enumerate((mean, remainder, var)):
            t.moments[row * s.samples * s.groups + group] = value
        t.count[group] = s.per_group * valid_pixels(t, group // s.groups, s)
        t.scales[group] = 1.0 / sqrt(var + eps)

    return record


def moment_recorder(eps: float) -> Any:
    """`record(tables, group, partial, sizes)`, for the partial of a whole group."""
    record = _recorder(eps)

    @unrolled
    def record_moments(t: Tables, group: int, partial: Partial, s: Sizes) -> None:
        record(t, group, *moments_of(partial), s)

    return record_moments


@unrolled
def centred_sums(t: Tables, group: int, plain: Vec, weighted: Vec, s: Sizes) -> tuple[Vec, Vec]:
    """The sums of g and of g * d * r, from those that a pass took about the rounded mean."""
    return plain, (weighted - t.moments[s.samples * s.groups + group] * plain) * t.scales[group]


@unrolled
def store_drift(t: Tables, group: int, sums: tuple[Vec, Vec], s: Sizes) -> None:
    """From the group's `centred_sums`, each times its channel's weight."""
    level, slope = (where(s.constant_stats != 0, 0.0, total / maximum(t.count[group], 1)) for total in sums)
    slope = slope * t.scales[group]
    t.drifts[2 * group] = level - t.moments[s.samples * s.groups + group] * slope
    t.drifts[2 * group + 1] = slope


@device_func
def _channel_sums(t: Tables, group: int, row: int, s: Sizes) -> tuple[Vec, Vec]:
    plain, weighted = empty_sum(), empty_sum()
    for piece in range(row * s.pieces, (row + 1) * s.pieces):
        plain, weighted = add(plain, t.sums[2 * piece]), add(weighted, t.sums[2 * piece + 1])
    return centred_sums(t, group, plain[0], weighted[0], s)


@device_func
def record_drift(t: Tables, group: int, s: Sizes) -> None:
    level, slope = empty_sum(), empty_sum()
    first = group % s.groups * s.per_group
    for channel in range(s.per_group):
        plain, weighted = _channel_sums(t, group, group * s.per_group + channel, s)
        weight = t.weight[first + channel]
        level, slope = add(level, plain * weight), add(slope, weighted * weight)
    store_drift(t, group, (level[0], slope[0]), s)


@device_func
def record_parameter_gradients(t: Tables, group: int, within: int, s: Sizes) -> None:
    """Of one channel of one of a sample's groups."""
    channel, bias_grad, weight_grad = group * s.per_group + within, empty_sum(), empty_sum()
    for n in range(s.samples if s.pixels else 0):
        plain, weighted = _channel_sums(t, n * s.groups + group, n * s.channels + channel, s)
        bias_grad, weight_grad = add(bias_grad, plain), add(weight_grad, weighted)
    t.bias_grad[channel], t.weight_grad[channel] = bias_grad[0], weight_grad[0]


@kernel
def _parameter_gradients(item: NdItem, t: Tables, s: Sizes) -> None:
    for channel in range(item.get_global_id(0), s.channels, item.get_global_range(0)):
        group, within = unravel(channel, (0, s.per_group))
        record_parameter_gradients(t, group, within, s)


def plan_parameter_gradients(plan: Plan, problem: GroupNormBackward, tables: Tables, sizes: Sizes) -> None:
    if problem.weight_grad or problem.bias_grad:
        plan.launch_items(_parameter_gradients, sizes.channels, tables, sizes=sizes)


class Given(NamedTuple):
    """The caller's statistics: as pointers, and again as their strides."""

    mean: Any
    remainder: Any
    var: Any


def given_operands(plan: Plan, problem: GroupNorm) -> tuple[Given, Given]:
    zeros = plan.filled(problem.count.shape)
    tensors = Given._make(tensor or zeros for tensor in problem.given or [None] * 3)
    return tensors, Given._make(tensor.strides for tensor in tensors)


def given_recorder(eps: float) -> Any:
    record = _recorder(eps)

    @unrolled
    def record_given(t: Tables, group: int, given: Given, strides: Given, s: Sizes) -> None:
        at = unravel(group, (0, s.groups))
        mean, remainder, var = (
            values[offset(at, steps)] for values, steps in zip(given, strides, strict=True)
        )
        record(t, group, mean, trusted_remainder(mean, remainder), var, s)

    return record_given


def plan_given(plan: Plan, problem: GroupNorm, tables: Tables, sizes: Sizes) -> None:
    """Take in any given statistics, in a launch of their own."""
    record_given = given_recorder(problem.eps)

    @kernel
    def take_statistics(item: NdItem, given: Given, t: Tables, s: tuple[Given, Sizes]) -> None:
        strides, norm = s
        for group in range(item.get_global_id(0), norm.samples * norm.groups, item.get_global_range(0)):
            record_given(t, group, given, strides, norm)

    if problem.given:
        given, strides = given_operands(plan, problem)
        plan.launch_items(take_statistics, problem.count.size, given, tables, sizes=(strides, sizes))


def plan_tables(
    plan: Plan, problem: GroupNorm, backward: GroupNormBackward | None, chunks: int, pieces: int
) -> tuple[Tables, Sizes]:
    samples, channels, depth, height, width = problem.x.shape
    groups, constant = samples * problem.groups, bool(backward and backward.constant_stats)
    per_group, pixels = channels // problem.groups, depth * height * width
    lengths = problem.lengths or plan.full_lengths(samples, 1)
    masking = problem.steps, pixels // max(problem.steps, 1), lengths.strides[0]
    sizes = Sizes(samples, channels, problem.groups, per_group, pixels, chunks, pieces, constant, *masking)
    tensors: list[Any] = [
        parameter(plan, problem.weight, channels, default=1.0),
        parameter(plan, problem.bias, channels),
        lengths,
        plan.filled((), problem.out_scale),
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
    return Tables(*tensors), sizes


@contextmanager
def dense_images(
    plan: Plan, problem: GroupNorm, backward: GroupNormBackward | None, order: Shape
) -> Iterator[Any]:
    """The `Images` of the launches inside the block, all dense in this order."""
    read = problem.x, problem.residual, backward.grad if backward else None
    written = (backward.x_grad, backward.residual_grad) if backward else (problem.y, None)
    with ExitStack() as results:
        dense = [image and packed(plan, image, order) for image in read]
        dense += [image and results.enter_context(packed_result(plan, image, order)) for image in written]
        yield Images._make(image or dense[0] for image in dense)

"""Group norm as a list of stages. With a group's r = 1 / sqrt(var + eps) and z = (x - mean) * r:

    forward   pass    reduce x - pivot and its square                     (not if statistics are given)
              total   each group's mean and r
              pass    y = activation(z * weight + bias + residual)

    backward  the same statistics
              pass    reduce g = grad * activation'(...) and g * z
              total   each group's level = mean(g * weight) and slope = mean(g * weight * z)
              pass    dx = r * (g * weight - level - z * slope)
              total   each channel's gradients of bias and weight

An element takes about 7 operations forward and twice that backward, besides the activation. So memory
bounds it: the forward pass reads x twice and writes y, and the backward pass reads x and the gradient twice
and writes dx. The second read comes from cache or registers where `passes` can arrange that.

The mean is kept as a rounded value and a remainder, and is subtracted before anything is multiplied, so a
small spread around a large mean survives. Batch norm is the same, with a channel of all samples as a group.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from ... import language as lang
from ...dtypes import QUANTIZED_TYPES
from ...language import Vec
from ...planning.plan import SCRATCH, Plan
from ...problems import GroupNorm, GroupNormBackward
from ..blocks.epilogue import Epilogue
from ..blocks.reduce import Values
from ..blocks.reduce.moments import Moments, Standardizer, pivot_of, range_for, samples_among
from ..blocks.reduce.sums import can_overflow, factors, quotients, sums_of_products
from .passes import Pass, Stages, Total, cpu, gpu, gpu_groups, reference
from .passes.lines import element_at, valid_pixels
from .tables import (
    Group,
    Images,
    Tables,
    count_of,
    load_group,
    load_moments,
    load_parameters,
    plan_operands,
    record_statistics,
    store_group,
)

_PASSES = {"cpu": cpu, "gpu": gpu, "small": gpu_groups, "reference": reference}


@lang.unrolled
def _choose_pivot(t: Tables, group: int) -> Vec:
    """Whoever calls it for a group records the same value."""
    lines, (sample, within) = t.lines, lang.div_mod(group, t.lines.groups)
    first, pixels = t.x + element_at(lines, sample, within, 0, 0), valid_pixels(lines, sample)

    def among_valid() -> Vec:
        places = zip(samples_among(lines.per_group), samples_among(pixels), strict=True)
        return pivot_of([first[element_at(lines, 0, 0, *place)] for place in places])

    pivot = lang.branch(
        pixels > 0,
        lambda: lang.branch(
            pixels == lines.pixels, lambda: pivot_of([first[at] for at in t.samples]), among_valid
        ),
        lambda: lang.splat(0.0),
    )
    store_group(t, group, pivot=pivot)
    return pivot


@functools.cache
def _statistics(moments: Moments, given: bool) -> Stages:
    @lang.unrolled
    def take_given(t: Tables, group: int, _sums: Values) -> None:
        record_statistics(
            t, group, load_moments(t.given, lang.div_mod(group, t.lines.groups)), count_of(t, group)
        )

    @lang.unrolled
    def record(t: Tables, group: int, sums: Values) -> None:
        count = count_of(t, group)
        record_statistics(t, group, moments.statistics(sums, count, load_group(t, group).pivot), count)

    if given:
        return (Total(moments.reduction, take_given),)
    measure = Pass(
        of_group=_choose_pivot,
        terms=lang.unrolled(lambda _t, pivot, _channel: (pivot,)),
        term_count=1,
        apply=lambda elements, terms, _t: moments.deviations(elements.x, *terms),
        reduction=moments.reduction,
        by_group=True,
    )
    return measure, Total(moments.reduction, record)


@lang.unrolled
def _given_group(t: Tables, group: int) -> Group:
    found = load_moments(t.given, lang.div_mod(group, t.lines.groups))
    return load_group(t, group)._replace(
        mean=found.mean, remainder=found.remainder, scale=found.inverse_deviation(t.eps)
    )


@lang.unrolled
def _affine_terms(t: Tables, known: Group, channel: int) -> Values:
    """A standardizer that also applies the weight and the bias."""
    weight, bias = load_parameters(t, channel)
    scaled = Standardizer.of(known.mean, known.remainder, known.scale * weight)
    return scaled.half_mean, scaled.double_scale, scaled.shift + bias


@functools.lru_cache(256)
def _normalization(epilogue: Epilogue, quantized: bool, of_group: Callable[[Tables, int], Group]) -> Pass:
    activation, has_residual = epilogue.activation, epilogue.has_residual

    def normalize(elements: Images, terms: Values, t: Tables) -> Values:
        y = Standardizer(*terms).z(elements.x)
        y = activation.value(y + elements.residual if has_residual else y, t.activation)
        return (y / t.out_scale if quantized else y,)

    return Pass(of_group, _affine_terms, 3, normalize, inputs=1 + has_residual, writes=("result",))


class _Terms(NamedTuple):
    half_mean: Vec  # the first three are a standardizer
    double_scale: Vec
    shift: Vec
    weight: Vec
    bias: Vec
    level: Any = None
    slope: Any = None


@lang.unrolled
def _summing_terms(t: Tables, known: Group, channel: int) -> Values:
    return *Standardizer.of(known.mean, known.remainder, known.scale), *load_parameters(t, channel)


@lang.unrolled
def _gradient_terms(t: Tables, known: Group, channel: int) -> Values:
    return (*_summing_terms(t, known, channel), known.level, known.slope)


class _Backward(NamedTuple):
    """What the gradient's stages are compiled for."""

    epilogue: Epilogue
    given: bool  # whether the statistics are
    constant_stats: bool
    across_batch: bool
    wide: bool  # whether sums of gradients may overflow
    stashes: bool  # whether the first pass leaves g where dx will go, which spares the second the activation
    wants_x: bool
    wants_parameters: bool


@functools.lru_cache(256)
def _gradients(kind: _Backward) -> Stages:
    activation, has_residual = kind.epilogue.activation, kind.epilogue.has_residual
    constant_stats, wide, stashes = kind.constant_stats, kind.wide, kind.stashes
    of_group = _given_group if kind.given else load_group
    reduction, inputs = sums_of_products(wide), 2 + has_residual

    def g_and_z(elements: Images, terms: _Terms, t: Tables) -> tuple[Vec, Vec]:
        z = Standardizer(*terms[:3]).z(elements.x)
        y = lang.fma(z, terms.weight, terms.bias)
        slope = activation.slope(y + elements.residual if has_residual else y, t.activation)
        masks = activation.name in ("relu", "relu6", "hardtanh")  # which stop even an infinite gradient
        return lang.where(slope != 0.0, elements.grad, 0.0) if masks else elements.grad * slope, z

    def summands(elements: Images, terms: Values, t: Tables) -> Values:
        return factors(*g_and_z(elements, _Terms(*terms), t), wide)

    @lang.unrolled
    def record_correction(t: Tables, group: int, sums: Values) -> None:
        level, slope = quotients(sums, wide, lang.maximum(lang.splat(count_of(t, group)), 1.0))
        store_group(t, group, level=level, slope=slope)

    def differentiate(elements: Images, values: Values, t: Tables) -> Values:
        terms = _Terms(*values)
        g, z = g_and_z(elements, terms, t)
        g = elements.result if stashes else g
        dz = g * terms.weight if constant_stats else lang.fma(-z, terms.slope, g * terms.weight - terms.level)
        return dz * (terms.double_scale * 0.5), g

    @lang.unrolled
    def record_parameters(t: Tables, channel: int, sums: Values) -> None:
        t.bias_grad[channel], t.weight_grad[channel] = quotients(sums, wide)

    @lang.unrolled
    def record_both(t: Tables, channel: int, sums: Values) -> None:
        level, slope = quotients(sums, wide, lang.maximum(lang.splat(count_of(t, channel)), 1.0))
        store_group(t, channel, level=level * t.weight[channel], slope=slope * t.weight[channel])
        record_parameters(t, channel, sums)

    stashed, results = ("result",) * stashes, ("result", "residual_grad")[: 1 + has_residual]
    summing = Pass(of_group, _summing_terms, 5, summands, inputs, stashed, reduction, kind.across_batch)
    writing = [Pass(of_group, _gradient_terms, 7, differentiate, inputs, results)] * kind.wants_x
    if kind.across_batch:
        return summing, Total(reduction, record_both), *writing
    correcting = Total(reduction, record_correction, weight=lambda t, channel: t.weight[channel])
    by_channel = [Total(reduction, record_parameters, by_channel=True)] * kind.wants_parameters
    return summing, correcting, *writing, *by_channel


def _range_for(plan: Plan, problem: GroupNorm) -> AbstractContextManager[None]:
    """Nothing is squared for a caller's own mean and variance, so an eps of zero loses nothing."""
    given = problem.given
    fits = given and not given.remainder and given.var.dtype != "float64" and problem.eps == 0
    return nullcontext() if fits else range_for(plan, problem.x, problem.eps)


def plan_forward(family: str, problem: GroupNorm, plan: Plan) -> None:
    epilogue, y = Epilogue(problem.activation.function, problem.residual is not None), problem.y
    records = not problem.given or problem.moments.buffer != SCRATCH
    with _range_for(plan, problem), plan_operands(plan, problem, None) as (images, t):
        stages = _statistics(Moments.of(problem.x, plan.real), bool(problem.given)) if records else ()
        if y:
            of_group = load_group if records else _given_group
            stages += (_normalization(epilogue, y.dtype in QUANTIZED_TYPES, of_group),)
        _PASSES[family].plan_stages(plan, stages, images, t)


def plan_backward(family: str, problem: GroupNormBackward, plan: Plan) -> None:
    forward, dx = problem.forward, problem.x_grad
    with _range_for(plan, forward), plan_operands(plan, forward, problem) as (images, t):
        kind = _Backward(
            epilogue=Epilogue(forward.activation.function, forward.residual is not None),
            given=bool(forward.given),
            constant_stats=problem.constant_stats,
            across_batch=forward.across_batch,
            wide=can_overflow(forward.x, problem.grad),
            stashes=bool(
                family == "cpu" and dx and dx.dtype == plan.real and not forward.activation.function.is_cheap
            ),
            wants_x=bool(dx),
            wants_parameters=bool(problem.weight_grad or problem.bias_grad),
        )
        measuring = () if forward.given else _statistics(Moments.of(forward.x, plan.real), False)
        _PASSES[family].plan_stages(plan, measuring + _gradients(kind), images, t)

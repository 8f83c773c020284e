"""The arithmetic of group norm, for any number of lanes. Every kernel is built from it.

With d = x - mean and r = 1 / sqrt(var + eps):

    y  = activation(d * r * weight + bias + residual)
    g  = grad * activation'(...)
    dx = r * (g * weight - mean(g * weight) - d * r**2 * mean(g * weight * d))

The mean is kept as a rounded value and a remainder, and is subtracted before anything is
multiplied, so that a small spread around a large mean survives.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...lang import Pointer, Vec, fma, load, store, unrolled
from ...problems import GroupNorm
from ..epilogue import Epilogue, finisher


class Images(NamedTuple):
    """A pass's arrays of the shape of x. Those that it does not use repeat x."""

    x: Pointer
    residual: Pointer
    grad: Pointer
    result: Pointer
    residual_grad: Pointer


class Tables(NamedTuple):
    weight: Pointer
    bias: Pointer
    moments: Pointer  # [mean, remainder, variance][group of the batch]
    count: Pointer  # type: ignore[assignment]
    scales: Pointer  # r of each group
    partials: Pointer  # [group][chunk][count, centre, sum, sum of squares about the centre]
    sums: Pointer  # [sample][channel][piece][sum of g, sum of g * (x - rounded mean)]
    drifts: Pointer  # [group][level, slope]: what dx takes off g * weight, as a line in x
    weight_grad: Pointer
    bias_grad: Pointer


class Sizes(NamedTuple):
    samples: int
    channels: int
    groups: int
    per_group: int
    pixels: int
    chunks: int  # partial statistics of each group
    pieces: int  # partial gradient sums of each channel
    constant_stats: int


Terms = Sequence[Vec]


class Pass(NamedTuple):
    """`terms(tables, group, channel, sizes)` are the constants that `element` needs for a channel.

    `element(images, lanes, count, terms)` stores a result, or returns (a, b) to add up a and a * b.
    """

    terms: Callable[..., Terms]
    term_count: int
    element: Callable[..., Any]


@unrolled
def _affine_terms(t: Tables, group: int, channel: int, s: Sizes) -> Terms:
    scale, remainder = t.scales[group] * t.weight[channel], t.moments[s.samples * s.groups + group]
    return t.moments[group], scale, t.bias[channel] - remainder * scale


@unrolled
def _gradient_terms(t: Tables, group: int, channel: int, s: Sizes) -> Terms:
    drift = t.drifts + 2 * group
    return (*_affine_terms(t, group, channel, s), t.weight[channel], t.scales[group], drift[0], drift[1])


@unrolled
def deviation(images: Images, lanes: int, count: int | None, terms: Terms) -> tuple[Vec, Vec]:
    d = load(images.x, lanes, count) - terms[0]
    return d, d


def epilogue_of(problem: GroupNorm) -> Epilogue:
    return Epilogue(problem.activation, problem.residual is not None)


def normalizing_pass(epilogue: Epilogue) -> Pass:
    finish = finisher(epilogue)

    @unrolled
    def normalize(images: Images, lanes: int, count: int | None, terms: Terms) -> None:
        mean, scale, shift = terms
        value = fma(load(images.x, lanes, count) - mean, scale, shift)
        finish(value, (images.result, images.residual), 0, count)

    return Pass(_affine_terms, 3, normalize)


def gradient_passes(epilogue: Epilogue) -> tuple[Pass, Pass]:
    """The pass that adds up each channel, and the one that writes dx."""

    @unrolled
    def before_activation(images: Images, lanes: int, count: int | None, terms: Terms) -> tuple[Vec, Vec]:
        mean, scale, shift = terms[:3]
        g, d = load(images.grad, lanes, count), load(images.x, lanes, count) - mean
        if epilogue.activation.is_identity:
            return g, d
        value = fma(d, scale, shift)
        if epilogue.has_residual:
            value = value + load(images.residual, lanes, count)
        return g * epilogue.activation.slope(value), d

    @unrolled
    def differentiate(images: Images, lanes: int, count: int | None, terms: Terms) -> None:
        g, d = before_activation(images, lanes, count, terms)
        weight, scale, level, slope = terms[3:]
        store(images.result, (g * weight - level - d * slope) * scale, count)
        if epilogue.has_residual:
            store(images.residual_grad, g, count)

    return Pass(_affine_terms, 3, before_activation), Pass(_gradient_terms, 7, differentiate)

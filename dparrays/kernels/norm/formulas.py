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

from ...dtypes import QUANTIZED_TYPES
from ...lang import Pointer, Vec, fma, load, splat, store, unrolled
from ...problems import GroupNorm
from ..blocks.epilogue import Epilogue
from ..blocks.work import length_of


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
    lengths: Pointer
    out_scale: Pointer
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
    steps: int  # along the axis that lengths limit
    step_pixels: int
    lengths: int  # stride


@unrolled
def valid_pixels(t: Tables, sample: int, s: Sizes) -> int:
    """They come first in each channel. The rest are never read, and are stored as zeros."""
    return length_of(t.lengths, sample, s) * s.step_pixels


Terms = Sequence[Vec]


class Values(NamedTuple):
    x: Vec
    residual: Vec
    grad: Vec


class Pass(NamedTuple):
    """`terms(tables, group, channel, sizes)` are the constants that `use` needs for a channel.

    `use(values, images, count, terms)` stores a result, or returns (a, b) to add up a and a * b.
    """

    terms: Callable[..., Terms]
    term_count: int
    use: Callable[..., Any]
    writes_residual_grad: bool = False

    @property
    def clear(self) -> Callable[[Images, int, int | None], None]:
        """Stores zeros where `use` would store results."""
        both = self.writes_residual_grad

        @unrolled
        def clear(images: Images, lanes: int, count: int | None) -> None:
            for image in (images.result, images.residual_grad)[: 1 + both]:
                store(image, splat(0.0, lanes), count)

        return clear

    @property
    def element(self) -> Callable[[Images, int, int | None, Terms], Any]:
        """`use`, on what the images point to."""
        use = self.use

        @unrolled
        def element(images: Images, lanes: int, count: int | None, terms: Terms) -> Any:
            return use(read(images, lanes, count), images, count, terms)

        return element


@unrolled
def read(images: Images, lanes: int, count: int | None = None) -> Values:
    """The compiler drops the loads that a pass does not use."""
    return Values(*(load(image, lanes, count) for image in (images.x, images.residual, images.grad)))


@unrolled
def _affine_terms(t: Tables, group: int, channel: int, s: Sizes) -> Terms:
    scale, remainder = t.scales[group] * t.weight[channel], t.moments[s.samples * s.groups + group]
    return t.moments[group], scale, t.bias[channel] - remainder * scale


@unrolled
def _gradient_terms(t: Tables, group: int, channel: int, s: Sizes) -> Terms:
    drift = t.drifts + 2 * group
    return (*_affine_terms(t, group, channel, s), t.weight[channel], t.scales[group], drift[0], drift[1])


@unrolled
def _deviation(values: Values, _images: Images, _count: int | None, terms: Terms) -> tuple[Vec, Vec]:
    d = values.x - terms[0]
    return d, d


DEVIATIONS = Pass(_affine_terms, 1, _deviation)  # its callers bring a centre of their own as the term


def epilogue_of(problem: GroupNorm) -> Epilogue:
    return Epilogue(problem.activation.function, problem.residual is not None)


def _before_activation(values: Values, terms: Terms, epilogue: Epilogue) -> Vec:
    mean, scale, shift = terms[:3]
    normalized = fma(values.x - mean, scale, shift)
    return normalized + values.residual if epilogue.has_residual else normalized


@unrolled
def _quantizing_terms(t: Tables, group: int, channel: int, s: Sizes) -> Terms:
    return (*_affine_terms(t, group, channel, s), t.out_scale[0])


def normalizing_pass(problem: GroupNorm) -> Pass:
    epilogue, quantized = epilogue_of(problem), problem.y is not None and problem.y.dtype in QUANTIZED_TYPES
    scalars = problem.activation.parameters

    @unrolled
    def normalize(values: Values, images: Images, count: int | None, terms: Terms) -> None:
        value = epilogue.activation.value(_before_activation(values, terms, epilogue), scalars)
        store(images.result, value / terms[3] if quantized else value, count)

    return Pass(_quantizing_terms, 4, normalize) if quantized else Pass(_affine_terms, 3, normalize)


def gradient_passes(problem: GroupNorm, parks: bool = False) -> tuple[Pass, Pass]:
    """The pass that adds up each channel, and the one that writes dx.

    With `parks`, the first leaves g where dx will go, which spares the second the activation's slope.
    """
    epilogue, scalars = epilogue_of(problem), problem.activation.parameters

    def before_activation(values: Values, terms: Terms) -> Vec:
        if epilogue.activation.is_identity:
            return values.grad
        return values.grad * epilogue.activation.slope(_before_activation(values, terms, epilogue), scalars)

    @unrolled
    def factors(values: Values, images: Images, count: int | None, terms: Terms) -> tuple[Vec, Vec]:
        g = before_activation(values, terms)
        if parks:
            store(images.result, g, count)
        return g, values.x - terms[0]

    @unrolled
    def differentiate(values: Values, images: Images, count: int | None, terms: Terms) -> None:
        g = load(images.result, values.x.lanes, count) if parks else before_activation(values, terms)
        weight, scale, level, slope = terms[3:]
        store(images.result, fma(terms[0] - values.x, slope, g * weight - level) * scale, count)
        if epilogue.has_residual:
            store(images.residual_grad, g, count)

    return Pass(_affine_terms, 3, factors), Pass(_gradient_terms, 7, differentiate, epilogue.has_residual)

"""The mean and variance of many values, in one pass.

The pass adds up d and d * d, where d = x - pivot. Since the pivot is a typical value, a small spread
around a large mean survives, and since all pieces share it, their sums simply add.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from .... import language as lang
from ....language import Number, Vec
from ....layout import Tensor
from ....planning.plan import Plan
from . import Reduction, Values
from .sums import can_overflow, is_finite, sums_of_products

# Where the pivot's samples lie, in 251ths: unevenly, so that no image's period meets many of them.
_PRIME, _SAMPLES = 251, (14, 97, 181, 43, 122, 211, 67, 153, 236)
_COARSE_UNITS = {"float32": 2.0**86, "float64": 2.0**534}  # 2**40 squares of any difference fit
_LEAST_EPS = 1e-36  # that hides what float32 loses of a variance below its normal numbers


class Standardizer(NamedTuple):
    """z = (x - mean) * scale. It subtracts halves, whose difference cannot overflow."""

    half_mean: Vec  # negated
    double_scale: Vec
    shift: Vec  # for the mean's remainder

    @classmethod
    def of(cls, mean: Vec, remainder: Vec, scale: Vec) -> Standardizer:
        return cls(mean * -0.5, scale + scale, lang.where(is_finite(scale), -remainder * scale, 0.0))

    def z(self, x: Vec) -> Vec:
        return lang.fma(lang.fma(x, 0.5, self.half_mean), self.double_scale, self.shift)


class Statistics(NamedTuple):
    mean: Vec
    remainder: Vec  # what rounding took from the mean
    var: Vec
    deviation: Vec  # its root, which is in range even where the variance is too large or small for its type

    def inverse_deviation(self, eps: Vec) -> Vec:
        scale: Vec = 1.0 / lang.where(
            (self.var == math.inf) | (eps == 0.0), self.deviation, lang.sqrt(self.var + eps)
        )
        return scale


def needs_float64(x: Tensor, eps: float) -> bool:
    """Whether `eps` is too small to hide that squares underflow."""
    return eps < _LEAST_EPS and can_overflow(x)


@contextmanager
def range_for(plan: Plan, x: Tensor, eps: float) -> Iterator[None]:
    """Launches inside the block compute in float64 if that is needed."""
    real = plan.real
    if needs_float64(x, eps):
        if not plan.device.has_float64:
            raise ValueError(f"eps must be at least {_LEAST_EPS} on a device without float64, not {eps}")
        plan.real = "float64"
    try:
        yield
    finally:
        plan.real = real


def samples_among(size: int) -> tuple[int, ...]:
    """Where the nine samples of a pivot lie."""
    return tuple(size // _PRIME * sample + size % _PRIME * sample // _PRIME for sample in _SAMPLES)


def _median(a: Vec, b: Vec, c: Vec) -> Vec:
    return lang.clamp(c, lang.minimum(a, b), lang.maximum(a, b))


def pivot_of(samples: Sequence[Vec]) -> Vec:
    """A median of nine samples, which a few outliers cannot move. Zero if that is about as typical.

    Samples of both signs favour zero: a mean near it would lose its digits to the pivot's rounding.
    """
    triples = samples[:3], samples[3:6], samples[6:]
    median = _median(*(_median(*triple) for triple in triples))
    lows, highs = (
        [functools.reduce(pick, triple) for triple in triples] for pick in (lang.minimum, lang.maximum)
    )
    spread = _median(*(high - low for low, high in zip(lows, highs, strict=True)))
    has_both_signs = (functools.reduce(lang.minimum, lows) < 0.0) & (
        functools.reduce(lang.maximum, highs) > 0.0
    )
    is_far = lang.fabs(median) > lang.where(has_both_signs, 3.0 * spread, spread)
    pivot: Vec = lang.where(is_far & is_finite(median), median, 0.0)
    return pivot


class Moments(NamedTuple):
    """The reduction for values of one type."""

    units: tuple[float, ...]  # 1, and a coarse one if their squares can overflow

    @classmethod
    def of(cls, x: Tensor, real: str) -> Moments:
        return cls((1.0, _COARSE_UNITS[real]) if can_overflow(x) else (1.0,))

    @property
    def reduction(self) -> Reduction:
        return sums_of_products(len(self.units) > 1, self.units[-1], self.units[-1])

    def deviations(self, x: Vec, pivot: Vec) -> Values:
        """What the reduction includes for an element."""
        each = (x - pivot if unit == 1 else lang.fma(x, 1 / unit, pivot * (-1 / unit)) for unit in self.units)
        return tuple(factor for d in each for factor in (d, d))

    def sums(self, known: Statistics, count: Vec, pivot: Vec) -> Values:
        """What the reduction would give for values with these statistics."""
        sums = []
        for unit, d in zip(self.units, self.deviations(known.mean, pivot)[::2], strict=True):
            d, deviation = lang.fma(known.remainder, 1 / unit, d), known.deviation * (1 / unit)
            sums += [d, lang.fma(d, d, known.var if unit == 1 else deviation * deviation)]
        return tuple(lang.where(count > 0.0, count * mean, 0.0) for mean in sums)

    def statistics(self, sums: Values, count: Number, pivot: Vec) -> Statistics:
        """All zero for no values."""
        fits, size = is_finite(sums[1]), lang.maximum(lang.splat(count), 1.0)
        unit = lang.where(fits, 1.0, self.units[-1])
        total, squares = lang.where(fits, sums[0], sums[-2]), lang.where(fits, sums[1], sums[-1])
        shift, pivot = total / size, pivot / unit
        mean, var = pivot + shift, lang.maximum(squares / size - shift * shift, 0.0)
        remainder = lang.where(is_finite(mean), (pivot - mean) + shift, 0.0)
        return Statistics(mean * unit, remainder * unit, var * unit * unit, lang.sqrt(var) * unit)

"""The arithmetic of the primitives that take more than a line, on vectors in unrolled functions."""

from __future__ import annotations

import math
from typing import Any

from .. import language as lang
from ..dtypes import itemsize
from ..language import Vec
from ..language.typed import cast, quotient, shifted_right
from ..language.values import EMITTER

exp, log1p, fmod, copysign, rint = map(lang.builtin, ("exp", "log1p", "fmod", "copysign", "rint"))

_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
_SQUARE_RANGES = {"float32": (2.0**40, 2.0**90), "float64": (2.0**400, 2.0**600)}
_SATURATED = 30.0  # beyond it, a gate is zero or one even in float64
_TANH_SERIES = (-1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)


@lang.unrolled
def sigmoid(v: Vec) -> Vec:
    return lang.fast_divide(1.0, 1.0 + lang.fast_exp(-v))


def sigmoid_slope(v: Vec) -> Vec:
    small = lang.fast_exp(-lang.fabs(v))
    return small / ((1.0 + small) * (1.0 + small))


@lang.unrolled
def tanh(v: Vec) -> Vec:
    # Near zero the quotient cancels, and the series is exact even in float64.
    square, series = v * v, lang.splat(_TANH_SERIES[0])
    for coefficient in _TANH_SERIES[1:]:
        series = lang.fma(series, square, coefficient)
    result: Vec = lang.where(
        square < 0.01, v * series, 1.0 - lang.fast_divide(2.0, 1.0 + lang.fast_exp(v + v))
    )
    return result


def softplus(v: Vec) -> Vec:
    return lang.maximum(v, 0.0) + log1p(lang.fast_exp(-lang.fabs(v)))


def normal_share(v: Vec) -> Vec:
    return 0.5 * lang.fast_erfc(v * -math.sqrt(0.5))


def gelu_tanh_gate(v: Vec) -> Vec:
    return sigmoid(v * lang.fma(v * v, _GELU_SCALE * _GELU_CUBIC, _GELU_SCALE))


def gelu_tanh_slope(v: Vec) -> Vec:
    v = lang.clamp(v, -_SATURATED, _SATURATED)  # or its square overflows
    gate = gelu_tanh_gate(v)
    return gate + v * gate * (1.0 - gate) * _GELU_SCALE * lang.fma(v * v, 3 * _GELU_CUBIC, 1.0)


def mish_gate(v: Vec) -> Vec:
    """tanh(softplus(v)), with one exponential."""
    e = lang.fast_exp(lang.minimum(v, 20.0))
    grown = e * (e + 2.0)
    return lang.fast_divide(grown, grown + 2.0)


def mish_slope(v: Vec) -> Any:
    gate = mish_gate(v)
    return lang.where(v > 20.0, 1.0, gate + v * (1.0 - gate * gate) * sigmoid(v))


def between(v: Vec, low: float, high: float) -> Any:
    return lang.where((v > low) & (v < high), 1.0, 0.0)


def sign(v: Vec) -> Any:
    return lang.where(v > 0, 1, lang.where(v < 0, -1, lang.where(v == 0, 0, v)))


def share_of_larger(a: Vec, b: Vec) -> Any:
    """Of the gradient of a maximum, which a tie halves."""
    return lang.where(a == b, 0.5, lang.where(a < b, 0.0, 1.0))


def hypot(a: Vec, b: Vec | float) -> Any:
    """Scaled by a power of two where a square would leave the range."""
    a, b = lang.fabs(a), lang.fabs(b)
    top, (limit, unit) = lang.where(a > b, a, b), _SQUARE_RANGES[EMITTER.get().target.real]
    is_large, is_small = top > limit, top < 1 / limit
    scale = lang.where(is_large, 1 / unit, lang.where(is_small, unit, 1.0))
    x, y = a * scale, b * scale
    root = lang.sqrt(lang.fma(x, x, y * y)) * lang.where(is_large, unit, lang.where(is_small, 1 / unit, 1.0))
    return lang.where((a == math.inf) | (b == math.inf), math.inf, root)


def log_of_sum(a: Vec, b: Vec, scale: float = 1.0) -> Any:
    gap = lang.where(a == b, 0.0, lang.fabs(a - b))  # infinities have none
    return lang.larger(a, b) + log1p(exp(gap * -scale)) * (1 / scale)


def _wraps(rest: Vec, divisor: Vec) -> Vec:
    """Whether C's remainder, which is exact and has the dividend's sign, lacks the divisor's."""
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


def remainder(a: Vec, b: Vec) -> Any:
    """With the divisor's sign, unless it is zero: PyTorch's."""
    rest = fmod(a, b) if a.kind == "real" else whole_remainder(a, b)
    return lang.where(_wraps(rest, b), rest + b, rest)


def floor_quotient(a: Vec, b: Vec) -> Any:
    """From the remainder, since `a / b` may round up to a whole number."""
    rest, plain = fmod(a, b), a / b
    whole = rint((a - rest) / b - lang.where(_wraps(rest, b), 1.0, 0.0))
    return lang.where(b == 0.0, plain, copysign(whole, plain))


def whole_magnitude(v: Vec) -> Any:
    return lang.where(v < 0, -v, v)


def whole_quotient(a: Vec, b: Vec) -> Any:
    """Rounded towards zero. A divisor of 0 gives 0, and the least integer over -1 wraps: neither may trap."""
    if a.kind.startswith("u"):
        return lang.where(b == 0, 0, quotient(a, lang.where(b == 0, 1, b)))
    traps = (b == 0) | (b == -1)
    return lang.where(traps, a * b, quotient(a, lang.where(traps, 1, b)))


def whole_remainder(a: Vec, b: Vec) -> Any:
    return lang.where(b == 0, 0, a - whole_quotient(a, b) * b)


def whole_floor_quotient(a: Vec, b: Vec) -> Any:
    return whole_quotient(a, b) - cast(_wraps(whole_remainder(a, b), b), a.kind)


def high_product(a: Vec, b: Vec) -> Any:
    """The upper half of the product of two uint64, from those of their halves."""
    (a_high, a_low), (b_high, b_low) = ((shifted_right(v, 32), v & 0xFFFFFFFF) for v in (a, b))
    first = a_high * b_low + shifted_right(a_low * b_low, 32)
    second = a_low * b_high + (first & 0xFFFFFFFF)
    return a_high * b_high + shifted_right(first, 32) + shifted_right(second, 32)


def whole_power(base: Vec, exponent: Vec) -> Any:
    """By squaring. A negative power is rounded towards zero."""
    result, square = cast(1, base.kind), base
    for bit in range(8 * itemsize(base.kind)):
        result = lang.where((shifted_right(exponent, bit) & 1) != 0, result * square, result)
        square = square * square
    return lang.where((exponent < 0) & (base != 1) & (base != -1), 0, result)


def _shifts_within(value: Vec, count: Vec) -> Vec:
    return (count >= 0) & (count < 8 * itemsize(value.kind))


def shift_left(value: Vec, count: Vec) -> Any:
    within = _shifts_within(value, count)
    return lang.where(within, value << lang.where(within, count, 0), 0)


def shift_right(value: Vec, count: Vec) -> Any:
    within = _shifts_within(value, count)
    return lang.where(
        within, shifted_right(value, lang.where(within, count, 0)), 0 - cast(value < 0, value.kind)
    )

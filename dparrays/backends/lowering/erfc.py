"""`erfc` in float32 with one division and one exponential, a third of what the drivers' own take."""

from __future__ import annotations

from ...language import Vec, fabs, fast_divide, fast_exp, fma, where

# erfc(z) * exp(z * z) in powers of 1 / (1 + scale * z), from the first on: within 4e-7 of it up to z = 10.
_ERFC_SCALE = 0.35
_ERFC_SERIES = (
    0.19731483,
    0.19979581,
    0.17121759,
    0.20319642,
    0.07144938,
    0.08436916,
    0.14417721,
    -0.07152081,
)


def erfc(value: Vec) -> Vec:
    t = fast_divide(1.0, fma(fabs(value), _ERFC_SCALE, 1.0))
    square = t * t
    pairs = [fma(t, b, a) for a, b in zip(_ERFC_SERIES[::2], _ERFC_SERIES[1::2], strict=True)]
    series = fma(fma(pairs[3], square, pairs[2]), square * square, fma(pairs[1], square, pairs[0]))
    tail = series * t * fast_exp(-value * value)
    result: Vec = where(value < 0.0, 2.0 - tail, tail)
    return result

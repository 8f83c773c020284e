"""Remainders and complex numbers, as NumPy computes them. Numba's are inexact, or need its library."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numba.core import types

from ...language import Vec, builtin, fabs, splat, sqrt, where
from ...language.values import EMITTER

Parts = tuple[Any, Any]  # the real and the imaginary one

_hypot, _copysign = builtin("hypot"), builtin("copysign")


def _divmod(left: Any, right: Any) -> tuple[Vec, Vec]:
    a, b = (splat(where(v, 1, 0) if getattr(v, "kind", "") == "mask" else v) for v in (left, right))
    rest = builtin("fmod")(a, b)
    is_short = (rest != 0) & ((b < 0) ^ (rest < 0))
    nearly = (a - rest) / b - where(is_short, 1.0, 0.0)
    whole = builtin("floor")(nearly)
    quotient = where(nearly == 0, _copysign(0.0, a / b), where(nearly - whole > 0.5, whole + 1, whole))
    return where(b == 0, a / b, quotient), where(
        rest == 0, _copysign(0.0, b), where(is_short, rest + b, rest)
    )


def is_complex(value: Any) -> bool:
    return isinstance(value, Vec) and value.kind == "complex"


def _parts(value: Any) -> Parts:
    emitter = EMITTER.get()
    if not is_complex(value):
        return emitter.convert(value, "real", 1), emitter.convert(0, "real", 1)
    kind = value.exact[0].underlying_float
    real, imaginary = (emitter.scalar(kind, emitter.builder.extract_value(value.code, i)) for i in (0, 1))
    return real, imaginary


def _on_parts(function: Callable[..., Parts]) -> Callable[..., Vec]:
    def apply(*values: Any) -> Vec:
        emitter = EMITTER.get()
        kind = types.complex64 if emitter.target.real == "float32" else types.complex128
        code = emitter.context.get_constant_null(kind)
        for i, part in enumerate(function(*map(_parts, values))):
            code = emitter.builder.insert_value(code, emitter.convert(part, "real", 1).code, i)
        return emitter.scalar(kind, code)

    return apply


def _multiply(a: Parts, b: Parts) -> Parts:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _divide(a: Parts, b: Parts) -> Parts:
    """Smith's way, as in NumPy: no square overflows."""
    is_flat = fabs(b[0]) >= fabs(b[1])
    (large, small), (x, y) = ((where(is_flat, p, q), where(is_flat, q, p)) for p, q in (b, a))
    ratio = small / large
    scale, is_zero = 1 / (large + small * ratio), (b[0] == 0) & (b[1] == 0)
    parts = x + y * ratio, where(is_flat, y - x * ratio, x * ratio - y)
    real, imaginary = (where(is_zero, a[i] / 0.0, parts[i] * scale) for i in (0, 1))
    return real, imaginary


def _exp(z: Parts) -> Parts:
    size = builtin("exp")(z[0])
    return size * builtin("cos")(z[1]), where(z[1] == 0, z[1], size * builtin("sin")(z[1]))


def _log(z: Parts) -> Parts:
    return builtin("log")(_hypot(*z)), builtin("atan2")(z[1], z[0])


def _sqrt(z: Parts) -> Parts:
    large = sqrt(fabs(z[0]) / 2 + _hypot(z[0] / 2, z[1] / 2))
    small = where(large == 0, 0.0, fabs(z[1]) / (2 * large))
    return where(z[0] >= 0, large, small), _copysign(where(z[0] >= 0, small, large), z[1])


def _any_power(a: Parts, b: Parts) -> Parts:
    real, imaginary = _exp(_multiply(b, _log(a)))
    is_zero, is_one = (a[0] == 0) & (a[1] == 0), (b[0] == 0) & (b[1] == 0)
    of_zero = where(b[0] > 0, 0.0, math.nan)
    return where(is_one, 1.0, where(is_zero, of_zero, real)), where(
        is_one, 0.0, where(is_zero, of_zero, imaginary)
    )


def _power(base: Any, exponent: Any) -> Vec:
    """Small constant powers are products, as in NumPy."""
    if type(exponent) is not int or not 1 <= exponent <= 16:
        return _on_parts(_any_power)(base, exponent)
    return base if exponent == 1 else _on_parts(_multiply)(base, _power(base, exponent - 1))


REAL: dict[str, Callable[..., Any]] = {
    "float": splat,
    "divmod": _divmod,
    "floordiv": lambda a, b: _divmod(a, b)[0],
    "mod": lambda a, b: _divmod(a, b)[1],
}
COMPLEX: dict[str, Callable[..., Any]] = {
    "truediv": _on_parts(_divide),
    "pow": _power,
    "abs": lambda z: _hypot(*_parts(z)),
    "conjugate": _on_parts(lambda z: (z[0], -z[1])),
    "reciprocal": lambda z: _on_parts(_divide)(1, z),
    "exp": _on_parts(_exp),
    "log": _on_parts(_log),
    "sqrt": _on_parts(_sqrt),
}

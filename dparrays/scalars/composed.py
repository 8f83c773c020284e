"""Functions that are made of several steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

Step = Callable[..., Any]


def power(step: Step, base: Any, exponent: Any) -> Any:
    """Small whole powers and roots take no logarithm."""
    if not isinstance(exponent, (int, float)) or exponent not in (0.5, -0.5, -2, -1, 1, 2, 3, 4):
        return step("pow", base, exponent)
    if exponent < 0:
        return step("reciprocal", power(step, base, -exponent))
    if exponent <= 1:
        return step("sqrt" if exponent < 1 else "identity", base)
    return step("mul", power(step, base, exponent - 1), base)


def _log_of_sum(step: Step, a: Any, b: Any, scale: float = 1.0) -> Any:
    gap = step("select", step("eq", a, b), 0.0, step("abs", step("sub", a, b)))  # infinities have none
    return step(
        "add",
        step("maximum", a, b),
        step("mul", step("log1p", step("exp", step("mul", gap, -scale))), 1 / scale),
    )


def _logical(name: str) -> Callable[..., Any]:
    return lambda step, a, b: step(name, step("ne", a, 0.0), step("ne", b, 0.0))


def _ignoring_nan(name: str) -> Callable[..., Any]:
    return lambda step, a, b: step(
        "select", step("ne", a, a), b, step("select", step("ne", b, b), a, step(name, a, b))
    )


COMPOSED: dict[str, Callable[..., Any]] = {
    "power": power,
    "float_power": power,
    "logical_and": _logical("mul"),
    "logical_or": _logical("maximum"),
    "logical_xor": _logical("ne"),
    "fmax": _ignoring_nan("maximum"),
    "fmin": _ignoring_nan("minimum"),
    "isnan": lambda step, a: step("ne", a, a),
    "isinf": lambda step, a: step("eq", step("abs", a), math.inf),
    "isfinite": lambda step, a: step("lt", step("abs", a), math.inf),
    "signbit": lambda step, a: step("lt", step("copysign", 1.0, a), 0.0),
    "heaviside": lambda step, a, b: step(
        "select", step("eq", a, 0.0), b, step("maximum", step("sign", a), 0.0)
    ),
    "logaddexp": _log_of_sum,
    "logaddexp2": lambda step, a, b: _log_of_sum(step, a, b, math.log(2)),
    **dict.fromkeys(("deg2rad", "radians"), lambda step, a: step("mul", a, math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda step, a: step("mul", a, 180 / math.pi)),
    "clip": lambda step, a, low, high: step("minimum", step("maximum", a, low), high),
}

"""NumPy's ufuncs as steps of a formula, with its rules for types."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..builder import Graph, Operand
from ..nodes import Value

Step = Callable[..., Operand]  # `step(name, *operands)`, in the type of the ufunc's loop

_SAME_NAME = (
    "add sqrt square cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh floor ceil trunc "
    "rint sign reciprocal hypot copysign fmod maximum minimum fabs logical_not erf erfc"
)
_STEPS = {name: name for name in _SAME_NAME.split()}
_STEPS |= {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
_STEPS |= {"subtract": "sub", "multiply": "mul", "divide": "truediv", "negative": "neg", "absolute": "abs"}
_STEPS |= {
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
}
_STEPS |= {
    "remainder": "modulo",
    "floor_divide": "floor_quotient",
    "positive": "identity",
    "conjugate": "identity",
    "expit": "sigmoid",
}
_OF_TRUTHS = {
    "add": "or",
    "multiply": "and",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "invert": "not",
}


def power(step: Step, base: Operand, exponent: Operand) -> Operand:
    """Small whole powers and roots take no logarithm."""
    if not isinstance(exponent, (int, float)) or exponent not in (0.5, -0.5, -2, -1, 1, 2, 3, 4):
        return step("pow", base, exponent)
    if exponent < 0:
        return step("reciprocal", power(step, base, -exponent))
    if exponent <= 1:
        return step("sqrt" if exponent < 1 else "identity", base)
    return step("mul", power(step, base, exponent - 1), base)


def _log_of_sum(step: Step, a: Operand, b: Operand, scale: float = 1.0) -> Operand:
    gap = step("select", step("eq", a, b), 0.0, step("abs", step("sub", a, b)))  # infinities have none
    return step(
        "add",
        step("maximum", a, b),
        step("mul", step("log1p", step("exp", step("mul", gap, -scale))), 1 / scale),
    )


def _logical(name: str) -> Callable[..., Operand]:
    return lambda step, a, b: step(name, step("ne", a, 0.0), step("ne", b, 0.0))


def _ignoring_nan(name: str) -> Callable[..., Operand]:
    return lambda step, a, b: step(
        "select", step("ne", a, a), b, step("select", step("ne", b, b), a, step(name, a, b))
    )


COMPOSED: dict[str, Callable[..., Operand]] = {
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


def apply(graph: Graph, name: str, operands: Sequence[Operand], loop: str, result: str) -> Value | None:
    """None if it is not supported. The operands are arrays of the `loop`'s type, and numbers."""
    if loop == "bool" and name in _OF_TRUTHS:
        name = f"logical_{_OF_TRUTHS[name]}"
    if "int" in loop and name == "power" and isinstance(operands[1], int) and operands[1] < 0:
        raise ValueError("integers to negative integer powers are not allowed")

    def step(step_name: str, *given: Operand, dtype: str = loop) -> Value:
        return graph.map(step_name, *given, dtype=dtype)

    if name in _STEPS:
        y = step(_STEPS[name], *operands, dtype=result)
        divides = "int" in loop and name in ("remainder", "floor_divide", "fmod")
        return step("select", operands[1], y, 0) if divides else y
    if "int" in loop and name in ("power", "float_power") and not isinstance(operands[1], int):
        wide = "float64" if graph.place.info.has_float64 else "float32"
        return graph.cast(step("rint", step("pow", *operands, dtype=wide), dtype=wide), result)
    composed: Any = COMPOSED[name](step, *operands) if name in COMPOSED else None
    return composed and graph.cast(composed, result)

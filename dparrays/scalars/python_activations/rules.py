"""Python's and NumPy's operators and functions, spelled in IEEE arithmetic and C's maths library."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from ..formulas import ARITHMETIC, COMPARISONS
from .trace import Term

Rule = Callable[..., Term]


def _in_c(name: str) -> Rule:
    return lambda v, *others: v.call(name, *others)


def _is_finite(v: Term) -> Term:
    return abs(v) < math.inf


def _wraps(rest: Term, divisor: Term) -> Term:
    """Whether C's remainder, which is exact and has the dividend's sign, lacks the divisor's."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _modulo(a: Term, b: Term) -> Term:
    rest = a.call("fmod", b)
    return _wraps(rest, b).select(rest + b, rest.call("copysign", b))


def _floor_quotient(a: Term, b: Term) -> Term:
    """From the remainder, since `a / b` may round up to a whole number."""
    rest, quotient = a.call("fmod", b), a / b
    whole = ((a - rest) / b - _wraps(rest, b)).call("rint")
    return (b == 0).select(quotient, whole.call("copysign", quotient))


def whole_power(base: Term, exponent: int) -> Term:
    if not exponent:
        return base.trace.literal(1.0)
    product = functools.reduce(operator.mul, [base] * abs(exponent))
    return product if exponent > 0 else 1.0 / product


def _log_of_sum(a: Term, b: Term) -> Term:
    larger = (a > b).select(a, b)
    return (a == b).select(a + math.log(2), larger + (abs(a - b) * -1).call("exp").call("log1p"))


_C_NAMES = (
    "acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs floor "
    "fmod hypot lgamma log log10 log1p log2 pow sin sinh sqrt tan tanh trunc"
)
MATH: dict[str, Rule] = {name: _in_c(name) for name in _C_NAMES.split()} | {
    "gamma": _in_c("tgamma"),
    "degrees": lambda v: v * (180 / math.pi),
    "radians": lambda v: v * (math.pi / 180),
    "isnan": lambda v: v != v,
    "isinf": lambda v: abs(v) == math.inf,
    "isfinite": _is_finite,
}
OPERATORS: dict[str, Rule] = {name: getattr(operator, name) for name in ARITHMETIC + COMPARISONS} | {
    "floordiv": _floor_quotient,
    "mod": _modulo,
    "pow": MATH["pow"],
    "neg": lambda v: v * -1,
    "pos": lambda v: v,
    "abs": abs,
    # Of truth values only.
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.ne,
    "invert": lambda v: v == 0,
}
BUILTINS: dict[str, Rule] = {
    "float": OPERATORS["pos"],
    "int": MATH["trunc"],
    "round": _in_c("rint"),
    "where": Term.select,
}
NUMPY: dict[str, Rule] = {
    "maximum": lambda a, b: ((a > b) | (a != a)).select(a, b),
    "minimum": lambda a, b: ((a < b) | (a != a)).select(a, b),
    "fmax": lambda a, b: ((a > b) | (b != b)).select(a, b),
    "fmin": lambda a, b: ((a < b) | (b != b)).select(a, b),
    "sign": lambda v: (v != v).select(v, (v > 0) - (v < 0)),
    "signbit": lambda v: v.trace.step("copysign", 1.0, v) < 0,
    "heaviside": lambda v, at_zero: (v == 0).select(at_zero, (v != v).select(v, v > 0)),
    "square": lambda v: v * v,
    "reciprocal": lambda v: 1.0 / v,
    "rint": BUILTINS["round"],
    "logaddexp": _log_of_sum,
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_xor": lambda a, b: (a != 0) != (b != 0),
    "logical_not": OPERATORS["invert"],
}
RULES = MATH | OPERATORS | BUILTINS | NUMPY

# NumPy's names for the rules that Python names otherwise.
UFUNC_ALIASES = {
    f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
} | {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "power": "pow",
    "float_power": "pow",
    "negative": "neg",
    "positive": "pos",
    "absolute": "abs",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "rad2deg": "degrees",
    "deg2rad": "radians",
}


def failures(name: str, plain: Any, result: Term, *operands: Term) -> Iterator[tuple[Term, type[Exception]]]:
    """When Python's own `plain` raises in place of giving IEEE's result, and what."""
    first, last = operands[0], operands[-1]
    if name in ("truediv", "floordiv", "mod"):
        yield last == 0, ZeroDivisionError
    elif name in ("int", "round", "floor", "ceil", "trunc"):
        yield first != first, ValueError
        yield abs(first) == math.inf, OverflowError
    elif name in ("log", "log2", "log10"):
        yield first <= 0, ValueError
    elif name in ("log1p", "atanh"):
        yield (first <= -1) if name == "log1p" else (abs(first) >= 1), ValueError
    elif name in ("acos", "acosh", "asin", "cos", "fmod", "sin", "sqrt", "tan"):
        yield (result != result) & (first == first) & (last == last), ValueError
    elif name in ("cosh", "exp", "exp2", "expm1", "gamma", "lgamma", "pow", "sinh"):
        finite = _is_finite(first) & _is_finite(last)
        if name == "pow":
            yield finite & (first == 0) & (last < 0), ValueError if plain is math.pow else ZeroDivisionError
            if plain is math.pow:
                yield finite & (result != result), ValueError
        elif "gamma" in name:
            pole = (first <= 0) & (first == first.call("floor"))
            yield pole if name == "gamma" else pole & finite, ValueError
        yield finite & (abs(result) == math.inf), OverflowError

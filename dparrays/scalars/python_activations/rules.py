"""Python's and NumPy's operators and functions as primitives, and where Python raises an error instead."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from ..primitives import PRIMITIVES, named_by
from .trace import Term

Rule = Callable[..., Term]


def _primitive(name: str) -> Rule:
    return lambda v, *others: v.call(name, *others)


def _is_finite(v: Term) -> Term:
    return v.call("isfinite")


def whole_power(base: Term, exponent: int) -> Term:
    if not exponent:
        return base.trace.literal(1.0)
    product = functools.reduce(operator.mul, [base] * abs(exponent))
    return product if exponent > 0 else 1.0 / product


# Python's names that differ from the table's. Its bitwise operators are taken for truth values only.
_RENAMED = {"fabs": "abs", "int": "trunc", "round": "rint", "where": "select"}
_RENAMED |= {"and": "logical_and", "or": "logical_or", "xor": "logical_xor", "invert": "logical_not"}
_RENAMED |= {"pos": "identity", "float": "identity"}
RULES = {name: _primitive(name) for name, primitive in PRIMITIVES.items() if primitive.floats}
RULES |= {theirs: RULES[ours] for theirs, ours in _RENAMED.items()}
MATH = [name for name in RULES if hasattr(math, name) and name != "remainder"]  # which is IEEE's there
UFUNC_ALIASES = named_by("numpy") | {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}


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

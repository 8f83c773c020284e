"""What `math`'s functions and NumPy's ufuncs mean in a kernel: the same on every backend, on vectors too."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ...language import Vec, builtin, fabs, larger, smaller, unrolled, where
from ...language.values import EMITTER

_IN_C = (
    "acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs floor "
    "fmod hypot lgamma log log10 log1p log2 nextafter pow rint sin sinh sqrt tan tanh trunc"
)
_OTHERS: dict[str, Callable[..., Any]] = {
    "isnan": lambda v: v != v,
    "isinf": lambda v: fabs(v) == math.inf,
    "isfinite": lambda v: fabs(v) < math.inf,
    "degrees": lambda v: v * (180 / math.pi),
    "radians": lambda v: v * (math.pi / 180),
    "maximum": larger,
    "minimum": smaller,
    "square": lambda v: v * v,
    "sign": lambda v: where(v > 0, 1, where(v < 0, -1, v)),
}
_FUNCTIONS = {name: builtin(name) for name in _IN_C.split()} | {n: unrolled(f) for n, f in _OTHERS.items()}
_FUNCTIONS |= {"gamma": builtin("tgamma"), "power": builtin("pow")}


def _to_integer(name: str) -> Any:
    def rounded(value: Any) -> Any:
        if not isinstance(value, Vec):
            return getattr(math, name)(value)
        if value.kind == "index":
            return value
        emitter, whole = EMITTER.get(), _FUNCTIONS[name](value)
        if value.lanes > 1:
            return whole
        return Vec(emitter.builder.fptosi(whole.code, emitter.element("index", 1)), "index", 1)

    return unrolled(rounded)


_ROUNDINGS = {name: _to_integer(name) for name in ("ceil", "floor", "trunc")}


def meaning_of(function: Any) -> Any:
    """Anything else stays as it is."""
    if getattr(function, "__self__", None) is math:
        return (_FUNCTIONS | _ROUNDINGS).get(function.__name__, function)
    if not (callable(function) and hasattr(function, "nin")):  # a ufunc of NumPy's or dpnp's
        return function
    name = (getattr(function, "__name__", None) or function.name_).replace("arc", "a")
    return abs if name in ("abs", "absolute") else _FUNCTIONS.get(name, function)

"""What `math`'s functions and NumPy's ufuncs mean in a kernel: the same on every backend, on vectors too."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from ...language import Vec, builtin, clamp, device_func, fabs, larger, smaller, splat, unrolled, where
from ...language.values import EMITTER
from . import floats, integers

_IN_C = (
    "acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs floor "
    "fmod hypot lgamma log log10 log1p log2 logb nextafter pow remainder rint sin sinh sqrt tan tanh trunc"
)
_C = {name: builtin(name) for name in _IN_C.split()}
_UFUNC_OPERATORS = (
    "add subtract:sub multiply:mul divide:truediv floor_divide:floordiv remainder:mod negative:neg "
    "positive:pos equal:eq not_equal:ne less:lt less_equal:le greater:gt greater_equal:ge "
    "bitwise_and:and_ bitwise_or:or_ bitwise_xor:xor invert left_shift:lshift right_shift:rshift"
)


def _is_finite(v: Any) -> Any:
    return fabs(v) < math.inf


def _is_true(v: Any) -> Any:
    return v if isinstance(v, Vec) and v.kind == "mask" else v != 0


def _ldexp(v: Any, exponent: Any) -> Any:
    """In three steps, each by a power of two that a float can hold."""
    most = 300 if EMITTER.get().target.real == "float32" else 2200
    whole = clamp(splat(exponent, getattr(v, "lanes", 1)), -most, most)
    third = _C["trunc"](whole / 3)
    return v * _C["exp2"](third) * _C["exp2"](third) * _C["exp2"](whole - 2 * third)


def _frexp(v: Any) -> tuple[Any, Any]:
    exponent = where(_is_finite(v) & (v != 0), _C["logb"](v) + 1, 0.0)
    return _ldexp(v, -exponent), _as_integer(exponent)


def _modf(v: Any) -> tuple[Any, Any]:
    whole = _C["trunc"](v)
    return _C["copysign"](where(fabs(v) == math.inf, 0.0, v - whole), v), whole


def _log_of_sum(exp: str, scale: float) -> Callable[[Any, Any], Any]:
    return lambda a, b: larger(a, b) + scale * _C["log1p"](_C[exp](where(a == b, 0.0, -fabs(a - b))))


def _as_integer(whole: Vec) -> Vec:
    emitter = EMITTER.get()
    if whole.lanes > 1:
        return whole
    return Vec(emitter.builder.fptosi(whole.code, emitter.element("index", 1)), "index", 1)


def _rounding(name: str) -> Any:
    """`math`'s give integers."""
    return _by_kind("int", lambda v: _as_integer(_C[name](v)))


@device_func
def _gcd(a: int, b: int) -> int:
    while b:
        a, b = b, a % b
    return abs(a)


@device_func
def _lcm(a: int, b: int) -> int:
    return abs(a // _gcd(a, b) * b)


@device_func
def _whole_lcm(a: int, b: int) -> int:
    return _lcm(int(a), int(b))


@device_func
def _count_bits(a: int) -> int:
    count, rest = 0, abs(int(a)) & (2**64 - 1)  # as a uint64
    while rest:
        count, rest = count + 1, rest & (rest - 1)
    return count


def _by_kind(name: str, for_reals: Callable[..., Any]) -> Any:
    """Integers and complex numbers have their own operation of this name, if any."""

    def apply(*values: Any) -> Any:
        if name in integers.OPERATIONS and all(map(integers.is_integer, values)):
            return integers.OPERATIONS[name](*values)
        if name in floats.COMPLEX and any(map(floats.is_complex, values)):
            return floats.COMPLEX[name](*values)
        return for_reals(*values)

    return unrolled(apply)


_PLAIN: dict[str, Callable[..., Any]] = {
    "isnan": lambda v: v != v,
    "isinf": lambda v: fabs(v) == math.inf,
    "isfinite": _is_finite,
    "signbit": lambda v: _C["copysign"](1.0, v) < 0,
    **dict.fromkeys(("degrees", "rad2deg"), lambda v: v * (180 / math.pi)),
    **dict.fromkeys(("radians", "deg2rad"), lambda v: v * (math.pi / 180)),
    "heaviside": lambda v, at_zero: where(v > 0, 1.0, where(v < 0, 0.0, where(v == 0, at_zero, v))),
    "logaddexp": _log_of_sum("exp", 1.0),
    "logaddexp2": _log_of_sum("exp2", 1 / math.log(2)),
    "logical_and": lambda a, b: _is_true(a) & _is_true(b),
    "logical_or": lambda a, b: _is_true(a) | _is_true(b),
    "logical_xor": lambda a, b: _is_true(a) ^ _is_true(b),
    "logical_not": lambda v: _is_true(v) ^ True,
    "spacing": lambda v: _C["nextafter"](v, where(v < 0, -math.inf, math.inf)) - v,
    "ldexp": _ldexp,
    "frexp": _frexp,
    "modf": _modf,
}
_SHARED = _C | {name: unrolled(f) for name, f in _PLAIN.items()} | {"gcd": _gcd, "lcm": _lcm}
_MATH = _SHARED | {
    **{name: _rounding(name) for name in ("ceil", "floor", "trunc")},
    "lcm": _whole_lcm,
    "gamma": builtin("tgamma"),
    "log": unrolled(lambda v, base=None: _C["log"](v) if base is None else _C["log"](v) / _C["log"](base)),
}
_POWER = _by_kind("pow", _C["pow"])
_UFUNCS = _SHARED | {
    **{each.split(":")[0]: getattr(operator, each.split(":")[-1]) for each in _UFUNC_OPERATORS.split()},
    **{name: _by_kind(name, _C[name]) for name in ("exp", "log", "sqrt", "fmod")},
    **{name: _by_kind("pos", _C[name]) for name in ("ceil", "floor", "trunc")},
    **dict.fromkeys(("abs", "absolute"), abs),
    "divmod": divmod,
    "bitwise_count": _count_bits,
    "power": _POWER,
    "float_power": _C["pow"],
    "square": unrolled(lambda v: v * v if getattr(v, "kind", "real") == "real" else _POWER(v, 2)),
    "reciprocal": _by_kind("reciprocal", lambda v: 1 / v),
    "conjugate": _by_kind("conjugate", lambda v: v),
    "sign": _by_kind("sign", lambda v: where(v > 0, 1, where(v < 0, -1, v))),
    "maximum": _by_kind("max", larger),
    "minimum": _by_kind("min", smaller),
    "fmax": _by_kind("max", lambda a, b: where((a > b) | (b != b), a, b)),
    "fmin": _by_kind("min", lambda a, b: where((a < b) | (b != b), a, b)),
}


def meaning_of(function: Any) -> Any:
    """Anything else stays as it is."""
    if getattr(function, "__self__", None) is math:
        return _MATH.get(function.__name__, function)
    if not (callable(function) and hasattr(function, "nin")):  # a ufunc of NumPy's or dpnp's
        return function
    name = getattr(function, "__name__", None) or function.name_
    return _UFUNCS.get(name.replace("arc", "a"), function)

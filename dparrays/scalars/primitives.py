"""The one table of element-wise primitives: each one's types, value, derivatives and names.

Formulas, named activations, Python activations, `jit` and the PyTorch backend all look here. Values and
slopes are written for unrolled functions, on vectors that already have the step's type.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import language as lang
from . import functions as f
from .random import is_kept

Arithmetic = Callable[..., Any]

exp, expm1, log, sin, cos, tan = map(lang.builtin, ("exp", "expm1", "log", "sin", "cos", "tan"))
sinh, cosh, power, cbrt = map(lang.builtin, ("sinh", "cosh", "pow", "cbrt"))
_LN2, _BELL = math.log(2), 2 / math.sqrt(math.pi)


class Primitive(NamedTuple):
    floats: Arithmetic | None  # its value, if it takes this kind of number
    slopes: tuple[Arithmetic, ...] = ()  # by each operand in turn; at a corner, the one that PyTorch takes
    integers: Arithmetic | None = None  # truth values count as bytes
    numpy: str | None = None  # the ufuncs that it stands for, if not the one of its own name
    torch: str | None = None  # likewise, ATen's operators
    defaults: tuple[float | None, ...] | None = None  # of a named activation; None for a required parameter
    compares: bool = False  # it gives a truth value, whatever its operands are
    jumps: bool = False  # so that a rounding error in an operand may change its value by far more
    cheap: bool = False  # so few instructions that unrolled code may repeat it


def _zero(*_: Any) -> float:
    return 0.0


def _one(*_: Any) -> float:
    return 1.0


def _same(v: Any) -> Any:
    return v


def _both(value: Arithmetic, *slopes: Arithmetic, **facts: Any) -> Primitive:
    """The same arithmetic serves floats and integers."""
    return Primitive(value, slopes, value, **facts)


def _real(value: Arithmetic | str, *slopes: Arithmetic, **facts: Any) -> Primitive:
    """Of floats alone. A string names a function of C's maths library."""
    return Primitive(lang.builtin(value) if isinstance(value, str) else value, slopes, **facts)


def _named(value: Arithmetic | str, *slopes: Arithmetic, defaults: Any = (), **facts: Any) -> Primitive:
    """Also an activation, whose parameters are its further operands."""
    return _real(value, *slopes, defaults=defaults, **facts)


def _rounding(name: str, **facts: Any) -> Primitive:
    return _real(name, _zero, integers=_same, jumps=True, **facts)


def _test(value: Arithmetic, **facts: Any) -> Primitive:
    return _both(value, _zero, _zero, compares=True, jumps=True, **facts)


def _bitwise(value: Arithmetic, **facts: Any) -> Primitive:
    return Primitive(None, (), value, jumps=True, **facts)


def _extreme(value: Arithmetic, share: Arithmetic, **facts: Any) -> Primitive:
    """The first operand gets this share of the gradient, and the second the rest."""
    return _both(value, share, lambda a, b: 1.0 - share(a, b), **facts)


def _elu(v: Any, m: Any) -> Any:
    return lang.where(v > 0.0, v, m * expm1(v))


def _elu_slope(v: Any, m: Any) -> Any:
    return lang.where(v > 0.0, 1.0, m * exp(v))


def _minus_floor_quotient(a: Any, b: Any) -> Any:
    return -f.floor_quotient(a, b)


_ARITHMETIC = {
    "identity": _both(_same, _one, numpy="positive conjugate", torch="", defaults=(), cheap=True),
    "add": _both(operator.add, _one, _one, cheap=True),
    "sub": _both(operator.sub, _one, lambda *_: -1.0, numpy="subtract", cheap=True),
    "mul": _both(operator.mul, lambda _, b: b, lambda a, _: a, numpy="multiply", cheap=True),
    "truediv": _real(operator.truediv, lambda _, b: 1.0 / b, lambda a, b: -a / b / b, numpy="divide"),
    "neg": _both(operator.neg, lambda _: -1.0, numpy="negative", defaults=()),
    "abs": _named(lang.fabs, f.sign, integers=f.whole_magnitude, numpy="absolute fabs"),
    "sign": _both(f.sign, _zero, torch="", defaults=(), jumps=True),
    "square": _both(lambda v: v * v, lambda v: v + v, torch="", defaults=()),
    "sqrt": _named(lang.sqrt, lambda v: 0.5 / lang.sqrt(v)),
    "half_power": _real(  # as C's `pow` has it, which is no root of -inf or of -0
        lambda v: lang.where(v == -math.inf, math.inf, lang.fabs(lang.sqrt(v))), lambda v: 0.5 / lang.sqrt(v)
    ),
    "rsqrt": _real(lambda v: 1.0 / lang.sqrt(v), lambda v: -0.5 / (v * lang.sqrt(v))),
    "cbrt": _real(cbrt, lambda v: (1 / 3) / (cbrt(v) * cbrt(v))),
    "reciprocal": _named(lambda v: 1.0 / v, lambda v: -1.0 / v / v),
    "pow": _named(
        power,
        lambda v, m: lang.where(m != 0.0, m * power(v, m - 1.0), 0.0),
        lambda v, m: lang.where((v == 0.0) & (m >= 0.0), 0.0, power(v, m) * log(v)),
        integers=f.whole_power,
        numpy="power float_power",
        defaults=(None,),
    ),
    "hypot": _real(f.hypot, lambda a, b: a / f.hypot(a, b), lambda a, b: b / f.hypot(a, b)),
    "copysign": _real(f.copysign, lambda a, b: f.sign(a) * f.copysign(1.0, b), _zero, jumps=True),
    "maximum": _extreme(lang.larger, f.share_of_larger, torch="clamp_min maximum"),
    "minimum": _extreme(lang.smaller, lambda a, b: f.share_of_larger(b, a), torch="clamp_max minimum"),
    "fast_maximum": _extreme(lang.maximum, f.share_of_larger),  # it passes over a NaN that comes second
    "fmax": _extreme(
        lambda a, b: lang.where((a > b) | (b != b), a, b),
        lambda a, b: lang.where((a >= b) | (b != b), 1.0, 0.0),
    ),
    "fmin": _extreme(
        lambda a, b: lang.where((a < b) | (b != b), a, b),
        lambda a, b: lang.where((a <= b) | (b != b), 1.0, 0.0),
    ),
    "select": _both(
        lang.where,
        _zero,
        lambda c, *_: lang.where(c, 1.0, 0.0),
        lambda c, *_: lang.where(c, 0.0, 1.0),
        torch="where",
        cheap=True,
    ),
    "degrees": _real(lambda v: v * (180 / math.pi), lambda _: 180 / math.pi, numpy="degrees rad2deg"),
    "radians": _real(lambda v: v * (math.pi / 180), lambda _: math.pi / 180, numpy="radians deg2rad"),
}
_DISCONTINUOUS = {
    "floor": _rounding("floor", defaults=()),
    "ceil": _rounding("ceil", defaults=()),
    "trunc": _rounding("trunc"),
    "rint": _rounding("rint", torch="round"),
    "floordiv": _real(
        f.floor_quotient,
        _zero,
        _zero,
        integers=f.whole_floor_quotient,
        numpy="floor_divide",
        torch="floor_divide",
        jumps=True,
    ),
    "truncdiv": _real(
        lambda a, b: lang.builtin("trunc")(a / b), _zero, _zero, integers=f.whole_quotient, jumps=True
    ),
    "fmod": _real(
        f.fmod, _one, lambda a, b: -lang.builtin("trunc")(a / b), integers=f.whole_remainder, jumps=True
    ),
    "remainder": _both(f.remainder, _one, _minus_floor_quotient, numpy="", jumps=True),
    "mod": _real(  # Python's and NumPy's, where even a zero has the divisor's sign
        lambda a, b: f.copysign(f.remainder(a, b), b),
        _one,
        _minus_floor_quotient,
        integers=f.remainder,
        numpy="remainder",
        jumps=True,
    ),
    "heaviside": _real(
        lambda v, m: lang.where(v == 0.0, m, lang.maximum(f.sign(v), 0.0)), _zero, torch="", jumps=True
    ),
    "lt": _test(operator.lt, numpy="less"),
    "le": _test(operator.le, numpy="less_equal", cheap=True),
    "gt": _test(operator.gt, numpy="greater"),
    "ge": _test(operator.ge, numpy="greater_equal"),
    "eq": _test(operator.eq, numpy="equal"),
    "ne": _test(operator.ne, numpy="not_equal"),
    "logical_not": _test(lambda v: v == 0, defaults=()),
    "logical_and": _test(lambda a, b: (a != 0) & (b != 0)),
    "logical_or": _test(lambda a, b: (a != 0) | (b != 0)),
    "logical_xor": _test(lambda a, b: (a != 0) ^ (b != 0)),
    "isnan": _test(lambda v: v != v),
    "isinf": _test(lambda v: lang.fabs(v) == math.inf)._replace(integers=lambda v: v != v),
    "isfinite": _test(lambda v: lang.fabs(v) < math.inf)._replace(integers=lambda v: v == v),
    "signbit": _test(lambda v: f.copysign(1.0, v) < 0.0)._replace(integers=lambda v: v < 0),
    "bitwise_and": _bitwise(operator.and_),
    "bitwise_or": _bitwise(operator.or_),
    "bitwise_xor": _bitwise(operator.xor),
    "high_product": _bitwise(f.high_product),
    "is_kept": _bitwise(is_kept, compares=True),
    "invert": _bitwise(lambda v: v ^ -1, torch="bitwise_not"),
    "left_shift": _bitwise(f.shift_left, torch="bitwise_left_shift __lshift__"),
    "right_shift": _bitwise(f.shift_right, torch="bitwise_right_shift __rshift__"),
}
_ELEMENTARY = {
    "exp": _named(exp, exp),
    "fast_exp": _real(lang.fast_exp, lang.fast_exp),  # zero below the normal numbers
    "exp2": _real("exp2", lambda v: lang.builtin("exp2")(v) * _LN2),
    "expm1": _real(expm1, exp),
    "log": _named(log, lambda v: 1.0 / v),
    "log2": _named("log2", lambda v: (1 / _LN2) / v),
    "log10": _real("log10", lambda v: (1 / math.log(10)) / v),
    "log1p": _real("log1p", lambda v: 1.0 / (1.0 + v)),
    "logaddexp": _real(f.log_of_sum, lambda a, b: f.sigmoid(a - b), lambda a, b: f.sigmoid(b - a)),
    "logaddexp2": _real(
        lambda a, b: f.log_of_sum(a, b, _LN2),
        lambda a, b: f.sigmoid((a - b) * _LN2),
        lambda a, b: f.sigmoid((b - a) * _LN2),
    ),
    "erf": _named("erf", lambda v: exp(-v * v) * _BELL),
    "erfc": _real("erfc", lambda v: exp(-v * v) * -_BELL),
    "gamma": _real("tgamma", numpy="", torch=""),  # these two serve Python activations, and have no slopes
    "lgamma": _real("lgamma", torch=""),
    "sin": _named(sin, cos),
    "cos": _named(cos, lambda v: -sin(v)),
    "tan": _named(tan, lambda v: 1.0 + tan(v) * tan(v)),
    "asin": _named("asin", lambda v: 1.0 / lang.sqrt((1.0 - v) * (1.0 + v)), numpy="arcsin"),
    "acos": _named("acos", lambda v: -1.0 / lang.sqrt((1.0 - v) * (1.0 + v)), numpy="arccos"),
    "atan": _named("atan", lambda v: 1.0 / lang.fma(v, v, 1.0), numpy="arctan"),
    "atan2": _real(
        "atan2",
        lambda a, b: b / lang.fma(a, a, b * b),
        lambda a, b: -a / lang.fma(a, a, b * b),
        numpy="arctan2",
        jumps=True,
    ),
    "sinh": _named(sinh, cosh),
    "cosh": _named(cosh, sinh),
    "tanh": _named(f.tanh, lambda v: 4.0 * f.sigmoid_slope(v + v)),
    "asinh": _named("asinh", lambda v: 1.0 / f.hypot(v, 1.0), numpy="arcsinh"),
    "acosh": _named(
        "acosh",
        lambda v: 1.0 / (lang.sqrt(lang.fabs(v) - 1.0) * lang.sqrt(lang.fabs(v) + 1.0)),
        numpy="arccosh",
    ),
    "atanh": _named("atanh", lambda v: 1.0 / ((1.0 - v) * (1.0 + v)), numpy="arctanh"),
}
_ACTIVATIONS = {
    "relu": _both(
        lambda v: lang.maximum(v, 0), lambda v: lang.where(v > 0.0, 1.0, 0.0), defaults=(), cheap=True
    ),
    "relu6": _named(lambda v: lang.clamp(v, 0.0, 6.0), lambda v: f.between(v, 0.0, 6.0), cheap=True),
    "leaky_relu": _named(
        lambda v, m: lang.where(v > 0.0, v, v * m),
        lambda v, m: lang.where(v > 0.0, 1.0, m),
        lambda v, _: lang.where(v > 0.0, 0.0, v),
        torch="_prelu_kernel",
        defaults=(0.01,),
        cheap=True,
    ),
    "clamp": _both(
        lang.clamp,
        lambda v, m, n: lang.where((v >= m) & (v <= n), 1.0, 0.0),
        defaults=(-1.0, 1.0),
        cheap=True,
    ),
    "hardtanh": _named(lang.clamp, f.between, defaults=(-1.0, 1.0), cheap=True),
    "linear": _named(
        lang.fma, lambda _v, m, _n: m, lambda v, *_: v, _one, torch="", defaults=(1.0, 0.0), cheap=True
    ),
    "elu": _named(_elu, _elu_slope, defaults=(1.0,)),
    "selu": _named(
        lambda v, m, n: n * _elu(v, m),
        lambda v, m, n: n * _elu_slope(v, m),
        torch="",
        defaults=(1.6732632423543772, 1.0507009873554805),
    ),
    "hardsigmoid": _named(
        lambda v, m, n: lang.clamp(lang.fma(v, m, n), 0.0, 1.0),
        lambda v, m, n: m * f.between(v * m + n, 0.0, 1.0),
        defaults=(1 / 6, 0.5),
    ),
    "hardswish": _named(
        lambda v: v * (lang.clamp(v + 3.0, 0.0, 6.0) * (1 / 6)),
        lambda v: lang.where(v <= -3.0, 0.0, lang.where(v < 3.0, lang.fma(v, 1 / 3, 0.5), 1.0)),
    ),
    "sigmoid": _named(f.sigmoid, f.sigmoid_slope, numpy="expit"),
    "silu": _named(
        lambda v: lang.fast_divide(v, 1.0 + lang.fast_exp(-v)),
        lambda v: f.sigmoid(v) * lang.fma(v, 1.0 - f.sigmoid(v), 1.0),
    ),
    "gelu": _named(
        lambda v: v * f.normal_share(v),
        lambda v: f.normal_share(v) + v * lang.fast_exp(v * v * -0.5) * (1 / math.sqrt(2 * math.pi)),
    ),
    "gelu_tanh": _named(lambda v: v * f.gelu_tanh_gate(v), f.gelu_tanh_slope),
    "mish": _named(lambda v: v * f.mish_gate(v), f.mish_slope),
    "softplus": _named(f.softplus, f.sigmoid, numpy=""),
    "softsign": _named(
        lambda v: v / (1.0 + lang.fabs(v)), lambda v: 1.0 / ((1.0 + lang.fabs(v)) * (1.0 + lang.fabs(v)))
    ),
}
PRIMITIVES = _ARITHMETIC | _DISCONTINUOUS | _ELEMENTARY | _ACTIVATIONS


def named_by(library: str) -> dict[str, str]:
    """The primitive that each name of "numpy" or "torch" stands for. Not all of those names need exist."""
    listed = {name: getattr(primitive, library) for name, primitive in PRIMITIVES.items()}
    return {
        theirs: ours
        for ours, names in listed.items()
        for theirs in (ours if names is None else names).split()
    }

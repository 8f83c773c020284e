"""Random Python expressions of one float, and the values that Python gives them."""

import contextlib
import math

import numpy as np

_SIZES = ("0.0", "0.25", "0.5", "1.0", "1.5", "2.0", "2.5", "3.0", "7.0", "1e8", "inf")
INPUTS = ("nan", *_SIZES, *(f"-{size}" for size in _SIZES))  # as text, which tells the zeros apart

_LEAVES = ("v",) * 9 + (
    "0",
    "1",
    "2",
    "(-3)",
    "0.0",
    "(-0.0)",
    "0.5",
    "(-1.5)",
    "True",
    "math.inf",
    "np.float64(2)",
)
_OPERATORS = "+ - * // % < <= > >= == != & | ^ and or"
_UNARY = (
    "- + ~ abs int float bool round math.floor math.ceil math.trunc math.fabs math.isnan math.isinf "
    "math.isfinite np.abs np.negative np.sign np.rint np.round np.floor np.ceil np.trunc np.square "
    "np.isnan np.logical_not"
)
_BINARY = (
    "max min math.fmod np.maximum np.minimum np.add np.subtract np.multiply np.mod np.fmod "
    "np.floor_divide np.greater np.equal np.logical_and np.logical_or np.logical_xor np.heaviside"
)
EXACT = [  # on small multiples of a quarter, these round in neither float32 nor float64
    *(f"({{}} {name} {{}})" for name in _OPERATORS.split()),
    *(f"({name}({{}}))" for name in _UNARY.split()),
    *(f"{name}({{}}, {{}})" for name in _BINARY.split()),
    *("(np.fmax({}, {}) + 0)", "(np.fmin({}, {}) + 0)"),  # NumPy's own loops differ on which zero wins
    *("(not {})", "({} if {} else {})", "np.where({}, {}, {})", "np.clip({}, {}, {})", "({} ** 2)"),
]
_ROUNDING = "math.exp math.log math.sqrt math.tanh math.erf math.degrees np.sqrt np.log1p np.reciprocal"
ALL = [
    *EXACT,
    *(f"{name}({{}})" for name in _ROUNDING.split()),
    *(f"{name}({{}}, {{}})" for name in ("math.pow", "math.atan2", "np.hypot", "np.divide", "np.logaddexp")),
    *("({} / {})", "({} ** -1)", "(abs({}) ** float({}))", "isinstance({}, float)", "(({} > {}) is True)"),
    *("math.copysign({}, v)", "np.signbit(v)"),  # the sign of a computed NaN is nobody's promise
]


def draw_expression(rng, depth, forms=ALL):
    if depth == 0 or rng.random() < 0.1:
        return rng.choice(_LEAVES)
    form = rng.choice(forms)
    return form.format(*(draw_expression(rng, depth - 1, forms) for _ in range(form.count("{}"))))


def function_of(source, scope=None):
    return eval(f"lambda v: {source}", scope or {"math": math, "np": np})


def values_of(function, inputs):
    """By input, leaving out those at which the function raises or is not real."""
    values = {}
    for v in inputs:
        with np.errstate(all="ignore"), contextlib.suppress(ArithmeticError, ValueError, TypeError):
            value = function(float(v))
            if not np.iscomplexobj(value):
                values[v] = float(value)
    return values

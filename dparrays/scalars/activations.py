"""The named activations and their derivatives, written once for scalars and vectors."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..language import (
    Number,
    Vec,
    builtin,
    clamp,
    fabs,
    fast_divide,
    fast_erfc,
    fast_exp,
    fma,
    maximum,
    minimum,
    splat,
    sqrt,
    unrolled,
    where,
)
from .formulas import LEAVES, Formula, evaluate
from .python_activations import trace_formula

exp, expm1, log, log1p, erf = map(builtin, ("exp", "expm1", "log", "log1p", "erf"))
sin, cos, tan, sinh, cosh, power = map(builtin, ("sin", "cos", "tan", "sinh", "cosh", "pow"))

_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
_SATURATED = 30.0  # beyond it, a gate is zero or one even in float64
_SELU = (1.6732632423543772, 1.0507009873554805)
_TANH_SERIES = (-1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)


@unrolled
def sigmoid(v: Vec) -> Vec:
    return fast_divide(1.0, 1.0 + fast_exp(-v))


@unrolled
def tanh(v: Vec) -> Vec:
    # Near zero the quotient cancels, and the series is exact even in float64.
    square, series = v * v, splat(_TANH_SERIES[0])
    for coefficient in _TANH_SERIES[1:]:
        series = fma(series, square, coefficient)
    result: Vec = where(square < 0.01, v * series, 1.0 - fast_divide(2.0, 1.0 + fast_exp(v + v)))
    return result


def _softplus(v: Vec) -> Vec:
    return maximum(v, 0.0) + log1p(fast_exp(-fabs(v)))


def _gelu_tanh_gate(v: Vec) -> Vec:
    return sigmoid(v * fma(v * v, _GELU_SCALE * _GELU_CUBIC, _GELU_SCALE))


def _mish_gate(v: Vec) -> Vec:
    """tanh(softplus(v)), with one exponential."""
    e = fast_exp(minimum(v, 20.0))
    grown = e * (e + 2.0)
    return fast_divide(grown, grown + 2.0)


def _normal_share(v: Vec) -> Vec:
    return 0.5 * fast_erfc(v * -math.sqrt(0.5))


def _sigmoid_slope(v: Vec) -> Vec:
    small = fast_exp(-fabs(v))
    return small / ((1.0 + small) * (1.0 + small))


def _gelu_tanh_slope(v: Vec) -> Vec:
    v = clamp(v, -_SATURATED, _SATURATED)  # or its square overflows
    gate = _gelu_tanh_gate(v)
    return gate + v * gate * (1.0 - gate) * _GELU_SCALE * fma(v * v, 3 * _GELU_CUBIC, 1.0)


def _mish_slope(v: Vec) -> Vec:
    gate = _mish_gate(v)
    return where(v > 20.0, 1.0, gate + v * (1.0 - gate * gate) * sigmoid(v))  # type: ignore[no-any-return]


def _between(v: Vec, low: float, high: float) -> Any:
    return where((v > low) & (v < high), 1.0, 0.0)


def _sign(v: Vec) -> Any:
    return where(v > 0.0, 1.0, where(v < 0.0, -1.0, v))


def _flat(_: Vec) -> float:
    return 0.0


class Definition(NamedTuple):
    value: Callable[..., Number]
    slope: Callable[..., Number]  # at a corner, the one that PyTorch takes
    defaults: tuple[float | None, ...] = ()  # None for a parameter that must be given


DEFINITIONS = {
    "identity": Definition(lambda v: v, lambda _: 1.0),
    "relu": Definition(lambda v: maximum(v, 0.0), lambda v: where(v > 0.0, 1.0, 0.0)),
    "relu6": Definition(lambda v: clamp(v, 0.0, 6.0), lambda v: _between(v, 0.0, 6.0)),
    "leaky_relu": Definition(
        lambda v, m: where(v > 0.0, v, v * m), lambda v, m: where(v > 0.0, 1.0, m), (0.01,)
    ),
    "clamp": Definition(clamp, lambda v, m, n: where((v >= m) & (v <= n), 1.0, 0.0), (-1.0, 1.0)),
    "hardtanh": Definition(clamp, _between, (-1.0, 1.0)),
    "linear": Definition(lambda v, m, n: fma(v, m, n), lambda _v, m, _n: m, (1.0, 0.0)),
    "elu": Definition(
        lambda v, m: where(v > 0.0, v, m * expm1(v)), lambda v, m: where(v > 0.0, 1.0, m * exp(v)), (1.0,)
    ),
    "selu": Definition(
        lambda v, m, n: n * where(v > 0.0, v, m * expm1(v)),
        lambda v, m, n: n * where(v > 0.0, 1.0, m * exp(v)),
        _SELU,
    ),
    "pow": Definition(power, lambda v, m: where(m != 0.0, m * power(v, m - 1.0), 0.0), (None,)),
    "hardsigmoid": Definition(
        lambda v, m, n: clamp(fma(v, m, n), 0.0, 1.0),
        lambda v, m, n: m * _between(v * m + n, 0.0, 1.0),
        (1 / 6, 0.5),
    ),
    "hardswish": Definition(
        lambda v: v * (clamp(v + 3.0, 0.0, 6.0) * (1 / 6)),
        lambda v: where(v <= -3.0, 0.0, where(v < 3.0, fma(v, 1 / 3, 0.5), 1.0)),
    ),
    "sigmoid": Definition(sigmoid, _sigmoid_slope),
    "tanh": Definition(tanh, lambda v: 4.0 * _sigmoid_slope(v + v)),
    "silu": Definition(
        lambda v: fast_divide(v, 1.0 + fast_exp(-v)), lambda v: sigmoid(v) * fma(v, 1.0 - sigmoid(v), 1.0)
    ),
    "gelu": Definition(
        lambda v: v * _normal_share(v),
        lambda v: _normal_share(v) + v * fast_exp(v * v * -0.5) * (1 / math.sqrt(2 * math.pi)),
    ),
    "gelu_tanh": Definition(lambda v: v * _gelu_tanh_gate(v), _gelu_tanh_slope),
    "mish": Definition(lambda v: v * _mish_gate(v), _mish_slope),
    "softplus": Definition(_softplus, sigmoid),
    "softsign": Definition(
        lambda v: v / (1.0 + fabs(v)), lambda v: 1.0 / ((1.0 + fabs(v)) * (1.0 + fabs(v)))
    ),
    "abs": Definition(fabs, _sign),
    "square": Definition(lambda v: v * v, lambda v: v + v),
    "sqrt": Definition(sqrt, lambda v: 0.5 / sqrt(v)),
    "reciprocal": Definition(lambda v: 1.0 / v, lambda v: -1.0 / v / v),
    "neg": Definition(lambda v: -v, lambda _: -1.0),
    "exp": Definition(exp, exp),
    "log": Definition(log, lambda v: 1.0 / v),
    "log2": Definition(builtin("log2"), lambda v: (1 / math.log(2)) / v),
    "erf": Definition(erf, lambda v: exp(-v * v) * (2 / math.sqrt(math.pi))),
    "sin": Definition(sin, cos),
    "cos": Definition(cos, lambda v: -sin(v)),
    "tan": Definition(tan, lambda v: 1.0 + tan(v) * tan(v)),
    "asin": Definition(builtin("asin"), lambda v: 1.0 / sqrt((1.0 - v) * (1.0 + v))),
    "acos": Definition(builtin("acos"), lambda v: -1.0 / sqrt((1.0 - v) * (1.0 + v))),
    "atan": Definition(builtin("atan"), lambda v: 1.0 / fma(v, v, 1.0)),
    "sinh": Definition(sinh, cosh),
    "cosh": Definition(cosh, sinh),
    "asinh": Definition(builtin("asinh"), lambda v: 1.0 / builtin("hypot")(v, 1.0)),
    "acosh": Definition(builtin("acosh"), lambda v: 1.0 / (sqrt(fabs(v) - 1.0) * sqrt(fabs(v) + 1.0))),
    "atanh": Definition(builtin("atanh"), lambda v: 1.0 / ((1.0 - v) * (1.0 + v))),
    "floor": Definition(builtin("floor"), _flat),
    "ceil": Definition(builtin("ceil"), _flat),
    "sign": Definition(_sign, _flat),
    "logical_not": Definition(lambda v: where(v == 0.0, 1.0, 0.0), _flat),
}

ALIASES = {
    "none": "identity",
    "relu_negative_slope": "leaky_relu",
    "hard_sigmoid": "hardsigmoid",
    "logistic": "sigmoid",
    "hyperbolic_tan": "tanh",
    "softrelu": "softplus",
    "swish": "silu",
    "negative": "neg",
    "not": "logical_not",
}


_CHEAP = {"identity", "relu", "leaky_relu", "relu6", "clamp", "hardtanh", "slope of leaky_relu"}
_CHEAP |= {"add", "sub", "mul", "le", "select"}
_MOST_CHEAP_STEPS = 3


class ActivationFunction(NamedTuple):
    """What a kernel compiles in. The parameters reach it at run time, so new ones compile nothing."""

    name: str = "identity"
    formula: Formula = ()  # of a Python function, or of steps that a graph has fused

    @property
    def is_identity(self) -> bool:
        return self.name == "identity"

    @property
    def is_cheap(self) -> bool:
        """So few instructions that unrolled code may repeat them."""
        names = [step[0] for step in self.formula if step[0] not in (*LEAVES, "result")] or [self.name]
        return len(names) <= _MOST_CHEAP_STEPS and _CHEAP.issuperset(names)

    def results(self, inputs: Sequence[Vec], parameters: Sequence[Number]) -> list[Vec]:
        """Of its formula."""
        return evaluate(self.formula, inputs, parameters, DEFINITIONS)

    def value(self, v: Vec, parameters: Sequence[Number]) -> Vec:
        """For unrolled functions."""
        if self.formula:
            return splat(self.results([v], parameters)[0], v.lanes)
        return splat(DEFINITIONS[self.name].value(v, *parameters), v.lanes)

    def slope(self, v: Vec, parameters: Sequence[Number]) -> Vec:
        return splat(DEFINITIONS[self.name].slope(v, *parameters), v.lanes)


class Activation(NamedTuple):
    name: str = "identity"
    parameters: tuple[float, ...] = ()
    formula: Formula = ()

    @property
    def function(self) -> ActivationFunction:
        return ActivationFunction(self.name, self.formula)

    @property
    def is_identity(self) -> bool:
        return self.name == "identity"


IDENTITY = Activation()


def _of_function(function: Callable[[float], float]) -> Activation:
    formula, constants = trace_formula(function)
    return Activation("function", constants, formula)


def traced(activation: Any) -> Any:
    """A caller's `activation` as plain data, by which a plan can be found again."""
    return activation if not callable(activation) else _of_function(activation)


def parse_differentiable(activation: object) -> Activation:
    if callable(activation):
        name = getattr(activation, "__qualname__", type(activation).__name__)
        raise TypeError(
            f"activation must be a name in a backward pass: the function {name} has no known derivative"
        )
    return parse_activation(activation)


def parse_activation(activation: object) -> Activation:
    """Check a `traced` activation."""
    if isinstance(activation, Activation):
        return activation
    if activation is None:
        return IDENTITY
    parts = activation if isinstance(activation, (tuple, list)) else (activation,)
    if not parts or not isinstance(parts[0], str):
        raise TypeError(
            "activation must be a function, a name such as 'silu', or a name with parameters such as "
            f"('leaky_relu', 0.1), not {activation!r}"
        )
    name, given = ALIASES.get(parts[0].lower(), parts[0].lower()), parts[1:]
    if name not in DEFINITIONS:
        raise ValueError(
            f"activation {parts[0]!r} is unknown; the names are {', '.join(sorted(DEFINITIONS))}"
        )
    if not all(isinstance(parameter, numbers.Real) for parameter in given):
        raise TypeError(f"the parameters of activation {name!r} must be numbers, not {given!r}")
    defaults = DEFINITIONS[name].defaults
    try:
        parameters = tuple(float(p) for p in (*given, *defaults[len(given) :]) if p is not None)
    except OverflowError:
        raise ValueError(f"the parameters of activation {name!r} must fit a float") from None
    if len(parameters) != len(defaults):
        raise ValueError(f"activation {name!r} takes {len(defaults)} parameters, not {len(given)}")
    if any(map(math.isnan, parameters)):
        raise ValueError(f"the parameters of activation {name!r} must not be NaN")
    if name in ("clamp", "hardtanh") and parameters[0] > parameters[1]:
        raise ValueError(f"activation {name!r} needs its lower limit first, not {parameters}")
    return Activation(name, parameters)

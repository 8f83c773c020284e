"""Element-wise operators and conversions."""

from __future__ import annotations

import functools
import math
from typing import Any

from ...dtypes import FLOAT_TYPES
from ...graph.nodes import Reduction, Value
from ...graph.passes.matching import step_of, unexpanded
from ...graph.views import broadcast_shapes
from ...ops.softmax import LOG_SOFTMAX
from ...scalars.primitives import PRIMITIVES
from ..table import Unsupported, graph_type, handler
from ..translation import Translation
from .common import chosen, operands, scalar, unless_all

_SAME_NAMES = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor HardSwish
IsNaN Log Log1p Mish Mul Neg Reciprocal Relu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh"""
_PRIMITIVES = {name: name.lower() for name in _SAME_NAMES.split()}
_PRIMITIVES |= {name: f"logical_{name.lower()}" for name in ("Or", "Xor", "Not")}
_PRIMITIVES |= {f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")}
_PRIMITIVES |= {"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge"}
_PRIMITIVES |= {"BitwiseNot": "invert", "Round": "rint", "PRelu": "leaky_relu"}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_VARIADIC = {"Sum": "add", "Mean": "add", "Max": "maximum", "Min": "minimum"}


def _celu(step: Any, x: Value, alpha: float = 1) -> Any:
    below = step("mul", step("expm1", step("truediv", x, alpha)), alpha)
    return step("select", step("gt", x, 0, dtype="bool"), x, below, dtype=x.dtype)


def _shrink(step: Any, x: Value, bias: float = 0, lambd: float = 0.5) -> Any:
    shrunk = step("sub", x, step("mul", step("sign", x), bias))
    return step("select", step("gt", step("abs", x), lambd, dtype="bool"), shrunk, 0, dtype=x.dtype)


def _threshold(step: Any, x: Value, alpha: float = 1) -> Any:
    return step("select", step("gt", x, alpha, dtype="bool"), x, 0, dtype=x.dtype)


# They take `Graph.map`, an array and the attributes.
ACTIVATIONS: dict[str, Any] = {
    "LeakyRelu": lambda step, x, alpha=0.01: step("leaky_relu", x, alpha),
    "Elu": lambda step, x, alpha=1: step("elu", x, alpha),
    "Selu": lambda step, x, alpha=1.67326319217682, gamma=1.05070102214813: step("selu", x, alpha, gamma),
    "HardSigmoid": lambda step, x, alpha=0.2, beta=0.5: step("hardsigmoid", x, alpha, beta),
    "Gelu": lambda step, x, approximate="none": step(chosen(_GELUS, approximate), x),
    "Celu": _celu,
    "Shrink": _shrink,
    "ThresholdedRelu": _threshold,
}


def apply(t: Translation, name: str, *values: Value) -> Value:
    dtype = "bool" if PRIMITIVES[name].compares else values[0].dtype
    return t.graph.map(name, *operands(t, *values), dtype=dtype)


@handler(*_PRIMITIVES)
def primitive(t: Translation, *values: Value) -> Value:
    return apply(t, _PRIMITIVES[t.node.op], *values)


@handler(*ACTIVATIONS)
def activation(t: Translation, x: Value, **attributes: Any) -> Value:
    real = x if x.dtype in FLOAT_TYPES else t.graph.cast(x, t.graph.widest_float)
    return t.graph.cast(ACTIVATIONS[t.node.op](t.graph.map, real, **attributes), x.dtype)


@handler(*_VARIADIC)
def variadic(t: Translation, *values: Value) -> Value:
    y = functools.reduce(functools.partial(apply, t, _VARIADIC[t.node.op]), values)
    return t.graph.map("truediv", y, len(values)) if t.node.op == "Mean" else y


@handler("And")
def both(t: Translation, a: Value, b: Value) -> Value:
    """A constant that is all true would only make a mask larger."""
    if len(rest := [x for x in (a, b) if unless_all(t, x, True)]) == 1:
        return t.graph.expand(rest[0], broadcast_shapes([a.shape, b.shape]))
    return apply(t, "logical_and", a, b)


@handler("Sub")
def subtract(t: Translation, a: Value, b: Value) -> Value:
    """A log-softmax that is spelled out would lose the digits of a result near zero."""
    name, logged = step_of(b)
    total = logged[0].node if name == "log" else None
    if isinstance(total, Reduction) and total.kind == "sum" and len(total.axes) == 1:
        (powers,), (axis,), (name, terms) = total.inputs, total.axes, step_of(a)
        top = getattr(unexpanded(terms[1]), "node", None) if name == "sub" else None
        is_shifted = isinstance(top, Reduction) and (top.kind, top.axes, top.inputs) == (
            "max",
            (axis,),
            terms[:1],
        )
        if is_shifted and step_of(powers) == ("exp", [a]):
            return t.graph.call(LOG_SOFTMAX, x=terms[0], axis=axis)
    return apply(t, "sub", a, b)


@handler("Div")
def divide(t: Translation, a: Value, b: Value) -> Value:
    return apply(t, "truediv" if a.dtype in FLOAT_TYPES else "truncdiv", a, b)


@handler("Mod")
def modulo(t: Translation, a: Value, b: Value, fmod: int = 0) -> Value:
    return apply(t, "fmod" if fmod else "mod", a, b)


@handler("Pow")
def power(t: Translation, base: Value, exponent: Value) -> Value:
    is_mixed = base.dtype not in FLOAT_TYPES and exponent.dtype in FLOAT_TYPES
    dtype = t.graph.widest_float if is_mixed else base.dtype
    return t.graph.cast(t.graph.map("pow", *operands(t, base, exponent), dtype=dtype), base.dtype)


@handler("BitShift")
def shift(t: Translation, x: Value, count: Value, *, direction: str) -> Value:
    return apply(t, chosen({"LEFT": "left_shift", "RIGHT": "right_shift"}, direction), x, count)


@handler("IsInf")
def is_infinite(t: Translation, x: Value, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    wanted = math.inf if detect_positive else -math.inf if detect_negative else math.nan
    return t.graph.map(
        "eq", t.graph.map("abs", x) if detect_negative and detect_positive else x, wanted, dtype="bool"
    )


@handler("Where")
def where(t: Translation, condition: Value, a: Value, b: Value) -> Value:
    return t.graph.map("select", *operands(t, condition, a, b), dtype=a.dtype)


@handler("Clip")
def clip(t: Translation, x: Value, min: Any = None, max: Any = None) -> Value:
    """The limits are attributes before opset 11."""
    low, high = (
        limit if not isinstance(limit, Value) else operands(t, x, limit)[1] if limit.size else None
        for limit in (min, max)
    )
    if isinstance(low, (int, float)) and isinstance(high, (int, float)) and low <= high:
        return t.graph.map("clamp", x, low, high)
    x = x if low is None else t.graph.map("maximum", x, low)
    return x if high is None else t.graph.map("minimum", x, high)


@handler("Cast", "CastLike")
def cast(t: Translation, x: Value, like: Value | None = None, to: int = 0, **_of_narrow_floats: Any) -> Value:
    return t.graph.cast(x, like.dtype if like else graph_type(to))


@handler("Dropout", host=["training_mode"])
def dropout(
    t: Translation, x: Value, ratio: Any = None, training_mode: Any = False, seed: int = 0
) -> list[Value]:
    if training_mode and scalar(training_mode):
        raise Unsupported("it draws random numbers")
    return [x, t.graph.full(x.shape, 1, "bool" if t.node.opset >= 10 else x.dtype)]

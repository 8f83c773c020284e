"""ATen's element-wise operators as steps of a formula."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...dtypes import FLOAT_TYPES, torch_type
from ...graph.nodes import Value
from ...scalars.composed import COMPOSED, power
from .sizes import Unsupported
from .translation import Translation, aten, rule

Step = Callable[..., Any]

_SAME_NAME = (
    "relu sigmoid tanh silu mish hardswish abs neg sqrt reciprocal exp exp2 expm1 log log2 log10 log1p "
    "erf erfc sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh floor ceil trunc "
    "hypot fmod maximum minimum mul"
)
_RENAMED = {"clamp_min": "maximum", "clamp_max": "minimum", "remainder": "modulo"}
_TRUTHS = ("lt", "le", "gt", "ge", "eq", "ne", "logical_not")


def _scaled(step: Step, x: Any, factor: Any) -> Any:
    return x if factor == 1 else step("mul", x, factor) if isinstance(x, Value) else x * factor


def _divide(step: Step, x: Any, y: Any, *, rounding_mode: str | None = None) -> Any:
    quotient = step("floor_quotient" if rounding_mode == "floor" else "truediv", x, y)
    return step("trunc", quotient) if rounding_mode == "trunc" else quotient


def _clamp(step: Step, x: Any, min: Any = None, max: Any = None) -> Any:
    if all(isinstance(limit, (int, float)) for limit in (min, max)) and min <= max:
        return step("clamp", x, min, max)
    x = x if min is None else step("maximum", x, min)
    return x if max is None else step("minimum", x, max)


def _elu(step: Step, x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    if input_scale != 1:
        raise Unsupported("dparrays lacks CELU")
    return _scaled(step, step("elu", x, alpha), scale)


def _elu_backward(
    step: Step, grad: Any, alpha: float, scale: float, input_scale: float, is_result: bool, x: Any
) -> Any:
    below = (
        step("add", x, alpha * scale)
        if is_result
        else step("mul", step("exp", _scaled(step, x, input_scale)), alpha * scale)
    )
    return step("mul", grad, step("select", step("gt", x, 0.0), scale, _scaled(step, below, input_scale)))


def _softplus(step: Step, x: Any, beta: float = 1, threshold: float = 20) -> Any:
    scaled = _scaled(step, x, beta)
    return step("select", step("gt", scaled, threshold), x, _scaled(step, step("softplus", scaled), 1 / beta))


def _gelu(approximate: str) -> str:
    return "gelu_tanh" if approximate == "tanh" else "gelu"


def _times_slope(name: str, *parameters: float) -> Callable[..., Any]:
    return lambda step, grad, x: step("mul", grad, step(f"slope of {name}", x, *parameters))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda step, x, y, alpha=1: step("add", x, _scaled(step, y, alpha)),
    "sub": lambda step, x, y, alpha=1: step("sub", x, _scaled(step, y, alpha)),
    "rsub": lambda step, x, y, alpha=1: step("sub", y, _scaled(step, x, alpha)),
    "div": _divide,
    "pow": power,
    "rsqrt": lambda step, x: step("reciprocal", step("sqrt", x)),
    "round": lambda step, x: step("rint", x),
    "clamp": _clamp,
    "where": lambda step, condition, x, y: step("select", condition, x, y),
    "masked_fill": lambda step, x, mask, value: step("select", mask, value, x),
    "addcmul": lambda step, x, a, b, value=1: step("add", x, step("mul", _scaled(step, a, value), b)),
    "addcdiv": lambda step, x, a, b, value=1: step("add", x, step("truediv", _scaled(step, a, value), b)),
    "hardtanh": lambda step, x, min_val=-1, max_val=1: _clamp(step, x, min_val, max_val),
    "leaky_relu": lambda step, x, negative_slope=0.01: step("leaky_relu", x, negative_slope),
    "hardsigmoid": lambda step, x: step("hardsigmoid", x, 1 / 6, 0.5),
    "gelu": lambda step, x, approximate="none": step(_gelu(approximate), x),
    "elu": _elu,
    "softplus": _softplus,
    "_prelu_kernel": lambda step, x, weight: step("leaky_relu", x, weight),
    "threshold_backward": lambda step, grad, x, limit: step("select", step("le", x, limit), 0.0, grad),
    "leaky_relu_backward": lambda step, grad, x, slope, _: step(
        "mul", grad, step("slope of leaky_relu", x, slope)
    ),
    "hardtanh_backward": lambda step, grad, x, low, high: step(
        "select", step("slope of hardtanh", x, low, high), grad, 0.0
    ),
    "gelu_backward": lambda step, grad, x, approximate="none": _times_slope(_gelu(approximate))(
        step, grad, x
    ),
    "hardsigmoid_backward": _times_slope("hardsigmoid", 1 / 6, 0.5),
    "tanh_backward": lambda step, grad, y: step("mul", grad, step("sub", 1.0, step("square", y))),
    "sigmoid_backward": lambda step, grad, y: step("mul", grad, step("mul", y, step("sub", 1.0, y))),
    "elu_backward": _elu_backward,
    "native_dropout_backward": lambda step, grad, mask, scale: step("mul", step("mul", grad, mask), scale),
    **{f"{name}_backward": _times_slope(name) for name in ("silu", "mish", "hardswish")},
}
_OF_TRUTHS = {name: COMPOSED[name] for name in ("logical_and", "logical_or", "logical_xor", "isnan")}


def _one_step(name: str) -> Callable[..., Any]:
    return lambda step, *operands: step(name, *operands)


def _in_common_type(t: Translation, operands: Sequence[Any]) -> Sequence[Any]:
    """PyTorch rounds a number, or a tensor without axes, to the type of what it is compared with."""
    floats = [x for x in operands if isinstance(x, Value) and x.dtype in FLOAT_TYPES]
    types = {x.dtype for x in floats if x.shape} or {x.dtype for x in floats}
    if len(types) != 1:
        return operands
    (dtype,) = types

    def rounded(x: Any) -> Any:
        if isinstance(x, Value):
            return t.graph.cast(x, dtype) if x.dtype in FLOAT_TYPES else x
        return torch.tensor(x, dtype=torch.float64, device="cpu").to(torch_type(dtype)).item()

    return list(map(rounded, operands))


def _apply(formula: Callable[..., Any], gives_truths: bool, t: Translation, *args: Any, **kwargs: Any) -> Any:
    dtype = t.result.dtype
    if (dtype in FLOAT_TYPES) == gives_truths:
        raise Unsupported(f"dparrays lacks it for {dtype}")
    operands = _in_common_type(t, args) if gives_truths else args
    return formula(functools.partial(t.graph.map, dtype=dtype), *operands, **kwargs)


_FORMULAS |= {name: _one_step(step) for name, step in ({n: n for n in _SAME_NAME.split()} | _RENAMED).items()}
_OF_TRUTHS |= {name: _one_step(name) for name in _TRUTHS}
for _name, _formula in (_FORMULAS | _OF_TRUTHS).items():
    rule(getattr(aten, _name))(functools.partial(_apply, _formula, _name in _OF_TRUTHS))


@rule(aten.glu)
def _glu(t: Translation, x: Value, dim: int = -1) -> Value:
    half = x.shape[dim] // 2
    first, second = (t.graph.cut(x, dim, range(start, start + half)) for start in (0, half))
    return t.graph.map("mul", first, t.graph.map("sigmoid", second))

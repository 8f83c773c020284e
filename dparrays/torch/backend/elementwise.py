"""ATen's element-wise operators as steps of a formula."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverloadPacket
from torch.fx import map_arg

from ...dtypes import FLOAT_TYPES, INTEGER_TYPES, torch_type, type_name
from ...graph.nodes import Value
from ...scalars.primitives import PRIMITIVES, named_by
from .sizes import Unsupported
from .translation import Translation, aten, rule

Step = Callable[..., Any]

_DIVISIONS = ("floordiv", "truncdiv", "fmod", "remainder")


def _scaled(step: Step, x: Any, factor: Any) -> Any:
    return x if factor == 1 else step("mul", x, factor) if isinstance(x, Value) else x * factor


def _divide(step: Step, x: Any, y: Any, *, rounding_mode: str | None = None) -> Any:
    return step({None: "truediv", "floor": "floordiv", "trunc": "truncdiv"}[rounding_mode], x, y)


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
    return step("select", step("gt", scaled, threshold), x, step("truediv", step("softplus", scaled), beta))


def _sign(step: Step, x: Any) -> Any:
    """Zero for NaN, unlike NumPy's."""
    return step("sub", step("gt", x, 0), step("lt", x, 0))


def _gelu(approximate: str) -> str:
    return "gelu_tanh" if approximate == "tanh" else "gelu"


def _times_slope(name: str, *parameters: float) -> Callable[..., Any]:
    return lambda step, grad, x: step("mul", grad, step(name, x, *parameters, slope=0))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda step, x, y, alpha=1: step("add", x, _scaled(step, y, alpha)),
    "sub": lambda step, x, y, alpha=1: step("sub", x, _scaled(step, y, alpha)),
    "rsub": lambda step, x, y, alpha=1: step("sub", y, _scaled(step, x, alpha)),
    "div": _divide,
    "true_divide": _divide,
    "clamp": _clamp,
    **dict.fromkeys(("sign", "sgn"), _sign),
    "masked_fill": lambda step, x, mask, value: step("select", mask, value, x),
    "addcmul": lambda step, x, a, b, value=1: step("add", x, step("mul", _scaled(step, a, value), b)),
    "addcdiv": lambda step, x, a, b, value=1: step("add", x, step("truediv", _scaled(step, a, value), b)),
    "hardtanh": lambda step, x, min_val=-1, max_val=1: _clamp(step, x, min_val, max_val),
    "leaky_relu": lambda step, x, negative_slope=0.01: step("leaky_relu", x, negative_slope),
    "hardsigmoid": lambda step, x: step("hardsigmoid", x, 1 / 6, 0.5),
    "gelu": lambda step, x, approximate="none": step(_gelu(approximate), x),
    "elu": _elu,
    "softplus": _softplus,
    "threshold_backward": lambda step, grad, x, limit: step("select", step("le", x, limit), 0.0, grad),
    "leaky_relu_backward": lambda step, grad, x, slope, _: step(
        "mul", grad, step("leaky_relu", x, slope, slope=0)
    ),
    "hardtanh_backward": lambda step, grad, x, low, high: step(
        "select", step("hardtanh", x, low, high, slope=0), grad, 0.0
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


def _one_step(name: str) -> Callable[..., Any]:
    return lambda step, *operands: step(name, *operands)


def _in_type(t: Translation, x: Any, dtype: str) -> Any:
    """PyTorch rounds a number, or a tensor without axes, to the type of what it is compared with."""
    if isinstance(x, Value):
        return t.graph.cast(x, dtype)
    if dtype not in FLOAT_TYPES or not isinstance(x, (int, float)):
        return x
    return torch.tensor(x, dtype=torch.float64, device="cpu").to(torch_type(dtype)).item()


def _compare(name: str, t: Translation, *operands: Any) -> Value:
    if len(operands) > 1 and not name.startswith("logical"):
        noted: Any = map_arg(t.node.args, lambda source: source.meta["val"])
        examples = (
            1 if isinstance(x, torch.SymInt) else 1.0 if isinstance(x, torch.SymFloat) else x for x in noted
        )
        dtype = type_name(torch.result_type(*examples))
        operands = tuple(_in_type(t, x, dtype) for x in operands)
    return t.graph.map(name, *operands, dtype="bool")


def _step(t: Translation, name: str, *operands: Any, slope: int | None = None) -> Value:
    dtype, last = t.result.dtype, operands[-1]
    if dtype in INTEGER_TYPES:
        is_number = not isinstance(last, Value)  # which wraps to the type
        if name in _DIVISIONS and not (is_number and last % 256**t.result.itemsize):
            raise Unsupported("PyTorch checks its integers for a division by zero")
        if name == "pow" and is_number and last < 0:
            raise Unsupported("PyTorch refuses negative powers of integers")
    return t.graph.map(
        "logical_not" if (name, dtype) == ("invert", "bool") else name, *operands, dtype=dtype, slope=slope
    )


def _apply(formula: Callable[..., Any], t: Translation, *args: Any, **kwargs: Any) -> Any:
    return formula(functools.partial(_step, t), *args, **kwargs)


ELEMENTWISE = {getattr(aten, name) for name in _FORMULAS}
for _name, _ours in named_by("torch").items():
    if isinstance(_operator := getattr(aten, _name, None), OpOverloadPacket):
        _compares = PRIMITIVES[_ours].compares
        _rule = (
            functools.partial(_compare, _ours) if _compares else functools.partial(_apply, _one_step(_ours))
        )
        rule(_operator)(_rule)
        ELEMENTWISE.add(_operator)
for _name, _formula in _FORMULAS.items():
    rule(getattr(aten, _name))(functools.partial(_apply, _formula))


@rule(aten.glu)
def _glu(t: Translation, x: Value, dim: int = -1) -> Value:
    half = x.shape[dim] // 2
    first, second = (t.graph.cut(x, dim, slice(start, start + half)) for start in (0, half))
    return t.graph.map("mul", first, t.graph.map("sigmoid", second))

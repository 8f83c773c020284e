"""The fully connected layer, and its gradients."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..arrays import DESCRIBERS, Int8Frozen
from ..kernels.linear import IMPLEMENTATIONS, int8
from ..kernels.linear.backward import IMPLEMENTATIONS as BACKWARD_IMPLEMENTATIONS
from ..layout import Shape, Tensor
from ..planning.plan import ceil_div
from ..problems import INT8_BLOCK, Linear, LinearBackward
from ..runtime import Call
from ..scalars.activations import Activation, parse_activation
from . import arguments
from .arguments import ActivationLike, Array
from .declaration import Declaration, Options
from .results import Gradients, Wanted


def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    residual: Array | None = None,
    activation: ActivationLike = None,
    precision: str = "float32",
    out: Array | None = None,
) -> Array:
    """`activation(x @ weight.T + bias + residual)`. `x` is `(..., inputs)`, `weight` `(outputs, inputs)`.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.linear(np.array([[1.0, 2.0]]), [[1, 10], [0, -1]], activation="relu")
    array([[21.,  0.]])
    """
    if type(weight) is Int8Frozen:
        return INT8_LINEAR(locals() | _int8_operands(weight))
    return LINEAR(locals())


def _int8_operands(weight: Int8Frozen, transposed: bool = False) -> dict[str, Any]:
    values, scales = weight.transposed_parts if transposed else weight.parts
    return {"weight": values, "scales": scales, "weight_type": weight._description[1].dtype}


def int8_matmul(a: Array, b: Array, **keywords: Any) -> Array | None:
    """`a @ b` if that is a layer with an int8 weight, and otherwise None."""
    x, weight, transposed = (a, b, True) if type(b) is Int8Frozen else (b, a, False)
    if type(weight) is not Int8Frozen or not DESCRIBERS[type(x)]:
        return None
    if tuple(x.shape[-1:] if transposed else x.shape) != (weight.shape[0 if transposed else 1],):
        return None
    return INT8_LINEAR.call_with(x, **_int8_operands(weight, transposed), **keywords)


def linear_backward(grad: Array, *args: Any, wrt: Sequence[str] | None = None, **kwargs: Any) -> Gradients:
    """The gradients of `linear`, given `grad`, that of its result, and its own arguments.

    `wrt` names the ones to compute, among "x", "weight", "bias" and "residual".

    >>> import numpy as np, dparrays as dpa
    >>> dpa.linear_backward(np.array([[3.0]]), np.array([[1.0, 2.0]]), [[1, 10]]).weight
    array([[3., 6.]])
    """
    return LINEAR_BACKWARD.call_with(grad, *args, wrt=wrt, **kwargs)


def _result_shape(call: Call) -> Shape:
    x, weight = call.required("x").shape, call.required("weight").shape
    if not x:
        raise ValueError("x must have at least one axis, that of its features")
    if len(weight) != 2 or weight[1] != x[-1]:
        raise ValueError(f"weight must be (outputs, {x[-1]}) for x of shape {x}, not {weight}")
    return (*x[:-1], weight[0])


def _rows(call: Call, tensor: Tensor, written: bool = False) -> Tensor:
    return call.rows(tensor, written).pick([None, 0, 1])


def _problem(call: Call, options: Options, shape: Shape, y: Tensor, activation: Activation) -> Linear:
    residual = call.optional("residual", shape, "the result's")
    scales = call.required("scales").pick([None, 0, 1]) if "scales" in call.specs else None
    return Linear(
        x=_rows(call, call.required("x")),
        weight=call.required("weight").pick([None, 0, 1]),
        y=y,
        bias=call.optional("bias", shape[-1:], "one value for each output"),
        residual=residual and _rows(call, residual),
        activation=activation,
        precision=arguments.precision(options.precision),
        is_frozen=call.specs["weight"].frozen,
        scales=scales,
        weight_type=options.weight_type if scales else "",
    )


def _state_forward(call: Call, options: Options) -> Linear:
    shape = _result_shape(call)
    y = _rows(call, call.result("out", shape), written=True)
    return _problem(call, options, shape, y, parse_activation(options.activation))


def _state_backward(call: Call, options: Options) -> LinearBackward:
    shape, wanted = _result_shape(call), Wanted(call, options.wrt, _DIFFERENTIABLE)
    grad = _rows(call, call.shaped("grad", shape, "the result's"))
    x_grad, residual_grad = wanted.gradient("x"), wanted.gradient("residual")
    return LinearBackward(
        forward=_problem(call, options, shape, grad, parse_activation(options.activation)),
        x_grad=x_grad and _rows(call, x_grad),
        weight_grad=wanted.gradient("weight"),
        bias_grad=wanted.gradient("bias"),
        residual_grad=residual_grad and _rows(call, residual_grad),
    )


def gated_linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: ActivationLike = None,
    precision: str = "float32",
    out: Array | None = None,
) -> None:
    """For graphs: `linear` whose outputs come in pairs, of a value and its residual, and give one result."""


def _state_gated(call: Call, options: Options) -> Linear:
    *leading, outputs = shape = _result_shape(call)
    y = _rows(call, call.result("out", (*leading, outputs // 2)), written=True)
    return replace(_problem(call, options, shape, y, parse_activation(options.activation)), paired=True)


def gram(
    x: Array, *, activation: ActivationLike = None, precision: str = "float32", out: Array | None = None
) -> None:
    """For graphs: `linear(x, x)` of a matrix, which needs half the products."""


def _state_gram(call: Call, options: Options) -> Linear:
    x = call.required("x").pick([None, 0, 1])
    y, activation = call.result("out", (x.shape[1],) * 2), parse_activation(options.activation)
    return Linear(x, x, y.pick([None, 0, 1]), None, None, activation, arguments.precision(options.precision))


def _with_int8_weight(declaration: Declaration[..., Any]) -> Declaration[..., Any]:
    """The same operation with `scales`, for a weight that stands for floats of the `weight_type`."""

    def function() -> None: ...

    signature, kind = declaration.signature, inspect.Parameter.KEYWORD_ONLY
    more = (
        inspect.Parameter(n, kind, annotation=a) for n, a in (("scales", "Array"), ("weight_type", "str"))
    )
    vars(function)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), *more])
    function.__name__ = declaration.name
    return Declaration(function, declaration.statement, int8.IMPLEMENTATIONS)


def to_int8(x: Array) -> None:
    """For graphs: a matrix's int8 values, and the scales of its rows' blocks."""


def _state_rounding(call: Call, _options: Options) -> int8.Conversion:
    x = call.required("x")
    blocks = x.shape[0], ceil_div(x.shape[1], INT8_BLOCK)
    values = call.result("values", x.shape, dtype="int8")
    return int8.Conversion(x, values, call.result("scales", blocks, dtype=call.plan.real))


def widen(scales: Array, weight: Array, *, weight_type: str) -> None:
    """For graphs: the floats that rows of an int8 weight stand for."""


def _state_widening(call: Call, options: Options) -> int8.Conversion:
    values = call.required("weight")
    blocks = *values.shape[:-1], ceil_div(values.shape[-1], INT8_BLOCK)
    scales = call.shaped("scales", blocks, "one for each block")
    floats = call.result("floats", values.shape, dtype=options.weight_type)
    return int8.Conversion(*map(call.rows, (floats, values, scales)))


_DIFFERENTIABLE = ("x", "weight", "bias", "residual")

LINEAR = Declaration(linear, _state_forward, IMPLEMENTATIONS)
GATED_LINEAR = Declaration(gated_linear, _state_gated, IMPLEMENTATIONS)
INT8_LINEAR, INT8_GATED_LINEAR = _with_int8_weight(LINEAR), _with_int8_weight(GATED_LINEAR)
TO_INT8 = Declaration(to_int8, _state_rounding, int8.ROUNDING)
WIDEN = Declaration(widen, _state_widening, int8.WIDENING)
GRAM = Declaration(gram, _state_gram, IMPLEMENTATIONS)
LINEAR_BACKWARD = LINEAR.declare_backward(
    linear_backward, _state_backward, BACKWARD_IMPLEMENTATIONS, of=_DIFFERENTIABLE
)

"""Layer norm and RMS norm, and their gradients."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..kernels.norm import ROW_BACKWARD_IMPLEMENTATIONS, ROW_IMPLEMENTATIONS
from ..layout import memory_order
from ..problems import Backward, RowNorm
from ..runtime import Call
from ..scalars.activations import parse_activation
from . import arguments
from .arguments import ActivationLike, Array, Axes
from .declaration import Declaration, Options
from .results import OF_A_LAYER, Gradients, Wanted


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
    residual: Array | None = None,
    activation: ActivationLike = None,
    out: Array | None = None,
) -> Array:
    """`activation((x - mean) / sqrt(var + eps) * weight + bias + residual)`, with statistics along `axis`.

    That is one axis or a tuple of adjacent ones, whose shape `weight` and `bias` have.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.layer_norm(np.array([[1.0, 3.0], [30.0, 10.0]])).round(3)
    array([[-1.,  1.],
           [ 1., -1.]])
    """
    return LAYER_NORM(locals())


def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-6,
    residual: Array | None = None,
    activation: ActivationLike = None,
    out: Array | None = None,
) -> Array:
    """`activation(x / sqrt(mean(x ** 2) + eps) * weight + residual)`, with the mean along `axis`.

    That is one axis or a tuple of adjacent ones, whose shape `weight` has.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.rms_norm(np.array([1.0, 7.0])).round(3)
    array([0.2, 1.4])
    """
    return RMS_NORM(locals())


def layer_norm_backward(grad: Array, *args: Any, **kwargs: Any) -> Gradients:
    """The gradients of `layer_norm`, given `grad`, that of its result, and its own arguments.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.layer_norm_backward(np.array([1.0, 0.0, 0.0, 0.0]), np.arange(4.0)).x.round(3)
    array([ 0.268, -0.358, -0.089,  0.179])
    """
    return LAYER_NORM_BACKWARD.call_with(grad, *args, **kwargs)


def rms_norm_backward(grad: Array, *args: Any, **kwargs: Any) -> Gradients:
    """The gradients of `rms_norm`, given `grad`, that of its result, and its own arguments.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.rms_norm_backward(np.ones(2), np.array([1.0, 7.0]), [1, 1]).weight.round(3)
    array([0.2, 1.4])
    """
    return RMS_NORM_BACKWARD.call_with(grad, *args, **kwargs)


def _state(centred: bool, backward: bool, call: Call, options: Options) -> RowNorm | Backward[RowNorm]:
    x, order = call.required("x"), memory_order(call.given("x"))
    axes = arguments.adjacent_axes(options.axis, len(x.shape))
    row = x.shape[axes.start : axes.stop]
    forward = RowNorm(
        x=x,
        y=call.shaped("grad", x.shape, "that of x") if backward else call.result("out", x.shape, order),
        axes=axes,
        weight=call.optional("weight", row, "that of the normalized axes"),
        bias=call.optional("bias", row, "that of the normalized axes"),
        residual=call.optional("residual", x.shape, "that of x"),
        eps=arguments.real("eps", options.eps),
        activation=parse_activation(options.activation),
        centred=centred,
    )
    return Backward(forward, **Wanted(call).of_layer(order)) if backward else forward


_IN_PLACE = ("x", "residual")

LAYER_NORM = Declaration(layer_norm, partial(_state, True, False), ROW_IMPLEMENTATIONS, in_place=_IN_PLACE)
LAYER_NORM_BACKWARD = LAYER_NORM.declare_backward(
    layer_norm_backward, partial(_state, True, True), ROW_BACKWARD_IMPLEMENTATIONS, of=OF_A_LAYER
)
RMS_NORM = Declaration(rms_norm, partial(_state, False, False), ROW_IMPLEMENTATIONS, in_place=_IN_PLACE)
RMS_NORM_BACKWARD = RMS_NORM.declare_backward(
    rms_norm_backward,
    partial(_state, False, True),
    ROW_BACKWARD_IMPLEMENTATIONS,
    of=("x", "weight", "residual"),
)

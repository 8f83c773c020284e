"""Layer norm and RMS norm, and their gradients."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..kernels.blocks.reduce.moments import needs_float64
from ..kernels.norm import ROW_BACKWARD_IMPLEMENTATIONS, ROW_IMPLEMENTATIONS
from ..kernels.norm.rows import KEPT
from ..layout import memory_order
from ..problems import Backward, RowNorm
from ..runtime import Call
from ..scalars.activations import parse_activation
from . import arguments
from .arguments import ActivationLike, Array, Axes
from .declaration import Declaration, Kept, Options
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
    each_row, eps = [1 if a in axes else n for a, n in enumerate(x.shape)], arguments.real("eps", options.eps)
    y = call.shaped("grad", x.shape, "that of x") if backward else call.result("out", x.shape, order)
    names = KEPT[: 3 if centred else 1]
    if backward:
        kept = [call.given(name) for name in names if name in call.specs]
    else:  # a standardizer that needs a wider type is worked out again
        keeps = options.keep and x.size and (x.dtype == "float64" or not needs_float64(x, eps))
        kept = [call.result(name, each_row, order, call.plan.real) for name in names if keeps]
    forward = RowNorm(
        x=x,
        y=y,
        axes=axes,
        weight=call.optional("weight", row, "that of the normalized axes"),
        bias=call.optional("bias", row, "that of the normalized axes"),
        residual=call.optional("residual", x.shape, "that of x"),
        eps=eps,
        activation=parse_activation(options.activation),
        centred=centred,
        kept=tuple(kept),
    )
    return (
        Backward(forward, **Wanted(call, getattr(options, "wrt", None)).of_layer(order))
        if backward
        else forward
    )


def _declare(
    centred: bool, function: Any, backward: Any
) -> tuple[Declaration[..., Any], Declaration[..., Gradients]]:
    kept, in_place = Kept("keep", KEPT[: 3 if centred else 1], large=True), ("x", "residual")
    norm = Declaration(
        function, partial(_state, centred, False), ROW_IMPLEMENTATIONS, kept=kept, in_place=in_place
    )
    of, reads = tuple(n for n in OF_A_LAYER if centred or n != "bias"), {n: n for n in kept.results}
    statement = partial(_state, centred, True)
    return norm, norm.declare_backward(backward, statement, ROW_BACKWARD_IMPLEMENTATIONS, of=of, reads=reads)


LAYER_NORM, LAYER_NORM_BACKWARD = _declare(True, layer_norm, layer_norm_backward)
RMS_NORM, RMS_NORM_BACKWARD = _declare(False, rms_norm, rms_norm_backward)

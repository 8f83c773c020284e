"""Softmax, its logarithm, and their gradients."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..kernels.softmax import IMPLEMENTATIONS
from ..layout import memory_order
from ..problems import Softmax, SoftmaxBackward
from ..runtime import Call
from . import arguments
from .arguments import Array
from .declaration import Declaration, Declared, Options
from .results import Gradients


def softmax(x: Array, axis: int = -1, *, out: Array | None = None) -> Array:
    """`exp(x) / sum(exp(x))` along one axis of an array of any shape, without overflow.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.softmax(np.array([-np.inf, 1000.0, 1000.0]))
    array([0. , 0.5, 0.5])
    """
    return SOFTMAX(locals())


def log_softmax(x: Array, axis: int = -1, *, out: Array | None = None) -> Array:
    """`x - log(sum(exp(x)))` along one axis of an array of any shape, without overflow.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.log_softmax(np.array([0.0, 1000.0]))
    array([-1000.,     0.])
    """
    return LOG_SOFTMAX(locals())


def softmax_backward(grad: Array, x: Array, axis: int = -1) -> Gradients:
    """The gradient of `softmax`, given `grad`, that of its result, and its own arguments.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.softmax_backward(np.array([1.0, 0.0]), np.zeros(2)).x
    array([ 0.25, -0.25])
    """
    return SOFTMAX_BACKWARD(locals())


def log_softmax_backward(grad: Array, x: Array, axis: int = -1) -> Gradients:
    """The gradient of `log_softmax`, given `grad`, that of its result, and its own arguments.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.log_softmax_backward(np.array([1.0, 0.0]), np.zeros(2)).x
    array([ 0.5, -0.5])
    """
    return LOG_SOFTMAX_BACKWARD(locals())


def softmax_gradient(grad: Array, y: Array, axis: int = -1) -> None:
    """From the result."""


def log_softmax_gradient(grad: Array, y: Array, axis: int = -1) -> None: ...


def _state(log: bool, source: str | None, call: Call, options: Options) -> Softmax | SoftmaxBackward:
    """A backward pass has a `source`: x, or the result y."""
    x, order = call.required(source or "x"), memory_order(call.given(source or "x"))
    y = call.shaped("grad", x.shape, f"that of {source}") if source else call.result("out", x.shape, order)
    forward = Softmax(x, y, arguments.axis(options.axis, len(x.shape)), log)
    if not source:
        return forward
    return SoftmaxBackward(forward, call.result("x gradient", x.shape, order), from_result=source == "y")


def _declare(log: bool, function: Any, backward: Any, gradient: Any) -> Declared:
    """The last backward pass that is declared is the one that front ends differentiate by."""
    forward = Declaration(function, partial(_state, log, None), IMPLEMENTATIONS, in_place=("x",))
    declare = partial(forward.declare_backward, kernels=IMPLEMENTATIONS, of=("x",))
    from_x = declare(backward, partial(_state, log, "x"))
    return forward, from_x, declare(gradient, partial(_state, log, "y"), reads={"out": "y"})


SOFTMAX, SOFTMAX_BACKWARD, SOFTMAX_GRADIENT = _declare(False, softmax, softmax_backward, softmax_gradient)
LOG_SOFTMAX, LOG_SOFTMAX_BACKWARD, LOG_SOFTMAX_GRADIENT = _declare(
    True, log_softmax, log_softmax_backward, log_softmax_gradient
)

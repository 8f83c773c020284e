"""Softmax, its logarithm, and their gradients."""

from __future__ import annotations

from functools import partial

from ..kernels.softmax import IMPLEMENTATIONS
from ..layout import memory_order
from ..problems import Softmax, SoftmaxBackward
from ..runtime import Call
from . import arguments
from .arguments import Array
from .declaration import Declaration, Options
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


def _state(log: bool, backward: bool, call: Call, options: Options) -> Softmax | SoftmaxBackward:
    source = "y" if "y" in call.specs else "x"
    x, order = call.required(source), memory_order(call.given(source))
    y = call.shaped("grad", x.shape, "that of x") if backward else call.result("out", x.shape, order)
    forward = Softmax(x, y, arguments.axis(options.axis, len(x.shape)), log)
    return (
        SoftmaxBackward(forward, call.result("x gradient", x.shape, order), from_result=source == "y")
        if backward
        else forward
    )


SOFTMAX = Declaration(softmax, partial(_state, False, False), IMPLEMENTATIONS, in_place=("x",))
SOFTMAX_BACKWARD = SOFTMAX.declare_backward(
    softmax_backward, partial(_state, False, True), IMPLEMENTATIONS, of=("x",), reads={"out": "y"}
)
LOG_SOFTMAX = Declaration(log_softmax, partial(_state, True, False), IMPLEMENTATIONS, in_place=("x",))
LOG_SOFTMAX_BACKWARD = LOG_SOFTMAX.declare_backward(
    log_softmax_backward, partial(_state, True, True), IMPLEMENTATIONS, of=("x",), reads={"out": "y"}
)

"""Max pooling, and its gradient."""

from __future__ import annotations

from typing import Any

from ..dtypes import IMAGE_TYPES
from ..kernels.pooling.maximum import BACKWARD_IMPLEMENTATIONS, IMPLEMENTATIONS
from ..problems import MaxPooling, MaxPoolingBackward
from ..runtime import Call
from . import arguments, extents
from .arguments import Array, Padding, PerAxis
from .declaration import Declaration, Kept, Named, Options, only_result
from .results import Gradients


def max_pool(
    x: Array,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """The largest value of each window, or NaN if it holds one. Padding never wins.

    With `return_indices` the result is `(y, indices)`: int64 places in a channel's flattened spatial axes,
    of which the first of a tie wins.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.max_pool(np.array([[[1.0, 8.0, 3.0, 3.0]]]), 2, return_indices=True)
    (array([[[8., 3.]]]), array([[[1, 2]]]))
    """
    return MAX_POOL(locals())


def max_pool_backward(grad: Array, *args: Any, **kwargs: Any) -> Gradients:
    """The gradient of `max_pool`, given `grad`, that of its result, and its own arguments.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.max_pool_backward(np.array([[[5.0, 7.0]]]), np.array([[[1.0, 8.0, 3.0, 3.0]]]), 2).x
    array([[[0., 5., 7., 0.]]])
    """
    return MAX_POOL_BACKWARD.call_with(grad, *args, **kwargs)


class _Statement:
    """The checks that both passes share."""

    def __init__(self, call: Call, options: Options) -> None:
        self.layout = arguments.image_layout(call, options.layout)
        self.x = self.layout.canonical(call.required("x"))
        inputs = arguments.spatial_sizes(self.x, self.layout)
        windows = extents.pooling_windows(len(inputs), options.window, options.stride, options.dilation)
        axes = extents.pooling_axes(inputs, windows, options.padding, options.ceil_mode)
        self.shape = (*self.x.shape[:2], *extents.space([axis.outputs for axis in axes], 1))
        self.geometry = extents.geometry(axes, gathers=True)


def _state_forward(call: Call, options: Options) -> MaxPooling:
    statement, indices = _Statement(call, options), None
    layout = statement.layout
    y = arguments.image_result(call, layout, statement.shape, call.dtype)
    if arguments.flag("return_indices", options.return_indices):
        indices = arguments.image_result(call, layout, statement.shape, "int64", "indices")
    return MaxPooling(statement.x, y, indices, *statement.geometry)


def _state_backward(call: Call, options: Options) -> MaxPoolingBackward:
    statement = _Statement(call, options)
    grad = arguments.image_gradient(call, statement.layout, statement.shape)
    forward = MaxPooling(statement.x, grad, None, *statement.geometry)
    return MaxPoolingBackward(forward, arguments.x_gradient(call, statement.layout))


def _collect(results: Named, arguments: Named) -> Any:
    y = only_result(results, arguments)
    return (y, results["indices"]) if arguments["return_indices"] else y


MAX_POOL = Declaration(
    max_pool,
    _state_forward,
    IMPLEMENTATIONS,
    collect=_collect,
    kept=Kept("return_indices", ("indices",), large=True),
    image_types=IMAGE_TYPES,
)
MAX_POOL_BACKWARD = MAX_POOL.declare_backward(
    max_pool_backward, _state_backward, BACKWARD_IMPLEMENTATIONS, of=("x",), image_types=IMAGE_TYPES
)

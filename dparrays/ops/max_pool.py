"""Max pooling, and its gradient."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..dtypes import IMAGE_TYPES
from ..kernels.pooling.maximum import BACKWARD_IMPLEMENTATIONS, IMPLEMENTATIONS, fits_bytes
from ..problems import Backward, MaxPooling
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


def _state(backward: bool, call: Call, options: Options) -> MaxPooling | Backward[MaxPooling]:
    x, layout = arguments.image(call, options.layout)
    inputs = arguments.spatial_sizes(x, layout)
    windows = extents.pooling_windows(len(inputs), options.window, options.stride, options.dilation)
    axes = extents.pooling_axes(inputs, windows, options.padding, options.ceil_mode)
    shape, geometry = extents.result_shape(x.shape, axes), extents.geometry(axes, gathers=True)
    if backward:
        x_grad, grad = arguments.image_gradients(call, layout, shape)
        winners = layout.canonical(call.given("winners")) if "winners" in call.specs else None
        return Backward(MaxPooling(x, grad, winners, *geometry), x_grad)
    y, indices = arguments.image_result(call, layout, shape, call.dtype), None
    if arguments.flag("return_indices", options.return_indices):
        indices = arguments.image_result(call, layout, shape, "int64", "indices")
    elif options.keep and fits_bytes(x, y, geometry[0]):
        indices = arguments.image_result(call, layout, shape, "uint8", "winners")
    return MaxPooling(x, y, indices, *geometry)


def _collect(results: Named, arguments: Named) -> Any:
    y = only_result(results, arguments)
    return (y, results["indices"]) if arguments["return_indices"] else y


MAX_POOL = Declaration(
    max_pool,
    partial(_state, False),
    IMPLEMENTATIONS,
    collect=_collect,
    kept=Kept("keep", ("indices", "winners"), large=True),
    image_types=IMAGE_TYPES,
)
MAX_POOL_BACKWARD = MAX_POOL.declare_backward(
    max_pool_backward,
    partial(_state, True),
    BACKWARD_IMPLEMENTATIONS,
    of=("x",),
    reads={"winners": "winners"},
    image_types=IMAGE_TYPES,
)

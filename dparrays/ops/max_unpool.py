"""Max unpooling, and its gradient."""

from __future__ import annotations

import math
from typing import Any

from ..dtypes import IMAGE_TYPES
from ..kernels.pooling.unpooling import IMPLEMENTATIONS, MOST_INPUTS
from ..layout import Layout, Shape, Tensor
from ..problems import MaxUnpooling
from ..runtime import Call
from . import arguments, extents, integers
from .arguments import Array, Padding, PerAxis
from .declaration import Declaration, Options
from .results import Gradients


def max_unpool(
    x: Array,
    indices: Array,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    output_size: PerAxis | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Array:
    """Put each value back where `max_pool`'s `indices` say, amid zeros. The last of a repeated index wins.

    The window, stride and padding only give the default `output_size`. An index out of range is an error.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.max_unpool(np.array([[[8.0, 3.0]]]), [[[1, 2]]], 2)
    array([[[0., 8., 3., 0.]]])
    """
    return MAX_UNPOOL(locals())


def max_unpool_backward(grad: Array, *args: Any, **kwargs: Any) -> Gradients:
    """The gradient of `max_unpool`, given `grad`, that of its result, and its own arguments.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.max_unpool_backward(np.array([[[1.0, 2.0, 3.0, 4.0]]]), np.ones((1, 1, 2)), [[[1, 1]]], 2).x
    array([[[0., 2.]]])
    """
    return MAX_UNPOOL_BACKWARD.call_with(grad, *args, **kwargs)


def _operands(call: Call, options: Options) -> tuple[Layout, Tensor, Tensor, Shape, bool]:
    """The layout, x, the indices, the result's shape, and whether the windows overlap."""
    layout = arguments.image_layout(call, options.layout)
    x = layout.canonical(call.required("x"))
    inputs = arguments.spatial_sizes(x, layout)
    if isinstance(cells := math.prod(inputs), int) and cells > MOST_INPUTS:  # symbolic sizes wait for the run
        raise ValueError(f"x must have at most {MOST_INPUTS} cells in a channel, not {cells}")
    windows = extents.pooling_windows(len(inputs), options.window, options.stride)
    axes = extents.spreading_axes(inputs, windows, options.padding, 0, options.output_size)
    sizes = extents.space([axis.outputs for axis in axes], 1)
    indices = integers.indices(call, call.given("x").shape, math.prod(sizes))
    overlaps = any(window.size > window.up_stride for window in windows)
    return layout, x, layout.canonical(indices), (*x.shape[:2], *sizes), overlaps


def _state_forward(call: Call, options: Options) -> MaxUnpooling:
    layout, x, indices, shape, overlaps = _operands(call, options)
    return MaxUnpooling(x, indices, arguments.image_result(call, layout, shape), overlaps)


def _state_backward(call: Call, options: Options) -> MaxUnpooling:
    layout, _, indices, shape, overlaps = _operands(call, options)
    grad = arguments.image_gradient(call, layout, shape)
    return MaxUnpooling(arguments.x_gradient(call, layout), indices, grad, overlaps, backward=True)


MAX_UNPOOL = Declaration(
    max_unpool, _state_forward, IMPLEMENTATIONS, sizes=["output_size"], image_types=IMAGE_TYPES
)
MAX_UNPOOL_BACKWARD = MAX_UNPOOL.declare_backward(
    max_unpool_backward, _state_backward, IMPLEMENTATIONS, of=("x",), image_types=IMAGE_TYPES
)

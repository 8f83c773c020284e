"""Max unpooling, and its gradient."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from ..dtypes import IMAGE_TYPES
from ..kernels.pooling.unpooling import IMPLEMENTATIONS, MOST_INPUTS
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


def _state(backward: bool, call: Call, options: Options) -> MaxUnpooling:
    x, layout = arguments.image(call, options.layout)
    inputs = arguments.spatial_sizes(x, layout)
    if isinstance(cells := math.prod(inputs), int) and cells > MOST_INPUTS:  # symbolic sizes wait for the run
        raise ValueError(f"x must have at most {MOST_INPUTS} cells in a channel, not {cells}")
    windows = extents.pooling_windows(len(inputs), options.window, options.stride)
    axes = extents.spreading_axes(inputs, windows, options.padding, 0, options.output_size)
    shape, overlaps = extents.result_shape(x.shape, axes), any(w.size > w.up_stride for w in windows)
    indices = layout.canonical(integers.indices(call, call.given("x").shape, math.prod(shape[2:])))
    if not backward:
        return MaxUnpooling(x, indices, arguments.image_result(call, layout, shape), overlaps)
    x_grad, grad = arguments.image_gradients(call, layout, shape)
    return MaxUnpooling(x_grad, indices, grad, overlaps, backward=True)


MAX_UNPOOL = Declaration(
    max_unpool, partial(_state, False), IMPLEMENTATIONS, sizes=["output_size"], image_types=IMAGE_TYPES
)
MAX_UNPOOL_BACKWARD = MAX_UNPOOL.declare_backward(
    max_unpool_backward, partial(_state, True), IMPLEMENTATIONS, of=("x",), image_types=IMAGE_TYPES
)

"""Average pooling, and its adjoint."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..dtypes import IMAGE_TYPES
from ..kernels.pooling.average import IMPLEMENTATIONS, UNPOOLING_BACKWARD_IMPLEMENTATIONS
from ..layout import Space
from ..problems import Pooling, UnpoolingBackward, Window
from ..runtime import Call
from ..scalars.activations import IDENTITY, parse_activation
from . import arguments, extents
from .arguments import ActivationLike, Array, Padding, PerAxis
from .declaration import Declaration, Options


def avg_pool(
    x: Array,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: str | None = None,
    out: Array | None = None,
) -> Array:
    """The mean of each window. `ceil_mode` keeps a last window that hangs over, if it starts inside `x`.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.avg_pool(np.array([[[1.0, 3.0, 8.0]]]), 2, ceil_mode=True)
    array([[[2., 8.]]])
    """
    return AVG_POOL(locals())


def avg_unpool(
    x: Array,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    output_size: PerAxis | None = None,
    count_include_pad: bool = True,
    divide: bool = True,
    activation: ActivationLike = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Array:
    """Spread each value over its window: the adjoint of `avg_pool`.

    Overlaps add and gaps are zero. `divide=False` repeats each value instead of sharing it out.
    `activation` applies to each share before the sum.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.avg_unpool(np.array([[[2.0, 6.0]]]), 2)
    array([[[1., 1., 3., 3.]]])
    """
    return AVG_UNPOOL(locals())


def _state(gathers: bool, backward: bool, call: Call, options: Options) -> Pooling | UnpoolingBackward:
    """Pooling `gathers`, and unpooling does not. Each one's backward pass is the other."""
    x, layout = arguments.image(call, options.layout)
    inputs = arguments.spatial_sizes(x, layout) if gathers else x.shape[-layout.spatial_rank :]
    windows = extents.pooling_windows(len(inputs), options.window, options.stride)
    if gathers:
        axes = extents.pooling_axes(inputs, windows, options.padding, options.ceil_mode)
    else:
        axes = _unpooling_axes(inputs, windows, options)
    shape = extents.result_shape(x.shape, axes)
    activation = IDENTITY if gathers else parse_activation(options.activation)
    cells = _counted_cells(axes, inputs if gathers else shape[-len(axes) :], options.count_include_pad)
    counted = cells if gathers or arguments.flag("divide", options.divide) else None
    if not backward:
        y = arguments.image_result(call, layout, shape)
        return Pooling(x, y, *extents.geometry(axes, gathers), gathers, counted, activation)
    x_grad, grad = arguments.image_gradients(call, layout, shape)
    geometry = extents.geometry([a._replace(window=a.window.adjoint()) for a in axes], not gathers)
    adjoint = Pooling(grad, x_grad, *geometry, not gathers, counted, IDENTITY)
    return adjoint if gathers else UnpoolingBackward(adjoint, x, activation)


def _unpooling_axes(inputs: Sequence[int], windows: Sequence[Window], options: Options) -> list[extents.Axis]:
    axes = extents.spreading_axes(inputs, windows, options.padding, 0, options.output_size)
    for count, axis in zip(inputs, axes, strict=True):
        last_start = (count - 1) * axis.window.up_stride - axis.before
        if (options.output_size is not None or axis.after < axis.window.size) and last_start >= axis.outputs:
            raise ValueError(
                f"output_size must be above {last_start}, where the last window starts, but is {axis.outputs}"
            )
    return extents.within_windows(axes)


def _counted_cells(
    axes: Sequence[extents.Axis], cells: Sequence[int], count_include_pad: object
) -> tuple[Space, Space]:
    """Where the cells that count towards a divisor start and stop, from the first window's start."""
    padded = arguments.flag("count_include_pad", count_include_pad)
    starts = [0 if padded else axis.before for axis in axes]
    stops = [axis.before + count + axis.after * padded for axis, count in zip(axes, cells, strict=True)]
    return extents.space(starts, 0), extents.space(stops, 1)


AVG_POOL = Declaration(avg_pool, partial(_state, True, False), IMPLEMENTATIONS, image_types=IMAGE_TYPES)
AVG_POOL_BACKWARD = AVG_POOL.declare_backward(None, partial(_state, True, True), IMPLEMENTATIONS, of=("x",))
AVG_UNPOOL = Declaration(
    avg_unpool, partial(_state, False, False), IMPLEMENTATIONS, sizes=["output_size"], image_types=IMAGE_TYPES
)
AVG_UNPOOL_BACKWARD = AVG_UNPOOL.declare_backward(
    None, partial(_state, False, True), UNPOOLING_BACKWARD_IMPLEMENTATIONS, of=("x",)
)

"""Average pooling, and its adjoint."""

from __future__ import annotations

from collections.abc import Sequence

from ..dtypes import IMAGE_TYPES
from ..kernels.pooling import IMPLEMENTATIONS
from ..kernels.pooling.gradient import IMPLEMENTATIONS as UNPOOLING_BACKWARD_IMPLEMENTATIONS
from ..layout import Space
from ..problems import Pooling, UnpoolingBackward, Window
from ..runtime import Call
from ..scalars.activations import IDENTITY, Activation, parse_activation, parse_differentiable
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


class _Statement:
    """The checks that both passes share. Pooling `gathers`, and unpooling does not."""

    def __init__(self, call: Call, options: Options, gathers: bool) -> None:
        self.call, self.gathers, self.layout = call, gathers, arguments.image_layout(call, options.layout)
        self.x, rank = self.layout.canonical(call.required("x")), self.layout.spatial_rank
        inputs = arguments.spatial_sizes(self.x, self.layout) if gathers else self.x.shape[-rank:]
        windows = extents.pooling_windows(rank, options.window, options.stride)
        if gathers:
            self.axes = extents.pooling_axes(inputs, windows, options.padding, options.ceil_mode)
        else:
            self.axes = _unpooling_axes(inputs, windows, options)
        outputs = [axis.outputs for axis in self.axes]
        self.shape = (*self.x.shape[:2], *extents.space(outputs, 1))
        counted = _counted_cells(self.axes, inputs if gathers else outputs, options.count_include_pad)
        self.counted = counted if gathers or arguments.flag("divide", options.divide) else None

    def forward(self, activation: Activation) -> Pooling:
        y = arguments.image_result(self.call, self.layout, self.shape)
        geometry = extents.geometry(self.axes, self.gathers)
        return Pooling(self.x, y, *geometry, self.gathers, self.counted, activation)

    def adjoint(self) -> Pooling:
        """From the result's gradient to that of x, along the same windows and with the same divisors."""
        grad = arguments.image_gradient(self.call, self.layout, self.shape)
        x_grad = arguments.x_gradient(self.call, self.layout)
        geometry = extents.geometry(
            [a._replace(window=a.window.adjoint()) for a in self.axes], not self.gathers
        )
        return Pooling(grad, x_grad, *geometry, not self.gathers, self.counted, IDENTITY)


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


def _state_pooling(call: Call, options: Options) -> Pooling:
    return _Statement(call, options, gathers=True).forward(IDENTITY)


def _state_pooling_backward(call: Call, options: Options) -> Pooling:
    return _Statement(call, options, gathers=True).adjoint()


def _state_unpooling(call: Call, options: Options) -> Pooling:
    return _Statement(call, options, gathers=False).forward(parse_activation(options.activation))


def _state_unpooling_backward(call: Call, options: Options) -> UnpoolingBackward:
    statement = _Statement(call, options, gathers=False)
    return UnpoolingBackward(statement.adjoint(), statement.x, parse_differentiable(options.activation))


AVG_POOL = Declaration(avg_pool, _state_pooling, IMPLEMENTATIONS, image_types=IMAGE_TYPES)
AVG_POOL_BACKWARD = AVG_POOL.declare_backward(None, _state_pooling_backward, IMPLEMENTATIONS, of=("x",))
AVG_UNPOOL = Declaration(
    avg_unpool, _state_unpooling, IMPLEMENTATIONS, sizes=["output_size"], image_types=IMAGE_TYPES
)
AVG_UNPOOL_BACKWARD = AVG_UNPOOL.declare_backward(
    None, _state_unpooling_backward, UNPOOLING_BACKWARD_IMPLEMENTATIONS, of=("x",)
)

"""Average pooling, and its adjoint."""

from __future__ import annotations

from collections.abc import Sequence

from ..activations import IDENTITY, Activation, parse_activation, traced
from ..dispatch import Call, Operation
from ..kernels.pooling import IMPLEMENTATIONS
from ..layout import Layout
from ..problems import Pooling, Window
from . import arguments, extents
from .arguments import ActivationLike, Array, Padding, PerAxis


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
    return _pool([x, out], window, stride, padding, ceil_mode, count_include_pad, layout).get("out", out)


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
    options = window, stride, padding, output_size, count_include_pad, divide, traced(activation), layout
    return _unpool([x, out], *options).get("out", out)


def gather_shares(
    grad: Array,
    out: Array,
    axes: Sequence[extents.Axis],
    count_include_pad: bool,
    divide: bool,
    layout: str | None,
) -> Array:
    """The adjoint of an unpooling along these axes. Unlike in `avg_pool`, many windows may hang over."""
    _gather([grad, out], axes, count_include_pad, divide, layout)
    return out


def counted_cells(axis: extents.Axis, cells: int, count_include_pad: bool) -> tuple[int, int]:
    """Where the cells that count towards a divisor start and stop, from the first window's start."""
    return (0, axis.before + cells + axis.after) if count_include_pad else (axis.before, axis.before + cells)


def _windows(
    call: Call, layout: Layout, window: object, stride: object
) -> tuple[list[int], list[tuple[int, int]]]:
    """The spatial sizes of x, and each axis's window and stride."""
    widths = arguments.per_axis("window", window, layout.spatial_rank, 1)
    strides = widths if stride is None else arguments.per_axis("stride", stride, layout.spatial_rank, 1)
    return [call.specs["x"].shape[axis] for axis in layout.axes[2:]], list(zip(widths, strides, strict=True))


def _problem(
    call: Call,
    layout: Layout,
    axes: Sequence[extents.Axis],
    gathers: bool,
    count_include_pad: object,
    divide: bool = True,
    activation: Activation = IDENTITY,
) -> Pooling:
    for axis in axes:
        if max(axis.before, axis.after) >= axis.window.size:
            raise ValueError(f"padding must be below the window's {axis.window.size}, but is {axis[1:3]}")
    x, outputs = layout.canonical(call.required("x")), [axis.outputs for axis in axes]
    cells = x.shape[-len(axes) :] if gathers else outputs
    padded = arguments.flag("count_include_pad", count_include_pad)
    starts, stops = zip(
        *(counted_cells(axis, count, padded) for axis, count in zip(axes, cells, strict=True)), strict=True
    )
    counted = (extents.space(starts, 0), extents.space(stops, 1)) if divide else None
    y = arguments.image_result(call, layout, (*x.shape[:2], *extents.space(outputs, 1)))
    return Pooling(x, y, *extents.geometry(axes, gathers), gathers, counted, activation)


def _state_pooling(
    call: Call,
    window: object,
    stride: object,
    padding: object,
    ceil_mode: object,
    count_include_pad: object,
    layout_name: object,
) -> Pooling:
    layout = arguments.image_layout(call, layout_name)
    inputs, pairs = _windows(call, layout, window, stride)
    if 0 in inputs:
        raise ValueError(f"x must have at least one cell along each spatial axis, not {tuple(inputs)}")
    windows = [Window(size, down_stride=step) for size, step in pairs]
    axes = extents.gathering_axes(inputs, windows, padding, arguments.flag("ceil_mode", ceil_mode))
    return _problem(call, layout, axes, True, count_include_pad)


def _state_unpooling(
    call: Call,
    window: object,
    stride: object,
    padding: object,
    output_size: object,
    count_include_pad: object,
    divide: object,
    activation: object,
    layout_name: object,
) -> Pooling:
    layout = arguments.image_layout(call, layout_name)
    inputs, pairs = _windows(call, layout, window, stride)
    axes = extents.spreading_axes(inputs, [Window(*pair) for pair in pairs], padding, 0, output_size)
    divide = arguments.flag("divide", divide)
    for count, axis in zip(inputs, axes, strict=True):
        last_start = (count - 1) * axis.window.up_stride - axis.before
        if last_start >= axis.outputs and (output_size is not None or axis.after < axis.window.size):
            raise ValueError(
                f"output_size must be above {last_start}, where the last window starts, but is {axis.outputs}"
            )
    return _problem(call, layout, axes, False, count_include_pad, divide, parse_activation(activation))


def _state_gathering(
    call: Call,
    spreading: Sequence[extents.Axis],
    count_include_pad: bool,
    divide: bool,
    layout_name: str | None,
) -> Pooling:
    layout = arguments.image_layout(call, layout_name)
    axes = [
        axis._replace(window=axis.window.adjoint(), outputs=call.specs["out"].shape[place])
        for axis, place in zip(spreading, layout.axes[2:], strict=True)
    ]
    return _problem(call, layout, axes, True, count_include_pad, divide)


_gather = Operation("avg_unpool_backward", ("x", "out"), _state_gathering, IMPLEMENTATIONS)
_pool = Operation("avg_pool", ("x", "out"), _state_pooling, IMPLEMENTATIONS)
_unpool = Operation("avg_unpool", ("x", "out"), _state_unpooling, IMPLEMENTATIONS)

"""Average unpooling."""

from __future__ import annotations

from ..activations import parse_activation
from ..dispatch import Call, Operation
from ..kernels.avg_unpool import IMPLEMENTATIONS
from ..problems import Unpool, Window
from . import arguments
from .arguments import ActivationLike, Array, Padding, PerAxis, space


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
    """Spread each value over its window: the adjoint of average pooling.

    Overlaps add and gaps are zero. `divide=False` repeats each value instead of sharing it out.
    `activation` applies to each share before the sum.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.avg_unpool(np.array([[[2.0, 6.0]]]), 2)
    array([[[1., 1., 3., 3.]]])
    """
    options = window, stride, padding, output_size, count_include_pad, divide, activation, layout
    return _operation([x, out], *options).get("out", out)


def _state_problem(
    call: Call,
    window: object,
    stride: object,
    padding: object,
    output_size: object,
    count_include_pad: object,
    divide: object,
    activation: object,
    layout_name: object,
) -> Unpool:
    layout = arguments.image_layout(call, layout_name)
    x, rank = layout.canonical(call.required("x")), layout.spatial_rank
    widths = arguments.per_axis("window", window, rank, 1)
    strides = widths if stride is None else arguments.per_axis("stride", stride, rank, 1)
    windows, inputs = list(map(Window, widths, strides)), x.shape[-rank:]
    pairs, sizes = arguments.spread_extent(inputs, windows, padding, 0, output_size)
    for count, width, step, pair, size in zip(inputs, widths, strides, pairs, sizes, strict=True):
        if max(pair) >= width:
            raise ValueError(f"padding must be below the window's {width}, but is {pair}")
        if (last_start := (count - 1) * step - pair[0]) >= size:
            raise ValueError(
                f"output_size must be above {last_start}, where the last window starts, but is {size}"
            )
    margins = pairs if arguments.flag("count_include_pad", count_include_pad) else [(0, 0)] * rank
    counted = (
        space([-before for before, _ in margins], 0),
        space([size + after for size, (_, after) in zip(sizes, margins, strict=True)], 1),
    )
    return Unpool(
        x=x,
        y=arguments.image_result(call, layout, (*x.shape[:2], *space(sizes, 1))),
        windows=arguments.three_windows(windows),
        padding=space([before for before, _ in pairs], 0),
        counted=counted if arguments.flag("divide", divide) else None,
        activation=parse_activation(activation),
    )


_operation = Operation("avg_unpool", ("x", "out"), _state_problem, IMPLEMENTATIONS)

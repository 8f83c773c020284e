"""Resizing by interpolation, and its gradient."""

from __future__ import annotations

import math
from typing import Any

from ..dtypes import IMAGE_TYPES
from ..kernels.resize import IMPLEMENTATIONS, MODES
from ..layout import Layout, Tensor
from ..problems import Resize
from ..runtime import Call
from . import arguments, extents
from .arguments import Array, PerAxis, Scales
from .declaration import Declaration, Options
from .results import Gradients


def resize(
    x: Array,
    size: PerAxis | None = None,
    *,
    scale: Scales | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    layout: str | None = None,
    out: Array | None = None,
) -> Array:
    """`x` with spatial axes of this `size`, or of `floor(scale * size)`, as PyTorch's `interpolate` gives it.

    `mode` is "nearest", "nearest-exact", "linear" or "cubic", in any rank. There is no antialiasing.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.resize(np.array([[[0.0, 4.0]]]), scale=2, mode="linear")
    array([[[0., 1., 3., 4.]]])
    """
    return RESIZE(locals())


def resize_backward(grad: Array, *args: Any, **kwargs: Any) -> Gradients:
    """The gradient of `resize`, given `grad`, that of its result, and its own arguments.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.resize_backward(np.array([[[1.0, 2.0, 3.0, 4.0]]]), np.zeros((1, 1, 2)), 4).x
    array([[[3., 7.]]])
    """
    return RESIZE_BACKWARD.call_with(grad, *args, **kwargs)


def _scaled(cells: int, scale: float) -> int:
    if scale == 0 or scale > arguments.WINDOW_LIMIT:
        raise ValueError(f"scale must be above 0 and at most {arguments.WINDOW_LIMIT}, not {scale}")
    size = cells * int(scale) if scale.is_integer() else math.floor(cells * scale)
    if size < 1:
        raise ValueError(
            f"the output size must be at least 1, but scale {scale} leaves none of {cells} cells"
        )
    return size


class _Statement:
    """The checks that both passes share."""

    def __init__(self, call: Call, options: Options) -> None:
        self.layout: Layout = arguments.image_layout(call, options.layout)
        self.x = self.layout.canonical(call.required("x"))
        inputs = arguments.spatial_sizes(self.x, self.layout)
        self.mode = arguments.word("mode", options.mode, MODES)
        self.align_corners = arguments.flag("align_corners", options.align_corners)
        self.copies = self.mode.startswith("nearest")
        if self.align_corners and self.copies:
            raise ValueError(f"align_corners is for modes 'linear' and 'cubic', not {self.mode!r}")
        if (options.size is None) == (options.scale is None):
            raise ValueError("exactly one of size and scale must be given")
        self.scales: tuple[float | None, ...] = (None,) * len(inputs)
        if options.scale is None:
            sizes = arguments.sizes_per_axis("size", options.size, len(inputs))
        else:
            scales = [
                arguments.real("scale", s)
                for s in arguments.one_per_axis("scale", options.scale, len(inputs))
            ]
            self.scales, sizes = tuple(scales), list(map(_scaled, inputs, scales))
        self.shape = (*self.x.shape[:2], *extents.space(sizes, 1))

    def problem(self, x: Tensor, y: Tensor, backward: bool) -> Resize:
        return Resize(x, y, self.mode, self.align_corners, self.scales, backward)


def _state_forward(call: Call, options: Options) -> Resize:
    statement = _Statement(call, options)
    y = arguments.image_result(
        call, statement.layout, statement.shape, call.dtype if statement.copies else None
    )
    return statement.problem(statement.x, y, backward=False)


def _state_backward(call: Call, options: Options) -> Resize:
    statement = _Statement(call, options)
    grad = arguments.image_gradient(call, statement.layout, statement.shape)
    return statement.problem(arguments.x_gradient(call, statement.layout), grad, backward=True)


RESIZE = Declaration(resize, _state_forward, IMPLEMENTATIONS, sizes=["size"], image_types=IMAGE_TYPES)
RESIZE_BACKWARD = RESIZE.declare_backward(
    resize_backward, _state_backward, IMPLEMENTATIONS, of=("x",), image_types=IMAGE_TYPES
)

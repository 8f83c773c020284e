"""Resizing by interpolation, and its gradient."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from ..dtypes import IMAGE_TYPES
from ..kernels.resize import IMPLEMENTATIONS, MODES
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


def _state(backward: bool, call: Call, options: Options) -> Resize:
    x, layout = arguments.image(call, options.layout)
    inputs, mode = arguments.spatial_sizes(x, layout), arguments.word("mode", options.mode, MODES)
    align_corners, copies = arguments.flag("align_corners", options.align_corners), mode.startswith("nearest")
    if align_corners and copies:
        raise ValueError(f"align_corners is for modes 'linear' and 'cubic', not {mode!r}")
    if (options.size is None) == (options.scale is None):
        raise ValueError("exactly one of size and scale must be given")
    scales: list[Any] = [None] * len(inputs)
    if options.scale is None:
        sizes = arguments.sizes_per_axis("size", options.size, len(inputs))
    else:
        scales = [
            arguments.real("scale", s) for s in arguments.one_per_axis("scale", options.scale, len(inputs))
        ]
        sizes = list(map(_scaled, inputs, scales))
    shape = *x.shape[:2], *extents.space(sizes, 1)
    if backward:
        x, y = arguments.image_gradients(call, layout, shape)
    else:
        y = arguments.image_result(call, layout, shape, call.dtype if copies else None)
    return Resize(x, y, mode, align_corners, tuple(scales), backward)


RESIZE = Declaration(resize, partial(_state, False), IMPLEMENTATIONS, sizes=["size"], image_types=IMAGE_TYPES)
RESIZE_BACKWARD = RESIZE.declare_backward(
    resize_backward, partial(_state, True), IMPLEMENTATIONS, of=("x",), image_types=IMAGE_TYPES
)

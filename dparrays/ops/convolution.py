"""Convolution, transposed convolution, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..dtypes import IMAGE_TYPES
from ..kernels.convolution import IMPLEMENTATIONS
from ..kernels.convolution.gradient import IMPLEMENTATIONS as BACKWARD_IMPLEMENTATIONS
from ..layout import Shape, Tensor
from ..problems import BORDERS, Convolution, ConvolutionBackward, Window, adjoint_weight
from ..runtime import Call
from ..scalars.activations import parse_activation
from . import arguments, extents
from .arguments import ActivationLike, Array, Padding, PerAxis
from .declaration import Declaration, Options
from .results import OF_A_LAYER, Gradients, Wanted


def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    output_size: PerAxis | None = None,
    dilation: PerAxis = 1,
    groups: int = 1,
    residual: Array | None = None,
    activation: ActivationLike = None,
    precision: str = "float32",
    layout: str | None = None,
    out: Array | None = None,
) -> Array:
    """Transposed convolution in one to three dimensions, then `activation(result + residual)`.

    Along each axis, input `j` adds to output `j * stride - padding + k * dilation`, weighted by
    tap `k`. `weight` is `(C_in, C_out / groups, *kernel)` whatever `layout` says, as in PyTorch.
    `precision` is "float32", "direct" for plain sums only, or "tf32" or "half" to allow narrower products.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.conv_transpose(np.array([[[1.0, 2.0, 3.0]]]), [[[1, 10, 100]]], stride=2)
    array([[[  1.,  10., 102.,  20., 203.,  30., 300.]]])
    """
    return CONV_TRANSPOSE(locals())


def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: PerAxis = 1,
    groups: int = 1,
    residual: Array | None = None,
    activation: ActivationLike = None,
    precision: str = "float32",
    layout: str | None = None,
    out: Array | None = None,
) -> Array:
    """Convolution in one to three dimensions, then `activation(result + residual)`.

    Along each axis, output `i` reads input `i * stride - padding + k * dilation`, weighted by
    tap `k`. `weight` is `(C_out, C_in / groups, *kernel)` whatever `layout` says, as in PyTorch,
    or just the kernel, to filter each channel alike. `padding_mode` is "zeros", or "reflect",
    "symmetric", "edge" or "wrap" as in `numpy.pad`.
    `precision` is "float32", "direct" for plain sums only, or "tf32" or "half" to allow narrower products.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.conv(np.array([[[1.0, 2.0, 3.0]]]), [[[1, 10]]], padding="same")
    array([[[21., 32.,  3.]]])
    """
    return CONV(locals())


def conv_transpose_backward(
    grad: Array, *args: Any, wrt: Sequence[str] | None = None, **kwargs: Any
) -> Gradients:
    """The gradients of `conv_transpose`, given `grad`, that of its result, and its own arguments.

    `wrt` names the ones to compute, among "x", "weight", "bias" and "residual".

    >>> import numpy as np, dparrays as dpa
    >>> dpa.conv_transpose_backward(np.ones((1, 1, 4)), np.array([[[1.0, 2.0]]]), [[[3, 4]]], stride=2).weight
    array([[[3., 3.]]])
    """
    return CONV_TRANSPOSE_BACKWARD.call_with(grad, *args, wrt=wrt, **kwargs)


def conv_backward(grad: Array, *args: Any, wrt: Sequence[str] | None = None, **kwargs: Any) -> Gradients:
    """The gradients of `conv`, given `grad`, that of its result, and its own arguments.

    `wrt` names the ones to compute, among "x", "weight", "bias" and "residual".

    >>> import numpy as np, dparrays as dpa
    >>> dpa.conv_backward(np.ones((1, 1, 2)), np.array([[[1.0, 2.0, 3.0]]]), [[[1, 10]]], wrt=("x",)).x
    array([[[ 1., 11., 10.]]])
    """
    return CONV_BACKWARD.call_with(grad, *args, wrt=wrt, **kwargs)


def weight_windows(
    shape: Shape, rank: int, transposed: bool, groups: int, stride: object, dilation: object
) -> list[Window]:
    """Checks a weight's shape on its own."""
    if len(shape) != rank + 2 or 0 in shape[2:]:
        axes = "C_in, C_out" if transposed else "C_out, C_in"
        raise ValueError(
            f"weight must be ({axes} / groups, *kernel) or the kernel alone, with a kernel size of at "
            f"least 1 for each of the {rank} spatial axes of x, not {shape}; "
            "an image without a batch axis needs a layout such as 'hwc'"
        )
    if shape[0] % groups:
        side = "input" if transposed else "output"
        raise ValueError(f"groups must divide the {shape[0]} {side} channels of weight, but is {groups}")
    windows = extents.dilated_windows(shape[2:], stride, dilation)
    return windows if transposed else [window.adjoint() for window in windows]


def _spread_over(weight: Tensor, rank: int, channels: int) -> Tensor:
    """A plain filter as a depthwise weight. Any other weight stays as it is."""
    is_filter = len(weight.shape) == rank
    return weight.view((channels, 1, *weight.shape), (0, 0, *weight.strides)) if is_filter else weight


def _canonical_weight(weight: Tensor, groups: int, transposed: bool) -> Tensor:
    rank = len(weight.shape) - 2
    grouped = weight.pick([0, 1, *[None] * (3 - rank), *range(2, rank + 2)]).split(0, groups)
    return grouped if transposed else adjoint_weight(grouped)


def _checked_weight(
    transposed: bool, call: Call, options: Options, channels: int, rank: int
) -> tuple[Tensor, list[Window]]:
    whole = not transposed and "weight" in call.specs and "int" in call.specs["weight"].dtype
    given = call.whole_numbers("weight") if whole else call.required("weight")
    groups = arguments.integer("groups", options.groups, 1)
    if channels % groups:
        raise ValueError(f"groups must divide the {channels} channels of x, but is {groups}")
    if len(given.shape) == rank:
        if not channels:
            raise ValueError(f"x must have at least one channel, not shape {call.given('x').shape}")
        groups, given = channels, _spread_over(given, rank, channels)
    windows = weight_windows(given.shape, rank, transposed, groups, options.stride, options.dilation)
    weight = _canonical_weight(given, groups, transposed)
    if (taken := groups * weight.shape[1]) != channels:
        raise ValueError(
            f"weight must take the {channels} channels of x, not {taken} (weight is {given.shape}, "
            f"groups is {groups}, x is {call.given('x').shape}, layout is {options.layout!r})"
        )
    return weight, windows


def _state(
    transposed: bool, backward: bool, call: Call, options: Options
) -> Convolution | ConvolutionBackward:
    precision, (x, layout) = arguments.precision(options.precision), arguments.image(call, options.layout)
    rank, border = layout.spatial_rank, "zeros"
    (weight, windows), inputs = _checked_weight(transposed, call, options, x.shape[1], rank), x.shape[-rank:]
    if transposed:
        axes = extents.spreading_axes(
            inputs, windows, options.padding, options.output_padding, options.output_size
        )
    else:
        axes = extents.gathering_axes(inputs, windows, extents.full_padding(options.padding, windows))
        border = _BORDERS[arguments.word("padding_mode", options.padding_mode, _BORDERS)]
        if border != "zeros":
            arguments.spatial_sizes(x, layout)
    groups, _, outputs = weight.shape[:3]
    shape = extents.result_shape((x.shape[0], groups * outputs), axes)
    if layout.axes[1] is None and shape[1] != 1:
        raise ValueError(
            f"layout {options.layout!r} has no channel axis, but weight makes {shape[1]} channels"
        )
    y = (arguments.image_gradient if backward else arguments.image_result)(call, layout, shape)
    bias = call.optional("bias", shape[1:2], "one value for each output channel")
    residual = arguments.image_operand(call, layout, "residual", shape)
    geometry, activation = extents.geometry(axes, not transposed), parse_activation(options.activation)
    forward = Convolution(x, weight, y, *geometry, bias, residual, activation, precision, border)
    if not backward:
        return forward
    found = Wanted(call, options.wrt).of_layer(layout.order_of(call.given("x")), layout.canonical)
    if gradient := found["weight_grad"]:
        found["weight_grad"] = _canonical_weight(_spread_over(gradient, rank, groups), groups, transposed)
    return ConvolutionBackward(forward, **found, transposed=transposed)


_BORDERS = {border: border for border in BORDERS} | {"replicate": "edge", "circular": "wrap"}

CONV = Declaration(conv, partial(_state, False, False), IMPLEMENTATIONS, image_types=IMAGE_TYPES)
CONV_BACKWARD = CONV.declare_backward(
    conv_backward,
    partial(_state, False, True),
    BACKWARD_IMPLEMENTATIONS,
    of=OF_A_LAYER,
    image_types=IMAGE_TYPES,
)
CONV_TRANSPOSE = Declaration(
    conv_transpose, partial(_state, True, False), IMPLEMENTATIONS, sizes=["output_size"]
)
CONV_TRANSPOSE_BACKWARD = CONV_TRANSPOSE.declare_backward(
    conv_transpose_backward, partial(_state, True, True), BACKWARD_IMPLEMENTATIONS, of=OF_A_LAYER
)

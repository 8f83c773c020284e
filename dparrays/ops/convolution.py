"""Convolution, transposed convolution, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..dtypes import IMAGE_TYPES
from ..kernels.convolution import IMPLEMENTATIONS
from ..kernels.convolution.gradient import IMPLEMENTATIONS as BACKWARD_IMPLEMENTATIONS
from ..layout import Layout, Shape, Tensor
from ..problems import BORDERS, Convolution, ConvolutionBackward, Window, adjoint_weight
from ..runtime import Call
from ..scalars.activations import Activation, parse_activation, parse_differentiable
from . import arguments, extents
from .arguments import ActivationLike, Array, Padding, PerAxis
from .declaration import Declaration, Options
from .results import Gradients, Wanted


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
    `precision` is "float32", "direct" for plain sums only, or "tf32" to allow TF32 products.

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
    `precision` is "float32", "direct" for plain sums only, or "tf32" to allow TF32 products.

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


def _for_each_channel(kernel: Tensor, channels: int) -> Tensor:
    """A plain filter as a depthwise weight."""
    return kernel.view((channels, 1, *kernel.shape), (0, 0, *kernel.strides))


def _canonical_weight(weight: Tensor, groups: int, transposed: bool) -> Tensor:
    rank = len(weight.shape) - 2
    grouped = weight.pick([0, 1, *[None] * (3 - rank), *range(2, rank + 2)]).split(0, groups)
    return grouped if transposed else adjoint_weight(grouped)


class _Statement:
    """The checks that both passes share."""

    def __init__(self, call: Call, options: Options, transposed: bool) -> None:
        self.call, self.transposed, self.border = call, transposed, "zeros"
        self.precision = arguments.precision(options.precision)
        self.layout: Layout = arguments.image_layout(call, options.layout)
        self.x, rank = self.layout.canonical(call.required("x")), self.layout.spatial_rank
        whole = not transposed and "weight" in call.specs and "int" in call.specs["weight"].dtype
        weight = call.whole_numbers("weight") if whole else call.required("weight")
        self.groups, (batch, channels) = arguments.integer("groups", options.groups, 1), self.x.shape[:2]
        if channels % self.groups:
            raise ValueError(f"groups must divide the {channels} channels of x, but is {self.groups}")
        self.is_filter = len(weight.shape) == rank
        if self.is_filter:
            if not channels:
                raise ValueError(f"x must have at least one channel, not shape {call.given('x').shape}")
            self.groups, weight = channels, _for_each_channel(weight, channels)
        windows = weight_windows(
            weight.shape, rank, self.transposed, self.groups, options.stride, options.dilation
        )
        self.weight = _canonical_weight(weight, self.groups, self.transposed)
        if (taken := self.groups * self.weight.shape[1]) != channels:
            raise ValueError(
                f"weight must take the {channels} channels of x, not {taken} (weight is {weight.shape}, "
                f"groups is {self.groups}, x is {call.given('x').shape}, layout is {options.layout!r})"
            )
        if self.transposed:
            self.axes = extents.spreading_axes(
                self.x.shape[-rank:], windows, options.padding, options.output_padding, options.output_size
            )
        else:
            padding = extents.full_padding(options.padding, windows)
            self.axes = extents.gathering_axes(self.x.shape[-rank:], windows, padding)
            self.border = _BORDERS[arguments.word("padding_mode", options.padding_mode, _BORDERS)]
            if self.border != "zeros":
                arguments.spatial_sizes(self.x, self.layout)
        self.shape = (
            batch,
            self.groups * self.weight.shape[2],
            *extents.space([a.outputs for a in self.axes], 1),
        )
        if self.layout.axes[1] is None and self.shape[1] != 1:
            raise ValueError(
                f"layout {options.layout!r} has no channel axis, but weight makes {self.shape[1]} channels"
            )

    def canonical_weight(self, weight: Tensor) -> Tensor:
        weight = _for_each_channel(weight, self.groups) if self.is_filter else weight
        return _canonical_weight(weight, self.groups, self.transposed)

    def problem(self, y: Tensor, activation: Activation) -> Convolution:
        windows, padding = extents.geometry(self.axes, gathers=not self.transposed)
        bias = self.call.optional("bias", self.shape[1:2], "one value for each output channel")
        residual = arguments.image_operand(self.call, self.layout, "residual", self.shape)
        return Convolution(
            self.x, self.weight, y, windows, padding, bias, residual, activation, self.precision, self.border
        )


def _state_forward(transposed: bool, call: Call, options: Options) -> Convolution:
    statement = _Statement(call, options, transposed)
    y = arguments.image_result(call, statement.layout, statement.shape)
    return statement.problem(y, parse_activation(options.activation))


def _state_backward(transposed: bool, call: Call, options: Options) -> ConvolutionBackward:
    statement, wanted = _Statement(call, options, transposed), Wanted(call, options.wrt, _DIFFERENTIABLE)
    layout = statement.layout
    grad = arguments.image_gradient(call, layout, statement.shape)
    forward = statement.problem(grad, parse_differentiable(options.activation))
    order = layout.order_of(call.given("x"))
    x_grad = wanted.gradient("x", order)
    weight_grad = wanted.gradient("weight")
    residual_grad = wanted.gradient("residual", order)
    return ConvolutionBackward(
        forward=forward,
        x_grad=x_grad and layout.canonical(x_grad),
        weight_grad=weight_grad and statement.canonical_weight(weight_grad),
        bias_grad=wanted.gradient("bias"),
        residual_grad=residual_grad and layout.canonical(residual_grad),
        transposed=statement.transposed,
    )


_BORDERS = {border: border for border in BORDERS} | {"replicate": "edge", "circular": "wrap"}
_DIFFERENTIABLE = ("x", "weight", "bias", "residual")

CONV = Declaration(conv, partial(_state_forward, False), IMPLEMENTATIONS, image_types=IMAGE_TYPES)
CONV_BACKWARD = CONV.declare_backward(
    conv_backward,
    partial(_state_backward, False),
    BACKWARD_IMPLEMENTATIONS,
    of=_DIFFERENTIABLE,
    image_types=IMAGE_TYPES,
)
CONV_TRANSPOSE = Declaration(
    conv_transpose, partial(_state_forward, True), IMPLEMENTATIONS, sizes=["output_size"]
)
CONV_TRANSPOSE_BACKWARD = CONV_TRANSPOSE.declare_backward(
    conv_transpose_backward, partial(_state_backward, True), BACKWARD_IMPLEMENTATIONS, of=_DIFFERENTIABLE
)

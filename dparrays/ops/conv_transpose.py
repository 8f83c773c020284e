"""Transposed convolution."""

from __future__ import annotations

from ..activations import parse_activation
from ..dispatch import Call, Operation
from ..kernels.conv_transpose import IMPLEMENTATIONS
from ..problems import ConvTranspose, Window
from . import arguments
from .arguments import ActivationLike, Array, Padding, PerAxis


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
    layout: str | None = None,
    out: Array | None = None,
) -> Array:
    """Transposed convolution in one to three dimensions, then `activation(result + residual)`.

    Along each axis, input `j` adds to output `j * stride - padding + k * dilation`, weighted by
    tap `k`. `weight` is `(C_in, C_out / groups, *kernel)` whatever `layout` says, as in PyTorch.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.conv_transpose(np.array([[[1.0, 2.0, 3.0]]]), [[[1, 10, 100]]], stride=2)
    array([[[  1.,  10., 102.,  20., 203.,  30., 300.]]])
    """
    options = stride, padding, output_padding, output_size, dilation, groups, activation, layout
    return _operation([x, weight, bias, residual, out], *options).get("out", out)


def _state_problem(
    call: Call,
    stride: object,
    padding: object,
    output_padding: object,
    output_size: object,
    dilation: object,
    groups: object,
    activation: object,
    layout_name: object,
) -> ConvTranspose:
    layout = arguments.image_layout(call, layout_name)
    x, weight, rank = (layout.canonical(call.required("x")), call.required("weight"), layout.spatial_rank)
    groups, (batch, channels) = arguments.integer("groups", groups, 1), x.shape[:2]
    if len(weight.shape) != rank + 2 or 0 in weight.shape[2:]:
        raise ValueError(
            f"weight must be (C_in, C_out / groups, *kernel), with a kernel size of at least 1 for "
            f"each of the {rank} spatial axes of x, not {weight.shape}"
        )
    if weight.shape[0] != channels:
        raise ValueError(
            f"weight must have the {channels} channels of x on its first axis, not {weight.shape[0]} "
            f"(weight is {weight.shape}, x is {call.given('x').shape}, layout is {layout_name!r})"
        )
    if channels % groups:
        raise ValueError(f"groups must divide the {channels} channels of x, but is {groups}")
    strides = arguments.per_axis("stride", stride, rank, 1)
    dilations = arguments.per_axis("dilation", dilation, rank, 1)
    windows = list(map(Window, weight.shape[2:], strides, dilations))
    pairs, sizes = arguments.spread_extent(x.shape[-rank:], windows, padding, output_padding, output_size)
    shape = (batch, weight.shape[1] * groups, *arguments.space(sizes, 1))
    return ConvTranspose(
        x=x,
        weight=weight.pick([0, 1, *[None] * (3 - rank), *range(2, rank + 2)]),
        bias=call.optional("bias", shape[1:2], "one value for each output channel"),
        residual=arguments.image_operand(call, layout, "residual", shape),
        y=arguments.image_result(call, layout, shape),
        windows=arguments.three_windows(windows),
        padding=arguments.space([before for before, _ in pairs], 0),
        groups=groups,
        activation=parse_activation(activation),
    )


_operation = Operation(
    "conv_transpose", ("x", "weight", "bias", "residual", "out"), _state_problem, IMPLEMENTATIONS
)

"""Both convolutions, as one custom op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..ops import arguments, convolution, extents
from ..ops.arguments import ActivationLike, Padding, PerAxis
from . import operands
from .custom import Differentiable, Tensors, register

_NAMES = ("x", "weight", "bias", "residual")


@dataclass
class _Convolution(Differentiable):
    name, differentiable = "convolution", len(_NAMES)
    images = ("x", "residual")
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    transposed: bool
    stride: list[int]
    padding: list[int]
    padding_word: str | None
    output_padding: list[int]
    output_size: list[int] | None
    dilation: list[int]
    groups: int
    activation: str
    parameters: list[float]
    layout: str | None
    precision: str

    def _options(self) -> dict[str, Any]:
        names = [
            "residual",
            "stride",
            "dilation",
            "groups",
            "layout",
            "precision",
            *["output_padding", "output_size"] * self.transposed,
        ]
        return {name: getattr(self, name) for name in names} | {
            "padding": operands.as_padding(self.padding, self.padding_word),
            "activation": (self.activation, *self.parameters),
        }

    def run(self) -> list[Tensor]:
        forward = convolution.conv_transpose if self.transposed else convolution.conv
        return [forward(self.x, self.weight, self.bias, **self._options())]

    def blank_results(self) -> list[Tensor]:
        inputs, shape = operands.spatial_sizes(self.x, self.layout), tuple(self.weight.shape)
        windows = convolution.weight_windows(
            shape, len(inputs), self.transposed, self.groups, self.stride, self.dilation
        )
        padding = operands.as_padding(self.padding, self.padding_word)
        if self.output_size:
            spatial = self.output_size
        elif self.transposed:
            spatial = [
                a.outputs for a in extents.spreading_axes(inputs, windows, padding, self.output_padding, None)
            ]
        else:
            spatial = [a.outputs for a in extents.gathering_axes(inputs, windows, padding)]
        channels = shape[1] * self.groups if self.transposed else shape[0]
        return [operands.blank_result(self.x, self.layout, channels, spatial)]

    def gradients(self, grads: Tensors, kept: Tensors, wanted: Sequence[bool]) -> Tensors:
        backward = convolution.conv_transpose_backward if self.transposed else convolution.conv_backward
        wrt = tuple(name for name, flag in zip(_NAMES, wanted, strict=True) if flag)
        found = backward(grads[0], self.x, self.weight, self.bias, wrt=wrt, **self._options())
        return [getattr(found, name) for name in _NAMES]


_op = register(_Convolution)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    output_size: PerAxis | None = None,
    dilation: PerAxis = 1,
    groups: int = 1,
    residual: Tensor | None = None,
    activation: ActivationLike = None,
    precision: str = "float32",
    layout: str | None = None,
) -> Tensor:
    """`dparrays.conv_transpose` with autograd.

    >>> import torch, dparrays.torch
    >>> x, weight = torch.tensor([[[1.0, 2.0]]]), torch.tensor([[[3.0, 4.0]]], requires_grad=True)
    >>> dparrays.torch.conv_transpose(x, weight, stride=2).sum().backward()
    >>> weight.grad
    tensor([[[3., 3.]]])
    """
    tensors = x, weight, bias, residual
    return _convolve(
        tensors,
        True,
        stride,
        padding,
        output_padding,
        output_size,
        dilation,
        groups,
        activation,
        precision,
        layout,
    )


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    residual: Tensor | None = None,
    activation: ActivationLike = None,
    precision: str = "float32",
    layout: str | None = None,
) -> Tensor:
    """`dparrays.conv` with autograd.

    >>> import torch, dparrays.torch
    >>> x = torch.tensor([[[1.0, 2.0, 3.0]]], requires_grad=True)
    >>> dparrays.torch.conv(x, torch.tensor([[[1.0, 10.0]]])).sum().backward()
    >>> x.grad
    tensor([[[ 1., 11., 10.]]])
    """
    return _convolve(
        (x, weight, bias, residual),
        False,
        stride,
        padding,
        0,
        None,
        dilation,
        groups,
        activation,
        precision,
        layout,
    )


def _convolve(
    tensors: Sequence[Any],
    transposed: bool,
    stride: PerAxis,
    padding: Padding,
    output_padding: PerAxis,
    output_size: PerAxis | None,
    dilation: PerAxis,
    groups: int,
    activation: ActivationLike,
    precision: str,
    layout: str | None,
) -> Tensor:
    x, rank = tensors[0], operands.spatial_rank(tensors[0])
    result: Tensor = _op(
        *[operands.tensor(name, value, x) for name, value in zip(_NAMES, tensors, strict=True)],
        transposed,
        arguments.per_axis("stride", stride, rank, 1),
        *operands.padding(padding, rank),
        arguments.per_axis("output_padding", output_padding, rank, 0),
        operands.sizes(output_size, rank),
        arguments.per_axis("dilation", dilation, rank, 1),
        arguments.integer("groups", groups, 1),
        *operands.activation(activation),
        operands.layout_name(layout),
        arguments.precision(precision),
    )
    return result

"""Average pooling and unpooling as custom ops. Each is the other's backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..layout import Layout
from ..ops import arguments, elementwise, extents, pooling
from ..ops.arguments import ActivationLike, Padding, PerAxis
from ..problems import Window
from . import operands
from .custom import Differentiable, Tensors, register


@dataclass
class _Windowed(Differentiable):
    differentiable, images = 1, ("x",)
    x: Tensor
    window: list[int]
    stride: list[int]
    padding: list[int]
    padding_word: str | None
    count_include_pad: bool
    layout: str | None

    def _options(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in ("window", "stride", "count_include_pad", "layout")}
        return given | {"padding": operands.as_padding(self.padding, self.padding_word)}

    def _blank_x(self) -> Tensor:
        return operands.blank_image(self.x, self.layout, self.x.shape)


@dataclass
class _Pool(_Windowed):
    name = "avg_pool"
    ceil_mode: bool

    def _axes(self) -> list[extents.Axis]:
        windows = [
            Window(size, down_stride=step) for size, step in zip(self.window, self.stride, strict=True)
        ]
        inputs = operands.spatial_sizes(self.x, self.layout)
        return extents.gathering_axes(inputs, windows, self._options()["padding"], self.ceil_mode)

    def run(self) -> list[Tensor]:
        return [pooling.avg_pool(self.x, ceil_mode=self.ceil_mode, **self._options())]

    def blank_results(self) -> list[Tensor]:
        return [operands.blank_result(self.x, self.layout, None, [axis.outputs for axis in self._axes()])]

    def gradients(self, grads: Tensors, kept: Tensors, wanted: Sequence[bool]) -> Tensors:
        options = self._options()
        options["padding"] = [(axis.before, axis.after) for axis in self._axes()]
        size = operands.spatial_sizes(self.x, self.layout)
        return [pooling.avg_unpool(grads[0], output_size=size, out=self._blank_x(), **options)]


@dataclass
class _Unpool(_Windowed):
    name = "avg_unpool"
    output_size: list[int] | None
    divide: bool
    activation: str
    parameters: list[float]

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"output_size": self.output_size, "divide": self.divide}

    def _axes(self) -> list[extents.Axis]:
        inputs = operands.spatial_sizes(self.x, self.layout)
        windows = list(map(Window, self.window, self.stride))
        return extents.spreading_axes(inputs, windows, self._options()["padding"], 0, self.output_size)

    def run(self) -> list[Tensor]:
        return [pooling.avg_unpool(self.x, activation=(self.activation, *self.parameters), **self._options())]

    def blank_results(self) -> list[Tensor]:
        spatial = self.output_size or [axis.outputs for axis in self._axes()]
        return [operands.blank_result(self.x, self.layout, None, spatial)]

    def gradients(self, grads: Tensors, kept: Tensors, wanted: Sequence[bool]) -> Tensors:
        found = pooling.gather_shares(
            grads[0], self._blank_x(), self._axes(), self.count_include_pad, self.divide, self.layout
        )
        if self.activation == "identity":
            return [found]
        shares = self.x / self._divisors() if self.divide else self.x
        return [elementwise.times_slope(found, shares, (self.activation, *self.parameters))]

    def _divisors(self) -> Tensor:
        """The cells that count in each window, broadcast like x."""
        x, cells = self.x, self.x.new_ones((), dtype=operands.real_type(self.x))
        for place, axis in zip(Layout.parse(self.layout, x.ndim).axes[2:], self._axes(), strict=True):
            starts = torch.arange(x.shape[place], device=x.device) * axis.window.up_stride
            low, high = pooling.counted_cells(axis, axis.outputs, self.count_include_pad)
            cover = (starts + axis.window.size).clamp(max=high) - starts.clamp(min=low)
            cells = cells * cover.reshape(-1, *[1] * (x.ndim - 1 - place))
        return cells


_pool, _unpool = register(_Pool), register(_Unpool)


def _shared_arguments(
    x: Tensor,
    window: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    count_include_pad: bool,
    layout: str | None,
) -> tuple[Any, ...]:
    rank = operands.spatial_rank(x)
    widths = arguments.per_axis("window", window, rank, 1)
    strides = widths if stride is None else arguments.per_axis("stride", stride, rank, 1)
    return (
        x,
        widths,
        strides,
        *operands.padding(padding, rank),
        arguments.flag("count_include_pad", count_include_pad),
        operands.layout_name(layout),
    )


def avg_pool(
    x: Tensor,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: str | None = None,
) -> Tensor:
    """`dparrays.avg_pool` with autograd.

    >>> import torch, dparrays.torch
    >>> x = torch.tensor([[[1.0, 3.0, 8.0]]], requires_grad=True)
    >>> dparrays.torch.avg_pool(x, 2, ceil_mode=True).sum().backward()
    >>> x.grad
    tensor([[[0.5000, 0.5000, 1.0000]]])
    """
    shared = _shared_arguments(x, window, stride, padding, count_include_pad, layout)
    result: Tensor = _pool(*shared, arguments.flag("ceil_mode", ceil_mode))
    return result


def avg_unpool(
    x: Tensor,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    output_size: PerAxis | None = None,
    count_include_pad: bool = True,
    divide: bool = True,
    activation: ActivationLike = None,
    layout: str | None = None,
) -> Tensor:
    """`dparrays.avg_unpool` with autograd.

    >>> import torch, dparrays.torch
    >>> x = torch.tensor([[[2.0, 6.0]]], requires_grad=True)
    >>> dparrays.torch.avg_unpool(x, 2, divide=False).sum().backward()
    >>> x.grad
    tensor([[[2., 2.]]])
    """
    shared = _shared_arguments(x, window, stride, padding, count_include_pad, layout)
    size = operands.sizes(output_size, x.ndim - 2)
    result: Tensor = _unpool(
        *shared, size, arguments.flag("divide", divide), *operands.activation(activation)
    )
    return result

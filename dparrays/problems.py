"""Plain data: what each operation is asked to do, once its arguments have been checked.

Images are (n, c, d, h, w) and sequences (batch, step, direction, feature), with any strides.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from .activations import IDENTITY, Activation
from .layout import Space, Tensor


class Window(NamedTuple):
    """Along one axis, input j reaches outputs j * stride - padding + k * dilation, for k < size."""

    size: int = 1
    stride: int = 1
    dilation: int = 1


Windows = tuple[Window, Window, Window]


@dataclass(frozen=True)
class Elementwise:
    x: Tensor
    residual: Tensor | None
    y: Tensor
    activation: Activation


@dataclass(frozen=True)
class ConvTranspose:
    x: Tensor
    weight: Tensor  # (input channel, output channel of its group, d, h, w)
    bias: Tensor | None
    residual: Tensor | None
    y: Tensor
    windows: Windows
    padding: Space  # leading; the size of y settles the far end
    groups: int
    activation: Activation

    @property
    def group_inputs(self) -> int:
        return self.x.shape[1] // self.groups

    @property
    def group_outputs(self) -> int:
        return self.weight.shape[1]


@dataclass(frozen=True)
class Unpool:
    x: Tensor
    y: Tensor
    windows: Windows
    padding: Space
    # The output positions that count towards a divisor; None to replicate without dividing.
    counted: tuple[Space, Space] | None
    activation: Activation


class GivenStats(NamedTuple):
    mean: Tensor
    remainder: Tensor | None
    var: Tensor


@dataclass(frozen=True)
class GroupNorm:
    """Statistics alone if `y` is None."""

    x: Tensor
    groups: int
    moments: Tensor  # (3, n, groups): the mean, what rounding left of it, and the variance
    count: Tensor  # (n, groups)
    y: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    given: GivenStats | None = None
    eps: float = 0.0
    activation: Activation = IDENTITY


@dataclass(frozen=True)
class GroupNormBackward:
    forward: GroupNorm
    grad: Tensor
    x_grad: Tensor
    weight_grad: Tensor | None
    bias_grad: Tensor | None
    residual_grad: Tensor | None
    constant_stats: bool


@dataclass(frozen=True)
class Projection:
    x: Tensor
    weight: Tensor  # (direction, 4 * hidden, input)
    bias: Tensor | None
    lengths: Tensor
    y: Tensor
    zero_fill: bool = True  # false if the steps past a length will not be read


class Cell(NamedTuple):
    """The LSTM's arithmetic from gates to state."""

    gates: tuple[int, ...]  # which block of the weights holds i, f, g and o
    peephole: bool
    clip: float | None
    input_forget: bool


@dataclass(frozen=True)
class Lstm:
    x: Tensor
    weight_ih: Tensor | None  # None if x is already projected
    weight_hh: Tensor
    bias: Tensor | None
    peephole: Tensor | None
    lengths: Tensor
    first_h: Tensor | None  # (direction, batch, hidden), like the other states
    first_c: Tensor | None
    y: Tensor
    last_h: Tensor
    last_c: Tensor
    reverse: tuple[bool, ...]
    cell: Cell

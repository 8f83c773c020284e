"""Plain data: what each operation is asked to do, once its arguments have been checked.

Images are (n, c, d, h, w) and sequences (batch, step, direction, feature), with any strides.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from .layout import Space, Tensor
from .scalars.activations import IDENTITY, Activation

# Which algorithms may form a sum of products: any within the tolerance, plain sums only, or also those
# that round float32 operands to TF32, or to whichever 16 bits the device multiplies fastest.
PRECISIONS = ("float32", "direct", "tf32", "half")
BORDERS = ("zeros", "reflect", "symmetric", "edge", "wrap")  # what lies outside an image, as in numpy.pad
INT8_BLOCK = 64  # adjacent elements of an int8 weight that share a scale. Stored weights rely on it.
Forward = TypeVar("Forward")
AS_X = "as x"  # for graphs: a precision that lets a float32 weight be rounded to the 16-bit type of x


class Window(NamedTuple):
    """Tap k joins input j to output q if j * up_stride + k * dilation == q * down_stride + padding.

    The caller's stride is `up_stride` in transposed convolution and unpooling. It is `down_stride` in
    convolution and pooling, whose taps count in reverse. Pickled streams hold the fields in this order.
    """

    size: int = 1
    up_stride: int = 1
    dilation: int = 1
    down_stride: int = 1

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def phase_size(self) -> int:
        """The most taps that reach one output."""
        return -(-self.size * math.gcd(self.up_stride, self.dilation) // self.up_stride)

    def adjoint(self) -> Window:
        return self._replace(up_stride=self.down_stride, down_stride=self.up_stride)


Windows = tuple[Window, Window, Window]


@dataclass(frozen=True)
class Elementwise:
    x: Tensor
    residual: Tensor | None
    y: Tensor
    activation: Activation
    slope: bool = False  # if set, y is `residual` times the activation's slope at x


@dataclass(frozen=True)
class Backward(Generic[Forward]):
    """The gradients that are not wanted are None."""

    forward: Forward  # its y is the gradient of the result
    x_grad: Tensor | None
    weight_grad: Tensor | None = None
    bias_grad: Tensor | None = None
    residual_grad: Tensor | None = None


def adjoint_weight(weight: Tensor) -> Tensor:
    return weight.pick([0, 2, 1, 3, 4, 5]).flipped((3, 4, 5))


@dataclass(frozen=True)
class Convolution:
    """Transposed or not: see `Window`."""

    x: Tensor
    weight: Tensor  # (group, input channel, output channel, d, h, w)
    y: Tensor
    windows: Windows
    padding: Space  # the size of y settles the far end
    bias: Tensor | None = None
    residual: Tensor | None = None
    activation: Activation = IDENTITY
    precision: str = "float32"  # one of PRECISIONS
    border: str = "zeros"  # one of BORDERS; only zeros if there is an up_stride

    @property
    def groups(self) -> int:
        return self.weight.shape[0]

    @property
    def group_inputs(self) -> int:
        return self.weight.shape[1]

    @property
    def group_outputs(self) -> int:
        return self.weight.shape[2]

    def adjoint(self) -> Convolution:
        """From y back to x, along the same taps."""
        d, h, w = (window.adjoint() for window in self.windows)
        padding = Space(*(window.reach - 1 - p for window, p in zip(self.windows, self.padding, strict=True)))
        weight = adjoint_weight(self.weight)
        return Convolution(self.y, weight, self.x, (d, h, w), padding, precision=self.precision)


@dataclass(frozen=True, kw_only=True)
class ConvolutionBackward(Backward[Convolution]):
    transposed: bool


@dataclass(frozen=True)
class WeightGradient:
    """The gradient of a weight, written to `conv.weight`, where `conv.y` is that of the result."""

    conv: Convolution  # without an up_stride


@dataclass(frozen=True)
class Linear:
    """`y = activation(x @ weight.T + bias + residual)`. Any of the matrices may be a transposed view."""

    x: Tensor  # (batch, row, input)
    weight: (
        Tensor  # (batch, output, input). If it equals x, the product is symmetric, and has no other terms.
    )
    y: Tensor  # (batch, row, output)
    bias: Tensor | None = None  # like the next two, only in a batch of one
    residual: Tensor | None = None
    activation: Activation = IDENTITY
    precision: str = "float32"
    is_frozen: bool = False  # the weight
    paired: bool = (
        False  # if set, the weight and the bias have two rows for each output: the second makes its residual
    )
    # Of an int8 weight, as (batch, output, block of inputs). The last block may be short.
    # A weight that is used transposed has them as (batch, block of outputs, input).
    scales: Tensor | None = None
    weight_type: str = ""  # the floats that such a weight stands for


def has_blocks_of_inputs(weight: Tensor, scales: Tensor) -> bool:
    """Rather than of outputs, as an int8 weight has that is used transposed."""
    return scales.shape[-2:] == (weight.shape[-2], -(-weight.shape[-1] // INT8_BLOCK))


@dataclass(frozen=True)
class Contractions:
    """For each (a, b, y), whose axes are the same or of size 1: y sums `a * b` over those that it lacks."""

    products: list[tuple[Tensor, Tensor, Tensor]]
    precision: str


LinearBackward = Backward[Linear]


@dataclass(frozen=True)
class MaxPooling:
    """The first of a tie wins, and the last NaN wins over all else, as in PyTorch."""

    x: Tensor
    y: Tensor
    indices: Tensor | None  # places in x's flattened (d, h, w), with the shape of y: int64, or a byte of each
    windows: Windows  # like `padding`, as in a `Pooling` that gathers, but they may be dilated
    padding: Space


@dataclass(frozen=True)
class MaxUnpooling:
    """The last of a repeated index wins."""

    x: Tensor
    indices: Tensor  # places in y's flattened (d, h, w), with the shape of x
    y: Tensor
    overlaps: bool  # whether the pooling's windows did: only a hint
    backward: bool = False  # if set, y is the gradient of the result, and x receives its own


@dataclass(frozen=True)
class Resize:
    x: Tensor
    y: Tensor
    mode: str
    align_corners: bool
    scales: tuple[float | None, ...]  # as given, for each of the caller's spatial axes
    backward: bool = False  # if set, y is the gradient of the result, and x receives its own


@dataclass(frozen=True)
class Pooling:
    x: Tensor
    y: Tensor
    windows: Windows
    padding: Space
    gathers: bool  # pooling, not unpooling
    # Where the cells that count towards a divisor start and stop, from the first window's start.
    counted: tuple[Space, Space] | None  # None to replicate without dividing
    activation: Activation


@dataclass(frozen=True)
class UnpoolingBackward:
    gathering: Pooling  # from the result's gradient to that of x
    x: Tensor
    activation: Activation  # of each share of x


class GivenStats(NamedTuple):
    mean: Tensor
    remainder: Tensor | None  # what rounding took from the mean
    var: Tensor
    deviation: Tensor | None  # the root of a variance that its type cannot hold


@dataclass(frozen=True)
class StatsMerge:
    tiles: tuple[GivenStats, GivenStats]
    counts: tuple[Tensor, Tensor]
    moments: Tensor
    count: Tensor


@dataclass(frozen=True)
class GroupNorm:
    """Statistics alone if `y` is None."""

    x: Tensor
    groups: int
    moments: Tensor  # (the four fields of `GivenStats`, n, groups)
    count: Tensor  # (n, groups)
    lengths: Tensor | None = None  # along the first of the caller's spatial axes
    steps: int = 1  # that axis's size
    out_scale: float = 1.0
    y: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    given: GivenStats | None = None
    eps: float = 1.0
    activation: Activation = IDENTITY
    across_batch: bool = False  # batch norm: a group is one channel of all samples, and statistics have n = 1


@dataclass(frozen=True, kw_only=True)
class GroupNormBackward(Backward[GroupNorm]):
    grad: Tensor  # the forward problem has no y
    constant_stats: bool


@dataclass(frozen=True)
class RowNorm:
    """Layer norm, or RMS norm if it is not `centred`. Tensors have the caller's axes, however many."""

    x: Tensor
    y: Tensor
    axes: range  # those of a row
    weight: Tensor | None  # with a row's shape, like the bias
    bias: Tensor | None
    residual: Tensor | None
    eps: float
    activation: Activation
    centred: bool
    kept: tuple[
        Tensor, ...
    ] = ()  # each row's standardizer, which the forward pass leaves for the backward one


@dataclass(frozen=True)
class Softmax:
    """Tensors have the caller's axes, however many."""

    x: Tensor
    y: Tensor
    axis: int
    log: bool


@dataclass(frozen=True, kw_only=True)
class SoftmaxBackward(Backward[Softmax]):
    from_result: bool  # if set, the forward problem's x is its result


@dataclass(frozen=True)
class Attention:
    q: Tensor  # (batch, head, query, size), like y
    k: Tensor  # (batch, shared head, key, size), like v
    v: Tensor
    y: Tensor
    mask: Tensor | None  # (batch, head, query, key), or 1 along any of them. It may repeat along the batch.
    lengths: Tensor | None
    causal: bool
    window: int | None
    given_scale: float | None
    precision: str
    empty: float = 0.0  # the result of a query that sees no key
    hidden: float = -math.inf  # the score of a key that a boolean mask hides
    skips: bool = True  # whether keys and values that the mask hides may be left unread
    stats: Tensor | None = None  # (batch, head, query, 2): each row's top score and total, if they are kept
    seed: Tensor | None = None  # of dropout
    dropout: float = 0.0

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(max(self.q.shape[3], 1)) if self.given_scale is None else self.given_scale

    @property
    def sharing(self) -> int:
        """The heads of q for each one of k."""
        return self.q.shape[1] // max(self.k.shape[1], 1)

    @property
    def reach(self) -> tuple[int, int]:
        """How many keys a query may see before its own place, and after it."""
        farthest = max(self.q.shape[2], self.k.shape[2])
        behind = min(self.window - 1, farthest) if self.window else farthest
        return behind, 0 if self.causal else behind

    @property
    def collapsed_mask(self) -> Tensor | None:
        """With size 1 and stride 0 wherever it is broadcast."""
        if not self.mask:
            return None
        axes = enumerate(zip(self.mask.shape, self.mask.strides, strict=True))
        return self.mask.pick([axis if size > 1 and stride else None for axis, (size, stride) in axes])


@dataclass(frozen=True)
class AttentionBackward:
    forward: Attention  # unless it has stats, it has not run, and its y is the grad
    grad: Tensor
    q_grad: Tensor | None
    k_grad: Tensor | None
    v_grad: Tensor | None
    mask_grad: Tensor | None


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
    clips: bool
    input_forget: bool
    records: bool = False  # whether it keeps what the backward pass needs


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
    clip: float  # the limit of the gates, if the cell clips them
    record: Tensor | None = None  # (batch, step, direction, the four gates and the old h and c, hidden)


@dataclass(frozen=True)
class LstmBackward:
    forward: Lstm
    recorded: bool  # whether the record is filled already
    grad: Tensor | None
    last_grads: tuple[Tensor | None, ...]  # of h and c, like the next
    first_grads: tuple[Tensor | None, ...]
    x_grad: Tensor | None  # with one direction if they share x
    weight_ih_grad: Tensor | None
    weight_hh_grad: Tensor | None
    bias_grad: Tensor | None
    peephole_grad: Tensor | None

"""What a GPU's matrix product is asked to do, and the operands that its kernels can read."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from .....dtypes import HALF_TYPES, itemsize
from .....language._hardware import CHUNK_BYTES
from .....layout import Space, Tensor, memory_order
from .....planning.plan import TABLES, Plan, ceil_div, round_up
from .....problems import AS_X, Convolution, Window, Windows
from .....scalars.activations import IDENTITY, Activation
from ...copy import packed, packed_result, plan_copy
from ...epilogue import Epilogue, Output, output
from ...windows import phase_taps

POINTWISE = (Window(), Window(), Window())
NO_PADDING = Space(0, 0, 0)
_MERGED_DEPTH = 32


class Tap(NamedTuple):
    cell: Space  # of the window
    shift: Space  # from a position times the down stride to its input


class Phase(NamedTuple):
    """Outputs that are an up stride apart, and so have the same taps. Position p is output p * up + first."""

    first: Space
    taps: tuple[Tap, ...]


@dataclass(frozen=True)
class Product:
    """y[g, row, column] = epilogue(bias + sum of x[g, row + shift, k] * weight[g, tap, column, k])

    A row is a place in an (n, d, h, w) grid, and x is zero outside its own. The sum is over k and the
    windows' taps. By default there is one tap without a shift, which is a plain product for each group.
    """

    x: Tensor  # (group, n, d, h, w, k)
    weight: Tensor  # (group, the window's d, h and w, column, k)
    y: Tensor  # (group, n, d, h, w, column)
    bias: Tensor | None = None  # (group * column,)
    residual: Tensor | None = None
    activation: Activation = IDENTITY
    windows: Windows = POINTWISE
    padding: Space = NO_PADDING
    precision: str = "float32"
    lengths: Tensor | None = None  # of each n along w, in a plain product: rows beyond are absent
    zero_fill: bool = True  # whether absent rows of y must become zeros
    paired: bool = False  # for Hopper: columns 2 j and 2 j + 1 are the value and the residual of y's column j
    scales: Tensor | None = None  # for Hopper: (group, column, block of k), of an int8 weight in whole chunks

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.activation.function, self.residual is not None)

    @property
    def output(self) -> Output:
        return output(self.y, self.residual, self.activation.parameters)

    @property
    def up_stride(self) -> Space:
        return Space(*(window.up_stride for window in self.windows))

    @property
    def down_stride(self) -> Space:
        return Space(*(window.down_stride for window in self.windows))

    @property
    def positions(self) -> Space:
        """Of the first phase, which has the most."""
        return Space(*map(ceil_div, self.y.shape[2:5], self.up_stride))

    def as_convolution(self) -> Convolution:
        """Without its activation. It is right if the groups' channels follow one another."""

        def image(t: Tensor) -> Tensor:
            (groups, n, *space, channels), (group, sample, *steps, channel) = t.shape, t.strides
            return t.view(
                (n, groups * channels, *space), (sample, channel if channels > 1 else group, *steps)
            )

        x, y, residual = image(self.x), image(self.y), self.residual and image(self.residual)
        weight = self.weight.pick([0, 5, 4, 1, 2, 3])
        return Convolution(x, weight, y, self.windows, self.padding, self.bias, residual)

    def phases(self) -> list[Phase]:
        """The one along w changes fastest."""
        return _phases(self.windows, self.padding)


@functools.lru_cache(64)
def _phases(windows: Windows, padding: Space) -> list[Phase]:
    phases = []
    for axes in itertools.product(*map(enumerate, map(phase_taps, windows, padding))):
        first, taps = zip(*axes, strict=True)
        pairs = (zip(*tap, strict=True) for tap in itertools.product(*taps))
        phases.append(Phase(Space(*first), tuple(Tap(Space(*c), Space(*s)) for c, s in pairs)))
    return phases


def over_steps(x: Tensor, weight: Tensor, y: Tensor, lengths: Tensor) -> Product:
    """From sequences of (n, step, group, feature), and a weight of (group, column, k)."""
    x, y = (sequences.pick([2, 0, None, None, 1, 3]) for sequences in (x, y))
    ragged = lengths.buffer != TABLES  # see `Plan.full_lengths`
    return Product(x, weight.pick([0, None, None, None, 1, 2]), y, lengths=lengths if ragged else None)


@contextmanager
def with_alike_strides(plan: Plan, product: Product) -> Iterator[Product]:
    """For the launches inside the block, the residual has the strides of y. Either may be a copy."""
    y, residual, order = product.y, product.residual, memory_order(product.y)
    if not residual or all(
        n == 1 or a == b for n, a, b in zip(y.shape, y.strides, residual.strides, strict=True)
    ):
        yield product
        return
    residual = packed(plan, residual, order)
    with packed_result(plan, y, order) as dense:
        yield replace(product, y=dense, residual=residual)


def merged_groups(product: Product) -> tuple[Product, int]:
    """Small groups side by side as one, and how many. The weight, unchanged, is the diagonal of theirs."""
    x, y, groups = product.x, product.y, product.x.shape[0]
    adjacent = all(t.strides[0] == t.shape[5] * t.strides[5] for t in (x, y, product.residual or y))
    most = min(_MERGED_DEPTH // x.shape[5], 2 * _MERGED_DEPTH // y.shape[5]) if adjacent else 1
    count = next((n for n in range(most, 1, -1) if groups % n == 0), 1)

    def merged(t: Tensor) -> Tensor:
        return t.view(
            (groups // count, *t.shape[1:5], t.shape[5] * count), (t.strides[0] * count, *t.strides[1:])
        )

    return replace(
        product, x=merged(x), y=merged(y), residual=product.residual and merged(product.residual)
    ), count


def operand_type(plan: Plan, product: Product, other: Tensor) -> str:
    """In which x and the other operand are multiplied."""
    types = {product.x.dtype, other.dtype} - {"int8"} - ({"float32"} if product.precision == AS_X else set())
    return types.pop() if len(types) == 1 and types <= set(HALF_TYPES) else plan.real


def in_chunks(plan: Plan, tensor: Tensor, dtype: str, whole: bool = True) -> Tensor:
    """The tensor, or a copy, with a last axis of aligned chunks. Zeros may make the last one `whole`."""
    chunk, (*outer, depth) = CHUNK_BYTES // itemsize(dtype), tensor.shape
    aligned = tensor.cut(len(outer), 0, depth if whole else 0).has_vectors(-1, chunk)
    if tensor.dtype == dtype and aligned and min(tensor.strides) >= 0:
        return tensor
    distinct = [size if stride else 1 for size, stride in zip(outer, tensor.strides, strict=False)]
    shape = (*distinct, round_up(depth, chunk))
    with plan.packing(tensor, math.prod(shape), dtype) as memory:
        copy, spare = memory.reshaped(shape), (*distinct, shape[-1] - depth)
        plan_copy(plan, replace(tensor, shape=(*distinct, depth)), replace(copy, shape=(*distinct, depth)))
        if whole and spare[-1]:
            plan_copy(plan, plan.filled(spare), copy.view(spare, copy.strides, depth))
    strides = [stride if size > 1 else 0 for size, stride in zip(distinct, copy.strides, strict=False)]
    return copy.view((*outer, shape[-1] if whole else depth), (*strides, 1))


def with_margins(x: Tensor, windows: Windows, padding: Space, positions: Space) -> Tensor:
    """A view as large as all that taps point to, so that a launch's indices are wide enough for that."""
    axes = zip(x.shape[2:5], windows, padding, positions, strict=True)
    sizes = [max(size, p * w.down_stride + (w.reach + abs(pad)) // w.up_stride) for size, w, pad, p in axes]
    return x.view((*x.shape[:2], *sizes, x.shape[5]), x.strides)

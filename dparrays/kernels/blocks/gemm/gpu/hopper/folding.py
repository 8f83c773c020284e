"""A transposed convolution's phases as more columns, as in a sub-pixel convolution.

If the window is a whole number of strides, all phases read the same inputs, provided that positions count
from `padding % stride` cells before the first output. Together they fill a tile when channels are few, and
have adjacent results when channels are first. Some phases of the first and last position lie outside y.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from ...... import language as lang
from ......layout import Space, Tensor
from ......planning.plan import ceil_div
from ......problems import Window
from ..product import Product

_MOST_PHASES = 30  # each has a bit of an index
_ENOUGH_COLUMNS = 128


class Column(NamedTuple):
    target: int  # in y, from the row's start
    channel: int
    phase: int  # its bit


class Folding(NamedTuple):
    product: Product  # without the folded strides. Its columns lie where the next two say, not by a stride.
    columns: list[Column]
    weights: list[int]  # where each column's start
    run: int  # of phases along w, that lie inside y or outside together
    first_phases: Space  # the bits of those that the first position along each axis has
    last_phases: Space


def _strides_to_fold(product: Product) -> Space:
    """From w outwards, while the position that the lead adds costs less than narrow tiles would."""
    strides, columns = [1, 1, 1], product.y.shape[5]
    for axis in (2, 1, 0):
        window, positions = product.windows[axis], product.positions[axis]
        whole = window.dilation == window.down_stride == 1 and window.size % window.up_stride == 0
        wanted = columns < _ENOUGH_COLUMNS or product.y.strides[2 + axis] == 1
        cheap = product.padding[axis] % window.up_stride == 0 or 4 * positions >= min(columns, 64)
        if whole and wanted and cheap and math.prod(strides) * window.up_stride <= _MOST_PHASES:
            strides[axis], columns = window.up_stride, columns * window.up_stride
    return Space(*strides)


def folded(product: Product) -> Folding | None:
    y, weight, stride = product.y, product.weight, _strides_to_fold(product)
    if math.prod(stride) == 1:
        return None
    lead = Space(*(padding % s for padding, s in zip(product.padding, stride, strict=True)))
    positions = [ceil_div(size + more, s) for size, more, s in zip(y.shape[2:5], lead, stride, strict=True)]
    phases = list(enumerate(itertools.product(*map(range, stride))))
    pairs = [(phase, channel) for phase in phases for channel in range(y.shape[5])]
    if y.strides[5] != 1:
        pairs.sort(key=lambda pair: pair[1])

    def phases_at(axis: int, position: int) -> int:
        first = position * stride[axis] - lead[axis]
        return sum(1 << bit for bit, cell in phases if 0 <= first + cell[axis] < y.shape[2 + axis])

    def is_used(bit: int) -> bool:
        """An axis of one position may be no axis of the kernel's."""
        return all(phases_at(axis, 0) >> bit & 1 for axis in range(3) if positions[axis] == 1)

    def coarse(tensor: Tensor, first: int, sizes: list[int], columns: int) -> Tensor:
        shape, strides = list(tensor.shape), list(tensor.strides)
        shape[first : first + 4] = *sizes, columns
        strides[first : first + 3] = map(int.__mul__, strides[first:], stride)
        return tensor.view(shape, strides)

    d, h, w = (Window(w.size // s) if s > 1 else w for w, s in zip(product.windows, stride, strict=True))
    start, bits = lang.offset(lead, y.strides[2:5]), [is_used(bit) << bit for bit, _ in phases]
    return Folding(
        product=replace(
            product,
            weight=coarse(weight, 1, [d.size, h.size, w.size], y.shape[5]),
            y=coarse(y, 2, positions, len(pairs)),
            residual=product.residual and coarse(product.residual, 2, positions, len(pairs)),
            windows=(d, h, w),
            padding=Space(*map(int.__floordiv__, product.padding, stride)),
        ),
        columns=[
            Column(lang.offset((*cell, c), y.strides[2:]) - start, c, bits[bit]) for (bit, cell), c in pairs
        ],
        weights=[lang.offset((*cell, c), weight.strides[1:5]) for (_, cell), c in pairs],
        run=math.gcd(stride.w, lead.w, y.shape[4]),
        first_phases=Space(*(phases_at(axis, 0) for axis in range(3))),
        last_phases=Space(*(phases_at(axis, positions[axis] - 1) for axis in range(3))),
    )

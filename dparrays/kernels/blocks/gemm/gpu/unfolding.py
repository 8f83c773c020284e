"""For a few channels, such as an image's three: x unfolded along w, so that k runs through taps and channels.

That fills the chunks that kernels copy. It writes one chunk for each item, and reads x from the cache.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from .....dtypes import itemsize
from .....lang import (
    Divisor,
    Kernel,
    NdItem,
    Pointer,
    Vec,
    clamp,
    div_mod,
    divisor,
    inside,
    join,
    kernel,
    offset,
    store,
    unravel,
    unrolled,
    where,
)
from .....lang._hardware import CHUNK_BYTES
from .....layout import Shape
from .....plan import Plan, ceil_div, round_up
from .....problems import Window
from .product import Product, with_margins


class _Sizes(NamedTuple):
    chunks: int
    grid: tuple[Divisor, ...]  # the result's shape, with its last axis in chunks
    channels: Divisor
    taps: int
    width: int  # of x
    first_shift: int
    down_stride: int
    dilation: int
    x_strides: Shape


@functools.cache
def _kernel(lanes: int) -> Kernel:
    @unrolled
    def unfold_chunk(index: int, x: Pointer, s: _Sizes) -> Vec:
        *line, position, chunk = unravel(index, s.grid)
        values = []
        for lane in range(lanes):
            tap, channel = div_mod(chunk * lanes + lane, s.channels)
            w = position * s.down_stride + s.first_shift + tap * s.dilation
            value = x[offset((*line, clamp(w, 0, s.width - 1), channel), s.x_strides)]
            values.append(where((tap < s.taps) & inside(w, s.width), value, 0.0))
        return join(values)

    @kernel
    def unfold(item: NdItem, x: Pointer, unfolded: Pointer, s: _Sizes) -> None:
        index = item.get_global_id(0)
        if index < s.chunks:
            store(unfolded + index * lanes, unfold_chunk(index, x, s))

    return unfold


def gains_by_unfolding(product: Product, dtype: str) -> bool:
    """If a position's channels do not fill a chunk, and the copy is about the size of the operands."""
    x, window = product.x, product.windows[2]
    size = math.prod(x.shape[:4]) * product.y.shape[4] * window.size * x.shape[5]
    narrow = x.shape[5] * itemsize(dtype) < CHUNK_BYTES
    return narrow and window.size > 1 and window.up_stride == 1 and size <= 4 * (x.size + product.y.size)


def unfolded(plan: Plan, product: Product, dtype: str) -> Product:
    """The weight stays as it is: k counts its channels, for one tap along w after another from the last."""
    x, window, lanes = product.x, product.windows[2], CHUNK_BYTES // itemsize(dtype)
    shape = *x.shape[:4], product.y.shape[4], round_up(window.size * x.shape[5], lanes)
    copy, grid = plan.scratch(shape, dtype), (*shape[:5], shape[5] // lanes)
    sizes = _Sizes(
        chunks=math.prod(grid),
        grid=tuple(map(divisor, grid)),
        channels=divisor(x.shape[5]),
        taps=window.size,
        width=x.shape[4],
        first_shift=product.padding.w + 1 - window.reach,
        down_stride=window.down_stride,
        dilation=window.dilation,
        x_strides=x.strides,
    )
    source = with_margins(x, product.windows, product.padding, product.positions)
    plan.launch_groups(_kernel(lanes), ceil_div(sizes.chunks, plan.group_size), source, copy, sizes=sizes)
    return replace(
        product, x=copy, windows=(*product.windows[:2], Window()), padding=product.padding._replace(w=0)
    )

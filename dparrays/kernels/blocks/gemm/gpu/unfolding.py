"""For a few channels, such as an image's three: x unfolded along w, so that k runs through taps and channels.

That fills the chunks that kernels copy. If a spare channel or so lets each window start on a chunk, the
windows are overlapping views of padded rows. Otherwise each is written out. An item writes one chunk.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from ..... import language as lang
from .....dtypes import itemsize
from .....language import Divisor, Kernel, NdItem, Pointer, Vec
from .....language._hardware import CHUNK_BYTES
from .....layout import Shape
from .....planning.plan import Plan, ceil_div, round_up
from .....problems import Window
from .product import Product, with_margins


class _Sizes(NamedTuple):
    chunks: int
    grid: tuple[Divisor, ...]  # the result's shape, with its last axis in chunks
    channels: int
    pitch: Divisor  # from tap to tap
    taps: int
    width: int  # of x
    first_shift: int
    down_stride: int
    dilation: int
    x_strides: Shape


@functools.cache
def _kernel(lanes: int) -> Kernel:
    @lang.unrolled
    def unfold_chunk(index: int, x: Pointer, s: _Sizes) -> Vec:
        *line, position, chunk = lang.unravel(index, s.grid)
        values = []
        for lane in range(lanes):
            tap, channel = lang.div_mod(chunk * lanes + lane, s.pitch)
            w = position * s.down_stride + s.first_shift + tap * s.dilation
            value = x[
                lang.offset(
                    (*line, lang.clamp(w, 0, s.width - 1), lang.minimum(channel, s.channels - 1)), s.x_strides
                )
            ]
            values.append(
                lang.where((tap < s.taps) & (channel < s.channels) & lang.inside(w, s.width), value, 0.0)
            )
        return lang.join(values)

    @lang.kernel
    def unfold(item: NdItem, x: Pointer, unfolded: Pointer, s: _Sizes) -> None:
        index = item.get_global_id(0)
        if index < s.chunks:
            lang.store(unfolded + index * lanes, unfold_chunk(index, x, s))

    return unfold


def _overlapping_pitch(product: Product, lanes: int) -> int | None:
    channels, window = product.x.shape[5], product.windows[2]
    pitch = round_up(channels, lanes // math.gcd(lanes, window.down_stride))
    return (
        pitch if window.dilation == 1 and pitch < 2 * channels and window.down_stride <= window.size else None
    )


def gains_by_unfolding(product: Product, dtype: str) -> bool:
    """If a position's channels fill less than two chunks, and the copy is about the size of the operands."""
    x, window, lanes = product.x, product.windows[2], CHUNK_BYTES // itemsize(dtype)
    each = window.down_stride if _overlapping_pitch(product, lanes) else window.size
    size = math.prod(x.shape[:4]) * (product.y.shape[4] * each + window.size) * x.shape[5]
    narrow = x.shape[5] < 2 * lanes
    return narrow and window.size > 1 and window.up_stride == 1 and size <= 4 * (x.size + product.y.size)


def unfolded(plan: Plan, product: Product, dtype: str, whole: bool) -> tuple[Product, int]:
    """And the pitch of k, which counts the weight's channels for one tap along w after another from the last.

    If `whole`, k runs on to the end of a chunk, through values that may be anything.
    """
    x, window, lanes = product.x, product.windows[2], CHUNK_BYTES // itemsize(dtype)
    overlapping, positions = _overlapping_pitch(product, lanes), product.y.shape[4]
    pitch = overlapping or x.shape[5]
    windows, taps = (
        (1, (positions - 1) * window.down_stride + window.size) if overlapping else (positions, window.size)
    )
    copy = plan.scratch((*x.shape[:4], windows, round_up(taps * pitch, lanes)), dtype)
    grid = *copy.shape[:5], copy.shape[5] // lanes
    sizes = _Sizes(
        chunks=math.prod(grid),
        grid=tuple(map(lang.divisor, grid)),
        channels=x.shape[5],
        pitch=lang.divisor(pitch),
        taps=taps,
        width=x.shape[4],
        first_shift=product.padding.w + 1 - window.reach,
        down_stride=window.down_stride,
        dilation=window.dilation,
        x_strides=x.strides,
    )
    source = with_margins(x, product.windows, product.padding, product.positions)
    plan.launch_groups(_kernel(lanes), ceil_div(sizes.chunks, plan.group_size), source, copy, sizes=sizes)
    shape = *x.shape[:4], positions, round_up(window.size * pitch, lanes if whole else 1)
    x = copy.view(
        shape, (*copy.strides[:4], window.down_stride * pitch if overlapping else copy.strides[4], 1)
    )
    return replace(
        product, x=x, windows=(*product.windows[:2], Window()), padding=product.padding._replace(w=0)
    ), pitch

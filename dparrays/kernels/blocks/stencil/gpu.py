"""Stencils on a GPU. An item computes a tile: a short column of results, for one channel or a vector of them.

Neighbouring items write neighbouring results in either memory order, at any width and alignment. They read
overlapping inputs, which the first-level cache serves.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from .... import language as lang
from ....language import Divisor, Kernel, NdItem
from ....layout import CHANNELS_LAST, Shape, Space
from ....planning.plan import Plan, ceil_div
from ....problems import Windows
from ..copy import image_order
from ..loops import Values
from ..work import vector_lanes
from . import Arithmetic, Place, Stencil, unchanged
from .tiles import Operands, Reader, Source, Span, Tile, operands_of, plain_function, tile_function

_LONGEST_STRIDE, _LONGEST_REACH = 1 << 15, 1 << 28  # for positions of 32 bits
_STATES = 16  # that an item keeps, if its stride and lanes allow so few


class _Sizes(NamedTuple):
    tiles: int
    grid: tuple[Divisor, ...]


def refuse(windows: Windows, padding: Space) -> str | None:
    stride = max(max(window.up_stride, window.down_stride) for window in windows)
    reach = max(*map(abs, padding), *(window.size * window.dilation for window in windows))
    if stride > _LONGEST_STRIDE or reach > _LONGEST_REACH:
        return (
            f"it is for strides up to {_LONGEST_STRIDE}, and windows and padding up to {_LONGEST_REACH} cells"
        )
    return None


def _reading(tile: Tile, source: Source, use: Callable[[Reader], Values]) -> Values:
    """Beyond the border it reads the nearest cell and drops it, so that no load waits behind a branch."""
    (_, high, wide), at, size, combiner = tile.spans, source.corner, source.images[0].shape, source.combiner

    def read(i: int, j: int) -> Values:
        h, w, is_inside = at.h + i, at.w + j, True
        if high.overhangs:
            h, is_inside = lang.clamp(h, 0, size.h - 1), lang.inside(h, size.h)
        if wide.overhangs:
            w, is_inside = lang.clamp(w, 0, size.w - 1), is_inside & lang.inside(w, size.w)
        values = tuple(lang.load(image.at(at.n, at.c, at.d, h, w), tile.lanes) for image in source.images)
        values = combiner.prepare(values, Place(at.d, h, w, tile.lanes, 0), source.context)
        return tuple(
            lang.splat(lang.where(is_inside, *pair), tile.lanes)
            for pair in zip(values, combiner.border, strict=True)
        )

    return use(read)


def tile_for(stencil: Stencil) -> Tile:
    images, y, (deep, high, wide), padding = stencil[:4]
    order, is_row = image_order(y), y.shape[3] == 1 == high.size  # which is a column if channels are last
    window, bias = wide if is_row else high, stencil.bias and stencil.bias.pick([None, 0])
    lanes = vector_lanes(1, *images, y, stencil.residual, bias) if window.up_stride <= 8 else 1
    states = _STATES * min(lanes, 2) // (lanes * len(images))
    positions = max(min(states // (window.up_stride * window.down_stride), 8), 1)
    if window.down_stride > 1 and not stencil.weight:  # pooling shares few inputs, and gains by more items
        positions = min(positions, 2 if lanes > 1 or stencil.combiner.prepare is unchanged else 4)
    if not is_row:
        return Tile((Span(deep), Span.of(high, padding.h, positions), Span(wide)), lanes, order, _reading)
    across = Span.of(wide, padding.w, positions) if order == CHANNELS_LAST else Span(wide)
    return Tile((Span(deep), Span(high), across), lanes, order, _reading)


@functools.lru_cache(256)
def _kernel(tile: Tile, arithmetic: Arithmetic) -> Kernel:
    compute, mend = tile_function(tile, arithmetic), plain_function(arithmetic)
    box = 1, tile.channels, *(span.extent for span in tile.spans)

    @lang.unrolled
    def locate(coordinates: Shape) -> Shape:
        return tile.locate(coordinates)

    @lang.kernel
    def stencil_columns(item: NdItem, operands: Operands, s: _Sizes) -> None:
        if item.get_global_id(0) < s.tiles:
            coordinates = lang.unravel(item.get_global_id(0), s.grid)
            if not compute(operands, coordinates):
                mend(operands, locate(coordinates), box, 0, 1)

    return stencil_columns


def plan_columns(stencil: Stencil, plan: Plan) -> None:
    tile = tile_for(stencil)
    run, grid = _kernel(tile, stencil.arithmetic), tile.grid(stencil.y.shape)
    sizes = _Sizes(math.prod(grid), tuple(map(lang.divisor, grid)))
    groups = ceil_div(sizes.tiles, plan.group_size)
    plan.launch_groups(run, groups, operands_of(plan, tile, stencil), sizes=sizes, resident=3)

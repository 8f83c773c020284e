"""A depthwise layer's weight gradient on a GPU: the stencil's tiles, with weights and results swapped.

    for each split of the tiles, vector of channels, and tap of the axes that loop:     (an item)
        for each tile of the split:
            load its gradients, and each input once; add their products to the unrolled taps' sums
    add up the splits

That is one multiplication for each tap and result. The items that share tiles run close together, so memory
sees x and the gradient once.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from .... import language as lang
from ....language import Array, Divisor, NdItem
from ....layout import Axes, Shape, Space
from ....planning.plan import DeviceInfo, Plan, ceil_div
from ....problems import WeightGradient, Window
from ...blocks.loops import Values, fold
from ...blocks.stencil import gpu, summing
from ...blocks.stencil.tiles import Reader, Source, Tile
from ...blocks.terms import plan_sums
from ..depthwise import as_column, as_stencil, refuse_mixing

_ITEMS, _MOST_PARTIALS = 1 << 18, 1 << 21


class _Sizes(NamedTuple):
    items: int
    item_grid: tuple[Divisor, ...]  # the axes of the partial sums, in the order of the items
    tiles: int  # for each vector of channels
    grid: tuple[Divisor, ...]  # of those: (n, d, h, w)
    split_pitch: int  # tiles from one split's first to the next one's
    tile_pitch: int  # and between those of a split
    split: int  # tiles
    padding: Space


def refuse(problem: WeightGradient, _device: DeviceInfo) -> str | None:
    return refuse_mixing(problem.conv) or gpu.refuse(problem.conv.windows, problem.conv.padding)


def _item_function(tile: Tile, order: Shape) -> Callable[..., None]:
    (_, high, wide), lanes, plain = tile.spans, tile.lanes, summing((Window(),) * 3)
    taps = list(itertools.product(range(high.taps), range(wide.taps)))

    def add_tile(sums: Values, x: Array, grad: Array, at: Axes, looped: Shape, s: _Sizes) -> Values:
        """Cells outside an image are read from its edge and left out, so no load waits for a branch."""
        corner, is_inside, size = [], True, grad.shape
        for span, first, padding, tap, cells in zip(
            tile.spans, at[2:], s.padding, looped, x.shape[2:], strict=True
        ):
            cell = first * span.window.down_stride + padding - tap * span.window.dilation
            corner.append(cell if span.overhangs else lang.clamp(cell, 0, cells - 1))
            is_inside &= span.overhangs or lang.inside(cell, cells)

        def add_products(read: Reader) -> Values:
            totals, read = dict(zip(taps, sums, strict=True)), functools.cache(read)
            for (a, b), links in itertools.groupby(
                sorted(tile.links, key=lambda link: link[2]), lambda link: link[2]
            ):
                h, w = at.h + high.firsts[a], at.w + wide.firsts[b]
                factor = lang.load(
                    grad.at(*at[:3], lang.minimum(h, size.h - 1), lang.minimum(w, size.w - 1)), lanes
                )
                wanted = is_inside & (h < size.h) & (w < size.w)
                for source, tap, _ in links:
                    totals[tap] = lang.where(
                        wanted, lang.fma(read(*source)[0], factor, totals[tap]), totals[tap]
                    )
            return tuple(totals.values())

        return tile.reading(tile, Source((x,), Axes(at.n, at.c, *corner), plain, ()), add_products)

    @lang.unrolled
    def run_item(x: Array, grad: Array, partials: Array, item: int, s: _Sizes) -> None:
        coordinates = lang.unravel(item, s.item_grid)
        split, vector, *looped = (coordinates[order.index(axis)] for axis in range(5))
        channel, first = vector * lanes, split * s.split_pitch

        def add_next(sums: Values, index: int) -> Values:
            n, d, h, w = lang.unravel(first + index * s.tile_pitch, s.grid)
            return add_tile(
                sums, x, grad, Axes(n, channel, d, high.first(h), wide.first(w)), tuple(looped), s
            )

        count = lang.minimum(lang.blocks_in(s.tiles - first, s.tile_pitch), s.split)
        empty = (lang.splat(0.0, lanes),) * len(taps)
        sums = fold(0, count, empty, add_next, lambda a, b: tuple(map(operator.add, a, b)), levels=2)
        for (kh, kw), total in zip(taps, sums, strict=True):
            lang.store(partials.at(split, channel, looped[0], looped[1] + kh, looped[2] + kw), total)

    return run_item


def plan_gradient(problem: WeightGradient, plan: Plan) -> None:
    conv = as_column(problem.conv)
    x, grad, weight = conv.x, conv.y, conv.weight.pick([None, 0, 3, 4, 5])
    tile = gpu.tile_for(as_stencil(conv))
    (n, vectors, *others), last = tile.counts(grad.shape), tile.order[-1] == 1
    looped, tiles = [1 if span.phases else span.window.size for span in tile.spans], n * math.prod(others)
    split = ceil_div(
        tiles, max(min(_ITEMS // (vectors * math.prod(looped)), _MOST_PARTIALS // weight.size), 1)
    )
    # Of (split, channel, d, h, w): neighbouring items read neighbouring memory.
    splits, order = ceil_div(tiles, split), (0, 2, 3, 4, 1) if last else (1, 2, 3, 4, 0)
    partials, item_grid = plan.scratch((splits, *weight.shape[1:]), order=order), (splits, vectors, *looped)
    sizes = _Sizes(
        items=math.prod(item_grid),
        item_grid=tuple(lang.divisor(item_grid[axis]) for axis in order),
        tiles=tiles,
        grid=tuple(map(lang.divisor, (n, *others))),
        split_pitch=split if last else 1,
        tile_pitch=1 if last else splits,
        split=split,
        padding=conv.padding,
    )
    run_item = _item_function(tile, order)

    @lang.kernel
    def depthwise_weights(item: NdItem, x: Array, grad: Array, partials: Array, s: _Sizes) -> None:
        if item.get_global_id(0) < s.items:
            run_item(x, grad, partials, item.get_global_id(0), s)

    arrays = x.array(Axes), grad.array(Axes), partials.array()
    plan.launch_groups(depthwise_weights, ceil_div(sizes.items, plan.group_size), *arrays, sizes=sizes)
    plan_sums(plan, "gpu", partials, weight)

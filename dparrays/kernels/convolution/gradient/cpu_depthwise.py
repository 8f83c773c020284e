"""A depthwise layer's weight gradient on a CPU: the stencil's loops, with weights and results swapped.

    for each block of channels, and split of the tiles:                      (a task)
        for each tile of the split, and vector of the block's channels:
            load the tile's gradients
            for each tap of the axes that loop:
                load each input once, and add its products to the unrolled taps' sums, which lie in cache
    add up the splits

That is one multiplication for each tap and result, and memory sees x and the gradient once.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .... import language as lang
from ....language import Array, Kernel, Pointer
from ....layout import Axes, Shape, Space, dense_strides
from ....planning.plan import DeviceInfo, Plan, ceil_div
from ....problems import WeightGradient, Window
from ...blocks.loops import Values
from ...blocks.stencil import cpu, summing
from ...blocks.stencil.tiles import Reader, Source, Tile
from ...blocks.terms import plan_sums
from ...blocks.work import claiming, streaming_tasks
from ..depthwise import as_stencil, refuse_mixing

_RUN = 256  # tiles that are added in a row, and runs of them, before float32 drifts
_TASKS, _FEWEST_TILES = 16, 16  # that splitting aims at on few cores, and that a split should have
_BLOCK_SUMS = 256  # vectors, which share the first-level cache with the inputs


class _Sizes(NamedTuple):
    splits: int
    split: int  # tiles
    tiles: int  # for each vector of channels
    grid: Shape  # of those: (n, d, h, w)
    block: int  # vectors of channels
    vectors: int
    taps: int
    origin: Space
    zeros: tuple[Any, ...]


def refuse(problem: WeightGradient, _device: DeviceInfo) -> str | None:
    return refuse_mixing(problem.conv)


def _tile_adder(tile: Tile) -> Callable[..., None]:
    (_, high, wide), lanes, plain = tile.spans, tile.lanes, summing((Window(),) * 3)
    steps = dense_strides([*(span.window.size for span in tile.spans), lanes])[:3]
    results = list(itertools.product(range(len(high.firsts)), range(len(wide.firsts))))

    @lang.unrolled
    def add_tile(x: Array, grad: Array, sums: Pointer, at: Shape, s: _Sizes) -> None:
        at, size = tile.locate([at[axis] for axis in tile.order]), grad.shape
        places = [(at.h + high.firsts[a], at.w + wide.firsts[b]) for a, b in results]
        counts = [size.w - w if tile.along_row else tile.channels_left(at.c, size.c) for _, w in places]
        inner = (
            grad.at(*at[:3], lang.minimum(h, size.h - 1), lang.minimum(w, size.w - 1)) for h, w in places
        )
        grads = list(map(lang.load, inner, itertools.repeat(lanes), counts))
        masks = [not tile.along_row or lang.lanes_between(0, size.w - w, lanes) for _, w in places]

        def products(read: Reader, k: int = 0, totals: Values = ()) -> Values:
            """It stops at the result's end, where an infinite input times a zero would make NaN."""
            found = list(totals or (lang.splat(0.0, lanes),) * (high.taps * wide.taps))
            for source, (kh, kw), _ in (link for link in tile.links if link[2] == results[k]):
                tap = kh * wide.taps + kw
                found[tap] = lang.where(
                    masks[k], lang.fma(read(*source)[0], grads[k], found[tap]), found[tap]
                )
            if k + 1 == len(results):
                return tuple(found)
            goes_on = (places[k + 1][0] < size.h) & (places[k + 1][1] < size.w)
            return lang.branch(goes_on, lambda: products(read, k + 1, tuple(found)), lambda: tuple(found))

        def add_taps(_: Values, corner: Axes, looped: Space, _number: int) -> Values:
            source = Source((x,), corner, plain, (), s.zeros)
            found = tile.reading(tile, source, lambda read: products(functools.cache(read)))
            for tap, total in zip(itertools.product(range(high.taps), range(wide.taps)), found, strict=True):
                target = sums + lang.offset(looped, steps) + lang.offset(tap, steps[1:])
                lang.store(target, lang.load(target, lanes) + total)
            return ()

        tile.over_taps(at, s.origin, x.shape, (), add_taps)

    return add_tile


def _run_adder(tile: Tile) -> Callable[..., None]:
    add_tile, along_row, lanes = _tile_adder(tile), tile.along_row, tile.lanes

    @lang.device_func
    def add_run(x: Array, grad: Array, sums: Pointer, vectors: Shape, tiles: Shape, s: _Sizes) -> None:
        start, stop = tiles
        for i in range((vectors[1] - vectors[0]) * s.taps):
            lang.store(sums + i * lanes, lang.splat(0.0, lanes))
        while start < stop:
            n, d, h, first = lang.unravel(start, s.grid)
            count = min(s.grid[3] - first, stop - start)
            for w in range(first, first + count):
                for c in range(vectors[0], vectors[0] + 1 if along_row else vectors[1]):
                    add_tile(x, grad, sums + (c - vectors[0]) * s.taps * lanes, (n, c, d, h, w), s)
            start += count

    return add_run


def _kernel(tile: Tile) -> Kernel:
    add_run, along_row, channels, lanes = _run_adder(tile), tile.along_row, tile.channels, tile.lanes

    @lang.unrolled
    def carry(sums: Pointer, partial: Pointer, is_first: bool) -> None:
        total = lang.lane_sum(lang.load(sums, lanes)) if along_row else lang.load(sums, lanes)
        lang.store(
            partial, lang.branch(is_first, lambda: total, lambda: total + lang.load(partial, channels))
        )

    @lang.device_func
    def add_split(
        task: int, worker: int, x: Array, grad: Array, room: Array, partials: Array, s: _Sizes
    ) -> None:
        (block, split), sums = lang.unravel(task, (0, s.splits)), room.at(worker)
        first, last = block * s.block, min((block + 1) * s.block, s.vectors)
        begin, end = split * s.split, min((split + 1) * s.split, s.tiles)
        for run in range(begin, end, _RUN):
            add_run(x, grad, sums, (first, last), (run, min(run + _RUN, end)), s)
            for c in range(first, last):
                for tap in range(s.taps):
                    partial = partials.at(split, c * channels) + tap * partials.strides[4]
                    carry(sums + ((c - first) * s.taps + tap) * lanes, partial, run == begin)

    return claiming("depthwise_weights", add_split)


def plan_gradient(problem: WeightGradient, plan: Plan) -> None:
    conv, weight, lanes = problem.conv, problem.conv.weight.pick([None, 0, 3, 4, 5]), plan.lanes
    tiler = cpu.channel_tile if cpu.refuse_rows(conv.y, conv.windows) else cpu.row_tile
    tile = tiler(plan, as_stencil(conv))
    along_row, channels = tile.along_row, tile.channels
    x, grad = (cpu.with_lanes(plan, tile, image) for image in (conv.x, conv.y))
    (n, vectors, *others), taps = tile.counts(grad.shape), math.prod(weight.shape[2:])
    blocks = vectors if along_row else ceil_div(vectors, ceil_div(_BLOCK_SUMS, taps))
    tiles = n * math.prod(others)
    wanted = max(_TASKS, 2 * plan.device.compute_units)
    split = min(max(ceil_div(tiles, ceil_div(wanted, blocks)), _FEWEST_TILES), _RUN**2)
    splits, block = ceil_div(tiles, split), ceil_div(vectors, blocks)
    sizes = _Sizes(
        splits=splits,
        split=split,
        tiles=tiles,
        grid=(n, *others),
        block=block,
        vectors=vectors,
        taps=taps,
        origin=tile.origin(conv.padding),
        zeros=cpu.zero_line(plan, tile, (x,), summing(conv.windows)),
    )
    tasks = streaming_tasks(plan, ceil_div(vectors, block) * splits, grad.size * taps)
    room = plan.scratch((tasks.workers, block * taps * lanes))
    order = None if along_row else (0, 2, 3, 4, 1)
    partials = plan.scratch((splits, vectors * channels, *weight.shape[2:]), order=order)
    arrays = x.array(Axes), grad.array(Axes), room.array(), partials.array()
    plan.launch_workers(_kernel(tile), tasks, tasks, sizes=(*arrays, sizes))
    plan_sums(plan, "cpu", partials.cut(1, 0, weight.shape[1]), weight)

"""A depthwise layer's weight gradient, on the stencil's tiles with the roles of weights and results swapped.

    for each split of the tiles, vector of channels, and tap of the axes that loop:     (a task)
        for each tile of the split:
            load its gradients, and each input once; add their products to the unrolled taps' sums
    add up the splits

That is one multiplication for each tap and result. The tasks that share tiles run close together, so memory
sees x and the gradient once.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from ....lang import (
    Array,
    Divisor,
    NdItem,
    blocks_in,
    branch,
    divisor,
    fma,
    inside,
    kernel,
    lane_sum,
    lanes_between,
    minimum,
    splat,
    store,
    unravel,
    unrolled,
    where,
)
from ....layout import Axes, Shape, Space
from ....plan import DeviceInfo, Plan, ceil_div
from ....problems import WeightGradient, Window
from ...blocks.loops import RUN, Values, fold, iterate
from ...blocks.reduce.axes import plan_sums
from ...blocks.stencil import cpu, gpu, summing
from ...blocks.stencil.tiles import Reader, Source, Tile
from ...blocks.work import my_tasks
from ..depthwise import as_column, refuse_mixing

_GPU_TASKS = 1 << 18
_CPU_TILES, _MOST_PARTIALS = 64, 1 << 21  # for a task, whose inputs stay in cache for the next; and reals


class _Sizes(NamedTuple):
    tasks: int
    task_grid: tuple[Divisor, ...]  # the axes of the partial sums, in the order of the tasks
    segments: int  # each a few tiles of a row
    segment_grid: tuple[Divisor, ...]  # (n, d, h, w)
    segment_tiles: int
    split_pitch: int  # segments from one split's first to the next one's
    segment_pitch: int  # and between those of a split
    split_length: int
    padding: Space


def refuse(problem: WeightGradient, _device: DeviceInfo) -> str | None:
    return refuse_mixing(problem.conv)


def refuse_gpu(problem: WeightGradient, _device: DeviceInfo) -> str | None:
    return refuse_mixing(problem.conv) or gpu.refuse(problem.conv.windows, problem.conv.padding)


def _task_function(tile: Tile, order: Shape, masks_lanes: bool) -> Callable[..., None]:
    (_, high, wide), lanes, plain = tile.spans, tile.lanes, summing((Window(),) * 3)
    taps = list(itertools.product(range(high.taps), range(wide.taps)))
    results = list(itertools.product(high.firsts, wide.firsts))
    d, h, w = (span._replace(window=Window(), phases=()) for span in tile.spans)
    pointwise = tile._replace(spans=(d, h, w))

    def add_each(first: Values, second: Values) -> Values:
        return tuple(map(operator.add, first, second))

    def exists(at: Axes, size: Axes, i: int, j: int) -> Any:
        """Beyond the result, an infinite input times a zero gradient must not make NaN."""
        in_height, columns = at.h + i < size.h, size.w - (at.w + j)
        if not masks_lanes:
            return in_height & (columns > 0)
        return lanes_between(0, where(in_height, columns if tile.along_row else columns * lanes, 0), lanes)

    def add_tile(sums: Values, x: Array, grad: Array, at: Axes, looped: Any, s: _Sizes) -> Values:
        def add_products(read: Reader) -> Values:
            totals, read = dict(zip(taps, begun, strict=True)), functools.cache(read)
            for source, tap, (a, b) in sorted(tile.links, key=operator.itemgetter(2)):
                k = a * len(wide.firsts) + b
                totals[tap] = where(wanted[k], fma(read(*source)[0], grads[k], totals[tap]), totals[tap])
            return tuple(totals.values())

        def read_gradients(read: Reader) -> Values:
            return tuple(read(*result)[0] for result in results)

        axes = zip(tile.spans, at[2:], s.padding, looped, strict=True)
        corner = Axes(
            at.n, at.c, *(q * a.window.down_stride + p - k * a.window.dilation for a, q, p, k in axes)
        )
        checks = [
            inside(*rest)
            for span, *rest in zip(tile.spans, corner[2:], x.shape[2:], strict=True)
            if not span.overhangs
        ]
        grads = tile.reading(pointwise, Source((grad,), at, plain, ()), read_gradients)
        wanted = [exists(at, grad.shape, *result) for result in results]
        afresh = len(taps) < 4  # or else a tile would wait for the one before
        begun = (splat(0.0, lanes),) * len(taps) if afresh else sums
        source = Source((x,), corner, plain, ())
        found = branch(
            functools.reduce(operator.and_, checks),
            lambda: tile.reading(tile, source, add_products),
            lambda: begun,
        )
        return add_each(sums, found) if afresh else found

    @unrolled
    def run_task(x: Array, grad: Array, partials: Array, task: int, s: _Sizes) -> None:
        coordinates = unravel(task, s.task_grid)
        split, channel, *looped = (coordinates[order.index(axis)] for axis in range(5))
        channel, first = channel * tile.extent.c, split * s.split_pitch

        def add_segment(sums: Values, index: int) -> Values:
            n, depth, row, segment = unravel(first + index * s.segment_pitch, s.segment_grid)
            start = segment * s.segment_tiles
            stop = minimum(start + s.segment_tiles, blocks_in(grad.shape.w, wide.extent))
            corner = Axes(n, channel, depth, row * high.extent, 0)
            return iterate(
                start,
                stop,
                sums,
                lambda sums, j: add_tile(sums, x, grad, corner._replace(w=j * wide.extent), looped, s),
            )

        count = minimum(blocks_in(s.segments - first, s.segment_pitch), s.split_length)
        sums = fold(0, count, (splat(0.0, lanes),) * len(taps), add_segment, add_each, levels=2)
        for (kh, kw), total in zip(taps, sums, strict=True):
            target = partials.at(split, channel, looped[0], looped[1] + kh, looped[2] + kw)
            store(
                target, lane_sum(total) if tile.along_row else total, tile.channels_left(channel, x.shape.c)
            )

    return run_task


def plan_gradient(family: str, problem: WeightGradient, plan: Plan) -> None:
    conv = as_column(problem.conv) if family == "gpu" else problem.conv
    x, grad, weight = conv.x, conv.y, conv.weight.pick([None, 0, 3, 4, 5])
    geometry = (x,), grad, conv.windows, conv.padding
    if family == "gpu":
        tile = gpu.tile_for(*geometry)
    else:
        tile = (cpu.channel_tile if cpu.refuse_rows(grad, conv.windows) else cpu.row_tile)(plan, *geometry)
        x, grad = (cpu.with_lanes(plan, tile, image) for image in (x, grad))
    counts, last = Axes(*map(ceil_div, grad.shape, tile.extent)), tile.order[-1] == 1
    looped = [1 if span.phases else span.window.size for span in tile.spans]
    segment_tiles = 1 if family == "gpu" else min(counts.w, RUN // 4)
    segment_grid = counts.n, counts.d, counts.h, ceil_div(counts.w, segment_tiles)
    segments = math.prod(segment_grid)
    wanted = (
        _GPU_TASKS // (counts.c * math.prod(looped))
        if family == "gpu"
        else segments * segment_tiles // _CPU_TILES
    )
    length = ceil_div(segments, max(min(wanted, _MOST_PARTIALS // weight.size), 1))
    splits, interleaved = ceil_div(segments, max(length, 1)), family == "gpu" and not last
    # Of (split, channel, d, h, w). Neighbouring items of a GPU read neighbouring tiles.
    order = (1, 2, 3, 4, 0) if interleaved else (0, 2, 3, 4, 1) if last else (1, 0, 2, 3, 4)
    partials, task_grid = plan.scratch((splits, *weight.shape[1:]), order=order), (splits, counts.c, *looped)
    sizes = _Sizes(
        tasks=math.prod(task_grid),
        task_grid=tuple(divisor(max(task_grid[axis], 1)) for axis in order),
        segments=segments,
        segment_grid=tuple(divisor(max(size, 1)) for size in segment_grid),
        segment_tiles=segment_tiles,
        split_pitch=1 if interleaved else length,
        segment_pitch=splits if interleaved else 1,
        split_length=length,
        padding=conv.padding,
    )
    run_task = _task_function(tile, order, masks_lanes=family == "cpu")

    @kernel
    def weights_by_worker(item: NdItem, x: Array, grad: Array, partials: Array, s: _Sizes) -> None:
        start, stop = my_tasks(item, s.tasks)
        for task in range(start, stop):
            run_task(x, grad, partials, task, s)

    @kernel
    def weights_by_items(item: NdItem, x: Array, grad: Array, partials: Array, s: _Sizes) -> None:
        if item.get_global_id(0) < s.tasks:
            run_task(x, grad, partials, item.get_global_id(0), s)

    arrays = x.array(Axes), grad.array(Axes), partials.array()
    if family == "gpu":
        plan.launch_groups(weights_by_items, ceil_div(sizes.tasks, plan.group_size), *arrays, sizes=sizes)
    else:
        plan.launch_workers(weights_by_worker, sizes.tasks, *arrays, sizes=sizes)
    plan_sums(plan, family, partials, weight)

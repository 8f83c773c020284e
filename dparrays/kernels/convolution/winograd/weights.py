"""The weight gradient by Winograd's minimal filtering: the transpose of `cpu`'s algorithm.

    for each split of the spatial tiles, group, block of input channels and panel:  # a task
        for each of the split's spatial tiles:
            V[point, tile, block] = B^T x B
            M[point, tile, panel] = A grad A^T
            for each point and piece of the window:
                dU[point, piece] += V[point, :, piece]^T M[point]                   # K runs over the tiles
        partials[split, block, :, panel] = G^T dU G

It takes as many multiply-adds as the forward pass. x is read and transformed once for each panel, and the
gradient once for each block. A result that depends on a NaN or an infinity is never finite, and the direct
kernel then does all the work again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ....lang import (
    Array,
    Kernel,
    NdItem,
    Pointer,
    Records,
    Vec,
    device_func,
    kernel,
    lane_sum,
    lanes_between,
    load,
    offset,
    splat,
    store,
    unravel,
    unrolled,
    where,
)
from ....layout import Axes, Space, Tensor, dense_strides
from ....plan import Plan, ceil_div, round_up
from ....problems import Convolution
from ...blocks.copy import with_unit_stride
from ...blocks.gemm.cpu.kernel import A, B, C, Microkernel, added, choose_microkernel, macro_kernel, store_row
from ...blocks.gemm.cpu.packing import Term, Terms, plan_terms, row_combiner
from ...blocks.gemm.cpu.schedule import Segment
from ...blocks.work import Address, my_tasks
from ..cpu_tasks import input_of
from ..lookahead import Lookahead, plan_inputs_lookahead, prefetch_part
from ..phases import Phases
from ..spatial_tiles import Extent, Footprint, SpatialTile, Tiling, cut_tiles, locate
from ..splits import plan_splits
from ..staging import Staging, plan_staging, stager
from .choice import AxisPlan, count_tiles, weight_blocks
from .inputs import Inputs, input_transformer, origins_of, plan_inputs, plan_points, tile_lister
from .transforms import Transforms, nested, transform_gradients

_MOST_TILES = 64  # of a spatial tile
_LONGEST_RUN = 64  # spatial tiles that add to one dU, since the transform enlarges what a long sum drifts


class _Gradient(NamedTuple):
    y: Array
    staging: Staging
    position_strides: Extent
    m: Array  # (worker, point, tile, NR)
    lookahead: Lookahead


class _Product(NamedTuple):
    point: int
    column: int  # of V


class _Work(NamedTuple):
    x: Array
    step: Space
    channels: tuple[int, int]  # of a group: inputs and outputs
    tasks: tuple[int, int, int, int]  # splits, groups, blocks and panels
    tiling: Tiling
    lookahead: Lookahead
    products: Records[_Product]
    du: Array  # (worker, product, input channel, NR)
    terms: Terms  # the products that make up each tap
    partials: Array  # (split, group, input channel, tap, output channel)
    failed: Address


def _gradient_transformer(transforms: Transforms, shape: Microkernel, from_last: bool) -> Callable[..., None]:
    lanes, numbers = shape.lanes, dense_strides([transform.points for transform in transforms])
    stage, sizes = (
        stager(lanes, from_last=from_last, to_last=True),
        [transform.outputs for transform in transforms],
    )

    @unrolled
    def transform(staged: Pointer, strides: Space, m: Pointer, plane: int) -> None:
        for point, value in nested(
            transform_gradients, transforms, lambda at: load(staged + offset(at, strides), lanes), sizes
        ):
            store(m + offset(point, numbers) * plane, value)

    @device_func
    def fill_m(
        first: int, channels: int, box: SpatialTile, tiles: int, worker: int, inputs: Inputs, g: _Gradient
    ) -> None:
        staged, between, apart = (
            stage(g.y, first, channels, box, worker, g.staging),
            g.position_strides,
            inputs.spacing,
        )
        strides, origins = (
            Space(between.d * apart.d, between.h * apart.h, between.w * apart.w),
            origins_of(worker, inputs),
        )
        for tile in range(tiles):
            for c in range(0, channels, lanes):
                transform(
                    staged + (offset(origins[tile], between) + c),
                    strides,
                    g.m.at(worker, 0, tile, c),
                    g.m.strides[1],
                )

    return fill_m


def _tap_summer(shape: Microkernel) -> Callable[..., None]:
    combine, lanes = row_combiner(shape.vectors, shape.lanes), shape.lanes

    @unrolled
    def nan_unless_finite(row: Sequence[Vec], columns: int) -> Vec:
        return sum(
            (where(lanes_between(0, columns - j * lanes, lanes), v - v, 0.0) for j, v in enumerate(row)),
            splat(0.0, lanes),
        )

    @device_func
    def sum_taps(target: Pointer, rows: int, columns: int, is_first: bool, worker: int, work: _Work) -> None:
        check, strides = splat(0.0, lanes), work.partials.strides
        for c in range(rows):
            for tap in range(work.partials.shape[3]):
                row, place = (
                    combine(work.du.at(worker, 0, c), work.terms, tap),
                    target + (c * strides[2] + tap * strides[3]),
                )
                store_row(place, row if is_first else added(row, place))
                check += nan_unless_finite(row, columns)
        if lane_sum(check) != 0.0:
            work.failed[0] = 1

    return sum_taps


@functools.cache
def _kernel(shape: Microkernel, transforms: Transforms, x_last: bool, y_last: bool) -> Kernel:
    list_tiles, fill_v = tile_lister(transforms), input_transformer(transforms, shape.lanes, x_last)
    fill_m, sum_taps = _gradient_transformer(transforms, shape, y_last), _tap_summer(shape)
    multiply_block, nr = macro_kernel(shape), shape.nr

    @kernel
    def winograd_weight_gradient(item: NdItem, inputs: Inputs, g: _Gradient, work: _Work) -> None:
        worker, (splits, groups, blocks, panels), block_size = (
            item.get_global_id(0),
            work.tasks,
            work.du.shape[2],
        )
        start, stop = my_tasks(item, splits * groups * blocks * panels)
        for task in range(start, stop):
            split, group, block, panel = unravel(task, work.tasks)
            top, left = block * block_size, panel * nr
            rows, columns = min(block_size, work.channels[0] - top), min(nr, work.channels[1] - left)
            x_channel, y_channel = group * work.channels[0] + top, group * work.channels[1] + left
            begin, end = work.tiling.count * split // splits, work.tiling.count * (split + 1) // splits
            for index in range(begin, end):
                box, following = locate(index, work.tiling), locate(index + 1, work.tiling).corner
                tiles = list_tiles(box.size, worker, inputs)
                fill_v(work.x, x_channel, rows, box, tiles, worker, inputs)
                fill_m(y_channel, columns, box, tiles, worker, inputs, g)
                turn, segment = (index - begin) % _LONGEST_RUN, Segment(a=0, b=0, depth=tiles)
                for number in range(work.du.shape[1]):
                    point, column = work.products[number]
                    v = A(start=inputs.v.at(worker, point, 0, column), rows=1, step=inputs.v.strides[2])
                    m = B(start=g.m.at(worker, point), pitch=shape.lanes, step=nr)
                    multiply_block(
                        v, m, C(start=work.du.at(worker, number), rows=nr), rows, segment, 1, turn == 0, False
                    )
                    prefetch_part(
                        (input_of(following, x_channel, work.x, work.step),), work.lookahead, number
                    )
                    prefetch_part((input_of(following, y_channel, g.y, (1, 1, 1)),), g.lookahead, number)
                if turn == _LONGEST_RUN - 1 or index == end - 1:
                    sum_taps(
                        work.partials.at(split, group, top, 0, left),
                        rows,
                        columns,
                        index - turn == begin,
                        worker,
                        work,
                    )

    return winograd_weight_gradient


def _list_products(
    axes: Sequence[AxisPlan], window: Space, block_size: int
) -> tuple[list[_Product], list[list[Term]]]:
    """The products that are not zero, and for each tap, in reverse, its terms among them."""
    products: list[_Product] = []
    taps: list[list[Term]] = [[] for _ in range(math.prod(window))]
    for point, pieces in enumerate(weight_blocks(axes, window)):
        for piece, terms in pieces:
            for tap, coefficient in terms:
                taps[tap].append(Term(len(products), coefficient))
            products.append(_Product(point=point, column=piece * block_size))
    return products, taps[::-1]


def plan_partials(conv: Convolution, plan: Plan, axes: tuple[AxisPlan, ...], failed: Tensor) -> Tensor:
    """Returns `plan_splits`' memory, and sets `failed` if its sums are void."""
    groups, inputs, outputs = conv.weight.shape[:3]
    (x, x_last), (y, y_last) = with_unit_stride(plan, conv.x), with_unit_stride(plan, conv.y)
    shape, phases = choose_microkernel(plan.device, plan.lanes, outputs), Phases(conv, (0, 0, 0))
    cache, product_count = (
        plan.device.cache_bytes // plan.real_bytes,
        math.prod(axis.products for axis in axes),
    )
    fitting = max(cache * 5 // 8 // (product_count * shape.nr), plan.lanes)
    block_size = min(round_up(ceil_div(inputs, ceil_div(inputs, fitting)), plan.lanes), inputs)
    products, taps = _list_products(axes, Space(*conv.weight.shape[3:]), block_size)

    def too_large(tiling: Tiling, _pixels: int) -> bool:
        return count_tiles(axes, tiling.size) > _MOST_TILES

    positions, unit = Extent(x.shape[0], *phases.positions), Space(*(axis.unit for axis in axes))
    tiling, footprint = cut_tiles(positions, [axis.shifts for axis in axes], phases.step, too_large, unit)
    y_footprint, tiles = Footprint(tiling.size, [(0,)] * 3, Space(1, 1, 1)), count_tiles(axes, tiling.size)
    parts = groups, ceil_div(inputs, block_size), ceil_div(outputs, shape.nr)
    partials = plan_splits(plan, conv, math.prod(parts), tiling.count, shape.nr)
    splits, workers = partials.shape[0], plan.workers(partials.shape[0] * math.prod(parts))
    du = plan_points(plan, len(products), workers, block_size, shape.nr)
    points = math.prod(axis.transform.points for axis in axes)
    gradient = _Gradient(
        y=y.array(Axes),
        staging=plan_staging(plan, y_footprint, pitch=shape.nr, lines=y_footprint.pixels, workers=workers),
        position_strides=y_footprint.position_strides(shape.nr),
        m=plan_points(plan, points, workers, tiles, shape.nr),
        lookahead=plan_inputs_lookahead(plan, y, min(outputs, shape.nr), y_footprint, parts=len(products)),
    )
    work = _Work(
        x=x.array(Axes),
        step=phases.step,
        channels=(inputs, outputs),
        tasks=(splits, *parts),
        tiling=tiling,
        lookahead=plan_inputs_lookahead(plan, x, block_size, footprint, parts=len(products)),
        products=plan.records(products),
        du=du,
        terms=plan_terms(plan, taps, np.arange(len(products)) * du.strides[1]),
        partials=partials.split(2, inputs).array(),
        failed=failed,
    )
    transformed = plan_inputs(plan, axes, footprint, channels=block_size, tiles=tiles, workers=workers)
    gradients = _kernel(shape, Transforms(*(axis.transform for axis in axes)), x_last, y_last)
    plan.launch_workers(gradients, math.prod(work.tasks), transformed, gradient, sizes=work)
    return partials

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

from .... import language as lang
from ....language import Array, Kernel, Pointer, Records, Vec
from ....layout import Axes, Space, Tensor
from ....planning.plan import Plan, ceil_div
from ....problems import Convolution
from ...blocks.copy import with_unit_stride
from ...blocks.gemm.cpu.kernel import A, B, C, Microkernel, added, choose_microkernel, macro_kernel, store_row
from ...blocks.gemm.cpu.packing import Term, Terms, list_terms, plan_terms, row_combiner
from ...blocks.gemm.cpu.pairs import all_finite
from ...blocks.gemm.cpu.schedule import Segment
from ...blocks.work import Address, claiming
from ..cpu_layer import most_scratch
from ..cpu_tasks import input_of
from ..lookahead import Lookahead, plan_inputs_lookahead, prefetch_part
from ..margins import covered_stretches, within
from ..phases import Phases
from ..spatial_tiles import Extent, Footprint, SpatialTile, Tiling, cut_tiles, locate
from ..splits import input_block, plan_splits
from ..staging import Staging, plan_staging, stager
from .axes import AxisPlans, count_tiles, whole_weights
from .choice import Choice
from .inputs import Inputs, input_transformer, list_tiles, origins_of, plan_inputs, plan_points, point_strides
from .tables import Table, chosen, plan_table, table_follower
from .transforms import Transforms, nested, output_matrix, transform_gradients

_MOST_TILES = 64  # of a spatial tile
_LONGEST_RUN = 64  # spatial tiles that add to one dU, since the transform enlarges what a long sum drifts


class _Gradient(NamedTuple):
    y: Array
    staging: Staging
    position_strides: Extent
    tile_strides: Space  # between the staged gradients of one tile
    m: Array  # (worker, point, tile, NR)
    table: Table  # from the staged gradients to m
    lookahead: Lookahead


class _Product(NamedTuple):
    point: int
    column: int  # of V


class _Work(NamedTuple):
    x: Array
    inputs: Inputs
    step: Space
    lookahead: Lookahead
    channels: tuple[int, int]  # of a group: inputs and outputs
    grid: tuple[int, int, int, int]  # of tasks: splits, groups, blocks and panels
    tiling: Tiling
    products: Records[_Product]
    du: Array  # (worker, product, input channel, NR)
    terms: Terms  # the products that make up each tap
    partials: Array  # (split, group, input channel, tap, output channel)
    failed: Address


class _Task(NamedTuple):
    worker: int
    x_channel: int  # the block's first
    rows: int  # of the block
    y_channel: int  # the panel's first
    columns: int
    partials: Pointer


def _m_filler(kinds: Sequence[Transforms], shape: Microkernel, from_last: bool) -> Callable[..., None]:
    lanes, follow = shape.lanes, table_follower(shape.vectors, shape.lanes)
    stage = stager(lanes, from_last=from_last, to_last=True)

    @lang.unrolled
    def transform(staged: Pointer, m: Pointer, g: _Gradient) -> None:
        def read(at: Sequence[int]) -> Vec:
            return lang.load(staged + lang.offset(at, g.tile_strides), lanes)

        def apply(transforms: Transforms) -> None:
            for point, value in nested(
                transform_gradients, transforms, read, [t.outputs for t in transforms]
            ):
                lang.store(m + transforms.number(point) * g.m.strides[1], value)

        chosen(g.table, kinds, apply)

    @lang.device_func
    def fill_m(task: _Task, box: SpatialTile, origins: Records[Extent], tiles: int, g: _Gradient) -> None:
        staged = stage(g.y, task.y_channel, task.columns, box, task.worker, g.staging)
        for tile in range(tiles):
            source, m = staged + lang.offset(origins[tile], g.position_strides), g.m.at(task.worker, 0, tile)
            if g.table.results:
                follow(source, m, g.table, m)
                continue
            for c in range(0, task.columns, lanes):
                transform(source + c, m + c, g)

    return fill_m


def _tap_summer(shape: Microkernel) -> Callable[..., None]:
    combine, lanes = row_combiner(shape.vectors, shape.lanes), shape.lanes

    @lang.unrolled
    def add_columns(total: Vec, row: Sequence[Vec], columns: int) -> Vec:
        masks = (lang.lanes_between(0, columns - j * lanes, lanes) for j in range(len(row)))
        return total + sum(lang.where(mask, vector, 0.0) for mask, vector in zip(masks, row, strict=True))

    @lang.device_func
    def sum_taps(task: _Task, is_first: bool, work: _Work) -> None:
        total = lang.splat(0.0, lanes)
        for c in range(task.rows):
            for tap in range(work.partials.shape[3]):
                row = combine(work.du.at(task.worker, 0, c), work.terms, tap)
                target = task.partials + lang.offset((c, tap), work.partials.strides[2:4])
                store_row(target, row if is_first else added(row, target))
                total = add_columns(total, row, task.columns)
        if not all_finite(total):
            work.failed[0] = 1

    return sum_taps


@functools.cache
def _kernel(shape: Microkernel, kinds: tuple[Transforms, ...], x_last: bool, y_last: bool) -> Kernel:
    fill_v = input_transformer(kinds, shape.lanes, x_last)
    fill_m, sum_taps = _m_filler(kinds, shape, y_last), _tap_summer(shape)
    multiply_block, nr = macro_kernel(shape), shape.nr

    @lang.device_func
    def add_to_du(task: _Task, index: int, is_first: bool, g: _Gradient, work: _Work) -> None:
        worker, inputs, box = task.worker, work.inputs, locate(index, work.tiling)
        tiles, following = list_tiles(box.size, worker, inputs), locate(index + 1, work.tiling).corner
        fill_v(work.x, task.x_channel, task.rows, box, tiles, worker, inputs)
        fill_m(task, box, origins_of(worker, inputs), tiles, g)
        next_x = input_of(following, task.x_channel, work.x, work.step)
        next_y = input_of(following, task.y_channel, g.y, (1, 1, 1))
        for number in range(work.du.shape[1]):
            point, column = work.products[number]
            v = A(start=inputs.v.at(worker, point, 0, column), rows=1, step=inputs.v.strides[2])
            m = B(start=g.m.at(worker, point), pitch=shape.lanes, step=nr)
            du = C(start=work.du.at(worker, number), rows=nr)
            multiply_block(v, m, du, task.rows, Segment(a=0, b=0, depth=tiles), 1, is_first, False)
            prefetch_part((next_x,), work.lookahead, number)
            prefetch_part((next_y,), g.lookahead, number)

    @lang.device_func
    def add_split(number: int, worker: int, g: _Gradient, work: _Work) -> None:
        (split, group, block, panel), (inputs, outputs) = lang.unravel(number, work.grid), work.channels
        top, left, splits = block * work.du.shape[2], panel * nr, work.grid[0]
        task = _Task(
            worker=worker,
            x_channel=group * inputs + top,
            rows=min(work.du.shape[2], inputs - top),
            y_channel=group * outputs + left,
            columns=min(nr, outputs - left),
            partials=work.partials.at(split, group, top, 0, left),
        )
        begin, end = work.tiling.count * split // splits, work.tiling.count * (split + 1) // splits
        for first in range(begin, end, _LONGEST_RUN):
            for index in range(first, min(first + _LONGEST_RUN, end)):
                add_to_du(task, index, index == first, g, work)
            sum_taps(task, first == begin, work)

    return claiming("winograd_weight_gradient", add_split)


def _list_products(
    axes: AxisPlans, window: Space, block_size: int
) -> tuple[list[_Product], list[list[Term]]]:
    """The products that are not zero, and for each tap, in reverse, its terms among them."""
    products: list[_Product] = []
    taps: list[list[Term]] = [[] for _ in range(math.prod(window))]
    for weight in whole_weights(axes, window):
        for tap, coefficient in weight.terms:
            taps[tap].append(Term(len(products), coefficient))
        products.append(_Product(point=weight.point, column=weight.piece * block_size))
    return products, taps[::-1]


def plan_partials(conv: Convolution, plan: Plan, choice: Choice, failed: Tensor) -> Tensor:
    """Returns `plan_splits`' memory, and sets `failed` if its sums are void."""
    (groups, inputs, outputs), axes = conv.weight.shape[:3], choice.axes
    (x, x_last), (y, y_last) = with_unit_stride(plan, conv.x), with_unit_stride(plan, conv.y)
    shape, phases = choose_microkernel(plan.device, plan.lanes, outputs), Phases(conv, (0, 0, 0))
    row_bytes = math.prod(len(axis.weights) for axis in axes) * shape.nr * plan.real_bytes  # of dU
    fitting = max(plan.device.cache_bytes * 5 // 8 // row_bytes, plan.lanes)
    block_size = input_block(plan, conv, ceil_div(inputs, fitting), ceil_div(outputs, shape.nr))
    products, taps = _list_products(axes, Space(*conv.weight.shape[3:]), block_size)

    points, pieces = math.prod(a.transform.points for a in axes), math.prod(len(a.starts) for a in axes)
    tile_bytes = 2 * points * (pieces * block_size + shape.nr) * plan.real_bytes  # with what is staged

    def too_large(tiling: Tiling, _pixels: int) -> bool:
        return count_tiles(axes, tiling.size) > min(_MOST_TILES, most_scratch(plan.device) // tile_bytes)

    positions, unit = Extent(x.shape[0], *phases.positions), Space(*(axis.unit for axis in axes))
    tiling, footprint = cut_tiles(positions, [axis.shifts for axis in axes], phases.step, too_large, unit)
    y_footprint, tiles = Footprint(tiling.size, [(0,)] * 3, Space(1, 1, 1)), count_tiles(axes, tiling.size)
    parts = groups, ceil_div(inputs, block_size), ceil_div(outputs, shape.nr)
    partials = plan_splits(plan, conv, math.prod(parts), tiling.count, shape.nr)
    tasks = plan.tasks(partials.shape[0] * math.prod(parts))
    splits, workers = partials.shape[0], tasks.workers
    du = plan_points(plan, len(products), workers, block_size, shape.nr)
    y_strides, m = y_footprint.position_strides(shape.nr), plan_points(plan, points, workers, tiles, shape.nr)
    tile_strides = Space(*(axis.spacing * stride for axis, stride in zip(axes, y_strides[1:], strict=True)))
    # A gradient whose window holds only padding adds nothing, and must stay out of the transforms.
    y_cells = covered_stretches(conv.adjoint()) if conv.border == "zeros" else within(y)
    gradient = _Gradient(
        y=y.array(Axes),
        staging=plan_staging(
            plan, y_footprint, y_cells, pitch=shape.nr, lines=y_footprint.pixels, workers=workers
        ),
        position_strides=y_strides,
        tile_strides=tile_strides,
        m=m,
        table=plan_table(plan, output_matrix, tile_strides, point_strides(choice, m), choice),
        lookahead=plan_inputs_lookahead(plan, y, min(outputs, shape.nr), y_footprint, parts=len(products)),
    )
    cells = covered_stretches(conv)
    work = _Work(
        x=x.array(Axes),
        inputs=plan_inputs(plan, choice, footprint, cells, channels=block_size, tiles=tiles, workers=workers),
        step=phases.step,
        channels=(inputs, outputs),
        grid=(splits, *parts),
        tiling=tiling,
        lookahead=plan_inputs_lookahead(plan, x, block_size, footprint, parts=len(products)),
        products=plan.records(products),
        du=du,
        terms=plan_terms(plan, list_terms(taps), np.arange(len(products)) * du.strides[1]),
        partials=partials.split(2, inputs).array(),
        failed=failed,
    )
    gradients = _kernel(shape, choice.unrolled, x_last, y_last)
    plan.launch_workers(gradients, tasks, tasks, sizes=(gradient, work))
    return partials

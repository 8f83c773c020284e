"""A weight's gradient in half precision: a product whose k counts pixels, which `wgmma` reads transposed.

    for each split of the boxes, group, job (a tile of rows) and tile of columns, a work-group:
        for each of the split's boxes:
            the producer has the TMA copy that box of y, and the job's patches of x, into a stage
            for each 16 pixels:  each consumer adds (its pieces of x) x (y) to its totals
        each consumer stores its partial sums

A piece is the rows for one tap and a block of channels. Taps along one axis share a patch, each further down
in it. A tile of R rows and N columns takes 2 R N operations for each pixel, and with three taps to a patch
it reads R / 3 + N elements from the L2 cache. Device memory sees x and y about once.

Beyond the edge of y, the TMA's zeros would meet values of x, and zero times an infinity is no zero. So where
windows reach that far, boxes must divide y exactly. If none does, see `gathered.py`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ...... import language as lang
from ......dtypes import HALF_TYPES
from ......language import Divisor, Kernel, NdItem, Pointer, Records, Vec
from ......language._hopper import (
    WGMMA_ROWS,
    Matrix,
    await_wgmmas,
    begin_wgmmas,
    commit_wgmmas,
    prefetch_map,
    start_box_copy,
    wgmma,
)
from ......layout import Shape, Tensor, dense_strides
from ......planning.plan import Plan, ceil_div, round_up
from ....work import Address
from ..product import Product, in_chunks
from ..tiles import Totals
from .boxes import Axis, Halo, box_axes, refuse_maps, with_merged_rows
from .outer_tiling import DEPTH, Tiling, Work, choose_tiling, y_row_bytes
from .results import QUAD
from .ring import Ring, Stages, advanced, await_filled, await_vacant, share_roles, vacate
from .tile import Tile


class _Patch(NamedTuple):
    shift: Shape  # of its first tap, along each of the box's axes
    channel: int


class _Piece(NamedTuple):
    start: int  # in a stage, in bytes
    first_row: int  # of the partial sums
    rows: int


class _Operands(NamedTuple):
    x: Address  # a tensor map, like the next
    y: Address
    first_patches: Address  # of each job, and then their number
    patches: Records[_Patch]
    pieces: Records[_Piece]  # a tile's worth for each job
    partials: Address


class _Sizes(NamedTuple):
    grid: tuple[Divisor, ...]  # splits, groups, jobs, tiles of columns
    boxes: int  # of a group
    share: int  # of a split
    box_grid: tuple[Divisor, ...]
    box: Shape
    is_group: Shape  # 1 for the box's axis that counts groups, if any
    down_stride: Shape
    pixels: int  # of a box
    columns: int
    stages: Stages
    patches_start: int  # in a stage, after the box of y
    patch_pitch: int
    patch_bytes: int
    partial_strides: Shape  # of splits, groups and rows


def _producer(tile: Tile) -> Callable[[int, Ring, _Operands, _Sizes], None]:
    @lang.unrolled
    def find_corner(index: int, group: int, s: _Sizes) -> Shape:
        axes = zip(lang.unravel(index, s.box_grid), s.box, s.is_group, strict=True)
        return tuple(i * side + group * is_group for i, side, is_group in axes)

    @lang.unrolled
    def fetch_y(stage: Pointer, filled: Pointer, corner: Shape, left: int, o: _Operands, s: _Sizes) -> None:
        for column in range(0, tile.columns, y_row_bytes(tile) // 2):
            start_box_copy(
                stage + s.pixels * column * 2, o.y, (*corner, column + left * tile.columns), filled
            )

    @lang.unrolled
    def fetch_x(
        target: Pointer, filled: Pointer, corner: Shape, patch: _Patch, o: _Operands, s: _Sizes
    ) -> None:
        axes = zip(corner, s.down_stride, patch.shift, strict=True)
        start_box_copy(
            target, o.x, (*(at * stride + shift for at, stride, shift in axes), patch.channel), filled
        )

    @lang.device_func
    def produce(work_group: int, ring: Ring, o: _Operands, s: _Sizes) -> None:
        prefetch_map(o.x)
        prefetch_map(o.y)
        split, group, job, column_tile = lang.unravel(work_group, s.grid)
        patches, count = o.patches + o.first_patches[job], o.first_patches[job + 1] - o.first_patches[job]
        for index in range(split * s.share, min((split + 1) * s.share, s.boxes)):
            corner = find_corner(index, group, s)
            stage, filled = await_vacant(ring, s.patches_start + count * s.patch_bytes)
            fetch_y(stage, filled, corner, column_tile, o, s)
            for i in range(count):
                fetch_x(stage + (s.patches_start + i * s.patch_pitch), filled, corner, patches[i], o, s)
            ring = advanced(ring)

    return produce


def _consumer(tile: Tile) -> Callable[[int, int, int, Ring, _Operands, _Sizes], None]:
    each, y_bytes, per_strip = tile.columns // 8, y_row_bytes(tile), WGMMA_ROWS // tile.depth
    consumers, per_consumer = tile.consumers, tile.strips * per_strip

    @lang.unrolled
    def begin(pieces: Records[_Piece]) -> tuple[Totals, Shape]:
        return (lang.splat(0.0, 4),) * (each * tile.strips), tuple(
            pieces[i].start for i in range(per_consumer)
        )

    @lang.unrolled
    def start_step(totals: Totals, stage: Pointer, starts: Shape, pixel: int, s: _Sizes) -> Totals:
        sums = list(begin_wgmmas(totals))
        y = Matrix(stage, pixel * y_bytes, y_bytes, transposed_pitch=s.pixels * y_bytes)
        for strip in range(tile.strips):
            first, last = starts[strip * per_strip], starts[(strip + 1) * per_strip - 1]
            x = Matrix(stage, first + pixel * tile.row_bytes, tile.row_bytes, transposed_pitch=last - first)
            own = slice(strip * each, (strip + 1) * each)
            sums[own] = wgmma(tile.dtype, x, y, sums[own])
        commit_wgmmas()
        return tuple(sums)

    @lang.unrolled
    def settle(totals: Totals) -> Totals:
        return await_wgmmas(totals)

    @lang.unrolled
    def write(
        totals: Totals, pieces: Records[_Piece], partials: Pointer, left: int, member: int, s: _Sizes
    ) -> None:
        warp, line, pair = lang.unravel(member, (0, 8, QUAD))
        left = left * tile.columns + 2 * pair
        for strip, half in (divmod(i, 2) for i in range(2 * tile.strips)):
            index, row = lang.div_mod(strip * WGMMA_ROWS + warp * 16 + half * 8 + line, tile.depth)
            target = partials + ((pieces[index].first_row + row) * s.partial_strides[2] + left)
            stop = lang.where(row < pieces[index].rows, s.columns - left, 0)
            for i, total in enumerate(totals[strip * each : (strip + 1) * each]):
                value: Vec = lang.shuffle(total, total, (2 * half, 2 * half + 1))
                lang.when(8 * i < stop, functools.partial(lang.store, target + 8 * i, value))

    @lang.device_func
    def consume(work_group: int, consumer: int, member: int, ring: Ring, o: _Operands, s: _Sizes) -> None:
        split, group, job, column_tile = lang.unravel(work_group, s.grid)
        pieces = o.pieces + (job * consumers + consumer) * per_consumer
        totals, starts = begin(pieces)
        for _ in range(min(s.share, s.boxes - split * s.share)):
            stage = await_filled(ring)
            for pixel in range(0, s.pixels, DEPTH):
                totals = start_step(totals, stage, starts, pixel, s)
            totals = settle(totals)
            ring = vacate(ring, member)
        write(
            totals,
            pieces,
            o.partials + lang.offset((split, group, 0), s.partial_strides),
            column_tile,
            member,
            s,
        )

    return consume


@functools.cache
def _kernel(tile: Tile) -> Kernel:
    take_role = share_roles(tile, _producer(tile), _consumer(tile))

    @lang.kernel
    def hopper_outer_products(item: NdItem, o: _Operands, s: _Sizes) -> None:
        take_role(item, o, s)

    return hopper_outer_products


def find_tiling(plan: Plan, product: Product, dtype: str) -> Tiling | None:
    """None if this kernel cannot take the product."""
    if dtype not in HALF_TYPES or product.lengths or refuse_maps(product, plan.device):
        return None
    product = with_merged_rows(product)
    (phase,), axes = product.phases(), box_axes(product)

    def reads_beyond_y(axis: Axis) -> bool:
        shift = min((0, 0, *tap.shift)[axis.of_tensors] for tap in phase.taps)
        return axis.positions * axis.down_stride + shift < product.x.shape[axis.of_tensors]

    work = Work(
        axes=axes,
        whole=tuple(filter(reads_beyond_y, axes)),
        taps=phase.taps,
        groups=product.x.shape[0],
        channels=product.x.shape[5],
        columns=product.y.shape[5],
        dtype=dtype,
        compute_units=plan.device.compute_units,
    )
    return choose_tiling(work)


def _tables(tiling: Tiling, window: Shape, channels: int) -> tuple[list[int], list[_Patch], list[_Piece]]:
    tile, boxes, firsts, patches, pieces = tiling.tile, tiling.boxes, [0], list[_Patch](), list[_Piece]()
    for job in tiling.jobs:
        for index, patch in enumerate(job):
            patches.append(_Patch(boxes.along((0, 0, *patch[0].tap.shift)), patch[0].channel))
            for below, (channel, _, tap) in enumerate(patch):
                start = (
                    tiling.patches_start
                    + index * tiling.patch_pitch
                    + below * boxes.tap_rows * tile.row_bytes
                )
                row = lang.offset(tap.cell, dense_strides(window)) * channels + channel
                pieces.append(_Piece(start, row, channels - channel))
        pieces += [pieces[-1]._replace(rows=0)] * (-len(pieces) % (tile.rows // tile.depth))
        firsts.append(len(patches))
    return firsts, patches, pieces


def plan_partials(plan: Plan, product: Product, tiling: Tiling) -> Tensor:
    """As (split, group, the window's d, h and w, k, column)."""
    tile, boxes, window = tiling.tile, tiling.boxes, tuple(window.size for window in product.windows)
    product = with_merged_rows(product)
    x, y = (in_chunks(plan, tensor, tile.dtype, whole=False) for tensor in (product.x, product.y))
    (groups, *_, channels), columns, splits = x.shape, y.shape[5], ceil_div(tiling.count, tiling.share)
    partials = plan.scratch((splits, groups, *window, channels, round_up(columns, 8)))
    grid = splits, groups, len(tiling.jobs), ceil_div(columns, tile.columns)
    is_group = boxes.along((1, 0, 0, 0, 0))
    sizes = _Sizes(
        grid=tuple(map(lang.divisor, grid)),
        boxes=tiling.count,
        share=tiling.share,
        box_grid=tuple(lang.divisor(1 if own else n) for n, own in zip(boxes.grid, is_group, strict=True)),
        box=boxes.box,
        is_group=is_group,
        down_stride=boxes.down_stride,
        pixels=tiling.pixels,
        columns=columns,
        stages=Stages(tiling.stages, tiling.stage_bytes),
        patches_start=tiling.patches_start,
        patch_pitch=tiling.patch_pitch,
        patch_bytes=math.prod(boxes.patch) * tile.row_bytes,
        partial_strides=partials.pick([0, 1, 5]).strides,
    )
    firsts, patches, pieces = _tables(tiling, window, channels)
    y_boxes = boxes._replace(axes=tuple(axis._replace(down_stride=1) for axis in boxes.axes), halo=Halo())
    operands = _Operands(
        x=boxes.tensor_map(x, tile.depth),
        y=y_boxes.tensor_map(y, y_row_bytes(tile) // 2),
        first_patches=plan.table(firsts),
        patches=plan.records(patches),
        pieces=plan.records(pieces),
        partials=partials,
    )
    plan.launch_groups(_kernel(tile), math.prod(grid), operands, sizes=sizes, size=tile.items)
    return partials

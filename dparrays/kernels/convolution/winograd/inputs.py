"""V = B^T x B for each Winograd tile of a spatial tile, for the convolution and for its weight gradient.

    stage the spatial tile's inputs as [pixel][channel]
    for each Winograd tile and vector of channels:  load its points, transform each axis in turn, store them

A point takes two or three operations for each axis. x comes from memory once, and V stays in cache.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .... import language as lang
from ....language import Array, Pointer, Records, Vec
from ....layout import Space, dense_strides
from ....planning.deferral import cached_unless_symbolic
from ....planning.plan import Plan, round_up
from ...blocks.gemm.cpu.kernel import spread_pitch
from ..margins import Stretches
from ..spatial_tiles import Extent, Footprint, SpatialTile
from ..staging import Staging, plan_staging, staged_pitch, stager
from .choice import SHORT_PITCH, WIDE_COLUMNS, Choice
from .tables import Table, chosen, plan_table, table_follower
from .transforms import Transforms, input_matrix, nested, transform_inputs


class Column(NamedTuple):
    """One vector of a row of V, which holds the input channels of each piece of the window in turn."""

    staged: int  # from the tile's first input
    v: int
    lanes: int  # that count. The others are overwritten by the next column, or never read.


class Inputs(NamedTuple):
    staging: Staging
    position_strides: Extent  # between the staged inputs of neighbouring positions
    input_strides: Space  # between those of one tile
    spacing: Space  # between the positions of one tile
    outputs: Space  # of one tile
    table: Table
    columns: Records[Column]
    column_count: int
    columns_at_once: int
    origins: Records[Extent]  # for each worker, each tile's first position within the spatial tile
    v: Array  # (worker, point, tile, piece and input channel)


@lang.unrolled
def _count_along(positions: int, outputs: int, spacing: int) -> int:
    """As `AxisPlan.tiles`."""
    unit = outputs * spacing
    return positions // unit * spacing + lang.minimum(positions % unit, spacing)


@lang.unrolled
def _origin_along(tile: int, outputs: int, spacing: int) -> int:
    return tile // spacing * spacing * outputs + tile % spacing


@lang.unrolled
def origins_of(worker: int, inputs: Inputs) -> Records[Extent]:
    origins: Records[Extent] = inputs.origins + worker * inputs.v.shape[2]
    return origins


@lang.device_func
def list_tiles(size: Extent, worker: int, inputs: Inputs) -> int:
    """Fills in the origins for a spatial tile of this size, and counts them."""
    outputs, apart, origins = inputs.outputs, inputs.spacing, origins_of(worker, inputs)
    deep = _count_along(size.d, outputs.d, apart.d)
    high = _count_along(size.h, outputs.h, apart.h)
    wide = _count_along(size.w, outputs.w, apart.w)
    for line in range(size.n * deep * high):
        n, d, h = lang.unravel(line, (size.n, deep, high))
        depth, row = _origin_along(d, outputs.d, apart.d), _origin_along(h, outputs.h, apart.h)
        for w in range(wide):
            origins[line * wide + w] = Extent(n, depth, row, _origin_along(w, outputs.w, apart.w))
    return size.n * deep * high * wide


def input_transformer(kinds: Sequence[Transforms], lanes: int, from_last: bool) -> Callable[..., None]:
    stage = stager(lanes, from_last=from_last, to_last=True)
    follow, follow_wide = (table_follower(vectors, lanes) for vectors in (1, WIDE_COLUMNS))

    @lang.unrolled
    def transform(staged: Pointer, v: Pointer, inputs: Inputs) -> None:
        def read(at: Sequence[int]) -> Vec:
            return lang.load(staged + lang.offset(at, inputs.input_strides), lanes)

        def apply(transforms: Transforms) -> None:
            for point, value in nested(transform_inputs, transforms, read):
                lang.store(v + transforms.number(point) * inputs.v.strides[1], value)

        chosen(inputs.table, kinds, apply)

    @lang.device_func
    def fill_v(
        x: Array, first: int, channels: int, box: SpatialTile, tiles: int, worker: int, inputs: Inputs
    ) -> None:
        staged, origins = stage(x, first, channels, box, worker, inputs.staging), origins_of(worker, inputs)
        for tile in range(tiles):
            source = staged + lang.offset(origins[tile], inputs.position_strides)
            row = inputs.v.at(worker, 0, tile)
            for index in range(0, inputs.column_count, inputs.columns_at_once):
                column = inputs.columns[index]
                if not inputs.table.results:
                    transform(source + column.staged, row + column.v, inputs)
                elif inputs.columns_at_once > 1:
                    follow_wide(source + column.staged, row + column.v, inputs.table, row)
                else:
                    follow(source + column.staged, row + column.v, inputs.table, row)

    return fill_v


def plan_points(plan: Plan, points: int, workers: int, tiles: int, pitch: int) -> Array:
    """(worker, point, tile, column). Each point starts in another cache set: a transform meets them all."""
    memory = plan.scratch((workers, points, spread_pitch(tiles * pitch, plan.lanes)))
    return memory.view((workers, points, tiles, pitch), (*memory.strides[:2], pitch, 1)).array()


def point_strides(choice: Choice, points: Array) -> list[int]:
    """Along each axis, in `plan_points`' memory."""
    return [n * points.strides[1] for n in dense_strides([t.points for t in choice.transforms])]


@cached_unless_symbolic
def _list_columns(starts: tuple[int, ...], channels: int, lanes: int) -> NDArray[np.int64]:
    """`Column`s, for pieces whose staged inputs have these `starts`."""
    columns: list[Column] = []
    for piece, start in enumerate(starts):
        for c in range(0, channels, lanes):
            last, count = columns[-1] if columns else None, min(channels - c, lanes)
            if last and last.staged + last.lanes == start + c and last.lanes + count <= lanes:
                columns[-1] = last._replace(lanes=last.lanes + count)  # few channels share a vector
            else:
                columns.append(Column(start + c, piece * channels + c, count))
    return np.array(columns)


def plan_inputs(
    plan: Plan,
    choice: Choice,
    footprint: Footprint,
    cells: Stretches,
    *,
    channels: int,
    tiles: int,
    workers: int,
) -> Inputs:
    lanes, axes, transforms = plan.lanes, choice.axes, choice.transforms
    pitch = channels if 2 * channels <= lanes else staged_pitch(round_up(channels, lanes), lanes)
    pieces = itertools.product(*[axis.starts for axis in axes])
    columns = _list_columns(tuple(footprint.pixel(start) * pitch for start in pieces), channels, lanes)
    width = Column(*columns[-1].tolist()).v + lanes
    v_pitch = SHORT_PITCH if choice.is_short else staged_pitch(round_up(width, lanes), lanes)
    v = plan_points(plan, math.prod(t.points for t in transforms), workers, tiles, v_pitch)
    strides = Space(*(a.gap * stride * pitch for a, stride in zip(axes, footprint.strides[1:], strict=True)))
    table = plan_table(plan, input_matrix, strides, point_strides(choice, v), choice)
    return Inputs(
        staging=plan_staging(plan, footprint, cells, pitch=pitch, lines=footprint.pixels, workers=workers),
        position_strides=footprint.position_strides(pitch),
        input_strides=strides,
        spacing=Space(*(axis.spacing for axis in axes)),
        outputs=Space(*(t.outputs for t in transforms)),
        table=table,
        columns=plan.records(columns, Column(0, 0, 0)),
        column_count=len(columns),
        columns_at_once=WIDE_COLUMNS if table.results and channels % (WIDE_COLUMNS * lanes) == 0 else 1,
        origins=plan.scratch_records(workers * tiles, Extent(0, 0, 0, 0)),
        v=v,
    )

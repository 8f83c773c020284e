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

from ....lang import Array, Pointer, Records, device_func, load, minimum, offset, store, unravel, unrolled
from ....layout import Space, dense_strides
from ....plan import Plan, round_up
from ...blocks.gemm.cpu.kernel import spread_pitch
from ..spatial_tiles import Extent, Footprint, SpatialTile
from ..staging import Staging, plan_staging, staged_pitch, stager
from .choice import AxisPlan
from .transforms import Transform, Transforms, nested, transform_inputs

SHORT_PITCH = 48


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
    columns: Records[Column]
    column_count: int
    origins: Records[Extent]  # for each worker, each tile's first position within the spatial tile
    v: Array  # (worker, point, tile, piece and input channel)


@unrolled
def _count_along(positions: int, transform: Transform, spacing: int) -> int:
    """As `AxisPlan.tiles`."""
    unit = transform.outputs * spacing
    return positions // unit * spacing + minimum(positions % unit, spacing)


@unrolled
def _origin_along(tile: int, transform: Transform, spacing: int) -> int:
    return tile // spacing * spacing * transform.outputs + tile % spacing


@unrolled
def origins_of(worker: int, inputs: Inputs) -> Records[Extent]:
    origins: Records[Extent] = inputs.origins + worker * inputs.v.shape[2]
    return origins


def tile_lister(transforms: Transforms) -> Callable[[Extent, int, Inputs], int]:
    @device_func
    def list_tiles(size: Extent, worker: int, inputs: Inputs) -> int:
        """Fills in the origins for a spatial tile of this size, and counts them."""
        apart, origins = inputs.spacing, origins_of(worker, inputs)
        deep = _count_along(size.d, transforms.d, apart.d)
        high = _count_along(size.h, transforms.h, apart.h)
        wide = _count_along(size.w, transforms.w, apart.w)
        for line in range(size.n * deep * high):
            n, d, h = unravel(line, (size.n, deep, high))
            for w in range(wide):
                origins[line * wide + w] = Extent(
                    n,
                    _origin_along(d, transforms.d, apart.d),
                    _origin_along(h, transforms.h, apart.h),
                    _origin_along(w, transforms.w, apart.w),
                )
        return size.n * deep * high * wide

    return list_tiles


def input_transformer(transforms: Transforms, lanes: int, from_last: bool) -> Callable[..., None]:
    stage, numbers = (
        stager(lanes, from_last=from_last, to_last=True),
        dense_strides([t.points for t in transforms]),
    )

    @unrolled
    def transform(staged: Pointer, strides: Space, v: Pointer, plane: int) -> None:
        for point, value in nested(
            transform_inputs, transforms, lambda at: load(staged + offset(at, strides), lanes)
        ):
            store(v + offset(point, numbers) * plane, value)

    @device_func
    def fill_v(
        x: Array, first: int, channels: int, box: SpatialTile, tiles: int, worker: int, inputs: Inputs
    ) -> None:
        staged, origins = stage(x, first, channels, box, worker, inputs.staging), origins_of(worker, inputs)
        for tile in range(tiles):
            source, row = (
                staged + offset(origins[tile], inputs.position_strides),
                inputs.v.at(worker, 0, tile),
            )
            for index in range(inputs.column_count):
                column = inputs.columns[index]
                transform(source + column.staged, inputs.input_strides, row + column.v, inputs.v.strides[1])

    return fill_v


def plan_points(plan: Plan, points: int, workers: int, tiles: int, pitch: int) -> Array:
    """(worker, point, tile, column). Each point starts in another cache set: a transform meets them all."""
    memory = plan.scratch((workers, points, spread_pitch(tiles * pitch, plan.lanes)))
    return memory.view((workers, points, tiles, pitch), (*memory.strides[:2], pitch, 1)).array()


def plan_inputs(
    plan: Plan, axes: Sequence[AxisPlan], footprint: Footprint, *, channels: int, tiles: int, workers: int
) -> Inputs:
    lanes = plan.lanes
    pitch = channels if 2 * channels <= lanes else staged_pitch(round_up(channels, lanes), lanes)
    columns: list[Column] = []
    for piece, start in enumerate(itertools.product(*(axis.starts for axis in axes))):
        for c in range(0, channels, lanes):
            new = Column(
                staged=footprint.pixel(start) * pitch + c,
                v=piece * channels + c,
                lanes=min(channels - c, lanes),
            )
            if (
                columns
                and columns[-1].staged + columns[-1].lanes == new.staged
                and columns[-1].lanes + new.lanes <= lanes
            ):
                new = columns[-1]._replace(
                    lanes=columns.pop().lanes + new.lanes
                )  # few channels share a vector
            columns.append(new)
    depth = columns[-1].v + lanes
    v_pitch = SHORT_PITCH if depth <= SHORT_PITCH else staged_pitch(round_up(depth, lanes), lanes)
    gaps = zip(axes, footprint.strides[1:], strict=True)
    return Inputs(
        staging=plan_staging(plan, footprint, pitch=pitch, lines=footprint.pixels, workers=workers),
        position_strides=footprint.position_strides(pitch),
        input_strides=Space(*(axis.gap * stride * pitch for axis, stride in gaps)),
        spacing=Space(*(axis.spacing for axis in axes)),
        columns=plan.records(columns),
        column_count=len(columns),
        origins=plan.scratch_records(workers * tiles, Extent(0, 0, 0, 0)),
        v=plan_points(plan, math.prod(axis.transform.points for axis in axes), workers, tiles, v_pitch),
    )

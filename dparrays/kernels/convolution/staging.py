"""Copies a spatial tile's inputs into a core's own memory: as reals, with their border, in either order."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, cast

from ... import language as lang
from ...language import Array, Pointer, Records
from ...layout import Space
from ...planning.plan import COUNTERS_IN_A_LINE, Plan, round_up
from ..blocks.copy.movers import mover
from ..blocks.epilogue import plain
from ..blocks.gemm.cpu.schedule import Span
from .margins import Stretch, Stretches
from .spatial_tiles import AxisFootprint, Extent, Footprint, SpatialTile


class Run(NamedTuple):
    """Cells that are adjacent both in x and once staged."""

    source: int
    target: int
    length: int


class Cut(NamedTuple):
    """What a run takes from one stretch of x."""

    source: int  # counted from the tile's first position times `step`
    target: int
    length: int
    start: int  # of the stretch
    stop: int


class StagedAxis(NamedTuple):
    cuts: Records[Cut]
    count: int  # type: ignore[assignment]
    step: int
    unpadded: Span  # the values of `position * step` for which a tile reads only x's first stretch


class Staging(NamedTuple):
    d: StagedAxis
    h: StagedAxis
    w: StagedAxis
    strides: Extent  # in staged pixels
    pitch: int  # between staged pixels if channels are last, and otherwise between channels
    memory: Array  # (worker, element)
    zeroed: Array  # (worker, axis): the `_padding_key` of the tile whose zeros the memory holds


def staged_pitch(channels: int, lanes: int) -> int:
    return channels + lanes * (channels % 128 == 0)  # keeps neighbouring pixels in different cache sets


def _staged_axis(plan: Plan, footprint: AxisFootprint, step: int, stretches: list[Stretch]) -> StagedAxis:
    runs = [Run(source=footprint.pieces[0][0], target=0, length=0)]
    for source, length in footprint.pieces:
        last = runs[-1]
        if source == last.source + last.length:
            runs[-1] = last._replace(length=last.length + length)
        else:
            runs.append(Run(source=source, target=last.target + last.length, length=length))
    highest = runs[-1].source + runs[-1].length - 1
    cuts = [Cut(r.source - s.shift, r.target, r.length, s.start, s.stop) for s in stretches for r in runs]
    start, stop, shift = stretches[0]
    unpadded = Span(start + shift - runs[0].source, stop + shift - highest)
    return StagedAxis(plan.records(cuts), count=len(cuts), step=step, unpadded=unpadded)


def plan_staging(
    plan: Plan, footprint: Footprint, cells: Stretches, *, pitch: int, lines: int, workers: int
) -> Staging:
    """For `lines` pixels or channels, from any of whose elements a vector may be read.

    Where none of the `cells` stands, there are zeros.
    """
    d, h, w = (_staged_axis(plan, *axis) for axis in zip(footprint.axes, footprint.step, cells, strict=True))
    memory = plan.scratch((workers, round_up(lines * pitch, plan.lanes) + plan.lanes))
    zeroed = plan.counters(workers * COUNTERS_IN_A_LINE).reshaped((workers, COUNTERS_IN_A_LINE))
    return Staging(
        d, h, w, strides=footprint.strides, pitch=pitch, memory=memory.array(), zeroed=zeroed.array()
    )


@lang.unrolled
def _existing(axis: StagedAxis, index: int, position: int) -> Run:
    """The part of a cut that lies within its stretch, with its source counted from the start of x."""
    cut = axis.cuts[index]
    source = position * axis.step + cut.source
    skipped = lang.maximum(cut.start - source, 0)
    length = lang.minimum(cut.length, cut.stop - source) - skipped
    return Run(source=source + skipped, target=cut.target + skipped, length=lang.maximum(length, 0))


@lang.unrolled
def _padding_key(corner: Extent, s: Staging) -> Space:
    """Equal for tiles whose padding lies in the same cells, and zero for those that have none."""

    def key(first: int, axis: StagedAxis) -> int:
        is_padded = (first * axis.step < axis.unpadded.start) | (first * axis.step >= axis.unpadded.stop)
        return cast("int", lang.where(is_padded, first + 1, 0))

    return Space(*map(key, corner[1:], (s.d, s.h, s.w)))


def stager(lanes: int, *, from_last: bool, to_last: bool) -> Callable[..., Pointer]:
    """`stage(x, first_channel, channels, tile, worker, staging)` gives the copy. Flags place channels."""
    move = mover(lanes, transposed=from_last != to_last)

    @lang.device_func
    def stage_plane(
        plane: Pointer, x: Array, channels: int, corner: Extent, staged: Pointer, s: Staging
    ) -> None:
        strides, pixel = x.strides, s.pitch if to_last else 1
        for j in range(s.h.count):
            rows = _existing(s.h, j, corner.h)
            for k in range(s.w.count if rows.length else 0):
                columns = _existing(s.w, k, corner.w)
                # Rows that follow on without padding move as one line.
                follow = columns.length == s.strides.h and strides.h == columns.length * (
                    strides.w if from_last else 1
                )
                joined = max(rows.length, 1) if follow else 1
                for h in range(0, rows.length if columns.length else 0, joined):
                    source = plane + ((rows.source + h) * strides.h + columns.source * strides.w)
                    line = staged + ((rows.target + h) * s.strides.h + columns.target) * pixel
                    if from_last:
                        move(source, strides.w, plain(line), s.pitch, joined * columns.length, channels)
                    else:
                        move(source, strides.c, plain(line), s.pitch, channels, joined * columns.length)

    @lang.device_func
    def stage(
        x: Array, first_channel: int, channels: int, tile: SpatialTile, worker: int, s: Staging
    ) -> Pointer:
        staged, zeroed, key = s.memory.at(worker), s.zeroed.at(worker), _padding_key(tile.corner, s)
        if key.d + key.h + key.w > 0 and key != (zeroed[0], zeroed[1], zeroed[2]):
            for at in range(0, s.memory.shape[1], lanes):
                lang.store(staged + at, lang.splat(0.0, lanes))
        zeroed[0], zeroed[1], zeroed[2] = key
        block = channels if from_last else lanes  # the hardware prefetches only so many streams
        for c in range(0, channels, block):
            for n in range(tile.size.n):
                for i in range(s.d.count):
                    planes = _existing(s.d, i, tile.corner.d)
                    for d in range(planes.length):
                        source = x.at(tile.corner.n + n, first_channel + c, planes.source + d)
                        pixel = lang.offset((n, planes.target + d), s.strides[:2])
                        target = staged + (pixel * s.pitch + c if to_last else c * s.pitch + pixel)
                        stage_plane(source, x, min(block, channels - c), tile.corner, target, s)
        return staged

    return stage

"""The tasks of `cpu_layer`'s loop, and the way from a task's sums to y.

A task is one spatial tile by one panel of NR output channels. Its sums are [pixel, in y's order][NR].
They hold every phase along w, and along h too if there are few, so that y is written in whole rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ... import language as lang
from ...language import Array, Pointer, Records
from ...layout import Axes, Space
from ...planning.plan import Tasks
from ..blocks.copy.movers import mover
from ..blocks.epilogue import Epilogue, Output
from ..blocks.gemm.cpu.epilogue import copy_bias
from ..blocks.gemm.cpu.kernel import Microkernel, Placement
from ..blocks.gemm.cpu.schedule import Span
from ..blocks.work import Address, moved
from .lookahead import Lookahead, prefetch_part
from .margins import Stretch
from .phases import Tap
from .spatial_tiles import Extent, SpatialTile, Tiling, locate


class Kind(NamedTuple):
    """What a kernel is compiled for."""

    shape: Microkernel
    from_last: bool  # whether x has its channels last
    to_last: bool  # and y
    epilogue: Epilogue


class Phase(NamedTuple):
    cell: Space  # of y, that its first position gives
    taps: Span
    sums: int  # where its first position's lie
    is_last_held: bool


class Layer(NamedTuple):
    x: Array
    weight: Array  # as given, from its first tap: (group, input channel, output channel)
    bias: Address
    y: Array
    out: Output
    merged: int  # how many of the weight's groups the kernel takes as one
    grid: tuple[int, int, int]  # of tasks: groups, spatial tiles and panels
    tasks: Tasks
    tiling: Tiling
    phases: Records[Phase]
    phase_count: int
    taps: Records[Tap]
    stretches: Records[Stretch]  # of x, along d, then h, then w
    stretch_counts: Space
    up_stride: Space
    step: Space
    held_rows: int  # phases along h whose sums are held at once: all or one
    sum_strides: Extent  # from one position to the next
    sums: Array  # (worker, element), after NR elements for the panel's bias
    parts: int  # in which a task prefetches its box of y, and its share of the next box of x
    x_box: Lookahead
    y_box: Lookahead


class Task(NamedTuple):
    worker: int
    group: int
    panel: int
    tile: SpatialTile
    channels: int  # of the panel, that exist
    out: Output  # from the panel's first channel on
    sums: Pointer
    bias: Pointer  # NR reals
    next_x: Pointer  # the corner of the next tile


@lang.unrolled
def open_task(index: int, worker: int, shape: Microkernel, layer: Layer) -> Task:
    group, tile_index, panel = lang.unravel(index, layer.grid)
    outputs, bias = layer.weight.shape[2] * layer.merged, layer.sums.at(worker)
    first, channels = group * outputs + panel * shape.nr, lang.minimum(outputs - panel * shape.nr, shape.nr)
    copy_bias(layer.bias + first, channels, bias, shape)
    next_group, following = lang.unravel(index // layer.grid[2] + 1, layer.grid[:2])
    corner = locate(following, layer.tiling).corner
    channel = next_group * layer.weight.shape[1] * layer.merged
    return Task(
        worker=worker,
        group=group,
        panel=panel,
        tile=locate(tile_index, layer.tiling),
        channels=channels,
        out=moved(layer.out, first * layer.y.strides.c),
        sums=bias + shape.nr,
        bias=bias,
        next_x=input_of(corner, channel, layer.x, layer.step),
    )


@lang.unrolled
def cell_of(position: Extent, phase: Phase, layer: Layer) -> Axes:
    """Its place in y, which may lie beyond either end."""
    cells = zip(position[1:], layer.up_stride, phase.cell, strict=True)
    return Axes(position.n, 0, *(at * stride + cell for at, stride, cell in cells))


@lang.unrolled
def input_of(position: Extent, channel: int, x: Array, step: Sequence[int]) -> Pointer:
    """What a position reads at a shift of zero."""
    return x.at(position.n, channel, *(at * size for at, size in zip(position[1:], step, strict=True)))


class Ahead(NamedTuple):
    """What the tiles of one product prefetch."""

    x: Pointer
    x_box: Lookahead
    x_part: int  # of the first tile
    out: Output
    y_box: Lookahead
    y_part: int


@lang.unrolled
def look_ahead(task: Task, product: int, rows: int, kind: Kind, layer: Layer) -> Ahead:
    part = product * lang.blocks_in(rows, kind.shape.mr)
    out = moved(task.out, lang.offset(cell_of(task.tile.corner, layer.phases[0], layer), layer.y.strides))
    return Ahead(task.next_x, layer.x_box, task.panel * layer.parts + part, out, layer.y_box, part)


def prefetch_ahead(ahead: Ahead, kind: Kind, at: Placement) -> None:
    def prefetch_both() -> None:
        tile = at.top // kind.shape.mr
        results = [ahead.out.y, *[ahead.out.residual] * kind.epilogue.has_residual]
        prefetch_part([ahead.x], ahead.x_box, ahead.x_part + tile)
        prefetch_part(results, ahead.y_box, ahead.y_part + tile)

    lang.when(at.is_last, prefetch_both)


def sums_writer(kind: Kind) -> Callable[[Task, Phase, Layer], None]:
    nr, to_last = kind.shape.nr, kind.to_last
    move = mover(kind.shape.lanes, kind.epilogue, transposed=not to_last)

    @lang.device_func
    def write_sums(task: Task, last_held: Phase, layer: Layer) -> None:
        """Moves the sums that are held through the epilogue, and leaves out those beyond y."""
        y, strides, size, up = layer.y.shape, layer.y.strides, task.tile.size, layer.up_stride
        first, spacing = cell_of(task.tile.corner, last_held, layer), up.h // layer.held_rows
        top, left = first.h - (layer.held_rows - 1), first.w - (up.w - 1)
        first_row = lang.blocks_in(max(-top, 0), spacing)
        rows = min(size.h * layer.held_rows, lang.blocks_in(max(y.h - top, 0), spacing)) - first_row
        skipped = max(-left, 0)
        pixels = min(size.w * up.w, y.w - left) - skipped
        line, pitch = layer.sum_strides.h // layer.held_rows, strides.w if to_last else strides.c
        follow = line == pixels * nr and spacing * strides.h == pixels * strides.w  # then they move as one
        joined = max(rows, 1) if follow else 1
        for n in range(size.n):
            for d in range(size.d):
                depth = first.d + d * up.d
                for row in range(first_row, first_row + rows if 0 <= depth < y.d else 0, joined):
                    source = task.sums + (
                        lang.offset((n, d), layer.sum_strides[:2]) + row * line + skipped * nr
                    )
                    at = lang.offset((first.n + n, 0, depth, top + row * spacing, left + skipped), strides)
                    move(source, nr, moved(task.out, at), pitch, joined * pixels, task.channels)

    return write_sums

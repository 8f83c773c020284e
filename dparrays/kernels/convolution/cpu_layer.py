"""What the CPU's dense and Winograd kernels share: the tasks, and the way from a task's sums to y.

A task is one spatial tile by one panel of NR output channels. Its sums are [pixel, in y's order][NR].
They hold every phase along w, and along h too if there are few, so that y is written in whole rows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...lang import Array, Pointer, Records, blocks_in, device_func, minimum, offset, unravel, unrolled
from ...layout import CHANNELS_LAST, Axes, Space, dense_strides
from ...plan import Plan, ceil_div, round_up
from ...problems import Convolution
from ..blocks.copy import image_order, packed, packed_result, parameter, with_unit_stride
from ..blocks.copy.movers import mover
from ..blocks.epilogue import Epilogue, Output, output
from ..blocks.gemm.cpu.epilogue import copy_bias
from ..blocks.gemm.cpu.kernel import Microkernel
from ..blocks.gemm.cpu.schedule import Span, spans
from ..blocks.work import Address, moved
from .phases import Phases
from .spatial_tiles import Extent, Footprint, SpatialTile, Tiling, locate
from .staging import Staging, plan_staging

_MOST_PHASES = 9  # whose sums are held at once, if they span more than one row


class Kind(NamedTuple):
    """What a kernel is compiled for."""

    shape: Microkernel
    from_last: bool  # whether x has its channels last
    to_last: bool
    epilogue: Epilogue


class Phase(NamedTuple):
    cell: Space  # of y, that its first position gives
    taps: Span
    sums: int  # where its first position's lie
    is_last_held: bool


class Tap(NamedTuple):
    place: Space  # in the window
    shift: Space
    staged: int  # the offset of the first position's input


class Layer(NamedTuple):
    x: Array
    weight: Array  # as given: (group, input channel, output channel, d, h, w)
    bias: Address
    y: Array
    out: Output
    tasks: tuple[int, int, int]  # groups, spatial tiles and panels
    tiling: Tiling
    staging: Staging
    phases: Records[Phase]
    phase_count: int
    taps: Records[Tap]
    up_stride: Space
    held_rows: int  # phases along h whose sums are held at once: all or one
    staged_strides: Extent  # from one position to the next, like the following
    sum_strides: Extent
    staged: Array  # (worker, elements), like the following
    sums: Array
    panel_bias: Array


class Task(NamedTuple):
    group: int
    tile_index: int
    panel: int
    tile: SpatialTile
    channels: int  # of the panel, that exist
    out: Output  # from the panel's first channel on
    staged: Pointer
    sums: Pointer
    bias: Pointer  # NR reals


@unrolled
def open_task(index: int, worker: int, shape: Microkernel, layer: Layer) -> Task:
    group, tile_index, panel = unravel(index, layer.tasks)
    outputs, bias = layer.weight.shape[2], layer.panel_bias.at(worker)
    first, channels = group * outputs + panel * shape.nr, minimum(outputs - panel * shape.nr, shape.nr)
    copy_bias(layer.bias + first, channels, bias, shape)
    return Task(
        group=group,
        tile_index=tile_index,
        panel=panel,
        tile=locate(tile_index, layer.tiling),
        channels=channels,
        out=moved(layer.out, first * layer.y.strides.c),
        staged=layer.staged.at(worker),
        sums=layer.sums.at(worker),
        bias=bias,
    )


@unrolled
def first_cell(tile: SpatialTile, phase: Phase, layer: Layer) -> Axes:
    """The place in y of the tile's first position, which may lie before y's start."""
    cells = zip(tile.corner[1:], layer.up_stride, phase.cell, strict=True)
    return Axes(tile.corner.n, 0, *(position * stride + cell for position, stride, cell in cells))


def sums_writer(kind: Kind) -> Callable[[Task, Phase, Layer], None]:
    move, nr, to_last = (
        mover(kind.shape.lanes, kind.epilogue, transposed=not kind.to_last),
        kind.shape.nr,
        kind.to_last,
    )

    @device_func
    def write_sums(task: Task, last_held: Phase, layer: Layer) -> None:
        """Moves the sums that are held through the epilogue, and leaves out those beyond y."""
        y, strides, size, up = layer.y.shape, layer.y.strides, task.tile.size, layer.up_stride
        first, spacing = first_cell(task.tile, last_held, layer), up.h // layer.held_rows
        top, left = first.h - (layer.held_rows - 1), first.w - (up.w - 1)
        first_row = blocks_in(max(-top, 0), spacing)
        rows = min(size.h * layer.held_rows, blocks_in(max(y.h - top, 0), spacing)) - first_row
        skipped = max(-left, 0)
        pixels = min(size.w * up.w, y.w - left) - skipped
        line, pitch = layer.sum_strides.h // layer.held_rows, strides.w if to_last else strides.c
        follow = line == pixels * nr and spacing * strides.h == pixels * strides.w  # then they move as one
        joined = max(rows, 1) if follow else 1
        for n in range(size.n):
            for d in range(size.d):
                depth = first.d + d * up.d
                for row in range(first_row, first_row + rows if 0 <= depth < y.d else 0, joined):
                    source = task.sums + (offset((n, d), layer.sum_strides[:2]) + row * line + skipped * nr)
                    at = offset((first.n + n, 0, depth, top + row * spacing, left + skipped), strides)
                    move(source, nr, moved(task.out, at), pitch, joined * pixels, task.channels)

    return write_sums


def held_phases(phases: Phases) -> Space:
    return Space(
        1, phases.stride.h if phases.stride.h * phases.stride.w <= _MOST_PHASES else 1, phases.stride.w
    )


def staged_pitch(channels: int, lanes: int) -> int:
    return channels + lanes * (channels % 128 == 0)  # keeps neighbouring pixels in different cache sets


def is_uneven(tasks: int, cores: int) -> bool:
    return tasks < 8 * cores and tasks % cores > 0


def _phase_records(phases: Phases, sum_strides: Space) -> list[Phase]:
    held = held_phases(phases)
    return [
        Phase(
            cell=Space(*(r - lead for r, lead in zip(phase, phases.lead, strict=True))),
            taps=taps,
            sums=offset([r % count for r, count in zip(phase, held, strict=True)], sum_strides),
            is_last_held=(index + 1) % math.prod(held) == 0,
        )
        for index, (phase, taps) in enumerate(
            zip(itertools.product(*map(range, phases.stride)), spans(phases.taps), strict=True)
        )
    ]


@contextmanager
def plan_layer(
    problem: Convolution,
    plan: Plan,
    shape: Microkernel,
    phases: Phases,
    tiling: Tiling,
    footprint: Footprint,
    pitch: int,
) -> Iterator[tuple[Kind, Layer]]:
    """For the launches inside the block. The taps of `phases` are numbered in C order."""
    (x, from_last), order = with_unit_stride(plan, problem.x), image_order(problem.y)
    residual = problem.residual and packed(plan, problem.residual, order)
    tasks = problem.groups, tiling.count, ceil_div(problem.group_outputs, shape.nr)
    workers, held = plan.workers(math.prod(tasks)), Extent(1, *held_phases(phases))
    sums = plan.scratch((workers, *map(math.prod, zip(tiling.size, held, strict=True)), shape.nr))
    taps = [
        Tap(Space(*unravel(index, problem.weight.shape[3:])), shift, staged=footprint.pixel(shift) * pitch)
        for index, shift in itertools.chain(*phases.taps)
    ]
    kind = Kind(
        shape=shape,
        from_last=from_last or problem.group_inputs == 1,  # then there is nothing to transpose
        to_last=order == CHANNELS_LAST,
        epilogue=Epilogue(problem.activation.function, residual is not None),
    )
    with packed_result(plan, problem.y, order) as y:
        y = y.view(y.shape, dense_strides(y.shape, order))  # also along axes of size 1
        yield (
            kind,
            Layer(
                x=x.array(Axes),
                weight=problem.weight.array(),
                bias=parameter(plan, problem.bias, y.shape[1]),
                y=y.array(Axes),
                out=output(y, residual, problem.activation.parameters),
                tasks=tasks,
                tiling=tiling,
                staging=plan_staging(plan, footprint, pitch),
                phases=plan.records(_phase_records(phases, Space(*sums.strides[2:5]))),
                phase_count=len(phases.taps),
                taps=plan.records(taps),
                up_stride=phases.stride,
                held_rows=held.h,
                staged_strides=footprint.position_strides(pitch),
                sum_strides=Extent(*map(math.prod, zip(sums.strides[1:5], held, strict=True))),
                staged=plan.scratch((workers, round_up(footprint.pixels * pitch, plan.lanes))).array(),
                sums=sums.array(),
                panel_bias=plan.scratch((workers, shape.nr)).array(),
            ),
        )

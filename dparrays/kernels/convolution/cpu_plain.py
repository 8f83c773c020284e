"""A task's sums as the formula has them, for when NaN or infinity is about.

The quick kernels make NaN where the formula does not: Winograd's transforms spread it over a whole tile,
and an infinity times the zeros around x or between merged groups is NaN too. This reads the caller's x and
weights where they lie, and multiplies no such zero. It is a few times slower.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from ... import language as lang
from ...language import Pointer
from ..blocks.gemm.cpu.kernel import A, B, Microkernel, Placement, Tile, load_row, macro_kernel, store_row
from ..blocks.gemm.cpu.schedule import Segment, Span
from .cpu_tasks import Layer, Phase, Task, input_of
from .phases import Tap
from .spatial_tiles import Extent

_DEPTH = 64  # input channels at a time


class _Sums(NamedTuple):
    """The GEMM's C."""

    start: Pointer
    pitch: int
    columns: Span  # those of the group at hand


@lang.unrolled
def _add_to_columns(c: _Sums, tile: Tile, at: Placement) -> None:
    (row,), lanes, target = tile, tile[0][0].lanes, c.start + at.top * c.pitch
    masks = (
        lang.lanes_between(c.columns.start - j * lanes, c.columns.stop - j * lanes, lanes)
        for j in range(len(row))
    )
    totals = zip(masks, load_row(target, len(row), lanes), row, strict=True)
    store_row(target, [lang.where(mask, total + product, total) for mask, total, product in totals])


@lang.unrolled
def _reaching(task: Task, tap: Tap, box: int, layer: Layer) -> tuple[Extent, Extent, int]:
    """The positions whose input at this tap lies in a box of x, which is one stretch along each axis.

    They are a corner and a size within the tile. With them comes the offset in x of the tap's inputs.
    """
    corner, size = task.tile
    d, h, w = lang.unravel(box, layer.stretch_counts)
    deep, high, _ = layer.stretch_counts
    starts, counts, shifts = [0], [size.n], []
    for axis, stretch in enumerate(layer.stretches[i] for i in (d, deep + h, deep + high + w)):
        step, shift = layer.step[axis], tap.shift[axis] - stretch.shift
        first = corner[1 + axis] * step + shift
        start, stop = (
            lang.blocks_in(lang.maximum(end - first, 0), step) for end in (stretch.start, stretch.stop)
        )
        starts.append(start)
        counts.append(lang.maximum(lang.minimum(stop, size[1 + axis]) - start, 0))
        shifts.append(shift)
    return Extent(*starts), Extent(*counts), lang.offset(shifts, layer.x.strides[2:])


@functools.cache
def plain_summer(shape: Microkernel) -> Callable[[Task, Phase, Layer], None]:
    multiply_block = macro_kernel(shape._replace(heights=(1,), numbers="reals"), _add_to_columns)
    vectors, lanes, nr, panel_size = shape.vectors, shape.lanes, shape.nr, _DEPTH * shape.nr

    @lang.device_func
    def add_tap(
        task: Task, tap: Tap, pixels: Pointer, panel: Pointer, segment: Segment, sums: _Sums, layer: Layer
    ) -> None:
        strides, step, counts = layer.x.strides, layer.step, layer.stretch_counts
        steps = strides.n, strides.d * step.d, strides.h * step.h, strides.w * step.w
        b = B(start=panel, pitch=lanes, step=nr)
        for box in range(counts.d * counts.h * counts.w):
            start, reached, shift = _reaching(task, tap, box, layer)
            for line in range(reached.n * reached.d * reached.h):
                n, d, h = lang.unravel(line, reached[:3])
                at = n, start.d + d, start.h + h, start.w
                a = A(start=pixels + (shift + lang.offset(at, steps)), rows=steps[3], step=strides.c)
                c = _Sums(sums.start + lang.offset(at, layer.sum_strides), sums.pitch, sums.columns)
                multiply_block(a, b, c, reached.w, segment, 1, False, False)

    @lang.device_func
    def sum_plainly(task: Task, phase: Phase, layer: Layer) -> None:
        x, weight, size, sums = layer.x, layer.weight, task.tile.size, task.sums + phase.sums
        panel, inputs, outputs = lang.private_array(panel_size), weight.shape[1], weight.shape[2]
        for position in range(size.n * size.d * size.h * size.w):
            store_row(
                sums + lang.offset(lang.unravel(position, size), layer.sum_strides),
                load_row(task.bias, vectors, lanes),
            )
        grid = layer.merged, phase.taps.stop - phase.taps.start, lang.blocks_in(inputs, _DEPTH)
        for part in range(grid[0] * grid[1] * grid[2]):
            member, index, block = lang.unravel(part, grid)
            group = task.group * layer.merged + member
            tap = layer.taps[phase.taps.start + index]
            first = block * _DEPTH
            columns = Span(member * outputs, min((member + 1) * outputs, task.channels))
            segment = Segment(a=0, b=0, depth=min(_DEPTH, inputs - first))
            for column in range(columns.start, columns.stop):
                source = weight.at(group, first, task.panel * nr + column - columns.start) + tap.weight_offset
                for k in range(segment.depth):
                    panel[k * nr + column] = source[k * weight.strides[1]]
            pixels = input_of(task.tile.corner, group * inputs + first, x, layer.step)
            add_tap(task, tap, pixels, panel, segment, _Sums(sums, layer.sum_strides.w, columns), layer)

    return sum_plainly

"""Cuts the positions into boxes whose inputs, padded with zeros, fit one core's cache."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ...lang import Pointer, device_func, minimum, offset, private_array, splat, store, unravel, unrolled
from ...layout import Axes, Space, Tensor, dense_strides
from ...plan import ceil_div, round_up
from ..blocks.copy.movers import mover
from ..blocks.epilogue import plain
from .phases import Phases

_LISTED_LINES = 64
_LISTED_NUMBERS = 3 * _LISTED_LINES


class Box(NamedTuple):
    n: int
    d: int
    h: int
    w: int


class Boxes(NamedTuple):
    count: int  # type: ignore[assignment]
    grid: Box
    size: Box
    positions: Box
    staged: Box  # a box's size with its halo
    steps: Box  # between pixels of the staged box
    step: Space  # between the inputs of neighbouring positions
    lowest_shift: Space
    # Widely dilated taps read runs of cells that start a period apart. Only the runs are staged.
    run: Space
    period: Space
    x: Axes
    x_strides: Axes

    def shift_offset(self, shift: Space) -> int:
        """The distance in a staged box from a position to its input at this shift."""
        axes = zip(shift, self.lowest_shift, self.run, self.period, self.steps[1:], strict=True)
        return sum(
            ((at - low) // period * run + (at - low) % period) * step for at, low, run, period, step in axes
        )

    def without_halo(self, y: Tensor) -> Boxes:
        """The same boxes in the convolution's output."""
        cells, steps = Space(*self.size[1:]), Box(*dense_strides(self.size))
        plain = Space(1, 1, 1), Space(0, 0, 0), cells, cells, Axes(*y.shape), Axes(*y.strides)
        return Boxes(self.count, self.grid, self.size, self.positions, self.size, steps, *plain)


def _staged_axis(size: int, step: int, halo: int, period: int) -> tuple[int, int, int]:
    """The cells that are staged along one axis, their run and their period."""
    run = (size - 1) * step + 1
    return (run * (halo // period + 1), run, period) if period > run else (run + halo,) * 3


def cut_boxes(
    x: Tensor, phases: Phases, too_large: Callable[[int, int, int], bool], abreast: int = 1
) -> Boxes:
    """Split evenly until `too_large(positions, staged pixels, boxes)` is false, or can be no more.

    A box's width is a multiple of `abreast`.
    """
    positions, halo, parts = Box(x.shape[0], *phases.positions), (0, *phases.halo), [1, 1, 1, 1]
    while True:
        size = Box(*map(ceil_div, positions, parts))
        size = size._replace(w=round_up(size.w, abreast))
        divisible = [axis for axis, least in enumerate((1, 1, 1, abreast)) if size[axis] > least]
        cells, runs, periods = zip(
            *map(_staged_axis, size[1:], phases.step, phases.halo, phases.period), strict=True
        )
        staged = Box(size.n, *cells)
        grid = Box(*map(ceil_div, positions, size))
        if not divisible or not too_large(math.prod(size), math.prod(staged), math.prod(grid)):
            break
        # Cut where it adds the least halo, but keep rows long: they move as whole vectors.
        worth = [math.inf, *(size[a] / (halo[a] + 0.01) for a in (1, 2)), size.w / (halo[3] + 32)]
        axis = max(divisible, key=worth.__getitem__)
        parts[axis] += ceil_div(parts[axis], 8)
    steps = Box(*dense_strides(staged))
    shapes = Space(*runs), Space(*periods), Axes(*x.shape), Axes(*x.strides)
    return Boxes(
        math.prod(grid), grid, size, positions, staged, steps, phases.step, phases.lowest_shift, *shapes
    )


@unrolled
def locate(index: int, boxes: Boxes) -> tuple[Box, Box]:
    """A box's first position and its size."""
    corner = Box(*(i * size for i, size in zip(unravel(index, boxes.grid), boxes.size, strict=True)))
    limits = zip(boxes.size, boxes.positions, corner, strict=True)
    return corner, Box(*(minimum(size, total - first) for size, total, first in limits))


@unrolled
def _source(axis: int, cell: int, corner: Box, boxes: Boxes) -> int:
    """Where a staged cell lies in x, along one spatial axis."""
    index, within = unravel(cell, (0, boxes.run[axis]))
    return (
        corner[axis + 1] * boxes.step[axis] + boxes.lowest_shift[axis] + index * boxes.period[axis] + within
    )


@unrolled
def _is_inside(corner: Box, boxes: Boxes) -> bool:
    d, h, w = (
        (_source(axis, 0, corner, boxes) >= 0)
        & (_source(axis, boxes.staged[axis + 1] - 1, corner, boxes) < boxes.x[axis + 2])
        for axis in range(3)
    )
    return d & h & w


@device_func
def _count_lines(corner: Box, boxes: Boxes, pixel_stride: int) -> tuple[int, int]:
    """The lines of a box's inputs, and how many of its rows each holds: all, if they follow on in x."""
    size, whole = boxes.staged, boxes.x
    top = _source(1, 0, corner, boxes)
    full = size.w == whole.w == boxes.run.w and _source(2, 0, corner, boxes) == 0
    follow = full and boxes.x_strides.h == whole.w * pixel_stride and size.h == boxes.run.h
    rows = size.h if follow and top >= 0 and top + size.h <= whole.h else 1
    return min(size.n, whole.n - corner.n) * size.d * (size.h // rows) * (size.w // boxes.run.w), rows


@device_func
def _find_line(index: int, rows: int, corner: Box, boxes: Boxes) -> tuple[int, int, int]:
    """Its offset in x, its first staged pixel, and how many of its pixels are not padding."""
    size, whole = boxes.staged, boxes.x
    n, plane, row, part = unravel(index, (0, size.d, size.h // rows, size.w // boxes.run.w))
    d, h = _source(0, plane, corner, boxes), _source(1, row, corner, boxes)
    w = _source(2, part * boxes.run.w, corner, boxes)
    left, right = max(w, 0), min(w + boxes.run.w, whole.w)
    pixels = max(right - left, 0) * rows if 0 <= d < whole.d and 0 <= h < whole.h else 0
    source = offset((corner.n + n, 0, d, h, left), boxes.x_strides)
    return source, offset((n, plane, row, part * boxes.run.w + left - w), boxes.steps), pixels


def stager(lanes: int, from_last: bool, to_last: bool) -> Callable[..., None]:
    """Copies a box's inputs to reals, with channels first or last on either side."""
    move = mover(lanes, transposed=from_last != to_last)

    @device_func
    def stage(x: Pointer, channels: int, corner: Box, boxes: Boxes, staged: Pointer, pitch: int) -> None:
        """`pitch` is the distance between staged pixels if channels are last, else between channels."""
        if not _is_inside(corner, boxes):
            for at in range(0, pitch * (boxes.staged.n * boxes.steps.n if to_last else channels), lanes):
                store(staged + at, splat(0.0, lanes))
        strides = boxes.x_strides
        lines, rows = _count_lines(corner, boxes, strides.w if from_last else 1)
        # A few channels at a time, since the hardware prefetches only so many streams.
        listed, block = private_array(_LISTED_NUMBERS, "int64"), max(channels, 1) if from_last else lanes
        for first in range(0, lines, _LISTED_LINES):
            count = min(_LISTED_LINES, lines - first)
            for i in range(count):
                listed[3 * i], listed[3 * i + 1], listed[3 * i + 2] = _find_line(
                    first + i, rows, corner, boxes
                )
            for c in range(0, channels, block):
                for i in range(count):
                    source = x + c * strides.c + listed[3 * i]
                    pixel = listed[3 * i + 1]
                    pixels = listed[3 * i + 2]
                    line = staged + (pixel * pitch + c if to_last else c * pitch + pixel)
                    if from_last:
                        move(source, strides.w, plain(line), pitch, pixels, channels)
                    elif pixels:
                        move(source, strides.c, plain(line), pitch, min(block, channels - c), pixels)

    return stage

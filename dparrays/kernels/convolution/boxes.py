"""Cuts the positions into boxes whose inputs, padded with zeros, fit one core's cache."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ...lang import Pointer, device_func, minimum, offset, splat, store, unravel, unrolled
from ...layout import Axes, Space, Tensor, dense_strides
from ...plan import ceil_div
from ..movers import mover
from .phases import Phases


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
    x: Axes
    x_strides: Axes

    def shift_offset(self, shift: Space) -> int:
        """The distance in a staged box from a position to its input at this shift."""
        return sum(
            (a - b) * step for a, b, step in zip(shift, self.lowest_shift, self.steps[1:], strict=True)
        )


def cut_boxes(x: Tensor, phases: Phases, too_large: Callable[[int, int, int], bool]) -> Boxes:
    """Split evenly until `too_large(positions, staged pixels, boxes)` is false, or can be no more."""
    positions, halo, parts = Box(x.shape[0], *phases.positions), (0, *phases.halo), [1, 1, 1, 1]
    while True:
        size = Box(*map(ceil_div, positions, parts))
        staged = Box(
            *((n - 1) * step + 1 + more for n, step, more in zip(size, (1, *phases.step), halo, strict=True))
        )
        grid = Box(*map(ceil_div, positions, size))
        if max(size) == 1 or not too_large(math.prod(size), math.prod(staged), math.prod(grid)):
            break
        # Cut where it adds the least halo, but keep rows long: they move as whole vectors.
        worth = [math.inf, *(size[a] / (halo[a] + 0.01) for a in (1, 2)), size.w / (halo[3] + 32)]
        axis = max((a for a in range(4) if size[a] > 1), key=worth.__getitem__)
        parts[axis] += ceil_div(parts[axis], 8)
    steps = Box(*dense_strides(staged))
    shapes = Axes(*x.shape), Axes(*x.strides)
    return Boxes(
        math.prod(grid), grid, size, positions, staged, steps, phases.step, phases.lowest_shift, *shapes
    )


@unrolled
def locate(index: int, boxes: Boxes) -> tuple[Box, Box]:
    """A box's first position and its size."""
    corner = Box(*(i * size for i, size in zip(unravel(index, boxes.grid), boxes.size, strict=True)))
    limits = zip(boxes.size, boxes.positions, corner, strict=True)
    return corner, Box(*(minimum(size, total - first) for size, total, first in limits))


def stager(lanes: int, from_last: bool, to_last: bool) -> Callable[..., None]:
    """Copies a box's inputs to reals, with channels first or last on either side."""
    move = mover(lanes, transposed=from_last != to_last)

    @device_func
    def stage(x: Pointer, channels: int, corner: Box, boxes: Boxes, staged: Pointer, pitch: int) -> None:
        """`pitch` is the distance between staged pixels if channels are last, else between channels."""
        size = boxes.staged
        whole = boxes.x
        strides = boxes.x_strides
        step = boxes.step
        shift = boxes.lowest_shift
        d0, h0, w0 = corner.d * step.d + shift.d, corner.h * step.h + shift.h, corner.w * step.w + shift.w
        left, right = max(w0, 0), min(w0 + size.w, whole.w)
        if min(d0, h0, w0) < 0 or d0 + size.d > whole.d or h0 + size.h > whole.h or right < w0 + size.w:
            total = pitch * (size.n * boxes.steps.n if to_last else channels)
            for at in range(0, total, lanes):
                store(staged + at, splat(0.0, lanes))
        for n in range(corner.n, min(corner.n + size.n, whole.n)):
            for d in range(max(d0, 0), min(d0 + size.d, whole.d)):
                for h in range(max(h0, 0), min(h0 + size.h, whole.h)):
                    source = x + offset((n, 0, d, h, left), strides)
                    pixel = offset((n - corner.n, d - d0, h - h0, left - w0), boxes.steps)
                    line = staged + (pixel * pitch if to_last else pixel)
                    if from_last:
                        move(source, strides.w, (line, line), pitch, right - left, channels)
                    else:
                        move(source, strides.c, (line, line), pitch, channels, right - left)

    return stage

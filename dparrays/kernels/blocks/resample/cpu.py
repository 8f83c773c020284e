"""Resampling on a CPU.

    for each row of y:
        line = the sums along d and h, with x's width
        the row = the sums along w, out of the line

With channels last, the lanes are channels throughout. With channels first, each lane would need its own
column of the line. So a vector's worth of lines is transposed, which gives each a lane, and the results are
transposed back: eight shuffles for a vector, in place of a load for each lane and tap. x is read and y
written once, and the lines stay in the cache.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ....lang import Array, Kernel, NdItem, Pointer, blocks_in, device_func, kernel, store, unravel
from ....layout import Axes, Tensor
from ....plan import Plan, ceil_div, round_up
from ..copy.movers import mover
from ..epilogue import plain
from ..work import my_tasks, worth_waking
from .taps import Forms, Reading, along_row, loader, summed

_TASK_ELEMENTS = 1 << 13
_WIDEST_TRANSPOSED = 1 << 12  # columns, of which a second-level cache holds all lanes three times over


class _Bands(NamedTuple):
    """A task is a band of rows of one plane."""

    tasks: int
    grid: tuple[int, ...]  # n, c (or 1 if channels are last), d, and bands
    rows: int  # of a band
    pixel: int  # adjacent elements with one place
    reading: Reading


@functools.cache
def _rows_kernel(forms: Forms, lanes: int, channels_last: bool) -> Kernel:
    deep, high, wide = forms
    blends = not (deep.copies and high.copies)  # otherwise x's own row serves as the line
    blend = summed(0, deep, lanes, summed(1, high, lanes, loader(lanes)))
    step = lanes if wide.taps else 1
    along_w = summed(2, wide, lanes, loader(lanes)) if channels_last else along_row(wide, step)

    @device_func
    def finish_row(line: Pointer, target: Pointer, width: int, s: _Bands) -> None:
        if channels_last:
            for w in range(width):
                pixel, whole = target + w * s.pixel, s.pixel - s.pixel % lanes
                for c in range(0, whole, lanes):
                    store(pixel + c, along_w(line + c, (0, 0, w), None, s.reading))
                if whole < s.pixel:
                    rest = s.pixel - whole
                    store(pixel + whole, along_w(line + whole, (0, 0, w), rest, s.reading), rest)
        else:
            whole = width - width % step
            for w in range(0, whole, step):
                store(target + w, along_w(line, (0, 0, w), None, s.reading))
            if whole < width:
                store(target + whole, along_w(line, (0, 0, whole), width - whole, s.reading), width - whole)

    @kernel
    def resample_rows(item: NdItem, x: Array, y: Array, lines: Array, s: _Bands) -> None:
        line, length = lines.at(item.get_global_id(0)), x.shape.w * s.pixel
        start, stop = my_tasks(item, s.tasks)
        for task in range(start, stop):
            n, c, d, band = unravel(task, s.grid)
            for h in range(band * s.rows, min((band + 1) * s.rows, y.shape.h)):
                if blends:
                    for i in range(0, length, lanes):
                        store(line + i, blend(x.at(n, c) + i, (d, h, 0), length - i, s.reading))
                    finish_row(line, y.at(n, c, d, h), y.shape.w, s)
                else:
                    row = x.at(n, c, s.reading.tables[0].sources[d], s.reading.tables[1].sources[h])
                    finish_row(row, y.at(n, c, d, h), y.shape.w, s)

    return resample_rows


@functools.cache
def _transposing_kernel(forms: Forms, lanes: int) -> Kernel:
    deep, high, wide = forms
    blend = summed(0, deep, lanes, summed(1, high, lanes, loader(lanes)))
    along_w, turn = summed(2, wide, lanes, loader(lanes)), mover(lanes, transposed=True)

    @kernel
    def resample_transposed(item: NdItem, x: Array, y: Array, workspace: Array, s: Reading) -> None:
        me, rows, inputs, outputs = item.get_global_id(0), y.size // y.shape.w, x.shape.w, y.shape.w
        lines, columns, results = workspace.at(me, 0), workspace.at(me, 1), workspace.at(me, 2)
        pitch = blocks_in(inputs, lanes) * lanes
        start, stop = my_tasks(item, blocks_in(rows, lanes))
        for first in range(start * lanes, stop * lanes, lanes):
            count = min(lanes, rows - first)
            for row in range(count):
                n, c, d, h = unravel(first + row, y.shape[:4])
                for i in range(0, inputs, lanes):
                    store(lines + row * pitch + i, blend(x.at(n, c) + i, (d, h, 0), inputs - i, s))
            turn(lines, pitch, plain(columns), lanes, count, inputs)
            for w in range(outputs):
                store(results + w * lanes, along_w(columns, (0, 0, w), None, s))
            turn(results, lanes, plain(y.data + first * outputs), outputs, outputs, count)

    return resample_transposed


def _plan_transposing(plan: Plan, x: Tensor, y: Tensor, forms: Forms, reading: Reading) -> None:
    tasks, width = ceil_div(math.prod(y.shape[:4]), plan.lanes), max(x.shape[4], y.shape[4])
    workspace = plan.scratch((plan.workers(tasks), 3, round_up(width, plan.lanes) * plan.lanes))
    plan.launch_workers(
        _transposing_kernel(forms, plan.lanes),
        worth_waking(tasks, x.size + y.size),
        x.array(Axes),
        y.array(Axes),
        workspace.array(),
        sizes=reading._replace(steps=reading.steps._replace(w=plan.lanes)),
    )


def plan_rows(plan: Plan, x: Tensor, y: Tensor, forms: Forms, reading: Reading, channels_last: bool) -> None:
    """y is dense, and so are the rows of x."""
    n, c, d, h, w = y.shape
    fills_lanes = 2 * n * c * d * h >= plan.lanes and max(w, x.shape[4]) <= _WIDEST_TRANSPOSED
    if fills_lanes and not (channels_last or forms[2].copies):
        _plan_transposing(plan, x, y, forms, reading)
        return
    pixel = c if channels_last else 1
    rows = ceil_div(_TASK_ELEMENTS, w * pixel)
    grid = (n, c // pixel, d, ceil_div(h, rows))
    bands = _Bands(tasks=math.prod(grid), grid=grid, rows=rows, pixel=pixel, reading=reading)
    blends = not (forms[0].copies and forms[1].copies)
    lines = plan.scratch((plan.workers(bands.tasks), x.shape[4] * pixel * blends + 4 * plan.lanes))
    plan.launch_workers(
        _rows_kernel(forms, plan.lanes, channels_last),
        worth_waking(bands.tasks, x.size + y.size),
        x.array(Axes),
        y.array(Axes),
        lines.array(),
        sizes=bands,
    )

"""Resampling on a CPU.

    for each row of y:
        line = the sums along d and h, with x's width
        the row = the sums along w, out of the line

With channels last, the lanes are channels throughout. With channels first, each lane would need its own
column of the line. So a vector's worth of lines is transposed, which gives each a lane, and the results are
transposed back: eight shuffles for a vector, in place of a load for each lane and tap. x is read and y
written once, and the lines stay in the cache. Scales of 2, 4 and 8 need no lines: see `enlarging`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .... import language as lang
from ....language import Array, Kernel, Pointer, Vec
from ....language._hardware import prefetch
from ....layout import Axes, Shape, Tensor
from ....planning.plan import Plan, ceil_div, round_up
from ..copy.movers import mover
from ..epilogue import plain
from ..loops import over_vectors
from ..work import claiming, streaming_tasks
from . import enlarging
from .taps import Forms, Reading, along_row, at_once, loader, over_planes, summed

_TASK_ELEMENTS, _TASKS_PER_CORE = 1 << 13, 2  # tasks are smaller only to give each core so many
_WIDEST_INTERLEAVED = 64  # columns: longer streams side by side in a page mislead the prefetcher
_FETCHED_AHEAD = 1024  # elements
_WIDEST_TRANSPOSED = 1 << 12  # columns, of which a second-level cache holds all lanes three times over


class _Bands(NamedTuple):
    """A task is a band of rows of one plane, or with channels last a block of such a band's columns."""

    grid: tuple[int, ...]  # n, the channels or the blocks, d, and bands
    rows: int  # of a band
    columns: int  # of a block
    pixel: int  # adjacent elements with one place
    reading: Reading


class _Variant(NamedTuple):
    """What the kernel is compiled for."""

    forms: Forms
    lanes: int
    channels_last: bool
    equal_rows: int  # that are written together

    @property
    def enlarges(self) -> bool:
        return not self.channels_last and enlarging.suits(self.forms, self.lanes)

    @property
    def needs_line(self) -> bool:
        return not (self.enlarges or (self.forms[0].copies and self.forms[1].copies))


def _line_writer(forms: Forms, lanes: int) -> Callable[..., None]:
    """The line has room for a whole last vector."""
    blender = over_planes(forms, lanes, loader(lanes))

    @lang.unrolled
    def write_line(plane: Pointer, line: Pointer, row: Shape, length: int, s: Reading) -> None:
        blend = blender(row, s)
        over_vectors(length, lanes, lambda at, count: lang.store(line + at, blend(plane + at, count)))

    return write_line


def _row_writer(variant: _Variant) -> Callable[..., None]:
    """Its source is a line, or if it enlarges, a plane of x."""
    wide, lanes = variant.forms[2], variant.lanes if variant.channels_last or variant.forms[2].taps else 1
    along_w = summed(2, wide, lanes, loader(lanes)) if variant.channels_last else along_row(wide, lanes)
    enlarger = enlarging.enlarger(variant.forms, lanes) if variant.enlarges else None
    every = range(variant.equal_rows)

    @lang.unrolled
    def write_row(source: Pointer, target: Pointer, row: Shape, block: int, width: int, s: _Bands) -> None:
        def write(rows: Sequence[int], at: int, value: Vec, count: int | None) -> None:
            for i in rows:
                lang.store(target + i * width * s.pixel + at, value, count)

        def write_pixel(w: int) -> None:
            read = along_w((*row, w), s.reading)
            over_vectors(s.pixel, lanes, lambda c, n: write(every, w * s.pixel + c, read(source + c, n), n))

        def write_along(rows: Sequence[int], fetches: bool = False) -> None:
            def write_vector(w: int, count: int | None) -> None:
                if fetches:
                    prefetch(target + rows[0] * width + w + _FETCHED_AHEAD)
                write(rows, w, along_w((*row, w), s.reading)(source, count), count)

            over_vectors(width, lanes, write_vector)

        if variant.channels_last:
            lang.repeat(block * s.columns, lang.minimum((block + 1) * s.columns, width), write_pixel)
        elif enlarger:
            read = enlarger(row, s.reading)
            over_vectors(width, lanes, lambda w, n: write(every, w, read(source, w), n))
        else:
            lang.branch(
                variant.equal_rows == 1 or width <= _WIDEST_INTERLEAVED,
                lambda: write_along(every),
                lambda: lang.repeat(0, variant.equal_rows, lambda i: write_along([i], fetches=True)),
            )

    return write_row


@functools.cache
def _rows_kernel(variant: _Variant) -> Kernel:
    write_line, write_row = _line_writer(variant.forms, variant.lanes), _row_writer(variant)
    needs_line, enlarges, step = variant.needs_line, variant.enlarges, variant.equal_rows
    channels_last = variant.channels_last

    @lang.device_func
    def write_band(task: int, worker: int, x: Array, y: Array, lines: Array, s: _Bands) -> None:
        (n, block, d, band), tables = lang.unravel(task, s.grid), s.reading.tables
        c = 0 if channels_last else block
        for h in range(band * s.rows, min((band + 1) * s.rows, y.shape.h), step):
            source, target = x.at(n, c), y.at(n, c, d, h)
            if needs_line:
                write_line(source, lines.at(worker), (d, h), x.shape.w * s.pixel, s.reading)
                write_row(lines.at(worker), target, (d, h), block, y.shape.w, s)
            else:
                source = source if enlarges else x.at(n, c, tables[0].sources[d], tables[1].sources[h])
                write_row(source, target, (d, h), block, y.shape.w, s)

    return claiming("resample_rows", write_band)


@functools.cache
def _transposing_kernel(forms: Forms, lanes: int) -> Kernel:
    write_line, turn = _line_writer(forms, lanes), mover(lanes, transposed=True)
    along_w = summed(2, forms[2], lanes, loader(lanes))
    column_of = at_once(along_w)

    @lang.device_func
    def write_rows(task: int, worker: int, x: Array, y: Array, room: Array, s: Reading) -> None:
        lines, columns, results = room.at(worker, 0), room.at(worker, 1), room.at(worker, 2)
        first, inputs, outputs = task * lanes, x.shape.w, y.shape.w
        count = min(lanes, y.shape.n * y.shape.c * y.shape.d * y.shape.h - first)
        pitch = lang.blocks_in(inputs, lanes) * lanes
        for row in range(count):
            n, c, d, h = lang.unravel(first + row, y.shape[:4])
            write_line(x.at(n, c), lines + row * pitch, (d, h), inputs, s)
        turn(lines, pitch, plain(columns), lanes, count, inputs)
        for w in range(outputs):
            lang.store(results + w * lanes, column_of(columns, (0, 0, w), s))
        turn(results, lanes, plain(y.data + first * outputs), outputs, outputs, count)

    return claiming("resample_transposed", write_rows)


def _plan_transposing(plan: Plan, x: Tensor, y: Tensor, forms: Forms, reading: Reading) -> None:
    tasks = streaming_tasks(plan, ceil_div(math.prod(y.shape[:4]), plan.lanes), x.size + y.size)
    room = plan.scratch((tasks.workers, 3, round_up(max(x.shape[4], y.shape[4]), plan.lanes) * plan.lanes))
    reading = reading._replace(steps=reading.steps._replace(w=plan.lanes))
    operands = x.array(Axes), y.array(Axes), room.array(), reading
    plan.launch_workers(_transposing_kernel(forms, plan.lanes), tasks, tasks, sizes=operands)


def plan_rows(plan: Plan, x: Tensor, y: Tensor, forms: Forms, reading: Reading, channels_last: bool) -> None:
    """y is dense, and so are the rows of x."""
    n, c, d, h, w = y.shape
    variant = _Variant(
        forms, plan.lanes, channels_last, equal_rows=2 if forms[1].repeats > 1 and h % 2 == 0 else 1
    )
    fills_lanes = 2 * n * c * d * h >= plan.lanes and max(w, x.shape[4]) <= _WIDEST_TRANSPOSED
    if fills_lanes and not (channels_last or forms[2].copies or variant.enlarges):
        _plan_transposing(plan, x, y, forms, reading)
        return
    pixel, wanted = c if channels_last else 1, _TASKS_PER_CORE * plan.device.compute_units
    rows = round_up(ceil_div(min(_TASK_ELEMENTS, ceil_div(y.size, wanted)), w * pixel), variant.equal_rows)
    columns = ceil_div(w, ceil_div(wanted, n * d * ceil_div(h, rows)))
    grid = (n, ceil_div(w, columns) if channels_last else c, d, ceil_div(h, rows))
    tasks = streaming_tasks(plan, math.prod(grid), x.size + y.size)
    lines = plan.scratch((tasks.workers, x.shape[4] * pixel * variant.needs_line + 4 * plan.lanes))
    operands = x.array(Axes), y.array(Axes), lines.array(), _Bands(grid, rows, columns, pixel, reading)
    plan.launch_workers(_rows_kernel(variant), tasks, tasks, sizes=operands)

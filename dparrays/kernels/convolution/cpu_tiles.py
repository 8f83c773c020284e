"""The dense CPU kernel's products: tiles of staged pixels by a panel of packed weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ...lang import Pointer, Vec, branch, device_func, load, unrolled
from ..blocks.epilogue import PLAIN, Epilogue, Output, finisher
from ..blocks.gemm.cpu.tile import Tile, TileShape, difference_multiplier, multiplier, rows_at, store_row
from ..blocks.work import moved
from .cpu_passes import FROM_BIAS, NO_ROW, Schedule


class Rows(NamedTuple):
    """For each position of a box, or pair of them, where its first pixel lies."""

    staged: Pointer
    sums: Pointer
    y: Pointer  # from the box's corner


class Panel(NamedTuple):
    weights: Pointer
    bias: Pointer
    channels: int


class Line(NamedTuple):
    """Where one line phase of a box is read and written."""

    staged: Pointer
    sums: Pointer
    out: Output
    pitch: int  # between pixels of `out` if finished tiles go straight there, else zero


def _sweeper(shape: TileShape, direct: Epilogue | None) -> Callable[..., None]:
    multiply, multiply_difference = multiplier(shape), difference_multiplier(shape)
    finish, height, lanes, width = finisher(direct or PLAIN), shape.rows, shape.lanes, shape.width

    def read_row(first: Pointer, channels: int | None = None) -> tuple[Vec, ...]:
        starts = range(0, width, lanes)
        return tuple(load(first + at, lanes, None if channels is None else channels - at) for at in starts)

    @unrolled
    def begin(panel: Panel) -> Tile:
        return (read_row(panel.bias, panel.channels),) * height

    @unrolled
    def resume(sums: Pointer, rows: Rows) -> Tile:
        return tuple(map(read_row, rows_at(sums, rows.sums, height)))

    @unrolled
    def end(tile: Tile, line: Line, rows: Rows, slot: int, finished: int) -> None:
        def to_sums() -> None:
            for target, row in zip(rows_at(line.sums + slot * width, rows.sums, height), tile, strict=True):
                store_row(target, row)

        def to_result() -> None:  # here the stores overlap with the next tile's products
            for i, row in enumerate(tile):
                pixel = moved(line.out, rows.y[i] + slot * line.pitch)
                for j, vector in enumerate(row):
                    finish(vector, pixel, j * lanes)

        branch(direct and (finished != 0) & (line.pitch != 0), to_result, to_sums)

    @device_func
    def sweep_tile(line: Line, rows: Rows, panel: Panel, sweep: Pointer, runs: Pointer) -> None:
        tile = begin(panel) if sweep[0] == FROM_BIAS else resume(line.sums + sweep[0] * width, rows)
        for run in range(4 * sweep[2], 4 * sweep[3], 4):
            pixels = rows_at(line.staged + runs[run], rows.staged, height)
            weights, other, depth = panel.weights + runs[run + 1] * width, runs[run + 2], runs[run + 3]
            if other == NO_ROW:
                tile = multiply(tile, pixels, 1, weights, width, depth)
            else:
                tile = multiply_difference(tile, pixels, weights, panel.weights + other * width, depth)
        end(tile, line, rows, sweep[1], sweep[4])

    return sweep_tile


def line_multiplier(shape: TileShape, direct: Epilogue | None) -> Callable[..., None]:
    """With `direct`, it can also finish tiles itself."""
    height, half = shape.rows, shape.rows // 2
    sweep_tile, sweep_half = _sweeper(shape, direct), _sweeper(shape._replace(rows=half), direct)

    @device_func
    def multiply_line(line: Line, rows: Rows, count: int, panel: Panel, phase: int, t: Schedule) -> None:
        """All phases along w of one line phase."""
        for sweep in range(5 * t.firsts[phase], 5 * t.firsts[phase + 1], 5):
            for row in range(0, count, height):
                if count - row > half:
                    sweep_tile(line, moved(rows, row), panel, t.sweeps + sweep, t.runs)
                else:
                    sweep_half(line, moved(rows, row), panel, t.sweeps + sweep, t.runs)

    return multiply_line

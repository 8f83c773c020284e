"""The CPU's steps with channels last: channels in the lanes, and their terms in a table.

Pixels are folded into rows that hold whole vectors, so any channel count fills the lanes. The
workspace holds one row of each of: counts, the terms, and after those two sums.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ...lang import Pointer, device_func, fma, load, maximum, splat, store, unrolled
from ...layout import Axes
from ...plan import ceil_div, round_up
from ...problems import GroupNorm
from ..blocks.work import moved
from .cpu_steps import SAMPLED, Schedule, Step, first_lanes, portion, run_clearer
from .formulas import DEVIATIONS, Images, Pass, Tables, Terms, valid_pixels
from .totals import merge, store_partial

WORKSPACE_ROWS = 8
_BLOCK = 8  # rows that are added in registers
_LONGEST_CHAIN = 256  # additions of blocks before float32 drifts


def cut(problem: GroupNorm, lanes: int, parts: int) -> tuple[int, int, int, int]:
    """The span, the chunks of a group, the pieces of a channel, and the row width."""
    shape = Axes(*problem.x.shape)
    width = round_up(4 * lanes, math.lcm(shape.c, lanes))
    rows = ceil_div(math.prod(shape[1:]), width)
    chunks = round_up(ceil_div(rows, _BLOCK * _LONGEST_CHAIN), parts)
    chunk_rows = round_up(ceil_div(rows, chunks), _BLOCK)
    return chunk_rows * width, ceil_div(rows, chunk_rows), ceil_div(rows, chunk_rows), width


def _term_reader(lanes: int, count: int) -> Callable[[Pointer, int], Terms]:
    @unrolled
    def read_terms(table: Pointer, width: int) -> Terms:
        return tuple(load(table + (i + 1) * width, lanes) for i in range(count))

    return read_terms


@unrolled
def _find_chunk(images: Images, t: Tables, sample: int, chunk: int, s: Schedule) -> tuple[Images, int]:
    """Its start, and how many valid elements the sample has from there."""
    valid = valid_pixels(t, sample, s.norm) * s.norm.channels
    return moved(images, sample * s.norm.channels * s.norm.pixels + chunk * s.span), maximum(
        valid - chunk * s.span, 0
    )


def _table_filler(formula: Pass) -> Callable[[Tables, Pointer, int, Schedule], None]:
    terms = formula.terms

    @unrolled
    def put(table: Pointer, width: int, constants: Terms) -> None:
        for i, constant in enumerate(constants):
            table[(i + 1) * width] = constant

    @device_func
    def fill_table(t: Tables, table: Pointer, sample: int, s: Schedule) -> None:
        folds = s.width // s.norm.channels
        for group in range(s.norm.groups):
            for channel in range(group * s.norm.per_group, (group + 1) * s.norm.per_group):
                constants = terms(t, sample * s.norm.groups + group, channel, s.norm)
                for fold in range(folds):
                    put(table + fold * s.norm.channels + channel, s.width, constants)

    return fill_table


def _column_adder(lanes: int, term_count: int, element: Callable[..., Any]) -> Callable[..., Pointer]:
    read_terms = _term_reader(lanes, term_count)

    @unrolled
    def add_rows(
        images: Images, apart: int, table: Pointer, width: int, rows: int, count: int | None
    ) -> None:
        constants, sums = read_terms(table, width), table + (term_count + 1) * width
        plain = weighted = splat(0.0, lanes)
        for row in range(rows):
            a, b = first_lanes(element(moved(images, row * apart), lanes, count, constants), count)
            plain, weighted = plain + a, fma(a, b, weighted)
        store(sums, load(sums, lanes) + plain)
        store(sums + width, load(sums + width, lanes) + weighted)

    @device_func
    def add_columns(images: Images, length: int, table: Pointer, width: int) -> Pointer:
        sums, in_blocks = table + (term_count + 1) * width, length - length % (_BLOCK * width)
        for column in range(0, 2 * width, lanes):
            store(sums + column, splat(0.0, lanes))
        apart = in_blocks // _BLOCK  # so that each row of a block continues a stream of its own
        for at in range(0, apart, width):
            for column in range(0, width, lanes):
                add_rows(moved(images, at + column), apart, table + column, width, _BLOCK, None)
        for at in range(in_blocks, length, width):
            for column in range(0, min(width, length - at), lanes):
                add_rows(moved(images, at + column), 0, table + column, width, 1, length - at - column)
        return sums

    return add_columns


def measuring_step(lanes: int) -> Step:
    add_columns = _column_adder(lanes, 1, DEVIATIONS.element)

    @device_func
    def measure(images: Images, t: Tables, table: Pointer, sample: int, part: int, s: Schedule) -> None:
        centres, norm = table + s.width, s.norm
        start, stop = portion(norm.chunks, part, s)
        for chunk in range(start, stop):
            run, length = _find_chunk(images, t, sample, chunk, s)
            length = min(length, s.span)
            columns, sampled = min(s.width, length), length // (SAMPLED * s.width) + 1
            for column in range(0, s.width, lanes):
                store(centres + column, load(run.x + column, lanes, columns - column))
            sums = add_columns(run, sampled * columns, table, s.width)
            for column in range(0, s.width, lanes):
                store(centres + column, load(centres + column, lanes) + load(sums + column, lanes) / sampled)
            add_columns(run, length, table, s.width)
            rows, longer = length // s.width, length % s.width
            for column in range(columns):
                table[column] = rows + 1 if column < longer else rows
            for group in range(norm.groups):
                grid = columns // norm.channels, norm.per_group
                partial = merge(table + group * norm.per_group, grid, (norm.channels, 1), s.width)
                store_partial(t, sample * norm.groups + group, chunk, partial, norm)

    return measure


def summing_step(lanes: int, formula: Pass) -> Step:
    fill_table = _table_filler(formula)
    add_columns = _column_adder(lanes, formula.term_count, formula.element)

    @device_func
    def add_channels(images: Images, t: Tables, table: Pointer, sample: int, part: int, s: Schedule) -> None:
        fill_table(t, table, sample, s)
        (start, stop), folds = portion(s.norm.pieces, part, s), s.width // s.norm.channels
        for piece in range(start, stop):
            run, length = _find_chunk(images, t, sample, piece, s)
            sums = add_columns(run, min(length, s.span), table, s.width)
            for channel in range(s.norm.channels):
                plain = weighted = splat(0.0)
                for fold in range(folds):
                    column = fold * s.norm.channels + channel
                    plain, weighted = plain + sums[column], weighted + sums[s.width + column]
                target = t.sums + 2 * ((sample * s.norm.channels + channel) * s.norm.pieces + piece)
                target[0], target[1] = plain, weighted

    return add_channels


def writing_step(lanes: int, formula: Pass) -> Step:
    fill_table = _table_filler(formula)
    read_terms = _term_reader(lanes, formula.term_count)
    element = formula.element

    clear_run = run_clearer(lanes, formula)

    @device_func
    def write(images: Images, t: Tables, table: Pointer, sample: int, part: int, s: Schedule) -> None:
        fill_table(t, table, sample, s)
        start, stop = portion(s.norm.pieces, part, s)
        for piece in range(
            stop - 1, start - 1, -1
        ):  # the last pass ended there, so the cache may still have it
            run, length = _find_chunk(images, t, sample, piece, s)
            length = min(length, s.span)
            clear_run(run, length, min(s.span, s.norm.channels * s.norm.pixels - piece * s.span))
            for at in range(0, length, s.width):
                columns = min(s.width, length - at)
                for column in range(0, columns, lanes):
                    element(
                        moved(run, at + column), lanes, columns - column, read_terms(table + column, s.width)
                    )

    return write

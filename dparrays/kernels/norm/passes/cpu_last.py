"""The CPU's passes with channels last: channels in the lanes, and their terms and states in a table.

A row is as many whole pixels as make whole vectors, so any channel count fills the lanes.

    fill the table with each column's terms
    for each piece (some rows) of the sample:
        for each block of rows (far apart, each in a stream of its own), for each vector of columns:
            store the results, or include the block's in the table's states
        combine the states of each channel's columns into the piece's partial

Each element is read once. The table stays in the first-level cache up to about a thousand channels.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from .... import language as lang
from ....language import Pointer
from ....planning.plan import Plan, ceil_div, round_up
from ...blocks.reduce import Values, combine_stored, include_if, load_values, start, store_values
from ...blocks.work import moved
from . import Context, Images, Pass, results_at, visit, write
from .cpu_units import LONGEST_CHAIN, Cut, Step, clear_between, count_parts, leave_partial, portion
from .lines import Lines, Partials, valid_pixels

_TABLE_ROWS = 12  # room for a pass's terms and its state
_BLOCK = 8  # rows that are reduced in registers


def cut_lines(plan: Plan, lines: Lines, reducing: Pass | None) -> Cut:
    size = lines.channels * lines.pixels
    width = min(round_up(4 * plan.lanes, math.lcm(lines.channels, plan.lanes)), round_up(size, plan.lanes))
    rows = ceil_div(size, width)
    parts = min(count_parts(plan, lines, lines.samples), ceil_div(rows, _BLOCK))
    piece_rows = round_up(ceil_div(rows, round_up(ceil_div(rows, _BLOCK * LONGEST_CHAIN), parts)), _BLOCK)
    partials = Partials.of(plan, lines, ceil_div(rows, piece_rows), reducing and reducing.reduction)
    tables = plan.scratch((plan.workers(lines.samples * parts), _TABLE_ROWS, width))
    return Cut(lines, partials, lines.samples, parts, piece_rows * width, width, tables)


@lang.unrolled
def _locate(cut: Cut, sample: int, piece: int) -> tuple[int, int, int]:
    """The element where a piece starts, how many of its elements are valid, and how many it has."""
    lines, skipped = cut.lines, piece * cut.span
    extent = lang.minimum(lines.pixels * lines.channels - skipped, cut.span)
    length = lang.clamp(valid_pixels(lines, sample) * lines.channels - skipped, 0, extent)
    return sample * lines.pixels * lines.channels + skipped, length, extent


def _table_filler(step: Pass) -> Callable[[Context, Cut, int, int], Pointer]:
    of_group, terms_of = step.of_group, step.terms

    @lang.device_func
    def fill_table(context: Context, cut: Cut, worker: int, sample: int) -> Pointer:
        lines, table = cut.lines, cut.tables + worker * _TABLE_ROWS * cut.width
        row_pixels = cut.width // lines.channels
        for group in range(lines.groups):
            known = of_group(context, sample * lines.groups + group)
            for channel in range(group * lines.per_group, (group + 1) * lines.per_group):
                terms = terms_of(context, known, channel)
                for pixel in range(row_pixels):
                    store_values(table + pixel * lines.channels + channel, cut.width, terms)
        return table  # type: ignore[no-any-return]

    return fill_table


def reducing_step(lanes: int, step: Pass) -> Step:
    fill_table, reduction = _table_filler(step), step.reduction
    term_count, fields = step.term_count, len(reduction.identity)
    assert term_count + fields <= _TABLE_ROWS

    @lang.unrolled
    def include_rows(
        images: Images, apart: int, context: Context, column: Pointer, width: int, count: int | None
    ) -> None:
        """A block of rows, or the first `count` lanes of one row."""
        terms, state = load_values(column, width, term_count, lanes), start(reduction, lanes)
        wanted = count is None or lang.lanes_between(0, count, lanes)
        for row in (moved(images, i * apart) for i in range(_BLOCK if count is None else 1)):
            state = include_if(wanted, reduction, state, visit(step, row, terms, context, lanes, count))
        states = column + term_count * width
        store_values(states, width, combine_stored(reduction, state, states, width))

    @lang.device_func
    def reduce_sample(
        images: Images, context: Context, cut: Cut, worker: int, sample: int, part: int
    ) -> bool:
        table, width, channels = fill_table(context, cut, worker, sample), cut.width, cut.lines.channels
        finite = True
        (first, stop), states = portion(cut.partials.pieces.value, part, cut), table + term_count * width
        for piece in range(first, stop):
            skipped, length, _ = _locate(cut, sample, piece)
            run, in_blocks = moved(images, skipped), length - length % (_BLOCK * width)
            for column in range(0, width, lanes):
                store_values(states + column, width, start(reduction, lanes))
            apart = in_blocks // _BLOCK  # so that each row of a block continues a stream of its own
            for at in range(0, apart, width):
                for column in range(0, width, lanes):
                    include_rows(moved(run, at + column), apart, context, table + column, width, None)
            for at in range(in_blocks, length, width):
                for column in range(0, min(width, length - at), lanes):
                    include_rows(
                        moved(run, at + column), 0, context, table + column, width, length - at - column
                    )
            row_pixels = width // channels
            for channel in range(channels):
                state = load_values(states + channel, width, fields)
                for pixel in range(1, row_pixels):
                    state = combine_stored(reduction, state, states + pixel * channels + channel, width)
                finite &= leave_partial(reduction, cut, sample * channels + channel, piece, state)
        return finite

    return reduce_sample


def writing_step(lanes: int, step: Pass) -> Step:
    fill_table, term_count = _table_filler(step), step.term_count

    @lang.unrolled
    def write_pair(images: Images, apart: int, terms: Values, context: Context) -> None:
        """Two rows share their terms, and two streams come from memory sooner than one."""
        rows = images, moved(images, apart)
        results = [results_at(step, row, terms, context, lanes) for row in rows]
        for row, values in zip(rows, results, strict=True):
            write(step, values, row)

    @lang.device_func
    def write_sample(images: Images, context: Context, cut: Cut, worker: int, sample: int, part: int) -> None:
        table = fill_table(context, cut, worker, sample)
        first, stop = portion(cut.partials.pieces.value, part, cut)
        for piece in range(stop - 1, first - 1, -1):  # backwards: the cache has what the last pass read last
            skipped, length, extent = _locate(cut, sample, piece)
            clear_between(step, moved(images, skipped), length, extent, lanes)
            apart = length // (2 * cut.width) * cut.width
            for at in range(0, apart, cut.width):
                for column in range(0, cut.width, lanes):
                    terms = load_values(table + column, cut.width, term_count, lanes)
                    write_pair(moved(images, skipped + at + column), apart, terms, context)
            for at in range(2 * apart, length, cut.width):
                for column in range(0, min(cut.width, length - at), lanes):
                    terms = load_values(table + column, cut.width, term_count, lanes)
                    left = length - at - column
                    visit(step, moved(images, skipped + at + column), terms, context, lanes, left)

    return write_sample

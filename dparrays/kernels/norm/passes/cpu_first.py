"""The CPU's passes with channels first: pixels in the lanes, and a line's terms in registers.

    for each piece of each line of the group (or for several short lines, if they have the same terms):
        terms = those of the line
        for each vector of the piece:  store the results, or include them in one of a few states
        combine the states and their lanes into the piece's partial

Each element is read once, in order.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from .... import language as lang
from ....planning.plan import Plan, ceil_div, round_up
from ...blocks.reduce import Values, across_lanes, include_if, start
from ...blocks.work import moved
from . import Context, Images, Pass, results_at, visit, write
from .cpu_units import LONGEST_CHAIN, Cut, Step, clear_between, count_parts, leave_partial, portion
from .lines import Lines, Partials, line_start, valid_pixels


def _chains(lanes: int) -> int:
    """Independent states, to hide the latency of an addition. Wide vectors come with more registers."""
    return 4 if lanes >= 16 else 2


def _stack(lines: Lines, lanes: int) -> int:
    """How many of a group's short lines share their terms and partial, which take longer than a line."""
    most = LONGEST_CHAIN // max(ceil_div(lines.pixels, lanes), 1)
    return next(count for count in range(max(most, 1), 0, -1) if lines.per_group % count == 0)


def cut_lines(plan: Plan, lines: Lines, reducing: Pass | None) -> Cut:
    block, units = _chains(plan.lanes) * plan.lanes, lines.samples * lines.groups
    parts, by_group = count_parts(plan, lines, units), reducing and reducing.by_group
    span = min(LONGEST_CHAIN * block, round_up(ceil_div(lines.per_group * lines.pixels, parts), block))
    if by_group and lines.steps == 1 and lines.line_pitch == lines.pixels:  # a group is then one long line
        pixels = lines.per_group * lines.pixels
        lines = lines._replace(channels=lines.groups, per_group=1, pixels=pixels, step_pixels=pixels)
    writes_one_channel = lines.repeats.value > 1 and not reducing  # batch norm: the lines share their terms
    stack = _stack(lines, plan.lanes) if by_group or writes_one_channel else 1
    lines = lines._replace(channels=lines.channels // stack, per_group=lines.per_group // stack)
    partials = Partials.of(plan, lines, ceil_div(lines.pixels, span), reducing and reducing.reduction)
    return Cut(lines, partials, units, parts, span, stack=stack)


class _Piece(NamedTuple):
    line: int
    channel: int
    number: int
    start: int  # element
    length: int  # of its valid pixels
    extent: int  # of all


class _Group(NamedTuple):
    line: int  # its first, like the channel and the element
    channel: int
    start: int
    length: int  # of its lines' valid pixels


@lang.unrolled
def _find(lines: Lines, group: int) -> _Group:
    sample, within = lang.div_mod(group, lines.groups)
    return _Group(
        group * lines.per_group,
        within * lines.per_group,
        line_start(lines, group, 0),
        valid_pixels(lines, sample),
    )


@lang.unrolled
def _locate(cut: Cut, group: _Group, index: int) -> _Piece:
    """A group's `index`-th piece."""
    lines, pieces = cut.lines, cut.partials.pieces.value

    def of_several() -> tuple[int, ...]:
        within, number = lang.div_mod(index, pieces)
        extent = lang.minimum(lines.pixels - number * cut.span, cut.span)
        return (
            within,
            number,
            number * cut.span,
            lang.clamp(group.length - number * cut.span, 0, extent),
            extent,
        )

    whole = index, 0 * index, 0 * index, group.length, lines.pixels
    within, number, pixel, length, extent = lang.branch(pieces == 1, lambda: whole, of_several)
    start = group.start + within * cut.stack * lines.line_pitch + pixel
    return _Piece(group.line + within, (group.channel + within) * cut.stack, number, start, length, extent)


def reducing_step(lanes: int, step: Pass) -> Step:
    of_group, terms_of, reduction, chains = step.of_group, step.terms, step.reduction, _chains(lanes)

    @lang.unrolled
    def include_block(states: Any, images: Images, terms: Values, context: Context) -> Any:
        results = (visit(step, moved(images, i * lanes), terms, context, lanes) for i in range(chains))
        return tuple(map(reduction.include, states, results))

    @lang.unrolled
    def begin() -> tuple[Values, ...]:
        return (start(reduction, lanes),) * chains

    @lang.unrolled
    def join(states: tuple[Values, ...], rest: Values) -> Values:
        return across_lanes(reduction, functools.reduce(reduction.combine, states, rest))

    @lang.device_func
    def reduce_group(images: Images, context: Context, cut: Cut, _worker: int, group: int, part: int) -> bool:
        (first, stop), place = portion(cut.partials.of_group, part, cut), _find(cut.lines, group)
        known, finite = of_group(context, group), True
        for index in range(first, stop):
            piece = _locate(cut, place, index)
            terms, states, rest = terms_of(context, known, piece.channel), begin(), start(reduction, lanes)
            in_blocks = piece.length - piece.length % (chains * lanes)
            for line in range(cut.stack):
                run = moved(images, piece.start + line * cut.lines.line_pitch)
                for at in range(0, in_blocks, chains * lanes):
                    states = include_block(states, moved(run, at), terms, context)
                for at in range(in_blocks, piece.length, lanes):
                    results = visit(step, moved(run, at), terms, context, lanes, piece.length - at)
                    rest = include_if(
                        lang.lanes_between(0, piece.length - at, lanes), reduction, rest, results
                    )
            finite &= leave_partial(reduction, cut, piece.line, piece.number, join(states, rest))
        return finite

    return reduce_group


def writing_step(lanes: int, step: Pass) -> Step:
    of_group, terms_of = step.of_group, step.terms

    @lang.device_func
    def write_line(run: Images, terms: Values, context: Context, start: int, length: int) -> None:
        """The last vector overlaps the one before, since AMD's masked stores are slow.

        It is worked out first, as the results may replace the inputs.
        """
        if length < lanes:
            visit(step, run, terms, context, lanes, length)
            return
        last = results_at(step, moved(run, length - lanes), terms, context, lanes)
        # Up to a vector's boundary, if the array starts on one: a store across two cache lines is slow.
        head = -start & (lanes - 1) if length > 8 * lanes else 0
        if head:
            visit(step, run, terms, context, lanes, head)
        for at in range(head, length - lanes, lanes):
            visit(step, moved(run, at), terms, context, lanes)
        write(step, last, moved(run, length - lanes))

    @lang.device_func
    def write_group(images: Images, context: Context, cut: Cut, _worker: int, group: int, part: int) -> None:
        first, stop = portion(cut.lines.per_group * cut.partials.pieces.value, part, cut)
        place, known = _find(cut.lines, group), of_group(context, group)
        for index in range(first, stop):
            piece = _locate(cut, place, index)
            terms = terms_of(context, known, piece.channel)
            for line in range(cut.stack):
                start = piece.start + line * cut.lines.line_pitch
                clear_between(step, moved(images, start), piece.length, piece.extent, lanes)
                write_line(moved(images, start), terms, context, start, piece.length)

    return write_group

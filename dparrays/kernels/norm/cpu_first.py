"""The CPU's steps with channels first: pixels in the lanes, and one channel's terms at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ...lang import Pointer, Vec, branch, clamp, device_func, fma, lane_sum, minimum, splat, unravel, unrolled
from ...plan import ceil_div
from ...problems import GroupNorm
from ..blocks.work import moved
from .cpu_steps import SAMPLED, Schedule, Step, first_lanes, portion, run_clearer
from .formulas import DEVIATIONS, Images, Pass, Tables, Terms, valid_pixels
from .totals import store_partial

_CHAINS = 4  # independent sums, to hide the latency of an addition
_LONGEST_CHAIN = 256  # additions before float32 drifts


def cut(problem: GroupNorm, lanes: int, _parts: int) -> tuple[int, int, int, int]:
    """The span, the chunks of a group, the pieces of a channel, and the width.

    A group is measured as one run, unless lengths break it into its channels.
    """
    span, pixels = _CHAINS * _LONGEST_CHAIN * lanes, math.prod(problem.x.shape[2:])
    per_group, pieces = problem.x.shape[1] // problem.groups, ceil_div(pixels, span)
    return span, per_group * pieces if problem.lengths else ceil_div(per_group * pixels, span), pieces, 0


def _run_adder(lanes: int, element: Callable[..., Any]) -> Callable[[Images, int, Terms], tuple[Vec, Vec]]:
    @unrolled
    def include(sums: tuple[Vec, Vec], images: Images, count: int | None, terms: Terms) -> tuple[Vec, Vec]:
        a, b = first_lanes(element(images, lanes, count, terms), count)
        return sums[0] + a, fma(a, b, sums[1])

    @unrolled
    def include_block(chains: Any, images: Images, terms: Terms) -> Any:
        return tuple(include(sums, moved(images, i * lanes), None, terms) for i, sums in enumerate(chains))

    @unrolled
    def begin() -> Any:
        return ((splat(0.0, lanes),) * 2,) * _CHAINS

    @unrolled
    def gather(chains: Any) -> Any:
        return tuple(sum(sums[1:], sums[0]) for sums in zip(*chains, strict=True))

    @device_func
    def add_run(images: Images, length: int, terms: Terms) -> tuple[Vec, Vec]:
        chains, in_blocks = begin(), length - length % (_CHAINS * lanes)
        for at in range(0, in_blocks, _CHAINS * lanes):
            chains = include_block(chains, moved(images, at), terms)
        sums = gather(chains)
        for at in range(in_blocks, length, lanes):
            sums = include(sums, moved(images, at), length - at, terms)
        return lane_sum(sums[0]), lane_sum(sums[1])

    return add_run


def measuring_step(lanes: int) -> Step:
    add_run = _run_adder(lanes, DEVIATIONS.element)

    @device_func
    def measure(images: Images, t: Tables, _: Pointer, group: int, part: int, s: Schedule) -> None:
        size, valid = s.norm.per_group * s.norm.pixels, valid_pixels(t, group // s.norm.groups, s.norm)
        start, stop = portion(s.norm.chunks, part, s)
        for chunk in range(start, stop):
            if s.norm.chunks == s.norm.per_group * s.norm.pieces:
                run, _length, length, _channel = _find_piece(images, group, chunk, valid, s)
            else:
                run, length = moved(images, group * size + chunk * s.span), min(s.span, size - chunk * s.span)
            sampled = min(length, (length // (SAMPLED * lanes) + 1) * lanes)
            first = run.x[0] if length else splat(0.0)
            centre = first + add_run(run, sampled, (first,))[0] / max(sampled, 1)
            total, squares = add_run(run, length, (centre,))
            store_partial(t, group, chunk, (splat(length), centre, total, squares), s.norm)

    return measure


@unrolled
def _find_piece(
    images: Images, group: int, index: int, valid: int, s: Schedule
) -> tuple[Images, int, int, int]:
    """The start, length, valid length and channel of a group's `index`-th piece."""
    channel, piece = branch(
        s.norm.pieces == 1, lambda: (index, 0 * index), lambda: unravel(index, (0, s.norm.pieces))
    )
    run = moved(images, (group * s.norm.per_group + channel) * s.norm.pixels + piece * s.span)
    length = minimum(s.norm.pixels - piece * s.span, s.span)
    return (
        run,
        length,
        clamp(valid - piece * s.span, 0, length),
        group % s.norm.groups * s.norm.per_group + channel,
    )


def summing_step(lanes: int, formula: Pass) -> Step:
    terms, add_run = formula.terms, _run_adder(lanes, formula.element)

    @device_func
    def add_channels(images: Images, t: Tables, _: Pointer, group: int, part: int, s: Schedule) -> None:
        pieces, valid = s.norm.per_group * s.norm.pieces, valid_pixels(t, group // s.norm.groups, s.norm)
        start, stop = portion(pieces, part, s)
        for index in range(start, stop):
            run, _length, length, channel = _find_piece(images, group, index, valid, s)
            sums = t.sums + 2 * (group * pieces + index)
            sums[0], sums[1] = add_run(run, length, terms(t, group, channel, s.norm))

    return add_channels


def writing_step(lanes: int, formula: Pass) -> Step:
    terms, element, clear_run = formula.terms, formula.element, run_clearer(lanes, formula)

    @device_func
    def write(images: Images, t: Tables, _: Pointer, group: int, part: int, s: Schedule) -> None:
        start, stop = portion(s.norm.per_group * s.norm.pieces, part, s)
        sample = group // s.norm.groups
        valid, first_row = valid_pixels(t, sample, s.norm), sample * s.norm.channels
        for index in range(start, stop):
            run, full, length, channel = _find_piece(images, group, index, valid, s)
            constants = terms(t, group, channel, s.norm)
            clear_run(run, length, full)
            # Up to a vector's boundary, if the array starts on one: a store across two cache lines is slow.
            at = min(-((first_row + channel) * s.norm.pixels) & (lanes - 1), length)
            whole = length - (length - at) % lanes
            for end in range(2):
                first, count = (whole, length - whole) if end else (0, at)
                if count:
                    element(moved(run, first), lanes, count, constants)
            for first in range(at, whole, lanes):
                element(moved(run, first), lanes, None, constants)

    return write

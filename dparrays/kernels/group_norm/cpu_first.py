"""The CPU's steps with channels first: pixels in the lanes, and one channel's terms at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...lang import Pointer, Vec, device_func, fma, lane_sum, splat, unravel, unrolled
from ...layout import Axes
from ...plan import ceil_div
from ..work import moved
from .cpu_steps import SAMPLED, Schedule, Step, first_lanes, portion
from .formulas import DEVIATIONS, Images, Pass, Tables, Terms
from .totals import store_partial

_CHAINS = 4  # independent sums, to hide the latency of an addition
_LONGEST_CHAIN = 256  # additions before float32 drifts


def cut(shape: Axes, groups: int, lanes: int, _parts: int) -> tuple[int, int, int, int]:
    """The span, the chunks of a group, the pieces of a channel, and the row width."""
    span, pixels = _CHAINS * _LONGEST_CHAIN * lanes, shape.d * shape.h * shape.w
    return span, ceil_div(shape.c // groups * pixels, span), ceil_div(pixels, span), 0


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
        size = s.norm.per_group * s.norm.pixels
        start, stop = portion(s.norm.chunks, part, s)
        for chunk in range(start, stop):
            run, length = (moved(images, group * size + chunk * s.span), min(s.span, size - chunk * s.span))
            sampled = min(length, (length // (SAMPLED * lanes) + 1) * lanes)
            centre = run.x[0] + add_run(run, sampled, (run.x[0],))[0] / sampled
            total, squares = add_run(run, length, (centre,))
            store_partial(t, group, chunk, (splat(length), centre, total, squares), s.norm)

    return measure


@unrolled
def _find_piece(images: Images, group: int, index: int, s: Schedule) -> tuple[Images, int, int]:
    """The start, remaining length and channel of a group's `index`-th piece."""
    channel, piece = unravel(index, (0, s.norm.pieces))
    run = moved(images, (group * s.norm.per_group + channel) * s.norm.pixels + piece * s.span)
    return run, s.norm.pixels - piece * s.span, group % s.norm.groups * s.norm.per_group + channel


def summing_step(lanes: int, formula: Pass) -> Step:
    terms, add_run = formula.terms, _run_adder(lanes, formula.element)

    @device_func
    def add_channels(images: Images, t: Tables, _: Pointer, group: int, part: int, s: Schedule) -> None:
        pieces = s.norm.per_group * s.norm.pieces
        start, stop = portion(pieces, part, s)
        for index in range(start, stop):
            run, length, channel = _find_piece(images, group, index, s)
            sums = t.sums + 2 * (group * pieces + index)
            sums[0], sums[1] = add_run(run, min(length, s.span), terms(t, group, channel, s.norm))

    return add_channels


def writing_step(lanes: int, formula: Pass) -> Step:
    terms, element = formula.terms, formula.element

    @device_func
    def write(images: Images, t: Tables, _: Pointer, group: int, part: int, s: Schedule) -> None:
        start, stop = portion(s.norm.per_group * s.norm.pieces, part, s)
        for index in range(start, stop):
            run, length, channel = _find_piece(images, group, index, s)
            length, constants = min(length, s.span), terms(t, group, channel, s.norm)
            whole = length - length % lanes
            for at in range(0, whole, lanes):
                element(moved(run, at), lanes, None, constants)
            if whole < length:
                element(moved(run, whole), lanes, length - whole, constants)

    return write

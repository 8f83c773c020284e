"""Reductions, and the element-wise passes around them.

Over groups of channels, an operation is a list of stages. A `Pass` applies a function to every element of
some dense images. It stores the results, or reduces them to a partial result for each piece of each line (one
channel of one sample). A `Total` combines the last partials by group or by channel.

    lines             the images' geometry, and the partials
    cpu, gpu, serial  `plan_stages` for each family of kernels

Where the values to reduce lie along one axis, an operation is simply a program for one row.

    row, rows         what such a program may do, and its launch
    axes              reductions over any axes, made of those

Both take a `Reduction`, and combine in a fixed order, so results repeat.

    sums, moments     sums, means and variances that neither drift nor overflow
    totals            combining many states: by one work item, or by the items of a work-group
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ....lang import Pointer, Vec, load, shuffle, splat, store, unrolled, where
from ..loops import Values as Values

Images = Any  # a named tuple of pointers, into arrays with the same strides
Context = Any  # an operation's own run-time values


class Reduction(NamedTuple):
    """A state of a few reals, lane by lane."""

    identity: tuple[float, ...]
    combine: Callable[[Values, Values], Values]  # two states; it is associative and commutative
    include: Callable[[Values, Values], Values]  # a state, and a pass's results for an element


def each(function: Callable[[Vec, Vec], Vec], *identity: float) -> Reduction:
    """The same function for every field, of states and of elements alike."""

    def combine(first: Values, second: Values) -> Values:
        return tuple(map(function, first, second))

    return Reduction(identity, combine, combine)


class Pass(NamedTuple):
    """A function of the images' elements, and of terms that are the same along a line."""

    of_group: Callable[[Context, int], Any]  # what the terms need to know of a group of the batch
    terms: Callable[[Context, Any, int], Values]  # from that, for a channel
    term_count: int
    apply: Callable[[Images, Values, Context], Values]  # the elements are named as the images are
    inputs: int = 1  # how many images it reads
    writes: tuple[str, ...] = ()  # the images that its first results are stored in
    reduction: Any = None
    by_group: bool = False  # if set, it need not tell a group's lines apart


class Total(NamedTuple):
    reduction: Reduction
    record: Callable[[Context, int, Values], None]  # of a group of the batch, or of a channel
    weight: Callable[[Context, int], Vec] | None = None  # of a channel's sums in a group's
    by_channel: bool = False


Stage = Pass | Total


@unrolled
def start(reduction: Reduction, lanes: int = 1) -> Values:
    return tuple(splat(value, lanes) for value in reduction.identity)


def read(images: Images, lanes: int, count: int | None = None) -> Images:
    """The compiler drops the loads that a pass does not use."""
    return images._make(load(image, lanes, count) for image in images)


def write(step: Pass, results: Values, images: Images, count: int | None = None) -> Values:
    for name, result in zip(step.writes, results, strict=False):
        store(getattr(images, name), result, count)
    return results


@unrolled
def visit(
    step: Pass, images: Images, terms: Values, context: Context, lanes: int, count: int | None = None
) -> Values:
    """Apply a pass to a vector of elements, or to its first `count` lanes."""
    return write(step, step.apply(read(images, lanes, count), terms, context), images, count)


@unrolled
def clear(step: Pass, images: Images, lanes: int, count: int | None = None) -> None:
    write(step, (splat(0.0, lanes),) * len(step.writes), images, count)


@unrolled
def include_if(wanted: Any, reduction: Reduction, state: Values, results: Values) -> Values:
    return tuple(where(wanted, *pair) for pair in zip(reduction.include(state, results), state, strict=True))


@unrolled
def across_lanes(reduction: Reduction, state: Values) -> Values:
    while half := state[0].lanes // 2:
        low, high = (tuple(shuffle(v, v, range(first, first + half)) for v in state) for first in (0, half))
        state = reduction.combine(low, high)
    return state


@unrolled
def load_values(first: Pointer, pitch: int, count: int, lanes: int = 1) -> Values:
    """`count` vectors that lie `pitch` elements apart."""
    return tuple(load(first + i * pitch, lanes) for i in range(count))


@unrolled
def store_values(first: Pointer, pitch: int, values: Values) -> None:
    for i, value in enumerate(values):
        store(first + i * pitch, value)


@unrolled
def combine_stored(reduction: Reduction, state: Values, first: Pointer, pitch: int) -> Values:
    return reduction.combine(load_values(first, pitch, len(state), state[0].lanes), state)

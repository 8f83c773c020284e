"""Making vectors, and moving values between their lanes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from .control import clamp, larger, smaller
from .functions import unrolled
from .values import EMITTER, Number, Vec


def checked_lanes(lanes: object) -> int:
    if not isinstance(lanes, int) or lanes not in (1, 2, 4, 8, 16):
        raise TypeError("lanes must be a constant: 1, 2, 4, 8 or 16")
    return lanes


@unrolled
def splat(value: Number, lanes: int = 1) -> Vec:
    """A real vector with `value` in every lane."""
    return EMITTER.get().convert(value, "real", checked_lanes(lanes))


def shuffle(first: Vec, second: Vec, lanes: Sequence[int]) -> Vec:
    """The chosen lanes of `first` followed by `second`."""
    return EMITTER.get().shuffle(first, second, tuple(lanes))


def join(scalars: Sequence[Vec]) -> Vec:
    """One vector from its lanes."""
    return EMITTER.get().join(scalars)


@unrolled
def lanes_between(start: int, stop: int, lanes: int) -> Vec:
    """A mask of the lanes from `start` up to `stop`."""
    numbers: Vec = EMITTER.get().lane_numbers(lanes)
    return (numbers >= clamp(start, 0, lanes)) & (numbers < clamp(stop, 0, lanes))


def lane_reduce(value: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """The lanes combined pairwise, in a fixed order."""
    while value.lanes > 1:
        half = value.lanes // 2
        value = combine(shuffle(value, value, range(half)), shuffle(value, value, range(half, 2 * half)))
    return value


@unrolled
def lane_sum(value: Vec) -> Vec:
    """The sum of a vector's lanes, as a scalar."""
    return lane_reduce(value, operator.add)


@unrolled
def lane_max(value: Vec) -> Vec:
    """The largest of a vector's lanes, as a scalar; NaN if any is."""
    return lane_reduce(value, larger)


@unrolled
def lane_min(value: Vec) -> Vec:
    """The smallest of a vector's lanes, as a scalar; NaN if any is."""
    return lane_reduce(value, smaller)


@unrolled
def transpose(rows: Sequence[Vec]) -> tuple[Vec, ...]:
    """Transpose a square of vectors, by swapping ever smaller off-diagonal blocks."""
    square, size = list(rows), len(rows)
    block = size // 2
    while block:
        upper = [size + lane - block if lane & block else lane for lane in range(size)]
        lower = [size + lane if lane & block else lane + block for lane in range(size)]
        for row in range(size):
            if not row & block:
                a, b = square[row], square[row + block]
                square[row], square[row + block] = shuffle(a, b, upper), shuffle(a, b, lower)
        block //= 2
    return tuple(square)


@unrolled
def interleave(rows: Sequence[Vec]) -> tuple[Vec, ...]:
    """Vectors that hold, end to end, every row's first lane, then every row's second, and so on."""
    count, lanes = len(rows), rows[0].lanes
    factor = next((f for f in range(2, count) if count % f == 0), None)
    if factor:
        streams = [interleave(rows[first::factor]) for first in range(factor)]
        return tuple(v for parts in zip(*streams, strict=True) for v in interleave(parts))
    places = [(at % count, at // count) for at in range(count * lanes)]
    return tuple(_assemble(rows, places[start : start + lanes]) for start in range(0, len(places), lanes))


@unrolled
def every_nth(vectors: Sequence[Vec], first: int = 0) -> Vec:
    """From n vectors laid end to end, lanes `first`, `first + n`, `first + 2n` and so on."""
    count, lanes = len(vectors), vectors[0].lanes
    sources = [divmod(first + lane * count, lanes) for lane in range(lanes)]
    return _assemble(vectors, sources)


def _assemble(vectors: Sequence[Vec], sources: Sequence[tuple[int, int]]) -> Vec:
    """A vector from a (vector, lane) pair for each of its lanes."""
    result = shuffle(vectors[0], vectors[0], [lane for _, lane in sources])
    for index in sorted({index for index, _ in sources} - {0}):
        picks = [len(sources) + lane if source == index else i for i, (source, lane) in enumerate(sources)]
        result = shuffle(result, vectors[index], picks)
    return result

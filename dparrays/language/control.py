"""Run-time decisions inside unrolled functions, and index arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from .functions import unrolled
from .values import EMITTER, Vec

T = TypeVar("T")


def branch(condition: Any, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """Run one of two functions. Both return nothing, a vector, or like tuples of vectors."""
    if isinstance(condition, Vec):
        return cast("T", EMITTER.get().branch(condition, then, otherwise))
    return then() if condition else otherwise()


def when(condition: Any, then: Callable[[], None]) -> None:
    """`branch` with nothing to do otherwise."""
    branch(condition, then, lambda: None)


def repeat(start: int, stop: int, step: Callable[[int], None]) -> None:
    """A loop that stays a loop, for rare paths that would otherwise bloat the code."""
    EMITTER.get().repeat(start, stop, step)


@unrolled
def where(condition: Any, yes: Any, no: Any) -> Any:
    """Choose lane by lane between two values, both of which are computed."""
    if isinstance(condition, Vec):
        return EMITTER.get().select(condition, yes, no)
    return yes if condition else no


@unrolled
def maximum(value: T, floor: Any) -> T:
    """The larger one; NaN if `value` is."""
    return cast("T", where(value < floor, floor, value))


@unrolled
def minimum(value: T, ceiling: Any) -> T:
    """The smaller one; NaN if `value` is."""
    return cast("T", where(value > ceiling, ceiling, value))


def larger(a: Any, b: Any) -> Any:
    """NaN if either is."""
    return where((a > b) | (a != a), a, b)


def smaller(a: Any, b: Any) -> Any:
    return where((a < b) | (a != a), a, b)


@unrolled
def clamp(value: T, low: Any, high: Any) -> T:
    """`value`, kept between two limits."""
    return maximum(minimum(value, high), low)


@unrolled
def inside(index: int, size: int) -> bool:
    return (index >= 0) & (index < size)


class Divisor(NamedTuple):
    """A size with what turns division by it into a multiplication, for 32-bit indices."""

    value: int
    multiplier: int
    shift: int


def divisor(value: int) -> Divisor:
    """On the host."""
    shift = (value - 1).bit_length()
    return Divisor(value, (1 << 32) * ((1 << shift) - value) // value + 1, shift)


@unrolled
def unravel(index: int, shape: Sequence[int | Divisor]) -> tuple[int, ...]:
    """The coordinates of a flat index. The first is not wrapped, so its size is never read."""
    position = []
    for size in reversed(shape[1:]):
        if isinstance(size, Divisor):
            quotient, size = cast("int", EMITTER.get().divide(index, size)), size.value
        else:
            quotient = index // size
        position.append(index - quotient * size)
        index = quotient
    return (index, *reversed(position))


def unravel_narrow(index: int, inner_sizes: Sequence[Divisor]) -> tuple[int, ...]:
    """For an index below 2**31, whatever the kernel's indices hold. The first size is left out."""
    position: tuple[int, ...] = ()
    for size in reversed(inner_sizes):
        quotient = cast("int", EMITTER.get().divide(index, size, narrow=True))
        # The mask changes nothing, but shows LLVM that no index made from this is negative.
        index, position = quotient, ((index - quotient * size.value) & (2**31 - 1), *position)
    return index, *position


@unrolled
def div_mod(index: int, size: int | Divisor) -> tuple[int, int]:
    """The quotient and remainder of an index that is not negative."""
    quotient, remainder = unravel(index, (0, size))
    return quotient, remainder


@unrolled
def blocks_in(size: int, block: int) -> int:
    """How many blocks cover `size`, which must not be negative."""
    return (size + (block - 1)) // block


@unrolled
def offset(position: Sequence[int], strides: Sequence[int]) -> int:
    return sum(p * s for p, s in zip(position, strides, strict=True))

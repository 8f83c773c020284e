"""Sizes that differ between calls.

A `Size` acts as the integer that it is in the call being planned, and writes what is done with it on a tape.
Arithmetic gives a new `Size`. A comparison gives a plain truth value, and leaves a guard on the tape. So
passes need not know of symbols: what they make holds for all the sizes that pass the same guards.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..layout import Tensor

_NEUTRAL: dict[Callable[..., Any], int] = {operator.add: 0, operator.mul: 1}  # these also commute


class Symbols:
    """The tape of one graph. Each distinct expression has one place on it."""

    def __init__(self, examples: Sequence[Any] = (), may_pin: bool = True) -> None:
        """Unless it `may_pin`, a size that is wanted as a plain number, or as a key, raises a `TypeError`."""
        self.may_pin, self.is_closed = may_pin, False
        self.examples = list(examples)  # the value at each place, in the call being planned
        self.given: list[Any] = [Size(self, place) for place in range(len(examples))]
        self._steps: list[tuple[int, Callable[..., Any], tuple[int, ...], bool]] = []
        self._known: dict[tuple[Any, ...], Size] = {}

    def _place(self, number: Any) -> int:
        if type(number) is Size:
            return number.place
        if (key := (repr(number),)) not in self._known:
            self._known[key] = Size(self, len(self.examples))
            self.examples.append(number)
        return self._known[key].place

    def apply(self, function: Callable[..., Any], *operands: Any, is_guard: bool = False) -> Size:
        if self.is_closed:  # a deferred function holds on to a size that is not among its operands
            raise TypeError("this size belongs to a finished tape")
        places = tuple(map(self._place, operands))
        key = function, is_guard, *(sorted(places) if function in _NEUTRAL else places)
        if key not in self._known:
            self.examples.append(function(*[self.examples[place] for place in places]))
            self._known[key] = Size(self, len(self.examples) - 1)
            self._steps.append((len(self.examples) - 1, function, places, is_guard))
        return self._known[key]

    def guard(self, function: Callable[..., Any], *operands: Any) -> Any:
        """The function's value now. The graph then holds only where it is the same."""
        return self.examples[self.apply(function, *operands, is_guard=True).place]

    def close(self, wanted: Iterable[Size]) -> None:
        """Ends the tape, and drops the steps that neither a guard nor a `wanted` size needs."""
        needed = {size.place for size in wanted}
        for place, _, operands, is_guard in reversed(self._steps):
            if is_guard or place in needed:
                needed.update((place, *operands))
        self._steps = [step for step in self._steps if step[0] in needed]
        self.is_closed, self._known = True, {}

    def evaluate(self, given: Sequence[Any]) -> list[Any] | None:
        """The value at each place for another call, or None if it fails a guard."""
        values = [*given, *self.examples[len(given) :]]
        for place, function, operands, is_guard in self._steps:
            if len(operands) == 2:  # as most have, and this is twice as quick
                value = function(values[operands[0]], values[operands[1]])
            else:
                value = function(*[values[at] for at in operands])
            if is_guard and value != values[place]:
                return None
            values[place] = value
        return values


def _simplified(function: Callable[..., Any], size: Size, other: Any) -> Any:
    """Integer arithmetic with the constants gathered, or None. So like layers share their expressions."""
    symbols = size.symbols
    if type(other) is Size and function is operator.mul:
        (a, first), (b, second) = size.split(function), other.split(function)
        return symbols.apply(function, a, b) * (first * second)
    if type(other) is not int:
        return None
    if function is operator.sub:
        function, other = operator.add, -other
    if function in _NEUTRAL:
        base, constant = size.split(function)
        if (total := function(constant, other)) == _NEUTRAL[function]:
            return base
        if function is operator.mul and not total:
            return 0
        result = symbols.apply(function, base, total)
        result.parts = function, base, total
        return result
    base, factor = size.split(operator.mul)
    if function in (operator.floordiv, operator.mod) and other and not factor % other:
        return base * (factor // other) if function is operator.floordiv else 0
    return None


def _arithmetic(function: Callable[..., Any], swapped: bool = False) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, (Size, int, float)):
            return NotImplemented
        is_whole = type(example(self)) is int and type(example(other)) is int
        if is_whole and (not swapped or function in _NEUTRAL):
            simple = _simplified(function, self, other)
            if simple is not None:
                return simple
        return self.symbols.apply(function, *((other, self) if swapped else (self, other)))

    return method


def _comparison(function: Callable[..., Any]) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if other is self:
            return function(0, 0)
        return (
            self.symbols.guard(function, self, other)
            if isinstance(other, (Size, int, float))
            else NotImplemented
        )

    return method


class Size:
    """Code that needs a plain number gets one, and so pins the graph to that number."""

    __slots__ = "parts", "place", "symbols"
    is_symbolic = True

    def __init__(self, symbols: Symbols, place: int) -> None:
        self.symbols, self.place = symbols, place
        self.parts: tuple[Any, Size, int] | None = None  # if it is a size plus, or times, a constant

    def split(self, function: Callable[..., Any]) -> tuple[Size, int]:
        """A size and a constant, whose sum or product this is."""
        return self.parts[1:] if self.parts and self.parts[0] is function else (self, _NEUTRAL[function])

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, swapped=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, swapped=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, swapped=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, swapped=True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, swapped=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, swapped=True)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift), _arithmetic(operator.lshift, swapped=True)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift), _arithmetic(operator.rshift, swapped=True)

    __and__ = __rand__ = _arithmetic(operator.and_)
    __or__ = __ror__ = _arithmetic(operator.or_)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __hash__(self) -> int:
        return id(self) >> 4 if self.symbols.may_pin else hash(self._pinned(operator.pos))

    def bit_length(self) -> Any:
        return self.symbols.apply(int.bit_length, self)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __floor__(self) -> Any:
        return self.symbols.apply(math.floor, self)

    def __ceil__(self) -> Any:
        return self.symbols.apply(math.ceil, self)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def _pinned(self, conversion: Callable[[Any], Any]) -> Any:
        if not self.symbols.may_pin:
            raise TypeError("this size has to stay symbolic")
        return self.symbols.guard(conversion, self)

    def __index__(self) -> int:
        return int(self._pinned(operator.index))

    def __int__(self) -> int:
        return int(self._pinned(int))

    def __float__(self) -> float:
        return float(self._pinned(float))

    def __repr__(self) -> str:
        return f"size{self.place}"

    def __str__(self) -> str:
        return str(example(self))


def example(size: Any) -> Any:
    """Its value in the call being planned, with no guard: for a choice that is only a matter of speed."""
    return size.symbols.examples[size.place] if type(size) is Size else size


def value_of(size: Any, values: Sequence[Any]) -> Any:
    """In the call whose tape has these `values`."""
    return values[size.place] if type(size) is Size else size


def any_symbolic(numbers: Iterable[Any]) -> bool:
    return Size in map(type, numbers)


Resolver = Callable[[Sequence[Any]], Any]  # takes the values of a tape


def resolver(thing: Any) -> Resolver:
    """For a size, a tensor or nested tuples. It visits only the parts that are symbolic."""
    return _resolver(thing) or (lambda _: thing)


def _resolver(thing: Any) -> Resolver | None:
    if type(thing) is Size:
        return operator.itemgetter(thing.place)
    if type(thing) is Tensor:
        fields = _resolver(
            (thing.buffer, thing.dtype, thing.shape, thing.strides, thing.offset, thing.aligned)
        )
        return fields and (lambda values: Tensor(*fields(values)))
    members = enumerate(thing) if isinstance(thing, (tuple, list)) else ()
    parts = [(at, part) for at, member in members if type(member) is not int and (part := _resolver(member))]
    make = getattr(thing, "_make", tuple)

    def resolve(values: Sequence[Any]) -> Any:
        copy = list(thing)
        for at, part in parts:
            copy[at] = part(values)
        return make(copy)

    return resolve if parts else None


def resolved(thing: Any, values: Sequence[Any]) -> Any:
    return resolver(thing)(values)


def sizes_in(thing: Any) -> list[Size]:
    if type(thing) is Tensor:
        thing = *thing.shape, *thing.strides, thing.offset
    if isinstance(thing, (tuple, list)):
        return [size for x in thing if type(x) is not int for size in sizes_in(x)]
    return [thing] if type(thing) is Size else []

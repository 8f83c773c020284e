"""The stand-in for a float argument. Arithmetic on it is replayed on the host, in double precision."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..graph.expressions import Scalar
from .mistakes import branch

if TYPE_CHECKING:
    from .tracer import Tracer


class Tape:
    """The host's arithmetic on a call's floats. Each step appends a number to them."""

    def __init__(self) -> None:
        self.arguments = 0
        self.steps: list[tuple[Callable[..., Any], list[Any]]] = []  # with numbers and `Scalar`s for operands

    def record(self, function: Callable[..., Any], operands: list[Any]) -> Scalar:
        self.steps.append((function, operands))
        return Scalar(self.arguments + len(self.steps) - 1)

    def replay(self, floats: Sequence[float]) -> list[Any]:
        numbers = list(floats)
        for function, operands in self.steps:
            numbers.append(function(*[numbers[x.index] if type(x) is Scalar else x for x in operands]))
        return numbers


class TracedFloat:
    def __init__(self, tracer: Tracer, scalar: Scalar, example: Any, sources: frozenset[int]) -> None:
        """`example` is its value in the traced call, and `sources` are the floats that it comes from."""
        self.tracer, self.scalar, self.example, self.sources = tracer, scalar, example, sources

    @classmethod
    def argument(cls, tracer: Tracer, index: int, example: Any) -> TracedFloat:
        tracer.tape.arguments += 1
        return cls(tracer, Scalar(index), example, frozenset([index]))

    @property
    def dtype(self) -> str | None:
        """None while it is one of Python's floats, which adapt to the arrays that they meet."""
        return np.asarray(self.example).dtype.name if isinstance(self.example, (np.generic, bool)) else None

    def __bool__(self) -> bool:
        raise branch()

    def __float__(self) -> float:
        """The graph then holds for this value only."""
        self.tracer.pinned |= self.sources
        return float(self.example)

    def __int__(self) -> int:
        return int(float(self))

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and not options and all(map(_is_number, operands)):
            return _on_host(ufunc, operands)
        return self.tracer.traced(self).__array_ufunc__(ufunc, method, *operands, **options)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        if all(map(_is_number, operands)) and not options:
            return _on_host(lambda *numbers: np.asarray(function(*numbers))[()], operands)
        return self.tracer.traced(self).__array_function__(function, types, operands, options)

    def __repr__(self) -> str:
        return "TracedFloat()"


def _is_number(thing: object) -> bool:
    return isinstance(thing, (TracedFloat, int, float, np.generic))


def _on_host(function: Callable[..., Any], operands: Any) -> TracedFloat:
    traced = [x for x in operands if isinstance(x, TracedFloat)]
    parts = [x.scalar if isinstance(x, TracedFloat) else x for x in operands]
    scalar = traced[0].tracer.tape.record(function, parts)
    example = function(*[x.example if isinstance(x, TracedFloat) else x for x in operands])
    return TracedFloat(traced[0].tracer, scalar, example, frozenset().union(*(x.sources for x in traced)))


def _operator(function: Callable[..., Any], ufunc: Any, swapped: bool) -> Callable[..., Any]:
    def method(self: TracedFloat, *others: Any) -> Any:
        operands = (*others, self) if swapped else (self, *others)
        if all(map(_is_number, others)):
            return _on_host(function, operands)
        return self.tracer.traced(self).__array_ufunc__(ufunc, "__call__", *operands)

    return method


_ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "pow": "power",
    "floordiv": "floor_divide",
    "mod": "remainder",
}
_OTHERS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
    "neg": "negative",
    "pos": "positive",
    "abs": "absolute",
}
for _name, _ufunc in (_ARITHMETIC | _OTHERS).items():
    for _prefix in ("", "r")[: 1 + (_name in _ARITHMETIC)]:
        setattr(
            TracedFloat,
            f"__{_prefix}{_name}__",
            _operator(getattr(operator, _name), getattr(np, _ufunc), bool(_prefix)),
        )

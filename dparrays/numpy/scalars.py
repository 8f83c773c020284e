"""The stand-in for a float that may change from call to call. Arithmetic on it is replayed on the host.

Whatever else is done with it gets its value, and the program then holds for that value only.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..scalars.formulas import Scalar
from .mistakes import branch
from .objects import leaves, mapped
from .offers import unwrapped

if TYPE_CHECKING:
    from .tracer import Tracer


class Tape:
    """The host's arithmetic on a call's floats. Each step appends a number to a list."""

    def __init__(self) -> None:
        # A function and its operands, or None and a position among the values read; and the result's type.
        self.steps: list[tuple[Callable[..., Any] | None, Any, type]] = []
        self._known: dict[object, Scalar] = {}

    def record(self, function: Callable[..., Any] | None, operands: Any, kind: type) -> Scalar:
        """The operands are numbers and `Scalar`s."""
        key = function, repr(operands)  # a loop repeats its arithmetic
        if key not in self._known:
            self._known[key] = Scalar(len(self.steps))
            self.steps.append((function, operands, kind))
        return self._known[key]

    def replay(self, values: Sequence[Any]) -> list[Any]:
        """It raises if the function would take another way, as it might after a division by zero."""
        numbers: list[Any] = []
        for function, operands, kind in self.steps:
            if function is None:
                numbers.append(values[operands])
                continue
            numbers.append(function(*[numbers[x.index] if type(x) is Scalar else x for x in operands]))
            if type(numbers[-1]) is not kind:
                raise ArithmeticError(f"{numbers[-1]} is no {kind.__name__}")
        return numbers


class TracedFloat:
    def __init__(self, tracer: Tracer, scalar: Scalar, example: Any, sources: frozenset[int]) -> None:
        """`example` is its value in the traced call, and `sources` are the positions that it comes from."""
        self.tracer, self.scalar, self.example, self.sources = tracer, scalar, example, sources

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.example, name):
            raise AttributeError(f"{type(self.example).__name__!r} object has no attribute {name!r}")
        return getattr(self.example if name in ("dtype", "ndim", "shape", "size") else known(self), name)

    def __bool__(self) -> bool:
        raise branch(self) if self.sources <= self.tracer.varying else branch()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(known(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        return self.tracer.call(ufunc if method == "__call__" else getattr(ufunc, method), operands, options)

    def __array_function__(self, function: Any, _types: Any, operands: Any, options: Any) -> Any:
        return self.tracer.call(function, operands, options)

    def parts(self) -> tuple[Scalar, Scalar | float]:
        """The real one and the imaginary one."""
        if not np.iscomplexobj(self.example):
            return self.scalar, 0.0
        return _on_host(np.real, self).scalar, _on_host(np.imag, self).scalar

    def __deepcopy__(self, _memo: Any = None) -> TracedFloat:
        return self

    __copy__ = __deepcopy__


def known(thing: Any) -> Any:
    """With the traced call's values for its floats, in containers too."""
    return mapped(_known, thing) if type(thing) in (list, tuple, dict) else _known(thing)


def _known(thing: Any) -> Any:
    if type(thing) is not TracedFloat:
        return unwrapped(thing)
    for at in thing.sources:
        thing.tracer.reads.setting(at)
    return thing.example


def taped(function: Callable[..., Any], operands: Sequence[Any], options: dict[str, Any]) -> Any:
    """A call on numbers that gives a number, or None for any other."""
    if not all(map(_is_number, operands)) or not all(type(x) in (str, int, type) for x in leaves(options)):
        return None
    function = functools.partial(function, **options) if options else function
    is_taped = TracedFloat in map(type, operands) and _example(function, operands) is not None
    return _on_host(function, *operands) if is_taped else None


def _is_number(thing: object) -> bool:
    return issubclass(type(thing), (TracedFloat, int, float, complex, np.generic))


def _example(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """None if it fails, or gives what the tape cannot hold."""
    try:
        example = function(*[x.example if type(x) is TracedFloat else x for x in operands])
    except Exception:
        return None
    return example if isinstance(example, (float, bool, complex, np.inexact, np.bool_)) else None


def _on_host(function: Callable[..., Any], *operands: Any) -> Any:
    if (example := _example(function, operands)) is None:
        return function(*known(operands))
    traced = [x for x in operands if type(x) is TracedFloat]
    tracer, sources = traced[0].tracer, frozenset().union(*(x.sources for x in traced))
    parts = [x.scalar if type(x) is TracedFloat else x for x in operands]
    return TracedFloat(tracer, tracer.tape.record(function, parts, type(example)), example, sources)


def _apply(function: Callable[..., Any], ufunc: Any, operands: Sequence[Any]) -> Any:
    """`function` is for numbers, and `ufunc` for arrays."""
    if all(map(_is_number, operands)):
        return _on_host(function, *operands)
    if not any(hasattr(x, "shape") for x in operands if not _is_number(x)):
        return function(*known(operands))
    if any(getattr(x, "is_python", False) for x in operands):
        return NotImplemented  # that stand-in's own operator keeps the result Python's
    number = next(x for x in operands if type(x) is TracedFloat)
    return number.tracer.call(ufunc, tuple(operands), {})


def _operator(function: Callable[..., Any], ufunc: Any, swapped: bool) -> Callable[..., Any]:
    return lambda self, *others: _apply(function, ufunc, (*others, self) if swapped else (self, *others))


def _of_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*known(operands))


_BINARY = """add:add sub:subtract mul:multiply truediv:divide pow:power floordiv:floor_divide mod:remainder
and:bitwise_and or:bitwise_or xor:bitwise_xor"""
_OTHERS = """lt:less le:less_equal gt:greater ge:greater_equal eq:equal ne:not_equal neg:negative pos:positive
abs:absolute invert:invert"""
for _pair in (*_BINARY.split(), *_OTHERS.split()):
    _name, _ufunc = _pair.split(":")
    for _prefix in ("", "r")[: 1 + (_pair in _BINARY.split())]:
        _method = _operator(getattr(operator, f"__{_name}__"), getattr(np, _ufunc), bool(_prefix))
        setattr(TracedFloat, f"__{_prefix}{_name}__", _method)
for _function in (float, int, complex, round, divmod, hash, format, str, repr, math.trunc):
    setattr(TracedFloat, f"__{_function.__name__}__", _of_value(_function))

"""Copies of a caller's functions, in which `math` and the built-ins take stand-ins."""

from __future__ import annotations

import builtins
import contextlib
import functools
import math
import operator
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from .rules import MATH
from .stand_in import TRACED_BUILTINS, StandIn, apply, choose, trace_of
from .trace import habits_of


class _Twin(type):
    """A class that passes for a built-in one, but has its own `call`."""

    real: type
    call: Callable[..., Any]

    def __call__(cls, *operands: Any, **keywords: Any) -> Any:
        return cls.call(*operands) if len(operands) == 1 and not keywords else cls.real(*operands, **keywords)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.real)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls.real)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real

    def __hash__(cls) -> int:
        return hash(cls.real)


def _twin(real: type, call: Callable[..., Any]) -> _Twin:
    return _Twin(real.__name__, (real,), {"real": real, "call": staticmethod(call)})


def _type_of(value: Any) -> Any:
    kind = value.__class__ if type(value) in (StandIn, _Callable) else type(value)
    return _REPLACED.get(id(kind), kind)


def _extreme(plain: Callable[..., Any], better: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*operands: Any, **keywords: Any) -> Any:
        values = list(operands[0]) if len(operands) == 1 else operands
        if keywords or not trace_of(values):
            return plain(values, **keywords)
        return functools.reduce(lambda best, new: choose(better(new, best), new, best), values)

    return extreme


def _log(v: Any, *base: Any) -> Any:
    if base and trace_of((v, *base)):
        return _log(v) / _log(*base)
    return apply("log", math.log, v, *base)


def _import(name: str, *arguments: Any, **keywords: Any) -> Any:
    return _MATH if name == "math" else __import__(name, *arguments, **keywords)


_IN_MATH: dict[str, Any] = {name: functools.partial(apply, name, getattr(math, name)) for name in MATH}
_IN_MATH["log"] = _log
_MATH = SimpleNamespace(**vars(math) | _IN_MATH)
_TWINS = {
    "float": _twin(float, functools.partial(apply, "float", float)),
    "int": _twin(int, functools.partial(apply, "int", int)),
    "type": _twin(type, _type_of),
}
_FUNCTIONS = {"max": _extreme(max, operator.gt), "min": _extreme(min, operator.lt), "__import__": _import}
_REAL_CLASSES: dict[str, Any] = vars(builtins) | _FUNCTIONS
_BUILTINS = _REAL_CLASSES | _TWINS | {TRACED_BUILTINS: True}
_REPLACED: dict[int, Any] = {id(math): _MATH}
_REPLACED |= {id(getattr(math, name)): new for name, new in _IN_MATH.items()}
_REPLACED |= {id(getattr(builtins, name)): new for name, new in (_TWINS | _FUNCTIONS).items()}


class _Callable:
    """An object with a traceable `__call__`, and otherwise as it was."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        vars(self).update(original=original, call=call)

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        return own if name == "__dict__" else getattr(own["original"], name)

    def __call__(self, *operands: Any, **keywords: Any) -> Any:
        return vars(self)["call"](*operands, **keywords)

    def __bool__(self) -> bool:
        return bool(vars(self)["original"])

    def __eq__(self, other: Any) -> bool:
        return bool(
            vars(self)["original"] == (vars(other)["original"] if type(other) is _Callable else other)
        )


class Namespace:
    """Copies a function, and those that it reaches by a plain name."""

    def __init__(self) -> None:
        self.copies: dict[int, Any] = {}
        self.tests_identity = False  # whether any of them uses `is`

    def traceable(self, value: Any) -> Any:
        if id(value) in _REPLACED:
            return _REPLACED[id(value)]
        if callable(value) and id(value) not in self.copies:
            self.copies[id(value)] = self._copy(value)
        return self.copies.get(id(value), value)

    def _copy(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._copy_function(value)
        if isinstance(value, functools.partial):
            keywords = {name: self.traceable(given) for name, given in value.keywords.items()}
            return functools.partial(self.traceable(value.func), *map(self.traceable, value.args), **keywords)
        if isinstance(value, MethodType):
            return MethodType(self.traceable(value.__func__), value.__self__)
        if isinstance(value, functools._lru_cache_wrapper):
            return self.traceable(value.__wrapped__)
        if not isinstance(value, type) and isinstance(value.__call__, (MethodType, FunctionType)):
            return _Callable(value, self._copy(value.__call__))
        return value

    def _copy_function(self, function: FunctionType) -> FunctionType:
        habits, closure = habits_of(function.__code__), function.__closure__ or ()
        self.tests_identity |= habits.tests_identity
        # `v.__class__` is the real class, so it must meet the real ones.
        scope = {"__builtins__": _REAL_CLASSES if "__class__" in habits.names else _BUILTINS}
        cells = tuple(CellType() for _ in closure)
        copy = self.copies[id(function)] = FunctionType(
            function.__code__, scope, function.__name__, None, cells
        )
        copy.__dict__ = function.__dict__
        copy.__defaults__ = tuple(map(self.traceable, function.__defaults__ or ()))
        copy.__kwdefaults__ = {name: self.traceable(v) for name, v in (function.__kwdefaults__ or {}).items()}
        for cell, original in zip(cells, closure, strict=True):
            with contextlib.suppress(ValueError):  # the cell is still empty
                cell.cell_contents = self.traceable(original.cell_contents)
        for name in habits.names & function.__globals__.keys():
            scope[name] = self.traceable(function.__globals__[name])
        return copy

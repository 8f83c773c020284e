"""In a float32 kernel, Python's `float` is float32. Numba would use float64, which many GPUs lack."""

from __future__ import annotations

from types import CodeType, FunctionType
from typing import Any

import numpy as np
from numba.core import types

_NARROWER = {types.float64: types.float32, types.complex128: types.complex64}
_MARK = "dparrays_float32"


def narrowed(constant: Any) -> Any:
    """Also the constants inside code and tuples."""
    if isinstance(constant, CodeType):
        return constant.replace(co_consts=narrowed(constant.co_consts))
    if type(constant) is tuple:
        return tuple(map(narrowed, constant))
    if isinstance(constant, (float, complex)):
        with np.errstate(over="ignore"):
            return np.float32(constant) if isinstance(constant, float) else np.complex64(constant)
    return constant


def mark(function: FunctionType) -> None:
    vars(function)[_MARK] = True


def install(context: Any) -> None:
    """Where Numba's rules would widen to float64, marked functions get float32. No other code does."""
    resolve_as_numba, unify = context.resolve_function_type, context.unify_pairs

    callers: list[object] = []  # frames that are waiting for a callee, whose own code must be left alone

    def in_marked_function() -> bool:
        stack = context.callstack
        return bool(stack) and stack[0] not in callers and _MARK in vars(stack[0].func_id.func)

    def resolve(function: Any, arguments: Any, keywords: Any) -> Any:
        callers.append(context.callstack[0] if context.callstack else None)
        try:
            return resolve_as_numba(function, arguments, keywords)
        finally:
            callers.pop()

    def resolve_function_type(function: Any, arguments: Any, keywords: Any) -> Any:
        found = resolve(function, arguments, keywords)
        if found is None or not any(kind in (*_NARROWER,) for kind in (found.return_type, *found.args)):
            return found
        if not in_marked_function() or isinstance(function, types.Dispatcher):
            return found
        real = (types.Boolean, types.Integer, types.Float)
        return resolve(function, [types.float32 if isinstance(a, real) else a for a in arguments], keywords)

    def unify_pairs(first: Any, second: Any) -> Any:
        found = unify(first, second)
        return _NARROWER[found] if found in _NARROWER and in_marked_function() else found

    context.resolve_function_type, context.unify_pairs = resolve_function_type, unify_pairs

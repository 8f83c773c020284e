"""The types of results, where Numba's rules are not those of `lang`. Only marked functions are affected.

In a float32 kernel, Python's `float` is float32. Numba would use float64, which many GPUs lack. In a user's
kernel, integers keep their types as in NumPy. Numba would widen them, and turn `uint64 + 1` into an int64.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from numba.core import types

from . import floats, integers
from .target import Target
from .types import OperandType

_NARROWER = {types.float64: types.float32, types.complex128: types.complex64}
_MARK = "dparrays_target"
_NAMES = [*integers.OPERATIONS, "truediv"]
# The functions that may get a meaning of our own, and its name.
OVERRULED: dict[Any, str] = {
    **{vars(operator)[key]: n for n in _NAMES for key in (f"__{n}__", f"__i{n}__") if key in vars(operator)},
    **{function: function.__name__ for function in (abs, divmod, float, int, max, min, pow)},
}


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


def mark(function: FunctionType, target: Target) -> None:
    vars(function)[_MARK] = target


def compute(name: str, *values: Any) -> Any:
    """An overruled function of its operands."""
    if all(map(integers.is_integer, values)):
        return integers.OPERATIONS[name](*values)
    return (floats.COMPLEX if any(map(floats.is_complex, values)) else floats.REAL)[name](*values)


def _are_indices(kinds: Any) -> bool:
    return all(types.unliteral(kind) == types.int64 for kind in kinds)


def _is_overruled(name: str, kinds: Any) -> bool:
    if not 0 < len(kinds) <= 4 or not all(isinstance(kind, (types.Number, types.Boolean)) for kind in kinds):
        return False
    if any(isinstance(kind, types.Complex) for kind in kinds):
        return name in floats.COMPLEX
    if any(isinstance(kind, types.Float) for kind in kinds):
        return name in floats.REAL
    plain = set(map(types.unliteral, kinds))
    if plain == {types.boolean}:
        return False
    if plain <= {types.int64, types.boolean}:  # Numba's indices are quicker, and right but for these
        is_usual = 0 <= getattr(kinds[-1], "literal_value", -1) < (64 if "shift" in name else 2**63)
        return name in ("floordiv", "divmod", "lshift", "rshift") and not is_usual
    return name in integers.OPERATIONS


def install(context: Any) -> None:
    resolve_as_numba, unify = context.resolve_function_type, context.unify_pairs

    callers: list[object] = []  # frames that are waiting for a callee, whose own code must be left alone

    def target() -> Any:
        """Of the function whose own code is being typed, if it is marked."""
        stack = context.callstack
        return stack and stack[0] not in callers and vars(stack[0].func_id.func).get(_MARK)

    def resolve(function: Any, arguments: Any, keywords: Any) -> Any:
        callers.append(context.callstack[0] if context.callstack else None)
        try:
            return resolve_as_numba(function, arguments, keywords)
        finally:
            callers.pop()

    def resolve_function_type(function: Any, arguments: Any, keywords: Any) -> Any:
        key, marked = getattr(function, "typing_key", function), target()
        if marked and marked.public and not keywords:
            if key is range:  # which counts in Python's integers
                arguments = [types.int64 if isinstance(a, types.Integer) else a for a in arguments]
            elif isinstance(key, Hashable) and key in OVERRULED and _is_overruled(OVERRULED[key], arguments):
                return resolve(function, list(map(OperandType, arguments)), keywords)
        if marked and key in (min, max) and 1 < len(arguments) <= 4 and _are_indices(arguments):
            return resolve(function, list(map(OperandType, arguments)), keywords)  # Numba compiles a function
        found = resolve(function, arguments, keywords)
        if found is None or not any(kind in (*_NARROWER,) for kind in (found.return_type, *found.args)):
            return found
        if not marked or marked.real != "float32" or isinstance(function, types.Dispatcher):
            return found
        real = (types.Boolean, types.Integer, types.Float)
        return resolve(function, [types.float32 if isinstance(a, real) else a for a in arguments], keywords)

    def unify_pairs(first: Any, second: Any) -> Any:
        found = unify(first, second)
        if found not in _NARROWER or not (marked := target()):
            return found
        if isinstance(first, types.Integer) and isinstance(second, types.Integer):
            return types.uint64
        return _NARROWER[found] if marked.real == "float32" else found

    context.resolve_function_type, context.unify_pairs = resolve_function_type, unify_pairs

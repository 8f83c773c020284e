"""For planners, whose sizes may be symbolic while a plan is being recorded (`graph/replay.py`).

Each comparison of such a size narrows the sizes that the recording holds for, and each use of it as a plain
integer ends the recording. These functions do neither. On plain integers they only call their function.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
R = TypeVar("R")


def is_symbolic(value: object) -> bool:
    return hasattr(value, "is_symbolic")


def deferred(function: Callable[..., R], *operands: Any) -> R:
    """A function of sizes, which is worked out for each call if any of them is symbolic."""
    for x in operands:
        if hasattr(x, "is_symbolic"):
            return cast("R", x.symbols.apply(function, *operands))
    return function(*operands)


def decided(function: Callable[..., R], *operands: Any) -> R:
    """Like `deferred`, but its result is plain. A recording then holds only where that is the same."""
    for x in operands:
        if hasattr(x, "is_symbolic"):
            return cast("R", x.symbols.guard(function, *operands))
    return function(*operands)


def lesser(a: int, b: int) -> int:
    return (a if a < b else b) if type(a) is type(b) is int else deferred(min, a, b)


def greater(a: int, b: int) -> int:
    return (a if a > b else b) if type(a) is type(b) is int else deferred(max, a, b)


def cached_unless_symbolic(function: Callable[P, R]) -> Callable[P, R]:
    cached: Callable[..., R] = functools.lru_cache(1024)(function)

    @functools.wraps(function)
    def call(*arguments: P.args, **named: P.kwargs) -> R:
        try:
            return cached(*arguments, **named)
        except TypeError:  # a symbolic size is no key
            return function(*arguments, **named)

    return call

"""Elementary functions of real vectors."""

from __future__ import annotations

from collections.abc import Callable

from .functions import unrolled
from .values import EMITTER, Number, Vec


def builtin(name: str) -> Callable[..., Vec]:
    """The function of this name in the C maths library, lane by lane."""

    @unrolled
    def call(value: Number, other: Number | None = None) -> Vec:
        arguments = (value,) if other is None else (value, other)
        return EMITTER.get().builtin(name, *arguments)

    return call


@unrolled
def sqrt(value: Number) -> Vec:
    """The square root of each lane."""
    return EMITTER.get().builtin("sqrt", value)


@unrolled
def fabs(value: Number) -> Vec:
    """The magnitude of each lane."""
    return EMITTER.get().builtin("fabs", value)


@unrolled
def fma(a: Number, b: Number, c: Number) -> Vec:
    """`a * b + c`, rounded once. Nothing else is fused or reordered."""
    return EMITTER.get().builtin("fma", a, b, c)


@unrolled
def fast_exp(value: Vec) -> Vec:
    """`exp` to a few units in the last place. Below the normal numbers, the result may be zero."""
    return EMITTER.get().fast_exp(value)


@unrolled
def fast_erfc(value: Vec) -> Vec:
    """`erfc` to about a millionth of its value, and to a few more far out in its tail."""
    return EMITTER.get().fast_erfc(value)


@unrolled
def fast_divide(a: Number, b: Number) -> Vec:
    """`a / b` to a few units in the last place."""
    return EMITTER.get().fast_divide(a, b)

"""The integers of a user's kernel, which compute as NumPy's scalars do. Each step is taken in 64 bits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from ...language import Vec
from ...language.values import EMITTER
from .target import I64

_INSTRUCTIONS = {"add": "add", "sub": "sub", "mul": "mul", "and": "and_", "or": "or_", "xor": "xor"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def is_integer(value: Any) -> bool:
    return isinstance(value, int) or (
        isinstance(value, Vec) and value.kind in ("index", "mask") and value.lanes == 1
    )


class Integer:
    """A scalar's type, its value in 64 bits, and whether that stands for a negative number."""

    def __init__(self, value: Any) -> None:
        emitter, self.literal = EMITTER.get(), value if type(value) is int else None
        kind, code = emitter.exactly(value)
        self.dtype = np.dtype("uint64" if (self.literal or 0) >= 2**63 else kind.name)
        self.code = emitter.context.cast(emitter.builder, code, kind, types.int64)
        is_signed = self.dtype.kind == "i"
        self.is_negative = (
            emitter.builder.icmp_signed("<", self.code, I64(0)) if is_signed else ir.IntType(1)(0)
        )

    @property
    def magnitude(self) -> Any:
        return _negated(self.code, self.is_negative)


def _negated(code: Any, wanted: Any) -> Any:
    builder = EMITTER.get().builder
    return builder.select(wanted, builder.neg(code), code)


def _common_type(a: Integer, b: Integer) -> Any:
    """A literal takes the other's type if it fits. Python's other integers are int64, and yield to uint64."""
    for one, other in ((a, b), (b, a)):
        if one.literal is not None and other.dtype.kind != "b":
            limits = np.iinfo(other.dtype)
            if limits.min <= one.literal <= limits.max:
                return other.dtype
    common = np.promote_types(a.dtype, b.dtype)
    return np.dtype("uint64") if common.kind == "f" else common


def _typed(code: Any, dtype: Any) -> Vec:
    emitter, kind = EMITTER.get(), getattr(types, "boolean" if dtype.kind == "b" else dtype.name)
    return emitter.scalar(kind, emitter.context.cast(emitter.builder, code, types.int64, kind))


def _wrapping(instruction: str, left: Any, right: Any) -> Vec:
    a, b = Integer(left), Integer(right)
    return _typed(getattr(EMITTER.get().builder, instruction)(a.code, b.code), _common_type(a, b))


def _compare(symbol: str, left: Any, right: Any) -> Vec:
    a, b, builder = Integer(left), Integer(right), EMITTER.get().builder
    if "uint64" not in (a.dtype, b.dtype):
        return Vec(builder.icmp_signed(symbol, a.code, b.code), "mask", 1)
    signs = (builder.zext(each.is_negative, I64) for each in (b, a))
    by_sign, by_bits = builder.icmp_unsigned(symbol, *signs), builder.icmp_unsigned(symbol, a.code, b.code)
    return Vec(builder.select(builder.xor(a.is_negative, b.is_negative), by_sign, by_bits), "mask", 1)


def _pick(symbol: str, left: Any, right: Any) -> Vec:
    """Beside a uint64, the least is signed if it may be negative."""
    a, b = Integer(left), Integer(right)
    code = EMITTER.get().builder.select(_compare(symbol, left, right).code, a.code, b.code)
    dtype, signed = (
        _common_type(a, b),
        [n for n in (a, b) if n.dtype.kind == "i" and not (n.literal or 0) > 0],
    )
    return _typed(code, np.dtype("int64") if symbol == "<" and dtype == "uint64" and signed else dtype)


def _divide(left: Any, right: Any, floors: bool = True) -> tuple[Vec, Vec]:
    """Both are zero for a zero divisor. Beside a uint64, each is signed if it may be negative."""
    a, b, builder = Integer(left), Integer(right), EMITTER.get().builder
    is_zero, differ = builder.icmp_signed("==", b.code, I64(0)), builder.xor(a.is_negative, b.is_negative)
    top, bottom = builder.select(is_zero, I64(0), a.magnitude), builder.select(is_zero, I64(1), b.magnitude)
    quotient, rest = builder.udiv(top, bottom), builder.urem(top, bottom)
    if floors:
        is_short = builder.and_(differ, builder.icmp_signed("!=", rest, I64(0)))
        quotient = builder.add(quotient, builder.zext(is_short, I64))
        rest = builder.select(is_short, builder.sub(bottom, rest), rest)
    dtype, signer = _common_type(a, b), b if floors else a
    kinds = [
        n.dtype if dtype == "uint64" and n.dtype == "int64" and (n.literal or -1) < 0 else dtype
        for n in (a, signer)
    ]
    return _typed(_negated(quotient, differ), kinds[0]), _typed(_negated(rest, signer.is_negative), kinds[1])


def _shift(to_left: bool, left: Any, right: Any) -> Vec:
    """Bits that leave are gone, however far they go."""
    a, b, builder = Integer(left), Integer(right), EMITTER.get().builder
    moved = (builder.shl if to_left else builder.ashr if a.dtype.kind == "i" else builder.lshr)(
        a.code, b.code
    )
    gone = I64(0) if to_left else builder.sext(a.is_negative, I64)
    code, dtype = (
        builder.select(builder.icmp_unsigned("<", b.code, I64(64)), moved, gone),
        _common_type(a, b),
    )
    return _typed(code, a.dtype if dtype == "uint64" and a.dtype == "int64" and a.literal is None else dtype)


def _power(left: Any, right: Any) -> Vec:
    """By squaring. A negative power, which NumPy refuses, is cut to an integer."""
    a, b, builder = Integer(left), Integer(right), EMITTER.get().builder
    result, square = (cgutils.alloca_once_value(builder, code) for code in (I64(1), a.code))
    bits = 8 * b.dtype.itemsize if b.literal is None else max(b.literal.bit_length(), 1)
    with cgutils.for_range(builder, I64(bits)) as loop:
        factor, is_set = builder.load(square), builder.trunc(builder.lshr(b.code, loop.index), ir.IntType(1))
        builder.store(builder.mul(builder.load(result), builder.select(is_set, factor, I64(1))), result)
        builder.store(builder.mul(factor, factor), square)
    vanishes = builder.and_(b.is_negative, builder.icmp_signed("!=", a.magnitude, I64(1)))
    return _typed(builder.select(vanishes, I64(0), builder.load(result)), _common_type(a, b))


def _unary(make: Callable[[Any, Integer], Any]) -> Callable[[Any], Vec]:
    def apply(value: Any) -> Vec:
        a = Integer(value)
        return _typed(make(EMITTER.get().builder, a), a.dtype)

    return apply


def _as_pythons(value: Any) -> Vec:
    a = Integer(value)
    return _typed(a.code, a.dtype if a.dtype == "uint64" else np.dtype("int64"))


# By the names of `operator`, Python's built-in functions and NumPy.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_wrapping, instruction) for name, instruction in _INSTRUCTIONS.items()},
    **{name: functools.partial(_compare, symbol) for name, symbol in _COMPARISONS.items()},
    "min": lambda *values: functools.reduce(functools.partial(_pick, "<"), values),
    "max": lambda *values: functools.reduce(functools.partial(_pick, ">"), values),
    "divmod": _divide,
    "floordiv": lambda a, b: _divide(a, b)[0],
    "mod": lambda a, b: _divide(a, b)[1],
    "fmod": lambda a, b: _divide(a, b, floors=False)[1],
    "lshift": functools.partial(_shift, True),
    "rshift": functools.partial(_shift, False),
    "pow": _power,
    "pos": _unary(lambda _, a: a.code),
    "neg": _unary(lambda builder, a: builder.neg(a.code)),
    "invert": _unary(lambda builder, a: builder.not_(a.code)),
    "abs": _unary(lambda _, a: a.magnitude),
    "sign": _unary(lambda b, a: _negated(b.zext(b.icmp_signed("!=", a.code, I64(0)), I64), a.is_negative)),
    "reciprocal": _unary(lambda b, a: b.select(b.icmp_signed("==", a.magnitude, I64(1)), a.code, I64(0))),
    "int": _as_pythons,
}

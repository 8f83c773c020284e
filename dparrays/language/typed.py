"""Exact integers and truth values in vectors, for unrolled functions.

A `Vec` whose kind is an integer type wraps around at that width. A "bool" is a mask, and a float of any width
is a real. Such vectors never leave the unrolled function that made them.
"""

from __future__ import annotations

from typing import Any

from ..dtypes import FLOAT_TYPES, INTEGER_TYPES
from .control import branch, repeat
from .lanes import lanes_between, splat
from .memory import load, private_array, store
from .values import EMITTER, Number, Pointer, Vec


def kind_of(dtype: str) -> str:
    return "mask" if dtype == "bool" else dtype if dtype in INTEGER_TYPES else "real"


def cast(value: Number, dtype: str, lanes: int = 1) -> Vec:
    """As NumPy converts it, with at least so many lanes. A float keeps all the digits of a real."""
    emitter, kind = EMITTER.get(), kind_of(dtype)
    if not isinstance(value, Vec):
        return emitter.convert(bool(value) if kind == "mask" else value, kind, lanes)
    return emitter.convert(emitter.typed.cast(value, kind), kind, max(lanes, value.lanes))


def rounded(value: Vec, dtype: str) -> Vec:
    """What would be left of the value in an array of this type."""
    if dtype not in FLOAT_TYPES or dtype == EMITTER.get().target.real:
        return cast(value, dtype)
    cell = private_array(16, dtype)
    store(cell, cast(value, dtype))
    return load(cell, value.lanes)


def from_bits(bits: Number) -> Vec:
    """The real whose bits are the lowest of an integer argument."""
    return EMITTER.get().typed.from_bits(bits)


def reinterpreted(value: Vec, dtype: str) -> Vec:
    """The same bits as lanes of another type, of which there may be at most 16."""
    return EMITTER.get().typed.reinterpreted(value, kind_of(dtype))


def quotient(a: Vec, b: Vec) -> Vec:
    """Of integers, rounded towards zero. It must exist and fit their type."""
    return EMITTER.get().binary("udiv" if a.kind.startswith("u") else "sdiv", a, b)


def shifted_right(value: Vec, count: Number) -> Vec:
    """By fewer bits than its type has. A signed value keeps its sign."""
    return EMITTER.get().binary("lshr" if value.kind.startswith("u") else "ashr", value, count)


def lane_numbers(lanes: int) -> Vec:
    return cast(EMITTER.get().lane_numbers(lanes), "int64")


def as_index(value: Vec) -> Any:
    """One lane of int64, to move a pointer by, however narrow the kernel's own indices are."""
    return Vec(value.code, "index", 1)


def load_typed(source: Pointer, lanes: int, count: int | None = None) -> Vec:
    """Like `load`, in the pointer's own type."""
    if source.dtype in FLOAT_TYPES:
        return load(source, lanes, count)
    typed = EMITTER.get().typed

    def partial() -> Vec:
        assert count is not None
        if EMITTER.get().has_masks:
            return typed.load(source, lanes, lanes_between(0, count, lanes))
        copy = private_array(lanes, source.dtype)
        repeat(0, count, lambda lane: typed.store(copy + lane, typed.load(source + lane, 1)))
        return typed.load(copy, lanes)

    return branch(count is None or lanes == 1 or count >= lanes, lambda: typed.load(source, lanes), partial)


def store_typed(target: Pointer, value: Vec, count: int | None = None) -> None:
    """Like `store`, after a `cast` to the pointer's type."""
    value, lanes, typed = cast(value, target.dtype), value.lanes, EMITTER.get().typed
    if target.dtype in FLOAT_TYPES:
        store(target, splat(value, lanes), count)
        return

    def partial() -> None:
        assert count is not None
        if EMITTER.get().has_masks:
            typed.store(target, value, lanes_between(0, count, lanes))
            return
        typed.store(copy := private_array(lanes, target.dtype), value)
        repeat(0, count, lambda lane: typed.store(target + lane, typed.load(copy + lane, 1)))

    branch(count is None or lanes == 1 or count >= lanes, lambda: typed.store(target, value), partial)

"""NumPy's ufuncs as primitives, with its rules for integers and truth values."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from ..dtypes import FLOAT_TYPES, INTEGER_TYPES
from ..graph.builder import Graph, Operand
from ..graph.nodes import Value
from ..scalars.primitives import PRIMITIVES, named_by

_PRIMITIVES = named_by("numpy")
_WHOLE_POWERS = "powers of integers must not be negative"
_ORDERS = ("lt", "le", "gt", "ge", "eq", "ne")


def _compare_integers(graph: Graph, name: str, operands: Sequence[Operand]) -> Value:
    """Exactly, even if one lies outside the other's type."""
    compare, (a, b) = getattr(operator, name), operands
    if isinstance(a, Value) and isinstance(b, Value):
        if {a.dtype, b.dtype} != {"int64", "uint64"}:
            return graph.map(name, a, b, dtype="bool")
        is_negative = graph.map("lt", a if a.dtype == "int64" else b, 0, dtype="bool")
        unsigned = graph.map(name, graph.cast(a, "uint64"), graph.cast(b, "uint64"), dtype="bool")
        return graph.map("select", is_negative, compare(a.dtype == "uint64", b.dtype == "uint64"), unsigned)
    for x, number in ((a, b), (b, a)):
        limits = np.iinfo(x.dtype) if isinstance(x, Value) and x.dtype in INTEGER_TYPES else None
        if (
            limits
            and isinstance(x, Value)
            and isinstance(number, int)
            and not limits.min <= number <= limits.max
        ):
            return graph.full(x.shape, compare(*(0 if each is x else number for each in operands)), "bool")
    return graph.map(name, a, b, dtype="bool")


def apply(graph: Graph, name: str, operands: Sequence[Operand], loop: str, result: str) -> Value | None:
    """None if it is not supported. The operands are arrays of the types of NumPy's `loop`, and numbers."""
    if name == "clip":
        return graph.map("minimum", graph.map("maximum", *operands[:2], dtype=loop), operands[2])
    if name not in _PRIMITIVES:
        return None
    name = "logical_not" if (name, loop) == ("invert", "bool") else _PRIMITIVES[name]
    if loop in FLOAT_TYPES:
        return graph.map(name, *operands, dtype=result) if PRIMITIVES[name].floats else None
    if name in _ORDERS:
        return _compare_integers(graph, name, operands)
    if name == "pow" and isinstance(exponent := operands[1], Value) and loop.startswith("int"):
        operands = (
            operands[0],
            graph.checked(exponent, graph.map("ge", exponent, 0, dtype="bool"), _WHOLE_POWERS),
        )
    elif name == "pow" and isinstance(exponent, int) and exponent < 0:
        raise ValueError(f"{_WHOLE_POWERS}, but one is {exponent}")
    if name == "reciprocal":
        return graph.cast(graph.map(name, *operands, dtype=graph.widest_float), result)
    return graph.map(name, *operands, dtype=result) if PRIMITIVES[name].integers else None

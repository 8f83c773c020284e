"""NumPy's ufuncs as primitives, with its rules for integers and truth values."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..dtypes import FLOAT_TYPES, INTEGER_TYPES
from ..graph import complexes
from ..graph.builder import Graph, Operand
from ..graph.nodes import Value
from ..scalars.primitives import PRIMITIVES, named_by
from .arrays import Traced
from .orders import iterated, result_order
from .table import offered

if TYPE_CHECKING:
    from .tracer import Tracer

NAMED = named_by("numpy")
_WHOLE_POWERS = "powers of integers must not be negative"
_ORDERS = ("lt", "le", "gt", "ge", "eq", "ne")


@offered
def _ufunc(
    t: Tracer,
    ufunc: Any,
    *given: Any,
    dtype: Any = None,
    casting: str = "same_kind",
    order: str = "K",
    subok: bool = True,
) -> Any:
    if ufunc is np.divmod:
        return tuple(
            _ufunc(t, each, *given, dtype=dtype, casting=casting) for each in (np.floor_divide, np.remainder)
        )
    if ufunc.nout > 1 or order != "K" or ufunc.__name__ not in (*NAMED, "clip"):
        return NotImplemented
    operands = [t.number_or_traced(x) for x in given]
    *loop, result = t.loop_types(ufunc, operands, dtype, casting)
    values: list[Any] = [  # an integer that is only compared may lie beyond the array's range
        x if type(x) is int and "int" in kind and result == "bool" else t.operand(x, kind)
        for x, kind in zip(operands, loop, strict=True)
    ]
    if loop[0] in complexes.PART_TYPES:
        value = complexes.apply(t.graph, ufunc.__name__, values, loop[0])
    else:
        value = _apply(t.graph, ufunc.__name__, values, loop[0], result)
    if not value:
        return NotImplemented
    return iterated_result(t, value, operands, may_be_scalar=True)


def iterated_result(t: Tracer, value: Any, operands: Sequence[Any], may_be_scalar: bool = False) -> Traced:
    """In the memory order that a ufunc gives."""
    layouts = [x.layout for x in operands if type(x) is Traced]
    return Traced.new(t, value, result_order(iterated, layouts), may_be_scalar)


def _outer(t: Tracer, ufunc: Any, a: Any, b: Any, **options: Any) -> Any:
    x, y = t.traced(a), t.traced(b)
    return ufunc(x[(..., *[None] * y.ndim)], y, **options)


offered(_outer, "ufunc.outer")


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


def _apply(graph: Graph, name: str, operands: Sequence[Operand], loop: str, result: str) -> Value | None:
    """None if it is not supported. The operands are arrays of the types of NumPy's `loop`, and numbers."""
    if name == "clip":
        return graph.map("minimum", graph.map("maximum", *operands[:2], dtype=loop), operands[2])
    name = "logical_not" if (name, loop) == ("invert", "bool") else NAMED[name]
    if name == "pow" and isinstance(operands[0], Value) and operands[1] == -0.5:
        return graph.map("reciprocal", graph.map("half_power", operands[0], dtype=result))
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

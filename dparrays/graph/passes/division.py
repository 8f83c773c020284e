"""Divides integers by a known number with shifts and products, since no vector unit divides them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...dtypes import INTEGER_TYPES
from ..builder import Graph
from ..nodes import Elementwise, Node, Value


def _quotient(graph: Graph, x: Value, divisor: int) -> Value:
    """Rounded down, by Granlund and Montgomery's multiplier of 65 bits."""
    bits = (divisor - 1).bit_length()
    if divisor == 1 << bits:
        return graph.map("right_shift", x, bits)
    wide = graph.cast(x, "uint64")
    if is_signed := x.dtype.startswith("int"):  # inverting every bit mirrors a number around -1/2
        sign = graph.cast(graph.map("right_shift", graph.cast(x, "int64"), 63), "uint64")
        wide = graph.map("bitwise_xor", wide, sign)
    high = graph.map("high_product", wide, ((2**bits - divisor) << 64) // divisor + 1)
    mean = graph.map("add", high, graph.map("right_shift", graph.map("sub", wide, high), 1))
    quotient = graph.map("right_shift", mean, bits - 1)
    return graph.cast(graph.map("bitwise_xor", quotient, sign) if is_signed else quotient, x.dtype)


def divide_by_constants(graph: Graph) -> None:
    def rule(node: Node) -> Sequence[Value] | None:
        name, operands = node.sole_step if isinstance(node, Elementwise) else ("", [])
        if name not in ("floordiv", "mod", "remainder") or node.outputs[0].dtype not in INTEGER_TYPES:
            return None
        (x, divisor), (y,) = operands, node.outputs
        if type(divisor) is not int or not 0 < divisor <= np.iinfo(y.dtype).max or not isinstance(x, Value):
            return None
        x = graph.cast(x, y.dtype)
        if name != "floordiv" and divisor.bit_count() == 1:
            return [graph.map("bitwise_and", x, divisor - 1)]
        quotient = _quotient(graph, x, divisor)
        return [quotient if name == "floordiv" else graph.map("sub", x, graph.map("mul", quotient, divisor))]

    graph.rewrite(rule)

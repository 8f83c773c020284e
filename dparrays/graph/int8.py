"""Int8 weights in a graph. A front end sees floats: the result of `widened`, which products then bypass."""

from __future__ import annotations

from ..ops.linear import WIDEN
from ..scalars.formulas import operations
from .builder import Graph
from .nodes import Elementwise, Operation, Value, View
from .views import Permute

FEWEST_INPUTS = 32  # of a model's weight that is rounded: with fewer, its scales take much of the gain


def widened(graph: Graph, values: Value, scales: Value, dtype: str) -> Value:
    """The floats that rows of int8 stand for. They are no constant, so that no copy of them is kept."""
    floats = graph.call(WIDEN, weight=values, scales=scales, weight_type=dtype)
    floats.constant = False
    return floats


def int8_parts(x: Value) -> tuple[Value, Value] | None:
    """The values and the scales, if it is the result of `widened`."""
    if not isinstance(x.node, Operation) or x.node.declaration is not WIDEN:
        return None
    return x.node.operands["weight"], x.node.operands["scales"]


def int8_source(matrix: Value) -> tuple[Value, bool] | None:
    """The result of `widened` that it is, but for exact casts, and whether it is that transposed."""
    is_transposed = False
    while node := matrix.node:
        if int8_parts(matrix):
            return matrix, is_transposed
        if isinstance(node, View) and isinstance(node.look, Permute) and node.look.axes == (1, 0):
            is_transposed = not is_transposed
        elif not (isinstance(node, Elementwise) and len(node.inputs) == 1 and not operations(node.formula)):
            break
        matrix = node.inputs[0]
    return None

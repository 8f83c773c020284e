"""Gives products their int8 weights: those that were frozen so, and all constant ones if the graph asks.

Rounding a weight is the one rewrite that changes results by more than their own type's rounding.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from ...ops.linear import INT8_LINEAR, LINEAR, TO_INT8
from ..builder import Graph
from ..int8 import FEWEST_INPUTS, int8_parts, int8_source, widened
from ..nodes import Node, Operation, Value, View
from ..views import Slice
from .common import changed
from .peeking import LIMITS, largest_magnitude


def _sliced_first(graph: Graph, node: View) -> Sequence[Value] | None:
    """Only the rows that are used get widened."""
    (x,), look = node.inputs, node.look
    if not isinstance(look, Slice) or not (parts := int8_parts(x)):
        return None
    *rows, columns = look.ranges
    if columns != range(x.shape[-1]):
        return None
    values, scales = (graph.view(part, Slice((*rows, range(part.shape[-1])))) for part in parts)
    return [widened(graph, values, scales, x.dtype)]


def use_int8_weights(graph: Graph) -> None:
    @functools.cache
    def rounded(weight: Value) -> list[Value] | None:
        if not weight.is_fixed or not weight.size or weight.shape[1] < FEWEST_INPUTS:
            return None
        is_finite = largest_magnitude(graph, weight) < LIMITS[weight.dtype].largest / 2
        return [*graph.results(TO_INT8, {"x": weight}).values()] if is_finite else None

    def rule(node: Node) -> Sequence[Value] | None:
        if isinstance(node, View):
            return _sliced_first(graph, node)
        if not isinstance(node, Operation) or node.declaration is not LINEAR:
            return None
        weight, parts = node.operands["weight"], None
        if source := int8_source(weight):
            weight, is_transposed = source
            parts = [graph.permute(x, [1, 0]) if is_transposed else x for x in int8_parts(weight) or ()]
        elif graph.weights and not node.outputs[0].constant:
            parts = rounded(weight)
        if not parts:
            return None
        arguments = {"weight": parts[0], "scales": parts[1], "weight_type": weight.dtype}
        return changed(graph, replace(node, declaration=INT8_LINEAR), "int8", arguments)

    graph.rewrite(rule)

"""Drops steps that change nothing, and repeats of the same step on the same values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...scalars.formulas import operations, tables_of
from ..builder import Graph
from ..nodes import Assembly, Elementwise, Node, Positions, Reduction, Value, View
from ..views import Expand, broadcast_shapes


def _is_idle(node: Elementwise) -> bool:
    if len(node.inputs) != 1 or node.dtypes != [node.inputs[0].dtype] or node.order:
        return False
    name, operands = node.sole_step
    by_one = name in ("mul", "truediv") and isinstance(operands[1], (int, float)) and operands[1] == 1
    return by_one or not operations(node.formula)


def _before_broadcasting(graph: Graph, node: Elementwise) -> Sequence[Value] | None:
    """A formula whose operands are all repeated along an axis is worked out once along it."""
    views = [x.node for x in node.inputs if isinstance(x.node, View) and isinstance(x.node.look, Expand)]
    if not views or len(views) < len(node.inputs) or node.order or tables_of(node.formula):
        return None
    shape = broadcast_shapes([view.inputs[0].shape for view in views])
    if not node.outputs[0].size or sum(n != 1 for n in shape) == sum(n != 1 for n in node.shape):
        return None
    inputs = [graph.expand(view.inputs[0], shape) for view in views]
    return [graph.expand(y, node.shape) for y in graph.add(replace(node, inputs=inputs, shape=shape))]


def simplify(graph: Graph) -> None:
    known: dict[object, Node] = {}

    def rule(node: Node) -> Sequence[Value] | None:
        key: object
        if isinstance(node, Elementwise):
            if _is_idle(node):
                return node.inputs
            if smaller := _before_broadcasting(graph, node):
                return smaller
            numbers = [repr(step.detail) for step in node.formula if step.name == "number"]  # -0.0 is not 0.0
            key = node.formula, node.shape, *numbers, *node.dtypes, *node.inputs
        elif isinstance(node, View):
            (x,) = node.inputs
            if isinstance(node.look, Expand) and isinstance(x.node, View) and isinstance(x.node.look, Expand):
                return [graph.view(x, node.look)]
            key = type(node.look), node.look, *node.inputs
        elif isinstance(node, Reduction):
            key = node.kind, node.axes, node.correction, *node.inputs
        elif isinstance(node, Positions):
            key = Positions, node.count
        elif isinstance(node, Assembly) and not node.overlaps:
            key = Assembly, *node.regions, *node.inputs
        else:
            return None
        first = known.setdefault(key, node)
        return None if first is node else first.outputs

    graph.rewrite(rule)

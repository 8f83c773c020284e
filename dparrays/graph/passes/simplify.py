"""Drops steps that change nothing, and repeats of the same step on the same values."""

from __future__ import annotations

from collections.abc import Sequence

from ...scalars.formulas import operations
from ..builder import Graph
from ..nodes import Assembly, Elementwise, Node, Positions, Reduction, Value, View


def _is_idle(node: Elementwise) -> bool:
    if len(node.inputs) != 1 or node.dtypes != [node.inputs[0].dtype] or node.order:
        return False
    name, operands = node.sole_step
    by_one = name in ("mul", "truediv") and isinstance(operands[1], (int, float)) and operands[1] == 1
    return by_one or not operations(node.formula)


def simplify(graph: Graph) -> None:
    known: dict[object, Node] = {}

    def rule(node: Node) -> Sequence[Value] | None:
        key: object
        if isinstance(node, Elementwise):
            if _is_idle(node):
                return node.inputs
            numbers = [repr(step.detail) for step in node.formula if step.name == "number"]  # -0.0 is not 0.0
            key = node.formula, node.shape, *numbers, *node.dtypes, *node.inputs
        elif isinstance(node, View):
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

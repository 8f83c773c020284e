"""Drops steps that change nothing, and repeats of the same step on the same values."""

from __future__ import annotations

from collections.abc import Sequence

from ..builder import Graph
from ..expressions import COPY
from ..nodes import Elementwise, Node, Value, View

_IDLE = [
    COPY,
    *((("input", 0), ("constant", 1.0), (name, 0, 1), ("result", 2)) for name in ("mul", "truediv")),
]


def simplify(graph: Graph) -> None:
    known: dict[object, Node] = {}

    def rule(node: Node) -> Sequence[Value] | None:
        key: object
        if isinstance(node, Elementwise):
            if node.formula in _IDLE and node.dtypes == [node.inputs[0].dtype]:
                return node.inputs
            key = (
                node.formula,
                repr(node.formula),
                node.shape,
                *node.dtypes,
                *node.inputs,
            )  # repr tells -0.0 from 0.0
        elif isinstance(node, View):
            key = type(node.look), node.look, *node.inputs
        else:
            return None
        first = known.setdefault(key, node)
        return None if first is node else first.outputs

    graph.rewrite(rule)

"""Moves small foreign calls that need none of our results to the front, so that they part no launches."""

from __future__ import annotations

from ..builder import Graph
from ..nodes import Foreign, Node, View
from ..symbols import example

_MOST_ELEMENTS = 1 << 14  # larger results would hold their memory for too long


def gather_foreign(graph: Graph) -> None:
    early: dict[Node, None] = {}
    for node in graph.nodes:
        small = (
            isinstance(node, Foreign)
            and node.is_pure
            and sum(example(y.size) for y in node.outputs) <= _MOST_ELEMENTS
        )
        if (small or isinstance(node, View)) and all(x.node is None or x.node in early for x in node.inputs):
            early[node] = None
    graph.nodes = [*early, *(node for node in graph.nodes if node not in early)]

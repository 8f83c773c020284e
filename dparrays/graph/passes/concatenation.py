"""Finds the parts of a concatenation that their producers can write in place."""

from __future__ import annotations

from ...layout import memory_order
from ..builder import Graph
from ..nodes import Assembly, Elementwise, Operation, Value
from ..views import Slice


def _takes_any_place(part: Value) -> bool:
    node = part.node
    if isinstance(node, Operation):
        return "out" in node.declaration.operands and node.results[node.outputs.index(part)] == "out"
    return isinstance(node, (Elementwise, Assembly))


def place_parts(graph: Graph) -> dict[Value, tuple[Value, Slice]]:
    """For each such part, the whole and its region of it."""
    homes: dict[Value, tuple[Value, Slice]] = {}
    for node in graph.nodes:
        if not isinstance(node, Assembly) or node.overlaps:
            continue
        (whole,) = node.outputs
        for part, region in zip(node.inputs, node.regions, strict=True):
            home = region.of(whole.layout)
            in_order = part.layout.is_dense(memory_order(home))
            if _takes_any_place(part) and in_order and not part.constant and part not in graph.outputs:
                homes.setdefault(part, (whole, region))
    return homes

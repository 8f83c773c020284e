"""Joins element-wise nodes into one, which stores only the values that something else reads."""

from __future__ import annotations

from collections.abc import Sequence

from ..builder import Graph
from ..expressions import Steps
from ..nodes import Elementwise, Node, Value

MOST_STEPS, MOST_ARRAYS = 256, 12  # a kernel's arguments have to fit in a kilobyte


def _merge(first: Elementwise, second: Elementwise) -> bool:
    """Makes `second` do the work of `first` too, unless that would exceed a bound."""
    inputs = list(dict.fromkeys([*first.inputs, *(x for x in second.inputs if x.node is not first)]))
    kept = [y for y in first.outputs if y.uses > second.inputs.count(y)]
    arrays = len(inputs) + len(kept) + len(second.outputs)
    if arrays > MOST_ARRAYS or len(first.formula) + len(second.formula) > MOST_STEPS:
        return False
    steps = Steps()
    places = {x: steps.add("input", i) for i, x in enumerate(inputs)}
    for node in (first, second):
        places |= zip(node.outputs, steps.splice(node.formula, [places[x] for x in node.inputs]), strict=True)
    for values, change in (([*first.inputs, *second.inputs], -1), (inputs, 1)):
        for x in values:
            x.uses += change
    second.inputs, second.outputs = inputs, [*second.outputs, *kept]
    second.formula, second.dtypes = (
        steps.finish(*map(places.__getitem__, second.outputs)),
        [y.dtype for y in second.outputs],
    )
    for y in kept:
        y.node = second
    first.inputs, first.outputs = [], []
    return True


def fuse_elementwise(graph: Graph) -> None:
    read: set[Node | None] = set()  # those that cannot move past the nodes so far

    def can_join(source: Node | None, node: Elementwise) -> bool:
        if not isinstance(source, Elementwise) or source in read or source.real != node.real:
            return False
        return source.is_constant == node.is_constant and _merge(source, node)

    def rule(node: Node) -> Sequence[Value] | None:
        while isinstance(node, Elementwise) and any(can_join(x.node, node) for x in node.inputs):
            pass
        read.update(x.node for x in node.inputs)
        return None

    graph.rewrite(rule)

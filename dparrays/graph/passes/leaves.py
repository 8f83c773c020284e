"""Small formulas that only make outputs, such as running statistics, share launches at the graph's end."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ...scalars.formulas import Steps, tables_of
from ..builder import Graph
from ..nodes import Elementwise
from ..symbols import example
from .fusion import MOST_ARRAYS, MOST_STEPS

_MOST_ELEMENTS = 1 << 12  # that take a GPU less time than their launch does


def _side_by_side(nodes: Sequence[Elementwise]) -> Elementwise:
    steps, inputs, results = Steps(), list(dict.fromkeys(x for node in nodes for x in node.inputs)), []
    for node in nodes:
        results += steps.splice(node.formula, [steps.input(inputs.index(x), x.dtype) for x in node.inputs])
    outputs = [y for node in nodes for y in node.outputs]
    first = nodes[0]
    joined = Elementwise(inputs, steps.finish(*results), first.shape, [y.dtype for y in outputs], first.real)
    joined.outputs = outputs
    for y in outputs:
        y.node = joined
    return joined


def join_leaves(graph: Graph) -> None:
    if graph.device.kind != "gpu":
        return
    read = {x for node in graph.nodes for x in node.inputs}
    changed = {
        x.viewed for node in graph.nodes for x in node.overwritten
    }  # in place, if nothing reads it later
    alike = defaultdict[object, list[Elementwise]](list)
    for node in graph.nodes:
        if not isinstance(node, Elementwise) or len(node.shape) > 1 or tables_of(node.formula):
            continue
        sources = [x.viewed for x in node.inputs]
        is_small = all(example(x.size) <= _MOST_ELEMENTS for x in (*sources, *node.outputs))
        if (
            is_small
            and read.isdisjoint(node.outputs)
            and changed.isdisjoint(sources)
            and not node.is_constant
        ):
            alike[node.shape, node.real, len(node.inputs) + len(node.outputs), len(node.formula)].append(node)
    moved, joined = set(), []
    for nodes in alike.values():
        arrays, steps = len(nodes[0].inputs) + len(nodes[0].outputs), len(nodes[0].formula)
        if len(nodes) > 1 and (count := min(MOST_ARRAYS // arrays, MOST_STEPS // steps)) > 1:
            moved.update(nodes)
            joined += [_side_by_side(nodes[at : at + count]) for at in range(0, len(nodes), count)]
    graph.nodes = [node for node in graph.nodes if node not in moved] + joined
    graph.prune()

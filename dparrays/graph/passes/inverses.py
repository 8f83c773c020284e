"""Stores only the leaky ReLU of a product's result, where other element-wise steps want the result itself.

They undo it with the inverse slope, which costs one rounding. The leaky ReLU is then the only reader, and
becomes an epilogue: a residual block that activates before each convolution needs no pass of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..builder import Graph
from ..expressions import Steps
from ..nodes import Elementwise, Node, Value
from .common import PRODUCTS, is_call

_LEAST_SLOPE = 1 / 128  # a smaller one would lose float16's small values


def _slope(node: Node) -> float | None:
    match node:
        case Elementwise(
            formula=(("input", 0), ("constant", float(slope)), ("leaky_relu", 0, 1), ("result", 2))
        ):
            return slope if _LEAST_SLOPE <= slope <= 1 and node.dtypes == [node.inputs[0].dtype] else None
    return None


def _follows_product(x: Value) -> bool:
    sources = x.node.inputs if isinstance(x.node, Elementwise) else [x]
    return any(is_call(source.node, *PRODUCTS) for source in sources)


def recover_from_activations(graph: Graph) -> None:
    graph.prune()
    first: dict[Value, Node] = {}
    needed = set(graph.outputs)  # as they are
    for node in graph.nodes:
        for x in node.inputs:
            first.setdefault(x, node)
        needed.update(() if isinstance(node, Elementwise) else node.inputs)
    spared = {x for x, node in first.items() if x not in needed and _slope(node) and _follows_product(x)}
    readers = {first[x] for x in spared}
    stand_ins: dict[Value, tuple[Value, float]] = {}

    def rule(node: Node) -> Sequence[Value] | None:
        if node in readers and node.inputs[0] not in stand_ins:
            stand_ins[node.inputs[0]] = node.outputs[0], _slope(node) or 1.0
            return None
        if not isinstance(node, Elementwise) or not any(x in stand_ins for x in node.inputs):
            return None
        steps, places = Steps(), []
        sources = [stand_ins.get(x, (x, None)) for x in node.inputs]
        inputs = list(dict.fromkeys(x for x, _ in sources))
        for x, slope in sources:
            place = steps.add("input", inputs.index(x))
            places.append(
                steps.add("leaky_relu", place, steps.add("constant", 1 / slope)) if slope else place
            )
        return graph.add(
            replace(node, inputs=inputs, formula=steps.finish(*steps.splice(node.formula, places)))
        )

    graph.rewrite(rule)

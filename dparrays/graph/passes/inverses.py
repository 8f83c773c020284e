"""Stores only the leaky ReLU of a product's result, where a residual sum wants the result itself.

The sum undoes it with the inverse slope, which costs one rounding. The leaky ReLU is then the only reader,
and becomes an epilogue: a residual block that activates before each convolution needs no pass of its own.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...scalars.formulas import Steps
from ...scalars.primitives import PRIMITIVES
from ..builder import Graph
from ..nodes import Elementwise, Node, Value, real_type
from .common import PRODUCTS, is_call

_LEAST_SLOPE = 1 / 128


def _slope(node: Node) -> float | None:
    """Of a leaky ReLU that can be undone. float16 has so small a range that it would lose digits."""
    name, operands = node.sole_step if isinstance(node, Elementwise) else ("", [])
    if name != "leaky_relu" or type(operands[1]) is not float or node.outputs[0].dtype != operands[0].dtype:
        return None
    return operands[1] if _LEAST_SLOPE <= operands[1] <= 1 and operands[0].dtype != "float16" else None


def _follows_product(x: Value) -> bool:
    sources = x.node.inputs if isinstance(x.node, Elementwise) else [x]
    return any(is_call(source.node, *PRODUCTS) for source in sources)


def _before_jumps(graph: Graph) -> set[Value]:
    """The values whose last digit may decide a comparison or a rounding, with no product in between."""
    delicate: set[Value] = set()
    for node in reversed(graph.nodes):
        steps = node.formula if isinstance(node, Elementwise) else ()
        jumps = any(
            s.name in ("cast", "slope") or (s.name in PRIMITIVES and PRIMITIVES[s.name].jumps) for s in steps
        )
        if jumps or (not is_call(node, *PRODUCTS) and not delicate.isdisjoint(node.outputs)):
            delicate.update(node.inputs)
    return delicate


def recover_from_activations(graph: Graph) -> None:
    if not any(map(_slope, graph.nodes)):
        return
    first: dict[Value, Node] = {}
    needed = {*graph.outputs, *_before_jumps(graph)}  # as they are
    for node in graph.nodes:
        name, terms = node.sole_step if isinstance(node, Elementwise) else ("", [])
        is_sum = name == "add" and any(is_call(getattr(x, "node", None), *PRODUCTS) for x in terms)
        needed.update(x for x in node.inputs if first.setdefault(x, node) is not node and not is_sum)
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
            place, real = steps.input(inputs.index(x), x.dtype), real_type(x.dtype)
            if slope:
                place = steps.add("leaky_relu", real, place, steps.add("number", real, detail=1 / slope))
            places.append(place)
        return [graph.formula(inputs, steps, steps.splice(node.formula, places)[0], node.dtypes[0])]

    graph.rewrite(rule)

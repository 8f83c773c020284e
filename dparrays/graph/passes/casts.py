"""Lets a 16-bit product read float32 weights and store float32 results, as mixed precision has them.

A weight is then rounded while it is packed, and a weight's gradient is never rounded at all.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...dtypes import HALF_TYPES
from ...problems import AS_X
from ...scalars.formulas import operations
from ..builder import Graph
from ..nodes import Elementwise, Node, Operation, Value, View
from .common import CONVOLUTIONS, PRODUCTS, changed, is_call

_GRADIENTS = tuple(f"{name}_backward" for name in CONVOLUTIONS)


def _is_cast(node: Node | None, sources: Sequence[str], targets: Sequence[str]) -> bool:
    if not isinstance(node, Elementwise) or len(node.inputs) != 1 or len(node.outputs) != 1 or node.order:
        return False
    (x,), (y,) = node.inputs, node.outputs
    steps = [(step.name, step.dtype) for step in operations(node.formula)]
    return x.dtype in sources and y.dtype in targets and steps in ([], [("cast", y.dtype)]) and not y.constant


def _unrounded(graph: Graph, x: Value) -> Value:
    if isinstance(x.node, View):
        return graph.view(_unrounded(graph, x.node.inputs[0]), x.node.look)
    assert x.node
    return x.node.inputs[0]


def absorb_casts(graph: Graph) -> None:
    widening = {node for node in graph.nodes if _is_cast(node, HALF_TYPES, ["float32"])}
    widened = {x for node in widening for x in node.inputs if x.uses == 1}

    def with_wide_operands(node: Operation) -> dict[str, Value]:
        operands, found = node.operands, dict[str, Value]()
        if (
            node.name == "linear" and operands["x"].strides[-1] != 1
        ):  # a weight's gradient, which packs nothing
            return found
        for name in operands.keys() & {"weight", "bias"}:
            if _is_cast((x := operands[name]).viewed.node, ["float32"], [operands["x"].dtype]):
                found[name] = _unrounded(graph, x)
        return found

    def forward(node: Operation) -> Sequence[Value] | None:
        wide, widens = with_wide_operands(node), node.outputs[0] in widened and "residual" not in node.names
        if not wide and not widens:
            return None
        rounds = {"precision": AS_X} if "weight" in wide and graph.device.kind == "gpu" else {}
        (y,) = changed(graph, node, None, wide | rounds)
        if widens:
            y.dtype = "float32"
            y.expect(y.strides)
        return [y]

    def backward(node: Operation) -> Sequence[Value] | None:
        """A gradient has its operand's type, and only that of x needs the operands' values."""
        if not widened.issuperset(node.outputs) or "x gradient" in node.results or node.options["activation"]:
            return None
        names = (result.removesuffix(" gradient") for result in node.results)
        blanks = {name: graph.full(node.operands[name].shape, 0.0, "float32") for name in names}
        return changed(graph, node, None, blanks)

    def rule(node: Node) -> Sequence[Value] | None:
        if node in widening and node.inputs[0].dtype == "float32":
            return node.inputs
        product = is_call(node, *PRODUCTS, *_GRADIENTS)
        if not product or product.operands["x"].dtype not in HALF_TYPES or product.outputs[0].constant:
            return None
        return backward(product) if product.name in _GRADIENTS else forward(product)

    graph.rewrite(rule)

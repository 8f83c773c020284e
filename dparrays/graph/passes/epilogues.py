"""Lets an operation finish its result with the element-wise steps that follow it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...dtypes import FLOAT_TYPES, INTEGER_TYPES
from ...scalars.activations import parse_activation
from ...scalars.formulas import Formula, Steps, operations
from ..builder import Graph
from ..expressions import of_the_sum
from ..nodes import Elementwise, Node, Operation, Value, real_type
from ..views import is_broadcast
from .common import PRODUCTS, changed

MOST_STEPS = 12  # a longer formula would take the registers that the producer needs


def _with_unary_sources(node: Elementwise, y: Value) -> Elementwise:
    """It works out for itself what one step makes of another array, as a gradient's mask is made."""

    def source(x: Value) -> Elementwise | None:
        maker = x.node
        if x is y or x.constant or not isinstance(maker, Elementwise) or maker.real != node.real:
            return None
        is_unary = len(maker.inputs) == len(maker.outputs) == len(operations(maker.formula)) == 1
        return maker if is_unary and maker.inputs[0] is not y and maker.inputs[0].dtype == y.dtype else None

    makers, steps = [source(x) for x in node.inputs], Steps()
    read = [maker.inputs[0] if maker else x for x, maker in zip(node.inputs, makers, strict=True)]
    inputs = list(dict.fromkeys(read))
    places = [steps.input(inputs.index(x), x.dtype) for x in read]
    places = [steps.splice(m.formula, [at])[0] if m else at for at, m in zip(places, makers, strict=True)]
    return replace(node, inputs=inputs, formula=steps.finish(*steps.splice(node.formula, places)))


def add_ending(producer: Operation, steps: Steps, value: int, residual: int) -> int:
    """What it makes of its value and its residual, as further steps."""
    if producer.epilogue:
        return steps.splice(producer.epilogue, [value, residual])[0]
    total = steps.add("add", "real", value, residual) if "residual" in producer.names else value
    return parse_activation(producer.options["activation"]).add_to(steps, total)


def _extended(producer: Operation, follower: Elementwise, y: Value) -> Formula:
    steps = Steps()
    value, residual = steps.input(0), -1
    if "residual" in producer.names or len(follower.inputs) > 1:
        residual = steps.input(1)
    value = add_ending(producer, steps, value, residual)
    return steps.finish(
        *steps.splice(follower.formula, [value if x is y else residual for x in follower.inputs])
    )


def _absorb(graph: Graph, follower: Elementwise, y: Value) -> Sequence[Value] | None:
    producer = y.node
    if (
        not isinstance(producer, Operation)
        or "activation" not in producer.options
        or "out" not in producer.declaration.operands
    ):
        return None
    operands = producer.operands
    if producer.name in PRODUCTS and "residual" not in operands and follower.formula[-2].name != "add":
        follower = _with_unary_sources(follower, y)
    others = {x for x in (*follower.inputs, operands.get("residual")) if x and x is not y}
    if y.uses != follower.inputs.count(y) or y is not producer.outputs[producer.results.index("out")]:
        return None
    if len(others) > ("residual" in producer.declaration.operands) or "lengths" in operands:
        return None
    real = real_type(operands["x"].dtype)
    if (
        y.dtype not in FLOAT_TYPES
        or {*follower.dtypes, *(x.dtype for x in others)} != {y.dtype}
        or follower.real != real
    ):
        return None
    epilogue = _extended(producer, follower, y)
    if len(operations(epilogue)) > MOST_STEPS or any(step.dtype in INTEGER_TYPES for step in epilogue):
        return None
    if y.constant != follower.is_constant or (producer.name not in PRODUCTS and not of_the_sum(epilogue)):
        return None
    if len(producer.outputs) > 1:
        return _absorb_in_place(graph, producer, y, epilogue, others)
    return changed(graph, producer, None, dict(zip(["residual"], others, strict=False)), epilogue=epilogue)


def _absorb_in_place(
    graph: Graph, producer: Operation, y: Value, epilogue: Formula, others: set[Value]
) -> Sequence[Value] | None:
    """Its other results may have been read already, and then it has to stay where it is."""
    start = graph.nodes.index(producer)
    later = graph.nodes[start + 1 :]
    if any(x.node in later for x in others):
        if any(x.node is producer and x is not y for node in later for x in node.inputs):
            return None
        graph.nodes.append(graph.nodes.pop(start))
    if any(x.node is producer for x in others):
        return None
    for residual in others if "residual" not in producer.names else ():
        producer.inputs.append(residual)
        producer.names.append("residual")
        residual.uses += 1
    producer.epilogue = epilogue
    return [y]


def fuse_epilogues(graph: Graph, *, broadcasts: bool = True) -> None:
    """A producer may have to copy a broadcast operand out, which only pays if no step is left after it."""

    def rule(node: Node) -> Sequence[Value] | None:
        if not isinstance(node, Elementwise) or len(node.outputs) > 1:
            return None
        if not broadcasts and any(is_broadcast(x.layout) for x in node.inputs):
            return None
        return next(filter(None, (_absorb(graph, node, y) for y in node.inputs)), None)

    graph.rewrite(rule)

"""The gradients of declared operations.

Products have rules of ordinary nodes, which fuse with their neighbours and have gradients of their own. Any
other operation calls the backward operation that its declaration names.
"""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Sequence

from ...layout import Layout, memory_order
from ...ops.attention import ATTENTION, GRAPH_ATTENTION
from ...scalars.activations import parse_activation
from ...scalars.formulas import copying
from ..builder import Graph
from ..nodes import Elementwise, Operation, Value
from ..passes.common import PRODUCTS, is_plain
from ..passes.rows import inlined
from ..products import einsum, matmul
from ..terms import Term
from . import statistics
from .combining import of_scan
from .rules import Active, Flows, NoRuleError, summed_to


def decomposed(graph: Graph, node: Operation) -> Sequence[Value] | None:
    """The same results, in a form that leaves the backward pass what it needs."""
    declaration, options, operands = node.declaration, node.options, node.operands
    kept = declaration.kept
    if node.name == "reorder":
        source, target = (
            Layout.parse(options[n], len(operands["x"].shape)).present for n in ("source", "target")
        )
        return [graph.permute(operands["x"], [axis for _, axis in sorted(zip(target, source, strict=True))])]
    if declaration is ATTENTION:  # which cannot keep its statistics
        return [graph.call(GRAPH_ATTENTION, **operands, **options)]
    if node.name.endswith("softmax_gradient"):  # for a second derivative
        return [*inlined(graph, node).values()]
    if node.name == "lstm_project":
        return [_projected(graph, node)]
    is_function = parse_activation(options.get("activation")).formula and "lengths" not in operands
    if is_function or (node.name in PRODUCTS and not is_plain(node)):  # or the product would be made again
        results = graph.results(declaration, operands | options | {"activation": None, "residual": None})
        results["out"] = graph.activate(results["out"], options["activation"], operands.get("residual"))
    elif kept and declaration.gradient and not options[kept.option]:
        results = graph.results(declaration, operands | options | {kept.option: True})
    else:
        return None
    return [results[name] for name in node.results]


def _projected(graph: Graph, node: Operation) -> Value:
    """`lstm_project`, which reads nothing beyond the lengths, and gives zeros there."""
    x, weight, bias, lengths = map(node.operands.get, ("x", "weight", "bias", "lengths"))
    assert x
    assert weight

    def cut_off(v: Value) -> Value:
        if not lengths:
            return v
        rank, time = len(v.shape), int(not node.options["time_major"])
        ends = graph.along(graph.cast(lengths, "int64"), 1 - time, rank)
        fits = graph.map("eq", ends, graph.map("clamp", ends, 0, v.shape[time]), dtype="bool")
        ends = graph.checked(ends, fits, "lengths must lie between 0 and the steps of x")
        counts = graph.map("lt", graph.along(graph.positions(v.shape[time]), time, rank), ends, dtype="bool")
        return graph.map("select", counts, v, 0.0, dtype=v.dtype)

    own, each = "d" * (len(x.shape) - 3), "d" * (len(weight.shape) - 2)
    y = einsum(graph, f"bt{own}i,{each}gi->bt{each}g", cut_off(x), graph.cast(weight, x.dtype))
    return cut_off(graph.map("add", y, bias) if bias else y)


def of_operation(graph: Graph, node: Operation, grads: list[Value | None], active: Active) -> Flows:
    if rule := _RULES.get(node.name):
        yield from rule(graph, node, grads[0], active)
        return
    named = {name: g for name, g in zip(node.results, grads, strict=True) if g}
    if "moments" in named and "stats.mean" not in node.names:
        yield node.operands["x"], statistics.of_moments(graph, node, named.pop("moments"))
    if named:
        yield from _as_declared(graph, node, named, active)


def _as_declared(graph: Graph, node: Operation, grads: dict[str, Value], active: Active) -> Flows:
    declaration, gradient, given = node.declaration, node.declaration.gradient, node.operands
    wanted = [name for name, x in given.items() if x in active]
    if by_stats := any(name.startswith("stats.") for name in wanted):
        wanted = [*dict.fromkeys("x" if name.startswith("stats.") else name for name in wanted)]
    if not gradient:
        raise NoRuleError(f"dparrays.{node.name}")
    if parse_activation(node.options.get("activation")).formula:
        raise NoRuleError(f"dparrays.{node.name} with `lengths` and a function as its activation")
    if lacking := [*(grads.keys() - gradient.seeds), *({*wanted} - {*gradient.operands})]:
        raise NoRuleError(f"the `{lacking[0]}` of dparrays.{node.name}")
    results = dict(zip(node.results, node.outputs, strict=True))
    operands, options = declaration.backward_call(given, node.options, results, grads, wanted)
    found = graph.results(gradient.backward, operands | options)
    yield from ((given[name], found[f"{name} gradient"]) for name in wanted)
    if by_stats:
        yield from statistics.of_given(graph, node, found["x gradient"])


def _of_linear(graph: Graph, node: Operation, grad: Value, active: Active) -> Flows:
    """Also of `gram`, whose weight is x."""
    operands, precision = node.operands, node.options["precision"]
    x, weight, bias = operands["x"], operands.get("weight", operands["x"]), operands.get("bias")
    if x in active:
        yield x, matmul(graph, grad, graph.cast(weight, grad.dtype), precision)
    if weight in active:  # in the weight's memory order, which its update then keeps
        pair = [
            graph.reshape(v, (math.prod(v.shape[:-1]), v.shape[-1]))
            for v in (grad, graph.cast(x, grad.dtype))
        ]
        order = memory_order(weight.layout)
        product = matmul(graph, graph.permute(pair[order[0]], (1, 0)), pair[order[1]], precision)
        yield weight, graph.permute(product, order)
    if bias and bias in active:
        yield bias, summed_to(graph, grad, bias.shape)


def _of_matmul(graph: Graph, node: Operation, grad: Value, active: Active) -> Flows:
    """Each gradient takes its operand's place in the product, which sums over the axes that it lacks."""
    a, b = node.inputs
    batch = string.ascii_uppercase[: max(len(a.shape), len(b.shape), 2) - 2]
    left, right = (
        batch[len(batch) + 2 - len(x.shape) :] + own if len(x.shape) > 1 else "k"
        for x, own in ((a, "ik"), (b, "kj"))
    )
    result = batch + "i" * ("i" in left) + "j" * ("j" in right)
    for x, own, other, theirs in ((a, left, b, right), (b, right, a, left)):
        if x in active:
            kept = "".join(label for label, n in zip(own, x.shape, strict=True) if n != 1)
            operands = grad, graph.cast(other, grad.dtype)
            flow = einsum(graph, f"{result},{theirs}->{kept}", *operands, precision=node.options["precision"])
            yield x, graph.reshape(flow, x.shape)


def _of_max_pool(graph: Graph, node: Operation, grad: Value, active: Active) -> Flows:
    """A winner has passed a ReLU if the result is positive, so that is tested on the small side."""
    x = node.inputs[0]
    while x in active and isinstance(x.node, Elementwise) and x.node.formula == copying(x.dtype):
        x = x.node.inputs[0]
    name, operands = x.node.sole_step if x in active and isinstance(x.node, Elementwise) else ("", [])
    if name == "relu":
        grad = Term(graph, grad.dtype, node.outputs[0]).le(0.0).select(0.0, grad).value
    for x, flow in _as_declared(graph, node, {"out": grad}, active):
        yield operands[0] if name == "relu" else x, flow


_RULES: dict[str, Callable[..., Flows]] = {
    "linear": _of_linear,
    "gram": _of_linear,
    "matmul": _of_matmul,
    "max_pool": _of_max_pool,
    "accumulate": lambda graph, node, grad, _: iter([(node.inputs[0], of_scan(graph, node, grad))]),
}

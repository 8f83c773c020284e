"""Lets norms, softmax's gradients and long reductions share their launches with the steps around them.

In mixed precision those are casts and residual sums, which would move as many bytes again.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

from ...dtypes import HALF_TYPES
from ...kernels import softmax
from ...kernels.blocks.terms import Term, Terms
from ...kernels.norm import rows
from ...layout import Shape, Tensor
from ...ops.declaration import Options
from ...ops.outline import Outline
from ...scalars.activations import parse_activation
from ...scalars.primitives import PRIMITIVES
from ..builder import Graph
from ..nodes import Elementwise, Node, Operation, Reduction, Value, View, real_type
from ..reductions import reduced
from ..symbols import example
from .common import changed, is_call
from .matching import converted_from, reduces, step_of, unexpanded

_LONG_ROW = 1 << 13  # elements: more than a GPU's registers hold
_DEFINITIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("softmax_gradient", "log_softmax_gradient"), softmax.gradient),
    **dict.fromkeys(("layer_norm_gradient", "rms_norm_gradient"), rows.gradient),
    **dict.fromkeys(("layer_norm", "rms_norm"), rows.forward),
}


class _GraphTerms(Terms):
    """Each term is a value of the graph."""

    def __init__(self, graph: Graph, node: Operation, axes: Shape) -> None:
        super().__init__(real_type(node.outputs[0].dtype), parse_activation(node.options.get("activation")))
        self.graph, self.given, self.axes = graph, node.operands, axes

    def __call__(self, name: str, *operands: Term | float, slope: int | None = None) -> Term:
        values = (x.at if isinstance(x, Term) else x for x in operands)
        dtype = "bool" if PRIMITIVES[name].compares else self.real
        return Term(self, self.graph.map(name, *values, dtype=dtype, slope=slope))

    def read(self, x: Tensor) -> Term:
        return Term(self, self.graph.reshape(self.given[x.buffer], x.shape))

    def number(self, value: float) -> Term:
        return Term(self, value)

    def reduce(self, kind: str, x: Term) -> Term:
        assert kind == "add"
        return Term(self, reduced(self.graph, self.graph.cast(x.at, self.real), "sum", self.axes, keep=True))


def unwidened(graph: Graph, x: Value) -> Value:
    """The 16-bit floats that it is a float32 copy of, or else itself."""
    if x.dtype != "float32" or not (source := converted_from(x.viewed)) or source.dtype not in HALF_TYPES:
        return x
    return graph.view(unwidened(graph, x.node.inputs[0]), x.node.look) if isinstance(x.node, View) else source


def inlined(graph: Graph, node: Operation) -> dict[str, Value]:
    """Its results as plain steps, but for the gradients of a norm's parameters."""
    outline = Outline({n: x.spec for n, x in node.operands.items()}, node.declaration.operation.roles)
    problem = node.declaration.statement(outline, Options(**node.options))
    call: Any = getattr(problem, "forward", problem)
    types = {name: y.dtype for name, y in zip(node.results, node.outputs, strict=True)}
    terms = _GraphTerms(graph, node, tuple(call.axes) if hasattr(call, "axes") else (call.axis,))
    found = _DEFINITIONS[node.name](problem, terms)
    return {y.buffer: graph.cast(term.at, types[y.buffer]) for y, term in found if y}


def _pays(graph: Graph, node: Operation, differentiated: Container[Value]) -> bool:
    """Only in training. On a CPU the forward kernel is quicker, since it skips passes.

    A norm whose gradient follows would share its centred input with that, and so store it as well.
    """
    if not node.inputs[0].size or node.epilogue or parse_activation(node.options.get("activation")).formula:
        return False
    if node.name.endswith("norm"):
        is_alone = node.operands["x"].viewed not in differentiated
        return len(node.results) > 1 and graph.device.kind == "gpu" and is_alone
    return "y" in node.names or "double_scale" in node.names


def inline_rows(graph: Graph) -> None:
    sums: set[Node | None] = set()
    gradients = (is_call(node, "layer_norm_gradient", "rms_norm_gradient") for node in graph.nodes)
    differentiated = {call.operands["x"].viewed for call in gradients if call}

    def rule(node: Node) -> Sequence[Value] | None:
        if not (call := is_call(node, *_DEFINITIONS)) or not _pays(graph, call, differentiated):
            return None
        results = inlined(graph, call)
        if others := [name for name in call.results if name not in results]:
            narrow = {name: unwidened(graph, call.operands[name]) for name in ("x", "grad")}
            found = changed(graph, call, None, narrow | {"wrt": [name.split()[0] for name in others]})
            results |= zip(others, found, strict=True)
            sums.add(found[0].node)
        return [results[name] for name in call.results]

    graph.rewrite(rule)
    # The parameters' sums wait for the steps that follow, which could not join the nest past them.
    nodes, waiting = list[Node](), list[Node]()
    for node in graph.nodes if sums else ():
        is_step = isinstance(node, (Elementwise, Reduction, View))
        if not is_step or any(x.node in waiting for x in node.inputs):
            nodes, waiting = nodes + waiting if waiting else nodes, []
        (waiting if node in sums else nodes).append(node)
    graph.nodes = nodes + waiting if sums else graph.nodes


def _in_one_pass(graph: Graph, node: Node) -> Sequence[Value] | None:
    """`sum(exp(x - max(x)))`, which then need not wait for the maximum."""
    if not isinstance(node, Reduction) or node.kind != "sum":
        return None
    (e,), (y,) = node.inputs, node.outputs
    name, operands = step_of(e)
    if name != "exp" or e.uses > 1 or example(e.size) <= _LONG_ROW * example(y.size):
        return None
    name, operands = step_of(operands[0])
    if name != "sub" or not all(isinstance(x, Value) and x.dtype == y.dtype for x in operands):
        return None
    x, top = operands[0], unexpanded(operands[1])
    if not reduces(top.node, "max") or top.node.inputs != [x] or top.node.axes != node.axes:
        return None
    (total,) = graph.add(Reduction([x, graph.full(x.shape, 1.0, x.dtype)], "exp_sum", node.axes))
    return [graph.map("add", total, graph.map("sub", top, top))]  # NaN for an infinite maximum


def _without_copy(graph: Graph, node: Node) -> Sequence[Value] | None:
    """A nest cannot reach through a reshape for the widening cast before it. A round trip needs no step."""
    if isinstance(node, Reduction) and isinstance((x := node.inputs[0]).node, View):
        narrow = unwidened(graph, x)
        inputs = [x if narrow is x else graph.cast(narrow, x.dtype), *node.inputs[1:]]
        return None if narrow is x else graph.add(Reduction(inputs, node.kind, node.axes, node.correction))
    wide = _narrowed_by(node)
    return [narrow] if wide and (narrow := unwidened(graph, wide)).dtype == node.outputs[0].dtype else None


def _narrowed_by(node: Node) -> Value | None:
    """The float32 value that it rounds to 16 bits."""
    is_cast = isinstance(node, Elementwise) and node.outputs[0].dtype in HALF_TYPES and not node.order
    wide = converted_from(node.outputs[0]) if is_cast else None
    return wide if wide and wide.dtype == "float32" else None


def _narrow_group_norm(graph: Graph, node: Node) -> Sequence[Value] | None:
    """It computes in float32 whatever it reads and writes. The gradient of x has the type of x."""
    if norm := is_call(node, "group_norm", "group_norm_gradient"):
        name = "grad" if "grad" in norm.names else "x"
        norm.inputs[norm.names.index(name)] = unwidened(graph, norm.operands[name])
        if name == "x":
            norm.options = norm.options | {"dtype": norm.outputs[norm.results.index("out")].dtype}
    y = _narrowed_by(node)
    if not y or y.uses > 1 or not (norm := is_call(y.node, "group_norm", "group_norm_gradient")):
        return None
    name, dtype = norm.results[norm.outputs.index(y)], node.outputs[0].dtype
    if name == "out":
        norm.options = norm.options | {"dtype": dtype}
    elif (
        name == "x gradient" and (x := unwidened(graph, norm.operands["x"])).dtype == dtype and x is x.viewed
    ):
        norm.inputs[norm.names.index("x")] = x
    else:
        return None
    y.dtype = dtype
    y.expect(y.strides)
    return [y]


def fuse_rows(graph: Graph) -> None:
    if any(is_call(node, *_DEFINITIONS) for node in graph.nodes):
        inline_rows(graph)
    if any(reduces(node, "max") for node in graph.nodes):
        graph.rewrite(partial(_in_one_pass, graph))
    if any(x.dtype in HALF_TYPES for node in graph.nodes for x in node.outputs):
        graph.rewrite(partial(_without_copy, graph))
        graph.rewrite(partial(_narrow_group_norm, graph))
        graph.prune()

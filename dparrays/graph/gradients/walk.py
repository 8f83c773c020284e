"""The reverse walk."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ...dtypes import FLOAT_TYPES
from ...scalars.formulas import copying, tables_of
from ..builder import Graph
from ..indexing import SCATTER
from ..nodes import (
    Assembly,
    Elementwise,
    Foreign,
    Node,
    Operation,
    Pad,
    Reduction,
    Update,
    Value,
    View,
    real_type,
)
from ..passes.padding import as_concatenation
from ..views import Slice, length_of
from . import combining, formulas, moves, operations
from .rules import Active, Flows, NoRuleError

ForeignRule: TypeAlias = "Callable[[Foreign, list[Value | None], Active], Flows]"


def gradients(
    graph: Graph, y: Value, sources: Sequence[Value], start: int, foreign: ForeignRule
) -> list[Value]:
    """Those of the sum of `y`. Only the nodes from position `start` on read the sources.

    Those nodes may be replaced by others that give the same values.
    """
    walk, nodes = _Walk(graph, sources, foreign), graph.nodes[start:]
    del graph.nodes[start:]
    for node in nodes:
        walk.admit(node)
    walk.add(y, graph.full(y.shape, 1, y.dtype))
    for node in graph.nodes[start:][::-1]:
        walk.pass_through(node)
    return [walk.total(x) or graph.full(x.shape, 0, x.dtype) for x in sources]


def _may_vary(x: Value) -> bool:
    return x.dtype in FLOAT_TYPES and x.size > 0


class _Walk:
    def __init__(self, graph: Graph, sources: Sequence[Value], foreign: ForeignRule) -> None:
        self.graph, self.foreign, self.active = graph, foreign, {*filter(_may_vary, sources)}
        self.views: dict[object, Value] = {}
        self.first: dict[Value, Value] = {}  # of the equal views that a loop takes, which share a gradient
        self.terms = defaultdict[Value, list[Value]](list)
        self.parts = defaultdict[Value, dict[Slice, list[Value]]](dict)  # the gradients of its slices

    def admit(self, node: Node) -> None:
        """Puts a node back into the graph, or else simpler ones that have rules."""
        graph, mark = self.graph, len(self.graph.nodes)
        if self.active.isdisjoint(node.inputs) or not any(map(_may_vary, node.outputs)):
            graph.nodes.append(node)
        elif values := self._decomposed(node):
            added, graph.nodes[mark:] = graph.nodes[mark:], []
            for each in (*added, *map(_handing_over, values, node.outputs)):
                each.line = node.line
                self.admit(each)
        else:
            graph.nodes.append(node)
            if not isinstance(node, Elementwise) or formulas.passes_gradient(node, self.active):
                self.active.update(filter(_may_vary, node.outputs))
            if isinstance(node, View):
                (x,), (y,) = node.inputs, node.outputs
                self.first[y] = self.views.setdefault((type(node.look), node.look, self.first.get(x, x)), y)

    def _decomposed(self, node: Node) -> Sequence[Value] | None:
        if isinstance(node, Elementwise):
            return formulas.step_by_step(self.graph, node)
        if isinstance(node, Pad) and node.border != "constant":
            return [as_concatenation(self.graph, node)]
        return operations.decomposed(self.graph, node) if isinstance(node, Operation) else None

    def add(self, x: Value, grad: Value) -> None:
        if x in self.active:
            self.terms[self.first.get(x, x)].append(self.graph.expand(grad, x.shape))

    def pass_through(self, node: Node) -> None:
        graph, grads = self.graph, [self.total(y) for y in node.outputs if node.inputs]
        if not any(grads):
            return
        if isinstance(node, View) and isinstance(node.look, Slice):
            (x,) = node.inputs
            self.parts[self.first.get(x, x)].setdefault(node.look, []).extend(filter(None, grads))
            return
        mark = len(graph.nodes)
        try:
            for x, grad in self._flows(node, grads):
                self.add(x, grad)
        except NoRuleError as error:
            error.line = node.line
            raise
        for each in graph.nodes[mark:]:
            each.line = node.line

    def _flows(self, node: Node, grads: list[Value | None]) -> Flows:
        graph, active = self.graph, self.active
        if isinstance(node, Foreign):
            return self.foreign(node, grads, active)
        if isinstance(node, Operation):
            return operations.of_operation(graph, node, grads, active)
        if isinstance(node, Update) and node.declaration is not SCATTER:
            raise NoRuleError("a kernel of your own")
        is_gather = isinstance(node, Elementwise) and tables_of(node.formula)
        rule: Callable[..., Flows] = moves.of_gather if is_gather else _RULES[type(node)]
        return rule(graph, node, grads[0], active)

    def total(self, x: Value) -> Value | None:
        """Of all that has reached it. Slices are added in place, so that a loop over them stays linear."""
        graph, terms = self.graph, self.terms.pop(x, [])
        parts = {region: self._sum(grads, x) for region, grads in self.parts.pop(x, {}).items()}
        if parts and (joined := _concatenated(graph, parts, x)):
            terms, parts = [*terms, joined], {}
        total = self._sum(terms, x) if terms else None
        for region, part in parts.items():
            part = graph.map("add", graph.view(total, region), part) if total else part
            total = graph.overlay(total or graph.full(x.shape, 0, x.dtype), region, part)
        return total

    def _sum(self, terms: list[Value], x: Value) -> Value:
        add = functools.partial(self.graph.map, "add", dtype=real_type(x.dtype))
        return self.graph.cast(functools.reduce(add, terms), x.dtype)


def _handing_over(new: Value, old: Value) -> Node:
    """A copy, which a pass drops, that makes `old` from now on."""
    real = real_type(old.dtype) if old.dtype in FLOAT_TYPES else None
    old.node = Elementwise([new], copying(new.dtype), old.shape, [old.dtype], real)
    old.node.outputs = [old]
    return old.node


def _concatenated(graph: Graph, parts: dict[Slice, Value], x: Value) -> Value | None:
    """If the parts cut it up along one axis."""
    for axis, size in enumerate(x.shape):
        starts = {region.ranges[axis].start: region for region in parts}
        regions = [starts[start] for start in sorted(starts)]
        ends = [0, *itertools.accumulate(length_of(region.ranges[axis]) for region in regions)]
        pieces = [Slice.along(x.shape, axis, range(*pair)) for pair in itertools.pairwise(ends)]
        if ends[-1] == size and len(regions) == len(parts) and regions == pieces:
            return graph.concatenate([parts[region] for region in regions], axis)
    return None


_RULES: dict[type, Callable[..., Flows]] = {
    Elementwise: formulas.of_step,
    View: moves.of_view,
    Assembly: moves.of_assembly,
    Pad: moves.of_padding,
    Reduction: combining.of_reduction,
    Update: combining.of_scatter,
}

"""The gradients of the statistics that group norm and batch norm give and take."""

from __future__ import annotations

from ...layout import Layout
from ..builder import Graph
from ..nodes import Operation, Value, real_type
from ..reductions import reduced
from ..terms import Term
from .rules import Flows, summed_to


def _row(graph: Graph, table: Value, row: int) -> Value:
    return graph.reshape(graph.cut(table, 0, range(row, row + 1)), table.shape[1:])


class _Groups:
    """Goes between arrays like x, and those with one value for each group."""

    def __init__(self, graph: Graph, node: Operation) -> None:
        self.graph, self.x, self.lengths = graph, node.operands["x"], node.operands.get("lengths")
        self.term, rank = Term(graph, real_type(self.x.dtype), None).like, len(self.x.shape)
        self.n, self.c, *self.spatial = Layout.parse(node.options["layout"], rank).axes
        own = (self.n, self.c) if "groups" in node.options else (None, self.c)
        self.lines = [1 if axis is None else self.x.shape[axis] for axis in own]  # samples and channels
        self.broadcast = tuple(n if axis in own else 1 for axis, n in enumerate(self.x.shape))
        self.order = (1, 0) if None not in own and self.c < self.n else (0, 1)

    def spread(self, statistic: Value) -> Term:
        graph, groups = self.graph, statistic.shape[-1]
        shape = self.lines[0], groups, self.lines[1] // groups
        lines = graph.reshape(graph.expand(graph.reshape(statistic, (*shape[:2], 1)), shape), self.lines)
        return self.term(graph.reshape(graph.permute(lines, self.order), self.broadcast))

    def total(self, terms: Term, like: Value) -> Value:
        graph, groups = self.graph, like.shape[-1]
        lines = summed_to(graph, self.within_lengths(terms), self.broadcast)
        lines = graph.permute(graph.reshape(lines, [self.lines[axis] for axis in self.order]), self.order)
        split = graph.reshape(lines, (*like.shape, self.lines[1] // groups))
        return reduced(graph, split, "sum", (len(like.shape),), keep=False)

    def within_lengths(self, terms: Term) -> Value:
        graph, rank, value = self.graph, len(self.x.shape), terms.value
        if not self.lengths:
            return graph.cast(value, terms.dtype)
        steps = graph.along(graph.positions(self.x.shape[self.spatial[0]]), self.spatial[0], rank)
        ends = graph.along(graph.cast(self.lengths, "int64"), self.n or 0, rank)
        return graph.map("select", graph.map("lt", steps, ends, dtype="bool"), value, 0.0, dtype=terms.dtype)


def of_moments(graph: Graph, node: Operation, grad: Value) -> Value:
    """That of x. The rows are the mean, what rounding took from it, the variance and its root."""
    groups, results = _Groups(graph, node), dict(zip(node.results, node.outputs, strict=True))
    by_mean, _, by_var, by_root = (groups.spread(_row(graph, grad, row)) for row in range(4))
    mean, remainder, _, root = (groups.spread(_row(graph, results["moments"], row)) for row in range(4))
    by_deviation = by_var * 2.0 + root.eq(0.0).select(0.0, by_root / root)
    flow = by_mean + by_deviation * (groups.term(groups.x) - mean - remainder)
    return groups.within_lengths(flow / groups.spread(results["count"]))


def of_given(graph: Graph, node: Operation, x_grad: Value) -> Flows:
    """They follow from that of x, since the result depends on `(x - mean) / sqrt(var + eps)`."""
    groups, mean, var = _Groups(graph, node), node.operands["stats.mean"], node.operands["stats.var"]
    g = groups.term(x_grad)
    yield mean, groups.total(g.neg(), mean)
    moment = groups.term(groups.total(g * (groups.term(groups.x) - groups.spread(mean)), var))
    yield var, (moment * -0.5 / (groups.term(var) + float(node.options["eps"]))).value

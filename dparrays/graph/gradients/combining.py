"""The gradients of reductions, scatters and scans, which combine groups of elements."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...kernels.blocks.combining import SET
from ..builder import Graph
from ..indexing import scatter, take
from ..nodes import Operation, Reduction, Update, Value, real_type
from ..reductions import reduced
from ..scans import scan
from ..terms import Term
from ..views import Permute
from .rules import Active, Flows

_EXTREMES = ("max", "min", "maximum", "minimum", "fmax", "fmin")


def _is_taken(kind: str, x: Term, extreme: Term) -> Term:
    return x.eq(extreme) if kind in ("fmax", "fmin") else x.eq(extreme).logical_or(x.isnan())


def _flow(kind: str, x: Term, y: Term, g: Term, total: Callable[[Callable[..., Term], str], Term]) -> Term:
    """To an element of a group whose result is `y`, and gradient `g`.

    `total(f, combine)` combines `f(element, result)` over the group.
    """
    if kind in _EXTREMES:  # ties share evenly
        return _is_taken(kind, x, y).select(
            g / total(lambda v, e: _is_taken(kind, v, e).select(1.0, 0.0), "add"), 0.0
        )
    if kind == "logaddexp":
        return g * (x - y).exp()

    # The product of the others. One zero among them stays a factor, for the second derivative.
    def nonzero(v: Term, _result: Term) -> Term:
        return v.eq(0.0).select(1.0, v)

    def of_others(f: Callable[[Term], Term]) -> Term:
        return total(lambda v, _: f(v), "add") - f(x)

    count, zero = (
        of_others(lambda v: v.eq(0.0).select(1.0, 0.0)),
        of_others(lambda v: v.eq(0.0).select(v, 0.0)),
    )
    rest = total(nonzero, "mul") / nonzero(x, y)
    return g * count.eq(0.0).select(rest, count.eq(1.0).select(rest * zero, 0.0))


def of_reduction(graph: Graph, node: Reduction, grad: Value, _active: Active) -> Flows:
    (x,), (y,), kind, axes = node.inputs, node.outputs, node.kind, node.axes
    g, count = Term(graph, real_type(x.dtype), grad), math.prod(x.shape[axis] for axis in axes)

    def total(f: Callable[..., Term], combine: str) -> Term:
        terms = f(g.like(x), g.like(y)).value
        return g.like(reduced(graph, terms, "sum" if combine == "add" else "prod", axes, keep=True))

    if kind in ("sum", "mean"):
        flow = g if kind == "sum" else g / count
    elif kind == "var":
        deviation = g.like(x) - reduced(graph, graph.cast(x, g.dtype), "mean", axes, keep=True)
        flow = g / (max(count - node.correction, 0) / 2) * deviation
    else:
        flow = _flow(kind, g.like(x), g.like(y), g, total)
    yield x, flow.value


def of_scatter(graph: Graph, node: Update, grad: Value, active: Active) -> Flows:
    """It sees x as the kernel does, with its bins on the second of three axes."""
    (old, index, values), kind, order = node.inputs, node.options["combine"], node.options["order"]
    if not values.size:
        yield old, grad
        return
    outer, _, inner = values.shape
    bins, is_valid = old.size // (outer * inner), graph.map("ge", index, 0, dtype="bool")
    term, place = Term(graph, real_type(old.dtype), None).like, graph.map("maximum", index, 0)
    x, y, g = (
        term(graph.reshape(graph.permute(each, order), (outer, bins, inner)))
        for each in (old, *node.outputs, grad)
    )

    def scattered(base: Value, entries: Value, combine: str) -> Value:
        return scatter(graph, base, [None, place], entries, combine, wraps=False, where=is_valid)

    def picked(binned: Term) -> Term:
        return term(take(graph, binned.value, 1, place, wraps=False))

    def total(f: Callable[..., Term], combine: str) -> Term:
        return term(scattered(f(x, y).value, f(term(values), picked(y)).value, combine))

    if old in active and kind == "add":
        yield old, grad
    elif old in active:
        flow = (
            scattered(g.value, graph.full((), 0, old.dtype), SET)
            if kind == SET
            else _flow(kind, x, y, g, total).value
        )
        ordered = graph.reshape(flow, [old.shape[axis] for axis in order])
        yield old, graph.view(ordered, Permute(order).inverse(()))
    if values in active:
        counts, share = term(graph.along(is_valid, 1, 3)), picked(g)
        if kind == SET and not node.options["distinct"]:  # only the last write to a place counts
            turns = graph.along(graph.positions(index.size), 1, 3)
            last = picked(term(scattered(graph.full((1, bins, 1), -1, "int64"), turns, SET)))
            counts = last.eq(turns)
        elif kind not in (SET, "add"):
            share = _flow(kind, term(values), picked(y), share, lambda *how: picked(total(*how)))
        yield values, counts.select(share, 0.0).value


def of_scan(graph: Graph, node: Operation, grad: Value) -> Value:
    """Along the second of three axes, where `y[i] = combine(y[i - 1], x[i])`."""
    kind, length, backwards = node.options["combine"], grad.shape[1], slice(None, None, -1)
    if kind == "add":
        return graph.cut(scan(graph, graph.cut(grad, 1, backwards), "add", 1), 1, backwards)
    term = Term(graph, real_type(grad.dtype), None).like
    x, y, total = (
        term(graph.cast(each, real_type(grad.dtype))) for each in (*node.inputs, *node.outputs, grad)
    )

    def later(v: Term, count: int) -> Term:
        return term(graph.pad(graph.cut(v.value, 1, slice(count, None)), [(0, 0), (0, count), (0, 0)]))

    first = -math.inf if kind == "logaddexp" else 1.0
    before = term(graph.pad(graph.cut(y.value, 1, slice(-1)), [(0, 0), (1, 0), (0, 0)], fill=first))
    if kind in _EXTREMES:  # the latest of a tie takes all
        own, carried = _is_taken(kind, x, y).select(1.0, 0.0), _is_taken(kind, x, y).select(0.0, 1.0)
    else:
        own, carried = (before, x) if kind == "mul" else ((x - y).exp(), (before - y).exp())
    # total[i] = grad[i] + carried[i + 1] * total[i + 1], by doubling, which divides by no zero
    factor, reach = later(carried, 1), 1
    while reach < length:
        total, factor, reach = total + factor * later(total, reach), factor * later(factor, reach), 2 * reach
    return (own * total).value  # type: ignore[no-any-return]

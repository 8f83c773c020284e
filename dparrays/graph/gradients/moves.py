"""The gradients of what only moves elements. Each goes back the way that the elements came."""

from __future__ import annotations

from ...layout import memory_order
from ..builder import Graph
from ..indexing import scatter
from ..nodes import Assembly, Elementwise, Pad, Value, View
from ..views import Expand, Permute, Reshape, Slice, Strided, span
from .rules import Active, Flows, summed_to

_MOST_COMPARED = 4  # indices for each line of a table. Comparing them with every position fuses.


def _added_at(graph: Graph, vector: Value, places: Value, grad: Value) -> Value:
    return scatter(graph, graph.full(vector.shape, 0, grad.dtype), [places], grad, "add", wraps=False)


def of_view(graph: Graph, node: View, grad: Value, _active: Active) -> Flows:
    (x,), look = node.inputs, node.look
    if isinstance(look, (Permute, Reshape)):
        yield x, graph.view(grad, look.inverse(x.shape))
    elif isinstance(look, Expand):
        yield x, summed_to(graph, grad, x.shape)
    else:
        yield x, _added_at(graph, x, graph.view(graph.positions(x.size), look), grad)


def of_assembly(graph: Graph, node: Assembly, grad: Value, active: Active) -> Flows:
    for x, region in zip(node.inputs[node.overlaps :], node.regions[node.overlaps :], strict=True):
        yield x, graph.view(grad, region)
    if node.overlaps and node.inputs[0] in active:
        region = node.regions[1]
        yield node.inputs[0], graph.overlay(grad, region, graph.full(region.shape, 0, grad.dtype))


def of_padding(graph: Graph, node: Pad, grad: Value, _active: Active) -> Flows:
    (x,) = node.inputs
    inside = (span(before, n) for (before, _), n in zip(node.widths, x.shape, strict=True))
    yield x, graph.view(grad, Slice(tuple(inside)))


def _under(x: Value, *kinds: type) -> tuple[Value, list[View]]:
    """What it is a view of by looks of these kinds, and those views, first to last."""
    views: list[View] = []
    while isinstance(x.node, View) and isinstance(x.node.look, kinds):
        views.insert(0, x.node)
        x = x.node.inputs[0]
    return x, views


def of_gather(graph: Graph, node: Elementwise, grad: Value, _active: Active) -> Flows:
    """It goes straight to the array behind the table, whose broadcast or overlapping views may be huge."""
    table, index = node.sole_step[1]
    base, views = _under(table, Expand, Reshape)
    if isinstance(base.node, View) and isinstance(look := base.node.look, Strided):
        (vector,) = base.node.inputs
        is_row = table.shape[-1] == look.shape[-1] > 1 and table.strides[-1]
        if is_row:
            starts = graph.view(graph.positions(vector.size), look)
            for view in views:
                starts = graph.view(starts, view.look)
            starts = graph.reshape(graph.cut(starts, -1, range(1)), grad.shape)
            places = graph.map("add", starts, graph.map("mul", index, look.strides[-1]))
            yield vector, _added_at(graph, vector, places, grad)
            return
    base = _under(table, Expand)[0]
    lines = graph.reshape(base, (1,) * (len(table.shape) - len(base.shape)) + base.shape)
    yield base, graph.reshape(_into_lines(graph, lines, index, grad), base.shape)


def _into_lines(graph: Graph, lines: Value, index: Value, grad: Value) -> Value:
    """The gradient of `lines[..., index]`, whose other axes broadcast against the index's."""
    rank = len(grad.shape)
    if grad.size * lines.shape[-1] <= _MOST_COMPARED * lines.size:
        index, grad = (graph.reshape(x, (*x.shape, 1)) for x in (index, grad))
        is_read = graph.map("eq", index, graph.positions(lines.shape[-1]), dtype="bool")
        return summed_to(graph, graph.map("select", is_read, grad, 0.0, dtype=grad.dtype), lines.shape)
    # The index is the same all along these axes, so whole rows are added at once.
    whole = [a for a in range(rank) if lines.shape[a] != 1 and not index.strides[a]]
    block = [a for a in range(rank) if a not in whole]
    order = [a for a in memory_order(lines.layout) if a == rank or lines.shape[a] != 1]

    def index_of(axis: int) -> Value:
        if axis < rank:
            return graph.along(graph.positions(lines.shape[axis]), block.index(axis), len(block))
        once = Slice(tuple(span(0, 1 if a in whole else n) for a, n in enumerate(index.shape)))
        return graph.reshape(graph.view(index, once), [index.shape[a] for a in block])

    indexed = [at for at, axis in enumerate(order) if axis not in whole]
    before = order[: indexed[0]] if indexed[-1] - indexed[0] < len(indexed) else []
    values = graph.permute(grad, [*before, *block, *(a for a in order if a in whole and a not in before)])
    zeros = graph.full([lines.shape[a] for a in order], 0, grad.dtype)
    total = scatter(graph, zeros, [None if a in whole else index_of(a) for a in order], values, "add", False)
    return graph.permute(total, [order.index(axis) for axis in sorted(order)])

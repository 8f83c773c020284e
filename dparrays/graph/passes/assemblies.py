"""Spares the copies of concatenations and of writes to a slice."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...layout import memory_order
from ...scalars.formulas import TABLE, Steps
from ..builder import Graph
from ..nodes import Assembly, Elementwise, Node, Reduction, Value, View
from ..symbols import example
from ..views import Slice, length_of, span

_MOST_PARTS = 4
_LEAST_COPIED = 1 << 15  # elements whose copy outlasts the launches for their borders
_MOST_BORDER = 1 / 8  # of an array


def _axis_of(node: Assembly) -> int | None:
    """Along which it concatenates, if it does."""
    axes = [axis for axis, n in enumerate(node.shape) if node.inputs[0].shape[axis] != n]
    return axes[0] if len(axes) == 1 and not node.overlaps and len(node.inputs) <= _MOST_PARTS else None


def _cut_from(part: Value) -> tuple[Value, Slice]:
    if isinstance(part.node, View) and isinstance(part.node.look, Slice):
        return part.node.inputs[0], part.node.look
    return part, Slice.whole(part.shape)


def _as_read(graph: Graph, node: Assembly, axis: int) -> Value | None:
    """Pieces of one array, as of a roll, are a read at an index that follows from the position."""
    (source, first), *others = cuts = [_cut_from(part) for part in node.inputs]
    rest = [repr((cut.ranges[:axis], cut.ranges[axis + 1 :])) for _, cut in cuts]
    if any(x is not source for x, _ in others) or len(set(rest)) > 1:
        return None
    steps, rank, index = Steps(), len(node.shape), -1
    position = steps.input(0, "int64")
    for (_, cut), region in zip(cuts, node.regions, strict=True):
        start, piece = region.ranges[axis].start, cut.ranges[axis]
        edge, shift, step = (
            steps.add("number", "int64", detail=n)
            for n in (start, piece.start - start * piece.step, piece.step)
        )
        place = steps.add(
            "add", "int64", position if piece.step == 1 else steps.add("mul", "int64", position, step), shift
        )
        index = (
            place
            if index < 0
            else steps.add("select", "int64", steps.add("lt", "bool", position, edge), index, place)
        )
    lines = graph.view(
        source, Slice(tuple(span(0, source.shape[a]) if a == axis else r for a, r in enumerate(first.ranges)))
    )
    lines = graph.reshape(lines, (*lines.shape, 1))
    table = graph.permute(lines, [rank if a == axis else axis if a == rank else a for a in range(rank + 1)])
    element = steps.add("read", source.dtype, steps.input(1, TABLE), index)
    y = graph.formula(
        [graph.along(graph.positions(node.shape[axis]), axis, rank)], steps, element, source.dtype, table
    )
    return _in_order_of(y, node)


def _in_order_of(y: Value, node: Assembly) -> Value:
    assert isinstance(y.node, Elementwise)
    y.node.order = memory_order(node.outputs[0].layout)
    y.expect(y.node.layouts()[0].strides)
    return y


def _as_choice(graph: Graph, node: Assembly, axis: int) -> Value:
    """Parts of one shape lie along a new, short axis, whose position chooses among them."""
    shape, count = node.inputs[0].shape, len(node.inputs)
    apart = shape if shape[axis] == 1 else (*shape[:axis], 1, *shape[axis:])
    y, *others = (graph.reshape(part, apart) for part in node.inputs)
    position = graph.along(graph.positions(count), axis, len(apart))
    for i, other in enumerate(others, 1):
        y = graph.map("select", graph.map("lt", position, i, dtype="bool"), y, other, dtype=y.dtype)
    return _in_order_of(y, node) if apart is shape else graph.reshape(y, node.shape)


def fuse_concatenations(graph: Graph) -> None:
    """Makes formulas of those that only formulas read, and of those whose parts interleave."""
    readers = defaultdict[Value, list[Node | None]](list, {y: [None] for y in graph.outputs})
    for each in graph.nodes:
        for x in each.inputs:
            readers[x].append(each)

    def rule(node: Node) -> Sequence[Value] | None:
        if not isinstance(node, Assembly) or node.is_constant or (axis := _axis_of(node)) is None:
            return None
        (y,), parts = node.outputs, node.inputs
        if not all(part.size for part in parts):
            return None
        is_fused = all(isinstance(reader, (Elementwise, Reduction)) for reader in readers[y])
        if is_fused and (read := _as_read(graph, node, axis)):
            return [read]
        length, makers = parts[0].shape[axis], [part.viewed.node for part in parts]
        is_alike = all(repr(part.shape) == repr(parts[0].shape) for part in parts)
        if (
            y.strides[axis] != 1
            or not is_alike
            or not any(isinstance(maker, Elementwise) for maker in makers)
        ):
            return None
        is_plain = all(
            part.node is maker for part, maker in zip(parts, makers, strict=True)
        )  # written in place
        is_last = axis == len(y.shape) - 1
        return (
            [_as_choice(graph, node, axis)]
            if length == 1 or (is_fused and is_last and not is_plain)
            else None
        )

    graph.rewrite(rule)


def _borders(shape: Sequence[int], region: Slice) -> Iterator[Slice]:
    """All that lies around it. Two margins of one cell are one slice."""
    for axis, (n, inside) in enumerate(zip(shape, region.ranges, strict=True)):
        stop = inside.start + length_of(inside)
        margins = (
            [span(0, 2, n - 1)]
            if (inside.start, stop) == (1, n - 1)
            else [span(0, inside.start), span(stop, n - stop)]
        )
        for margin in filter(length_of, margins):
            yield Slice((*region.ranges[:axis], margin, *Slice.whole(tuple(shape[axis + 1 :])).ranges))


def _reads_around(part: Value, base: Value, region: Slice) -> bool:
    sources = map(_cut_from, part.node.inputs if isinstance(part.node, Elementwise) else ())
    return any(x is base and repr(cut) != repr(region) for x, cut in sources)


def copy_only_borders(graph: Graph) -> None:
    """A write to most of an array that cannot happen in place fills a new one, and copies the old borders.

    So a stencil's sweeps take turns between two arrays.
    """
    final, last_readers = {graph.outputs[i] for i in graph.overwritten}, dict[Value, Node | None]()
    last_readers |= {
        x.viewed: node for node in graph.nodes for x in node.inputs if not isinstance(node, View)
    }
    last_readers |= dict.fromkeys(y.viewed for y in graph.outputs)
    kept = set(graph.inputs) - set(graph.overwritten.values())

    def rule(node: Node) -> Sequence[Value] | None:
        if not isinstance(node, Assembly) or not node.overlaps or node.outputs[0] in final:
            return None
        (base, part), region = node.inputs, node.regions[1]
        size = example(base.size)
        if size < _LEAST_COPIED or size - example(part.size) > _MOST_BORDER * size:
            return None
        is_needed = base.viewed in kept or base.constant or last_readers.get(base.viewed, node) is not node
        if not (is_needed or _reads_around(part, base, region)) or any(r.step != 1 for r in region.ranges):
            return None
        borders = list(_borders(base.shape, region))
        parts = [part, *(graph.view(base, cut) for cut in borders)]
        return graph.add(Assembly(parts, [region, *borders], base.shape))

    graph.rewrite(rule)

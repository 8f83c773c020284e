"""Joins chains of reshapes, transposes and rolls, so that each moves its array at most once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...layout import Shape
from ...scalars.formulas import TABLE, Steps
from ..builder import Graph
from ..nodes import Assembly, Elementwise, Node, Value, View
from ..symbols import example
from ..views import Permute, Reshape, Slice
from .common import CONVOLUTIONS, image_axes, is_call

_LONGEST = 16  # nodes of one chain
_SHORTEST_ROW = 32  # elements, for which an index costs next to nothing

# A stretch of an axis of the first array, as its size and its place: a tuple that sorts as C's order does.
Factor = tuple[int, tuple[int, ...]]


def _regrouped(axes: list[list[Factor]], shape: Shape) -> list[list[Factor]] | None:
    """The factors of each new axis, or None if an axis would end where no factor can be split."""
    pending, groups = [factor for axis in axes for factor in axis][::-1], list[list[Factor]]()
    for left in shape:
        groups.append([])
        while left > 1:
            size, place = pending.pop()
            if size > left and not size % left:
                pending.append((size // left, (*place, 1)))
                size, place = left, (*place, 0)
            if left % size:
                return None
            groups[-1].append((size, place))
            left //= size
    return groups


def embed_patches_as_rows(graph: Graph) -> None:
    """A convolution whose pixels become tokens stores its channels last, as all that follows then does."""
    found = False
    for node in graph.nodes:
        if isinstance(node, View) and isinstance(node.look, Permute):
            (x,), conv = node.inputs, is_call(node.inputs[0].viewed.node, *CONVOLUTIONS)
            if conv and not conv.order and (axes := image_axes(conv)) and conv.outputs[0].uses == 1:
                (n, c, *spatial), (y,) = axes, conv.outputs
                if node.look.axes[-1] == c and x.shape[: c + 1] == y.shape[: c + 1]:
                    conv.order, found = (n, *spatial, c), True
    for node in graph.nodes if found else ():
        for value, layout in zip(node.outputs, node.layouts(), strict=True):
            value.expect(layout.strides)


def _copies(view: View) -> bool:
    return view.look.of(view.inputs[0].layout) is None


def join_views(graph: Graph) -> None:
    def rule(node: Node) -> Sequence[Value] | None:
        if not isinstance(node, View) or not isinstance(node.look, Reshape) or not node.outputs[0].size:
            return None
        chain, source = [node], node.inputs[0]
        while len(chain) < _LONGEST and isinstance(source.node, View) and source.uses == 1:
            if not isinstance(source.node.look, (Permute, Reshape)):
                break
            chain, source = [source.node, *chain], source.node.inputs[0]
        if not any(map(_copies, chain[:-1])):
            return None
        axes: list[list[Factor]] | None = [[(n, (a,))] if n > 1 else [] for a, n in enumerate(source.shape)]
        for view in chain:
            if axes is not None and isinstance(view.look, Permute):
                axes = [axes[axis] for axis in view.look.axes]
            elif axes is not None:
                axes = _regrouped(axes, view.outputs[0].shape)
        if axes is None:
            return None
        factors = [factor for axis in axes for factor in axis]
        order = sorted(range(len(factors)), key=lambda at: factors[at][1])
        split = graph.reshape(source, [factors[at][0] for at in order])
        return [graph.reshape(graph.view(split, Permute(tuple(order)).inverse(())), node.outputs[0].shape)]

    graph.rewrite(rule)


class _Moved(NamedTuple):
    """An array whose rows are all rows of the `source`."""

    source: Value
    reshapes: int = 0  # that copy, on the way
    concatenations: int = 0
    length: int = 0  # of the chain


def _keeps_rows(node: Node) -> bool:
    if not isinstance(node, (View, Assembly)) or not all(
        x.shape and x.size for x in (*node.inputs, *node.outputs)
    ):
        return False
    shape = node.outputs[0].shape
    # Examples first: to say no is always safe, and a guard would fail when a length meets a channel count.
    lengths = [x.shape[-1] for x in node.inputs]
    if example(shape[-1]) < _SHORTEST_ROW or any(example(n) != example(shape[-1]) for n in lengths):
        return False
    if any(n != shape[-1] for n in lengths):
        return False
    if isinstance(node, Assembly):
        return not node.overlaps
    if isinstance(node.look, Permute):
        return node.look.axes[-1] == len(shape) - 1
    return isinstance(node.look, Reshape) or (isinstance(node.look, Slice) and node.look.ranges[-1].step == 1)


def _without_rows(look: Slice) -> Slice:
    return Slice(look.ranges[:-1])


def gather_rows(graph: Graph) -> None:
    """Rows that are moved again and again, as into shifted windows, are read once at an index instead.

    The same moves make that index from the rows' positions. Unlike a copy, the read also joins a formula.
    """
    moved: dict[Value, _Moved] = {}

    @functools.cache
    def index_of(x: Value) -> Value:
        node, shape = x.node, x.shape[:-1]
        if x not in moved:
            return graph.reshape(graph.positions(x.size // x.shape[-1]), shape)
        if isinstance(node, Assembly):
            regions = [*map(_without_rows, node.regions)]
            return graph.add(
                replace(node, inputs=[*map(index_of, node.inputs)], regions=regions, shape=shape)
            )[0]
        assert isinstance(node, View)
        index, look = index_of(node.inputs[0]), node.look
        if isinstance(look, Permute):
            return graph.permute(index, look.axes[:-1])
        return graph.view(index, _without_rows(look) if isinstance(look, Slice) else Reshape(shape))

    @functools.cache
    def gathered(x: Value) -> Value:
        source, size = moved[x].source, x.shape[-1]
        table, steps = graph.permute(graph.reshape(source, [source.size // size, size]), [1, 0]), Steps()
        element = steps.add("read", x.dtype, steps.input(1, TABLE), steps.input(0, "int64"))
        return graph.formula([graph.reshape(index_of(x), [*x.shape[:-1], 1])], steps, element, x.dtype, table)

    def pays(x: Value, reader: Node) -> bool:
        if x not in moved or x.constant or not moved[x].source.layout.is_dense():
            return False
        _, reshapes, concatenations, _ = moved[x]
        return reshapes > 0 and reshapes + concatenations + isinstance(reader, Elementwise) > 1

    def rule(node: Node) -> None:
        parts = [moved.get(x, _Moved(x)) for x in node.inputs] if _keeps_rows(node) else []
        if len({part.source for part in parts}) == 1 and all(part.length < _LONGEST for part in parts):
            source, reshapes, concatenations, length = max(parts, key=lambda part: part.length)
            reshapes += isinstance(node, View) and _copies(node)
            moved[node.outputs[0]] = _Moved(
                source, reshapes, concatenations + isinstance(node, Assembly), length + 1
            )
        elif not isinstance(node, View):
            node.inputs = [gathered(x) if pays(x, node) else x for x in node.inputs]

    graph.rewrite(rule)

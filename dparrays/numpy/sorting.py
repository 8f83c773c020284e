"""A sort of which only a few elements at one end are used, as in `argsort(d)[:, :k]`, becomes a selection."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..dtypes import GRAPH_TYPES
from ..graph.builder import Graph
from ..graph.indexing import take_along_axis
from ..graph.nodes import Foreign, Node, Value, View, dense
from ..graph.scans import sorted_end
from ..graph.views import Slice
from ..kernels.selection import MOST_SELECTED
from .foreign import Hole

_SORTS = np.sort, np.argsort, np.ndarray.argsort
_LEAST_SAVING = 8  # a line's length over the number of its elements that are used


class _End(NamedTuple):
    axis: int
    part: range
    is_stable: bool


def _options(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, stable: Any = None) -> Any:
    """The axis and whether ties keep their order, or None for a sort that has to stay."""
    is_plain = a == Hole(0) and isinstance(axis, int) and kind in (None, "stable", "mergesort") and not order
    return (axis, bool(kind or stable)) if is_plain else None


def _used_end(node: Node, readers: Sequence[Node]) -> _End | None:
    if not isinstance(node, Foreign) or node.target.function not in _SORTS:
        return None
    (y,), (args, kwargs) = node.outputs, node.target.arguments
    looks = [x.look for x in readers if isinstance(x, View) and isinstance(x.look, Slice)]
    if not 0 < len(looks) == y.uses or node.target.operands[0].dtype not in GRAPH_TYPES or not y.size:
        return None
    if kwargs.keys() - {"a", "axis", "kind", "order", "stable"} or not (options := _options(*args, **kwargs)):
        return None
    axis, length = options[0] % len(y.shape), y.shape[options[0]]
    ends = [at for look in looks for at in (*look.ranges[axis][:1], *look.ranges[axis][-1:])] or [0]
    # With one element more, which shows a tie with the first that is left out
    part = min(range(max(ends) + 2), range(min(ends) - 1, length), key=len)
    return _End(axis, part, options[1]) if len(part) <= min(MOST_SELECTED, length // _LEAST_SAVING) else None


def _with_numpys_ties(x: Any, positions: Any, axis: int, start: int) -> Any:
    """Only NumPy's own sort knows in which order it leaves equal elements, so it sorts the lines with any."""
    lines, found = np.moveaxis(x, axis, -1), np.moveaxis(positions.copy(), axis, -1)
    values = np.take_along_axis(lines, found, -1)
    tied = ~(values[..., :-1] < values[..., 1:]).all(-1)
    found[tied] = np.argsort(lines[tied])[:, start : start + found.shape[-1]]
    return np.moveaxis(found, -1, axis)


def _selected(graph: Graph, sort: Foreign, end: _End, in_numpy: bool) -> Value:
    (x,), (axis, part, is_stable) = sort.inputs, end
    positions = sorted_end(graph, x, axis, len(part), last=part.start > 0)
    if sort.target.function is np.sort:
        return take_along_axis(graph, x, axis, positions, wraps=False)
    if is_stable or not in_numpy:  # the sorts of devices' libraries are stable
        return positions
    target, layout = copy.copy(sort.target), dense("int64", positions.shape)
    target.function, target.arguments = _with_numpys_ties, ((Hole(0), Hole(1), axis, part.start), {})
    target.operands, target.results = [*target.operands, layout], [layout]
    wanted = [*sort.wanted, layout.strides]
    return graph.add(replace(sort, inputs=[x, positions], target=target, wanted=wanted, results=[layout]))[0]


def shorten_sorts(graph: Graph, in_numpy: bool) -> None:
    """`in_numpy` says that NumPy itself would run them."""
    graph.prune()
    readers, shortened = defaultdict[Value, list[Node]](list), dict[Value, tuple[Value, _End]]()
    for node in graph.nodes:
        for x in node.inputs:
            readers[x].append(node)

    def rule(node: Node) -> Sequence[Value] | None:
        if isinstance(node, Foreign) and node.outputs and (end := _used_end(node, readers[node.outputs[0]])):
            stand_in = graph.full(node.outputs[0].shape, 0, node.outputs[0].dtype)  # until its slices are met
            shortened[stand_in] = _selected(graph, node, end, in_numpy), end
            return [stand_in]
        if isinstance(node, View) and isinstance(node.look, Slice) and node.inputs[0] in shortened:
            (short, (axis, part, _)), ranges = shortened[node.inputs[0]], list(node.look.ranges)
            ranges[axis] = range(
                ranges[axis].start - part.start, ranges[axis].stop - part.start, ranges[axis].step
            )
            return [graph.view(short, Slice(tuple(ranges)))]
        return None

    graph.rewrite(rule)

"""Finds the parts of a concatenation that their producers can write in place."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import NamedTuple

from ...layout import Shape, Tensor, memory_order
from ..builder import Graph
from ..nodes import Assembly, Elementwise, Nest, Operation, Value, View
from ..symbols import any_symbolic
from ..views import Reshape, Slice, seen


class Home(NamedTuple):
    """Where a value lies in a concatenation: a region, in the value's own shape."""

    region: Slice
    shape: Shape

    def of(self, whole: Tensor) -> Tensor:
        return seen(Reshape(self.shape), self.region.of(whole))


def _takes_any_place(part: Value) -> bool:
    node = part.node
    if isinstance(node, Operation):
        return "out" in node.declaration.operands and node.results[node.outputs.index(part)] == "out"
    return isinstance(node, (Elementwise, Nest)) or (isinstance(node, Assembly) and not node.overlaps)


def _region_of_start(early: Assembly, late: Assembly) -> Slice | None:
    """Where one lies in another that starts with the same parts, as those of a dense block do."""
    count, (small,), (large,) = len(early.inputs), early.outputs, late.outputs
    same = early.inputs == late.inputs[:count] and early.regions == late.regions[:count]
    region = Slice.whole(small.shape)
    return region if same and small.layout.is_dense(memory_order(region.of(large.layout))) else None


def _before_stacking(part: Value) -> Value:
    """What it is, but for axes of size 1."""
    if not isinstance(part.node, View) or not isinstance(part.node.look, Reshape) or any_symbolic(part.shape):
        return part
    (source,) = part.node.inputs
    return source if [n for n in source.shape if n != 1] == [n for n in part.shape if n != 1] else part


def place_parts(graph: Graph) -> dict[Value, tuple[Value, Slice | Home]]:
    """For each such part, the whole and its region of it."""
    homes: dict[Value, tuple[Value, Slice | Home]] = {}
    assemblies = [node for node in graph.nodes if isinstance(node, Assembly) and not node.overlaps]
    outputs, alike = set(graph.outputs), defaultdict[Value, deque[Assembly]](deque)  # by their first part
    for node in assemblies:
        alike[node.inputs[0]].append(node)
    for node in assemblies:
        alike[node.inputs[0]].popleft()
        (whole,) = node.outputs
        for part, region in zip(node.inputs, node.regions, strict=True):
            in_order = part.layout.is_dense(memory_order(region.of(whole.layout)))
            made = (
                _before_stacking(part)
                if region.of(whole.layout).is_dense(memory_order(part.layout))
                else part
            )
            if _takes_any_place(made) and in_order and not made.constant and outputs.isdisjoint((part, made)):
                homes.setdefault(made, (whole, region if made is part else Home(region, made.shape)))
        for later in () if whole.constant or whole in outputs else alike[node.inputs[0]]:
            if start := _region_of_start(node, later):
                homes[whole] = later.outputs[0], start
                break
    return homes

"""Joins element-wise nodes into one, which stores only the values that something else reads."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container

from ...scalars.formulas import TABLE, Steps
from ..builder import Graph
from ..nodes import Elementwise, Node, Value

MOST_STEPS, MOST_ARRAYS = 256, 16  # a kernel's arguments have to fit in two kilobytes


class _Group:
    """Nodes that will run as one, where the last of them stands."""

    def __init__(self, node: Elementwise) -> None:
        self.members, self.steps = [node], len(node.formula) - len(node.inputs) - len(node.outputs)
        self.real, self.is_constant = node.real, node.outputs[0].constant
        self.reads = dict(Counter(node.inputs))  # how often its members use each value from outside
        self.stored = {y: y.uses for y in node.outputs}  # and how often the outside uses each of theirs
        self.rank, self.is_read = len(node.shape), False  # once read, it cannot move past the nodes so far

    def absorb(self, earlier: _Group) -> bool:
        """Takes over its work, unless that would exceed a bound."""
        if (
            earlier.is_read
            or earlier.rank != self.rank
            or earlier.is_constant != self.is_constant
            or len({self.real, earlier.real} - {None}) > 1
        ):
            return False
        reads = earlier.reads | {
            x: n + earlier.reads.get(x, 0) for x, n in self.reads.items() if x not in earlier.stored
        }
        stored = self.stored | {
            y: left for y, n in earlier.stored.items() if (left := n - self.reads.get(y, 0))
        }
        if len(reads) + len(stored) > MOST_ARRAYS or self.steps + earlier.steps > MOST_STEPS:
            return False
        self.members, self.steps = earlier.members + self.members, self.steps + earlier.steps
        self.reads, self.stored, self.real = reads, stored, self.real or earlier.real
        earlier.members = []
        return True

    def joined(self) -> Elementwise:
        steps, last = Steps(), self.members[-1]
        if len(self.members) == 1:
            return last
        places = {
            x: steps.input(i, x.dtype if len(x.shape) == self.rank else TABLE)
            for i, x in enumerate(self.reads)
        }
        for node in self.members:
            places |= zip(
                node.outputs, steps.splice(node.formula, [places[x] for x in node.inputs]), strict=True
            )
        formula, dtypes = steps.finish(*map(places.__getitem__, self.stored)), [y.dtype for y in self.stored]
        node = Elementwise(list(self.reads), formula, last.shape, dtypes, self.real, last.order)
        node.outputs = list(self.stored)
        for y in node.outputs:
            y.node = node
        return node


def fuse_updates(graph: Graph) -> None:
    """Joins the steps that end in a write to an argument, such as an optimizer's, before epilogues can."""
    updating = {graph.outputs[i].node for i in graph.overwritten}
    for node in reversed(graph.nodes):
        if isinstance(node, Elementwise) and node in updating:
            updating.update(x.node for x in node.inputs)
    fuse_elementwise(graph, updating)


def fuse_elementwise(graph: Graph, only: Container[Node | None] | None = None) -> None:
    makers: dict[Value, _Group] = {}
    readers = defaultdict[Value, list[_Group]](list)
    groups = [
        _Group(node) if isinstance(node, Elementwise) and (only is None or node in only) else None
        for node in graph.nodes
    ]
    for node, group in zip(graph.nodes, groups, strict=True):
        while group and any(x in makers and group.absorb(makers[x]) for x in group.reads):
            pass
        for x in group.reads if group else node.inputs:
            if x in makers:
                makers[x].is_read = True
        if group:
            makers |= dict.fromkeys(group.stored, group)
            for x in group.reads:
                readers[x.viewed].append(group)
        for x in node.overwritten:  # which could not happen in place before them
            for reader in readers.pop(x.viewed, ()):
                reader.is_read = True
    pairs = zip(graph.nodes, groups, strict=True)
    graph.nodes = [group.joined() if group else node for node, group in pairs if not group or group.members]
    graph.prune()

"""Has the backward pass work out again what is cheaper to repeat than to save.

That is views, which cost the host more than the device; casts of weights, which join their packing; casts to
a wider type; and element-wise steps that only formulas read, if less has to be saved for them.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from .attention import steps_of_masks
from .dropout import KEPT
from .elementwise import ELEMENTWISE
from .operators import aten, base_of, bytes_of, is_view, reads_storage
from .sizes import SYMBOLS
from .snapshots import is_snapshot
from .translation import find_rule

_LONGEST_CHAIN, _MOST_SOURCES = 24, 3
_SAME = (aten.detach.default, aten.alias.default, aten._unsafe_view.default)


def _backward_nodes(graph: Graph) -> dict[Node, None]:
    """As PyTorch's partition finds them, but for those that only ask for a size."""
    found: dict[Node, None] = {}
    for node in reversed(graph.nodes):
        if (tag := node.meta.get("partitioner_tag")) == "is_forward":
            return dict.fromkeys(reversed(found))
        if node.op == "call_function" and tag != "must_be_in_forward":
            found |= {} if isinstance(node.meta.get("val"), SYMBOLS) else {node: None}
    return {}


def _tensors(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if isinstance(source.meta.get("val"), torch.Tensor)]


def _is_free(node: Node) -> bool:
    """Whether it is a view, a snapshot, or a padding that a convolution may take over."""
    if node.target is operator.getitem or reads_storage(node):
        return False
    if node.target is aten.constant_pad_nd.default:
        return any(user.target is aten.convolution.default for user in node.users)
    return node.target in _SAME or is_snapshot(node) or bool(is_view(node) and find_rule(node.target))


def _is_cast(node: Node) -> bool:
    return node.target is aten._to_copy.default and node.meta["val"].device == node.args[0].meta["val"].device  # type: ignore[union-attr]


def _is_step(node: Node) -> bool:
    return (
        node.target is KEPT or getattr(node.target, "overloadpacket", None) in ELEMENTWISE or _is_cast(node)
    )


def _only_in_formulas(readers: Collection[Node]) -> bool:
    return all(_only_in_formulas(node.users) if _is_free(node) else _is_step(node) for node in readers)


class _Choice:
    def __init__(self, reads: Collection[tuple[Node, Node]], weights: Collection[Node]) -> None:
        """A checkpoint has made the choice for its own nodes."""
        self.weights, self.repeated, self.rounded = weights, set[Node](), set[Node]()
        self.readers = defaultdict[Node, list[Node]](list)  # of each value that has to be saved
        for source, reader in reads:
            self.readers[self._source(source)].append(reader)
        steps = [x for x, readers in self.readers.items() if self._is_open(x) and _only_in_formulas(readers)]
        self.saved = self.readers.keys() - set(steps)
        groups = defaultdict[frozenset[Node], dict[Node, set[Node]]](dict)
        for x in steps:
            sources, chain = self._chain(x)
            if len(chain) <= _LONGEST_CHAIN and len(sources) <= _MOST_SOURCES:
                groups[frozenset(sources - self.saved)][x] = chain if all(map(_is_plain, sources)) else set()
        for unsaved, chains in groups.items():
            if sum(map(bytes_of, unsaved)) < sum(bytes_of(x) for x, chain in chains.items() if chain):
                self.repeated.update(*chains.values())

    @staticmethod
    def _is_open(node: Node) -> bool:
        return _is_plain(node) and _is_step(node)

    def _source(self, node: Node) -> Node:
        """Past the nodes that are always repeated."""
        while (
            _is_plain(node) and (_is_free(node) or _is_cast(node)) and _is_plain(source := _tensors(node)[0])
        ):
            if _is_cast(node) and bytes_of(node) <= bytes_of(source):
                if source not in self.weights or _only_in_formulas(node.users):
                    break
                self.rounded.add(source)
            self.repeated.add(node)
            node = source
        return node

    def _chain(self, last: Node) -> tuple[set[Node], set[Node]]:
        """The values that it would be worked out from, and the nodes on the way."""
        sources, chain, pending = set[Node](), set[Node](), [last]
        while pending and len(chain) <= _LONGEST_CHAIN:
            node = pending.pop()
            if node in self.saved or not _is_plain(node) or not (_is_step(node) or _is_free(node)):
                sources.add(node)
            elif node not in chain:
                chain.add(node)
                pending += _tensors(node)
        return sources, chain


def _is_plain(node: Node) -> bool:
    noted = node.meta.get("val")
    is_strided = isinstance(noted, torch.Tensor) and noted.layout == torch.strided
    return is_strided and "ac_graph_id" not in node.meta and "recompute" not in node.meta


def save_less(graph: Graph, returned: Collection[Node], weights: Collection[Node]) -> None:
    """Of a joint graph. The caller may write to what is `returned` and to inputs, unless eager saves them."""
    written = {node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    backward, first = _backward_nodes(graph), next(n for n in graph.nodes if n.op != "placeholder")
    reads = [(source, node) for node in backward for source in _tensors(node) if source not in backward]
    reads = [(source, node) for source, node in reads if not source.name.startswith("tangents")]
    choice, saved_by_eager = _Choice(reads, weights), {base_of(source) for source, _ in reads}
    choice.repeated |= (masks := steps_of_masks(graph))
    copies: dict[Node, Node] = {}

    def for_backward(node: Node, reader: Node) -> Node:
        if node in copies:
            return copies[node]
        base = base_of(node)
        is_exposed = (base in returned or base.op == "placeholder") and base not in choice.rounded
        if node in choice.repeated:
            sources = {source: for_backward(source, reader) for source in _tensors(node)}
            with graph.inserting_before(reader):
                copies[node] = graph.node_copy(node, lambda source: sources.get(source, source))
            copies[node].meta["partitioner_tag"] = "is_backward"
        elif base in written or (is_exposed and base not in saved_by_eager):
            with graph.inserting_before(first if node.op == "placeholder" else node.next):
                copies[node] = graph.call_function(aten.clone.default, (node,))
            with node.meta["val"].fake_mode:
                copies[node].meta = {"val": node.meta["val"].clone(), "partitioner_tag": "is_forward"}
        return copies.get(node, node)

    for source, reader in reads:
        for step in masks if source in masks else ():  # each layer has its own, wherever the pass is cut
            copies.pop(step, None)
        reader.replace_input_with(source, for_backward(source, reader))

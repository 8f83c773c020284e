"""Lets a graph write to its inputs in place, as the update of a cache needs.

PyTorch's graph ends with a copy of the new value to each such input. Our program makes those that it can, and
mostly spares them by working in place. The others follow it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...dtypes import GRAPH_TYPES, type_name
from ...graph.nodes import Value
from .calls import copied
from .operators import aten
from .translation import Translation, rule

Compiled = Callable[[list[Any]], Any]
_storage_of = torch._C._storage_address  # type: ignore[attr-defined]


class Write(NamedTuple):
    """One that follows the program, whose first outputs are the operands of all these."""

    operator: Callable[..., Any]
    target: int  # among the inputs
    operands: int


def _is_ours(write: Node, device: torch.device | None) -> bool:
    x = write.all_input_nodes[0].meta["val"]
    is_plain = x.device == device and type_name(x.dtype) in GRAPH_TYPES and x.layout == torch.strided
    return is_plain and not any(statically_known_true(n == 0) for n in (*x.shape, *x.stride()))


def sort_writes(module: GraphModule, device: torch.device | None) -> tuple[list[int], list[Write]]:
    """The inputs that the graph goes on writing to, and the writes that are taken out of it."""
    graph = module.graph
    places, (output,) = (
        {x: i for i, x in enumerate(graph.find_nodes(op="placeholder"))},
        graph.find_nodes(op="output"),
    )
    writes = [n for n in graph.nodes if getattr(getattr(n.target, "_schema", None), "is_mutable", False)]
    writes = [node for node in writes if node.args[0] in places]
    only_copies = all(node.target is aten.copy_.default for node in writes)
    in_place, later, operands = [], [], list[Any]()
    for node in writes:
        target, *rest = node.args
        output.replace_input_with(node, target)
        node.replace_all_uses_with(rest[0])
        if only_copies and _is_ours(node, device):
            in_place.append(places[target])
        else:
            later.append(Write(node.target, places[target], len(rest)))
            operands += rest
            graph.erase_node(node)
    if writes:
        output.args = ((*operands, *output.args[0]),)
        module.recompile()
    return in_place, later


def followed_by(run: Compiled, writes: Sequence[Write]) -> Compiled:
    def run_and_write(inputs: list[Any]) -> Any:
        targets, results = [inputs[write.target] for write in writes], iter(run(inputs))
        given = [[next(results) for _ in range(write.operands)] for write in writes]
        with torch.no_grad():
            for write, target, operands in zip(writes, targets, given, strict=True):
                write.operator(target, *operands)
        return list(results)

    return boxed(run_and_write)


def boxed(run: Compiled) -> Compiled:
    """Tells PyTorch that it takes its inputs as one list."""
    vars(run)["_boxed_call"] = True
    return run


@rule(aten.copy_.default)
def _copy_to_input(t: Translation, x: Value, new: Value) -> Value:
    t.graph.overwritten[t.graph.output(new)] = x
    return new


def minding_overlaps(
    fast: Callable[..., Any], plain: GraphModule, examples: Sequence[Any], facts: Any
) -> Callable[..., Any]:
    """PyTorch has no guard that a written input stays apart from the others. If it does not, `plain` runs."""
    if facts is None or len(facts.input_info) != len(examples):  # it has seen them overlap, and merged them
        return fast
    tensors = [i for i, x in enumerate(examples) if type(x) is torch.Tensor and x.layout == torch.strided]
    written = [i for i in tensors if facts.input_info[i].mutates_data]

    def run(*inputs: Any) -> Any:
        if len(set(map(_storage_of, map(inputs.__getitem__, tensors)))) == len(tensors):
            return fast(*inputs)
        storages = {i: _storage_of(inputs[i]) for i in tensors}
        pairs = (
            [inputs[i], inputs[j]] for i in written for j in tensors if i != j and storages[i] == storages[j]
        )
        overlaps = any(compute_overlapping_tensors(pair, symbolic=False) for pair in pairs)
        return plain(*inputs) if overlaps else fast(*inputs)

    return run if written else fast


def keeping_apart(run: Compiled, written: Collection[int], tensors: Sequence[int]) -> Compiled:
    """An input that shares its storage with another of these `tensors` is written through a copy."""

    def run_apart(inputs: list[Any]) -> Any:
        storages = list(map(_storage_of, map(inputs.__getitem__, tensors)))
        if len(set(storages)) == len(storages):
            return run(inputs)
        shared = (i for i in written if storages.count(_storage_of(inputs[i])) > 1)
        copies = {i: copied(inputs[i], inputs[i].stride()) for i in shared}
        results = run([copies.get(i, x) for i, x in enumerate(inputs)])
        for i, x in copies.items():
            inputs[i].detach().copy_(x)
        return results

    return boxed(run_apart)

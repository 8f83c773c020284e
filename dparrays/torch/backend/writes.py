"""Lets a graph write to its inputs in place, as the update of a cache needs.

PyTorch's graph returns the new value of each such input, which PyTorch then copies to it. Here the graph
makes that copy its last step and returns the input itself, so PyTorch's own copy has nothing to do.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._functorch._aot_autograd.schemas import PlainTensorMeta
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...dtypes import GRAPH_TYPES, type_name
from ...graph.nodes import Value
from .calls import copied
from .operators import aten
from .translation import Translation, rule

Compiled = Callable[[list[Any]], Any]
_storage_of = torch._C._storage_address  # type: ignore[attr-defined]


def written_inputs(facts: Any) -> dict[int, int]:
    """For each input whose values alone change, the output that has the new ones, by the tracer's `facts`."""
    if facts.tokens or not all(isinstance(kind, PlainTensorMeta) for kind in facts.subclass_inp_meta):
        return {}  # the graph numbers its inputs in another way
    changes = ((at, i, facts.input_info[i]) for at, i in enumerate(facts.mutated_inp_runtime_indices))
    return {
        i: at
        for at, i, how in changes
        if how.mutates_data and not (how.mutates_metadata or how.requires_grad)
    }


def add_copies(module: GraphModule, written: Mapping[int, int], device: torch.device | None) -> list[int]:
    """Returns the inputs that got one."""
    graph, done = module.graph, []
    placeholders, (output,) = graph.find_nodes(op="placeholder"), graph.find_nodes(op="output")
    results = list(output.args[0])
    for i, at in written.items():
        x, noted = placeholders[i], placeholders[i].meta["val"]
        is_ours = (
            noted.device == device and type_name(noted.dtype) in GRAPH_TYPES and noted.layout == torch.strided
        )
        if is_ours and not any(statically_known_true(n == 0) for n in (*noted.shape, *noted.stride())):
            with graph.inserting_before(output):
                graph.call_function(aten.copy_.default, (x, results[at])).meta["val"] = noted
            results[at] = x
            done.append(i)
    if done:
        output.args = (tuple(results),)
        module.recompile()
    return done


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
        storages = {i: _storage_of(inputs[i]) for i in tensors}
        shared = written if len(set(storages.values())) < len(storages) else ()
        pairs = (
            [inputs[i], inputs[j]] for i in shared for j in tensors if i != j and storages[i] == storages[j]
        )
        overlaps = any(compute_overlapping_tensors(pair, symbolic=False) for pair in pairs)
        return plain(*inputs) if overlaps else fast(*inputs)

    return run if written else fast


def keeping_apart(run: Compiled, written: Collection[int], tensors: Sequence[int]) -> Compiled:
    """An input that shares its storage with another of these `tensors` is written through a copy."""

    def run_apart(inputs: list[Any]) -> Any:
        storages = list(map(_storage_of, map(inputs.__getitem__, tensors)))
        if len(set(storages)) < len(storages):
            shared = (i for i in written if storages.count(_storage_of(inputs[i])) > 1)
            copies = {i: copied(inputs[i], inputs[i].stride()) for i in shared}
            inputs = [copies.get(i, x) for i, x in enumerate(inputs)]
        return run(inputs)

    vars(run_apart)["_boxed_call"] = True  # it takes its inputs as one list
    return run_apart

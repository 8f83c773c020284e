"""Parts the joint graph into a forward and a backward pass, after making the backward one need less."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._functorch import config
from torch._functorch.partitioners import default_partition
from torch._guards import detect_fake_mode
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.fx import GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves

from .dropout import draw_seeds_at_once
from .operators import aten, base_of, reads_storage
from .saving import save_less

_CONTIGUOUS: dict[str, Any] = {"memory_format": torch.contiguous_format}


def _from_result(backward: Node, returned: Collection[Node]) -> None:
    """A leaky ReLU keeps its input's sign, so its input need not be stored, and it can be an epilogue.

    The caller may write to a result that is `returned`.
    """
    grad, x, slope, is_result = backward.args
    if is_result or not isinstance(x, Node) or not isinstance(slope, float) or slope <= 0:
        return
    for user in x.users:
        is_forward = user.target is aten.leaky_relu.default and (*user.args, 0.01)[1] == slope
        if is_forward and user < backward and user not in returned:
            backward.args = grad, user, slope, True
            return


def _lay_out_like_weights(backward: GraphModule, inputs: Sequence[Node], weights: Collection[Node]) -> None:
    """Autograd would copy a gradient that has other strides than its weight. To us a clone is no copy."""
    graph = backward.graph
    (output,) = graph.find_nodes(op="output")
    gradients = list(output.args[0])
    for i, (x, y) in enumerate(zip(inputs, gradients, strict=True) if len(inputs) == len(gradients) else ()):
        if x in weights and isinstance(y, Node) and y.op != "placeholder":
            weight, noted = x.meta["val"], y.meta["val"]
            is_plain = (
                weight.layout == noted.layout == torch.strided and not weight._has_symbolic_sizes_strides
            )
            if is_plain and weight.is_contiguous() and not noted._has_symbolic_sizes_strides:
                with graph.inserting_before(y.next), noted.fake_mode:
                    gradients[i] = graph.call_function(aten.clone.default, (y,), _CONTIGUOUS)
                    gradients[i].meta["val"] = noted.clone(**_CONTIGUOUS)
    output.args = (tuple(gradients),)
    backward.recompile()


def _note_random_results(module: GraphModule) -> None:
    """PyTorch notes none for the calls by which a checkpoint repeats its random numbers."""
    for node in module.graph.nodes:
        if node.target in (run_and_save_rng_state, run_with_rng_state) and "val" not in node.meta:
            args, kwargs = map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
            state = args[0] if node.target is run_with_rng_state else None
            random, *operands = args if state is None else args[1:]
            with detect_fake_mode():  # type: ignore[union-attr]
                result = random(*operands, **kwargs)
                node.meta["val"] = (torch.empty(0, dtype=torch.uint8), result) if state is None else result


def partition(joint: GraphModule, inputs: Any, visible: int, **options: Any) -> tuple[Any, Any, int | None]:
    """The two passes, and how many of the first one's outputs must be laid out as in eager: None for all."""
    draw_seeds_at_once(joint)
    graph = joint.graph
    outputs = tree_leaves(graph.find_nodes(op="output")[0].args)[:visible]
    returned = {base_of(node) for node in outputs if isinstance(node, Node)}
    for node in graph.find_nodes(op="call_function", target=aten.leaky_relu_backward.default):
        _from_result(node, returned)
    primals = [x for x in graph.find_nodes(op="placeholder") if not x.name.startswith("tangents")]
    weights = {primals[i] for i in options.get("static_lifetime_input_indices") or ()}
    save_less(graph, returned, weights)
    # Generators of the graph's own would give other random numbers than eager's.
    with config.patch({name: False for name in ["graphsafe_rng_functionalization"] if hasattr(config, name)}):
        forward, backward = default_partition(joint, inputs, num_fwd_outputs=visible, **options)
    _lay_out_like_weights(backward, primals, weights)
    _note_random_results(forward)
    _note_random_results(backward)
    stored = (base_of(node.all_input_nodes[0]) for node in backward.graph.nodes if reads_storage(node))
    return forward, backward, None if any(node.op == "placeholder" for node in stored) else visible

"""The backend that `torch.compile(model, backend="dparrays")` finds by its entry point.

hooks, settings  what keeps the tracer from breaking a graph at an LSTM or an integer buffer
substitutes      layers that PyTorch would take apart, replaced before it does
attention        PyTorch's attention and its fast paths, as one op of ours
training         the joint graph of both passes, and its parting
saving           what the backward pass works out again
snapshots        copies that eager saves, made only if the caller may write to the original
dropout          its seeds, and its masks as formulas
writes           updates of its inputs, in place
stages           a graph in stretches, where sizes depend on the data or memory can be freed
runner           from a graph's inputs to the program for their sizes
specialized      its translation, that program, and the views that PyTorch makes of its results
sizes            PyTorch's symbolic sizes as ours
translation      an ATen graph as one of ours, by the rules in elementwise, shapes, indexing, layers, losses
operators        what is asked of a node of an ATen graph
contents         how graphs recognize a frozen tensor
calls            what stays with PyTorch, between our launches
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule

from ...arrays import weight_mode
from ...graph.explanation import Left, ProgramExplanation
from ...ops import arguments
from ...planning.selector import UNTRACED
from . import elementwise, indexing, layers, losses, shapes  # noqa: F401  (they file their rules)
from .contents import watch_optimizers
from .devices import is_served
from .dropout import DECOMPOSITIONS, draw_seeds_at_once
from .hooks import install_hooks
from .operators import aten
from .stages import compile_stages
from .substitutes import substitute
from .training import partition
from .writes import minding_overlaps

_OPTIONS = ("freeze", "precision", "weights")
# Inductor's. They change nothing here, where launches are always replayed and kernels are chosen by rule.
_MODES = (None, "default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_DECOMPOSED = (aten.tril, aten.triu, aten.isneginf, aten.isposinf, aten.fill.Tensor)  # in PyTorch's own way


def _limit_promise(module: GraphModule) -> None:
    """`freeze` is about parameters and buffers. PyTorch also calls other tensors static, such as caches."""
    for node in module.graph.find_nodes(op="placeholder"):
        is_buffer = "_buffers" in repr(getattr(node, "_dynamo_source", None))
        if not is_buffer and not isinstance(node.meta.get("example_value"), torch.nn.Parameter):
            node.meta.get("tensor_dict", {}).pop("_dynamo_static_input_type", None)


def _frozen_inputs(facts: Any) -> list[int]:
    """Those that the graph itself does not change. With effects, their numbers depend on the version."""
    static = () if facts.tokens else facts.static_input_indices
    return [i for i in static if not facts.input_info[i].mutates_data]


@contextmanager
def _attention_for(inputs: Sequence[Any]) -> Iterator[None]:
    """cuDNN's attention takes tens of milliseconds to plan each new size, and PyTorch's own kernels none."""
    cuda: Any = torch.backends.cuda
    varies = any(isinstance(x, torch.SymInt) for x in inputs)
    was_enabled = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(was_enabled and not (varies and cuda.math_sdp_enabled()))
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(was_enabled)


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` may have "freeze", a promise that weights do not change, "precision" and "weights"."""
    options = options or {}
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise ValueError(
            f"the dparrays backend has no option {unknown[0]!r}: its options are {', '.join(_OPTIONS)}"
        )
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}")
    weights = weight_mode("weights", options.get("weights"))
    freeze = arguments.flag("freeze", options.get("freeze", bool(weights)))
    if weights and not freeze:
        raise ValueError("weights='int8' keeps the weights as they are now, so freeze must not be False")
    precision = None if options.get("precision") is None else arguments.precision(options["precision"])
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    if not any(isinstance(value, torch.Tensor) and is_served(value) for value in values):
        return module.forward  # another device's, or the arithmetic on sizes between two graph breaks
    substitute(module)
    if freeze:
        _limit_promise(module)
        watch_optimizers()
    visible: int | None = None
    facts: Any = None  # what the tracer found out about the inputs

    def parting(joint: GraphModule, given: Any, *, num_fwd_outputs: int, **rest: Any) -> Any:
        nonlocal visible
        forward, backward, visible = partition(joint, given, num_fwd_outputs, **rest)
        return forward, backward

    def compile_inference(graph: GraphModule, _inputs: Any) -> Any:
        nonlocal facts
        facts = TracingContext.get().fw_metadata
        draw_seeds_at_once(graph)
        return compile_stages(graph, precision, _frozen_inputs(facts) if freeze else (), weights=weights)

    def compile_forward(graph: GraphModule, _inputs: Any) -> Any:
        # PyTorch refuses `retain_graph` if a backward pass may write over what was saved. Ours never does.
        nonlocal facts
        facts = TracingContext.get().fw_metadata
        if facts.bw_donated_idxs:
            facts.bw_donated_idxs.clear()
        return compile_stages(graph, precision, visible=visible)

    compile_passes = aot_autograd(
        inference_compiler=compile_inference,
        fw_compiler=compile_forward,
        bw_compiler=lambda graph, _: compile_stages(graph, precision, is_backward=True),
        partition_fn=parting,
        decompositions=get_decompositions([*_DECOMPOSED, *losses.DECOMPOSED]) | DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )
    with _attention_for(inputs):
        fast = compile_passes(module, inputs)
    return minding_overlaps(fast, module, inputs, facts)


install_hooks(compile_graph)
UNTRACED["_torchdynamo_orig_callable"] = ProgramExplanation(
    "PyTorch", (Left("the whole model", "PyTorch gives dparrays no graph of it"),)
)

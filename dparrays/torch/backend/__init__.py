"""The backend that `torch.compile(model, backend="dparrays")` finds by its entry point.

hooks, settings  what keeps the tracer from breaking a graph at an LSTM or an integer buffer
substitutes      layers that PyTorch would take apart, replaced before it does
training         the joint graph of both passes, and its parting
runner           from a graph's inputs to the program for their sizes
specialized      that program, and the views that PyTorch makes of its results
translation      an ATen graph as one of ours, by the rules in elementwise, shapes and layers
calls            what stays with PyTorch, between our launches
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule

from ...ops import arguments
from . import elementwise, layers, shapes  # noqa: F401  (they file their rules)
from .devices import is_served
from .hooks import install_hooks
from .runner import Runner
from .substitutes import substitute
from .training import partition

_OPTIONS = ("freeze", "precision")


def _frozen_inputs() -> list[int]:
    """The model's own tensors that the graph itself does not change."""
    facts: Any = TracingContext.get().fw_metadata
    return [i for i in facts.static_input_indices if not facts.input_info[i].mutates_data]


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` may have "freeze", a promise that weights do not change, and "precision"."""
    options = options or {}
    if unknown := [
        *(f"option {name!r}" for name in options if name not in _OPTIONS),
        *[f"mode {mode!r}"] * bool(mode),
    ]:
        raise ValueError(
            f"the dparrays backend has no {unknown[0]}: its options are {' and '.join(_OPTIONS)}"
        )
    freeze = arguments.flag("freeze", options.get("freeze", False))
    precision = None if options.get("precision") is None else arguments.precision(options["precision"])
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    if not any(isinstance(value, torch.Tensor) and is_served(value) for value in values):
        return module.forward  # another device's, or the arithmetic on sizes between two graph breaks
    substitute(module)
    visible: list[int] = []  # how many of the forward pass's outputs are more than saved

    def parting(joint: GraphModule, given: Any, *, num_fwd_outputs: int, **rest: Any) -> Any:
        visible.append(num_fwd_outputs)
        return partition(joint, given, num_fwd_outputs=num_fwd_outputs, **rest)

    return aot_autograd(
        inference_compiler=lambda graph, _: Runner(
            graph, precision, frozen=_frozen_inputs() if freeze else ()
        ),
        fw_compiler=lambda graph, _: Runner(graph, precision, visible=visible[0] if visible else None),
        bw_compiler=lambda graph, _: Runner(graph, precision, is_guarded=False),
        partition_fn=parting,
    )(module, inputs)


install_hooks(compile_graph)

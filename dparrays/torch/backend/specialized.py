"""One of PyTorch's graphs for one signature of its inputs: as a program, or else as it is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ... import backends
from ...graph.builder import Graph
from ...graph.explanation import Left, ProgramExplanation
from ...graph.nodes import Foreign, Value
from .calls import TorchProgram
from .devices import is_served
from .sizes import Sizes, Unsupported
from .translation import Translation, aten, is_view, run_node

_NEED_STRIDES = (aten.as_strided.default, aten.view.dtype, aten.view_as_complex.default)


def _find_device(module: GraphModule) -> torch.device:
    noted = (node.meta.get("val") for node in module.graph.nodes)
    floats = [x for x in noted if isinstance(x, torch.Tensor) and x.is_floating_point()]
    first = next((x for x in floats if not x.is_cpu), floats[0] if floats else None)
    if first is None or not is_served(first):
        raise Unsupported("it has no floats on a device that dparrays runs on")
    return first.device


class Specialized:
    """For one signature. Outputs that are views stay so: PyTorch makes them from what the program returns."""

    def __init__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        precisions: dict[str, str],
        frozen: Mapping[int, str],
        visible: int | None,
    ) -> None:
        """Outputs after the `visible` ones are only saved for the backward pass."""
        device, placeholders = _find_device(module), module.graph.find_nodes(op="placeholder")
        place = (
            backends.default_place()
            if device.type == "cpu"
            else backends.find_place(str(device), tensor=True)
        )
        if device.type == "cpu" and not place.reads_host_memory:
            raise Unsupported("the CPU's driver cannot read PyTorch's memory")
        graph = Graph(place, device.type == "cpu")
        self.positions = {node: i for i, node in enumerate(placeholders)}
        self.passed: dict[Node, int] = {}  # the inputs that are outputs too, or viewed by them
        translation = Translation(module, graph, device, Sizes(placeholders, inputs), precisions)
        translation.translate(inputs, frozen)
        self.given, self.held = translation.given, translation.held
        self.outputs: Any = list(module.graph.nodes)[-1].args[0]
        self.known: dict[Node, Any] = {}  # numbers
        self.returned: dict[Node, int] = {}  # by the program
        self.views: dict[Node, None] = {}
        for i, node in enumerate(self.outputs):
            if isinstance(node, Node):
                self._require(node, translation, is_visible=visible is None or i < visible)
        tensors = [*(inputs[i] for i in self.given), *self.held]
        unaligned = [i for i, tensor in enumerate(tensors) if tensor.data_ptr() & 15]
        self.program = TorchProgram(graph, device, unaligned)
        self.program.load([tensor.data_ptr() for tensor in tensors])
        count, read = len(self.given), self.program.read
        self.held = [tensors[i] for i in read if i >= count]
        self.given = [self.given[i] for i in read if i < count]

    def _require(self, node: Node, translation: Translation, is_visible: bool) -> None:
        value = translation.values[node]
        if node in self.returned or node in self.views:
            return
        if node.op == "placeholder":
            self.passed[node] = self.positions[node]
        elif is_view(node) and (is_visible or node.target not in _NEED_STRIDES):
            for source in node.all_input_nodes:
                self._require(source, translation, is_visible)
            self.views[node] = None
        elif isinstance(value, Value):
            exact = is_visible and not (
                isinstance(value.node, Foreign) and value.strides == translation.eager(node).strides
            )
            graph = translation.graph
            self.returned[node] = graph.output(value, translation.eager(node).strides if exact else None)
            if not is_visible:
                graph.saved.add(self.returned[node])
        else:
            self.known[node] = value

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        tensors = [inputs[i] for i in self.given] + self.held
        results = self.program.run(tensors, [tensor.data_ptr() for tensor in tensors])
        values = {node: inputs[i] for node, i in self.passed.items()} | self.known
        values |= zip(self.returned, results, strict=True)
        for node in self.views:  # what is only saved may have strides that `view` refuses
            target = torch.reshape if node.target is aten.view.default else None
            values[node] = run_node(node, values.__getitem__, target)
        return [values[node] if isinstance(node, Node) else node for node in self.outputs]

    def explain(self) -> ProgramExplanation:
        return self.program.explain()


class Unchanged:
    """A whole graph that stays with PyTorch."""

    def __init__(self, module: GraphModule, reason: str) -> None:
        self.module, self.reason = module, reason

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self.module(*inputs)

    def explain(self) -> ProgramExplanation:
        return ProgramExplanation("PyTorch", (Left("the whole graph", self.reason),))

"""One of PyTorch's graphs: translated once, and as a program for each set of sizes; or else as it is."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ... import backends
from ...graph.builder import Graph
from ...graph.explanation import Left, ProgramExplanation
from ...graph.nodes import Value
from ...graph.schedule import Schedule
from ...graph.symbols import resolver
from ...layout import Shape
from .calls import TorchProgram, has_memory, with_strides
from .devices import is_served
from .operators import aten, is_view, run_node
from .sizes import Sizes, Unsupported
from .translation import Translation, is_opaque

_NEED_STRIDES = (aten.as_strided.default, aten.view.dtype, aten.view_as_complex.default)


def find_device(module: GraphModule) -> torch.device | None:
    """That of its floats: a card, if it has floats on the CPU too."""
    noted = (node.meta.get("val") for node in module.graph.nodes)
    devices = [x.device for x in noted if isinstance(x, torch.Tensor) and is_served(x)]
    return min(devices, key=lambda device: device.type == "cpu", default=None)


class Translated:
    """For all the sizes that pass its guards. Outputs that are views stay so: PyTorch makes them last."""

    def __init__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        varying: Sequence[int],
        precisions: dict[str, str],
        frozen: Mapping[int, str],
        visible: int | None,
        weights: str | None = None,
    ) -> None:
        """Outputs after the `visible` ones are only saved for the backward pass."""
        device, placeholders = find_device(module), module.graph.find_nodes(op="placeholder")
        if device is None:
            raise Unsupported("it has no floats on a device that dparrays runs on")
        place = (
            backends.default_place()
            if device.type == "cpu"
            else backends.find_place(str(device), tensor=True)
        )
        if device.type == "cpu" and not place.reads_host_memory:
            raise Unsupported("the CPU's driver cannot read PyTorch's memory")
        graph = Graph(place.info)
        graph.weights = weights
        self.positions = {node: i for i, node in enumerate(placeholders)}
        self.passed: dict[Node, int] = {}  # the inputs that are outputs too, or viewed by them
        sizes = Sizes(placeholders, inputs, varying)
        translation = Translation(module, graph, device, sizes, precisions)
        translation.translate(inputs, frozen)
        self.given, self.held = translation.given, translation.held
        self.outputs: Any = list(module.graph.nodes)[-1].args[0]
        self.known: dict[Node, Any] = {}  # numbers, and constants that are not ours
        self.returned: dict[Node, Shape | None] = {}  # by the program, and the strides that each must have
        self.views: dict[Node, None] = {}
        for i, node in enumerate(self.outputs):
            if isinstance(node, Node):
                self._require(node, translation, is_visible=visible is None or i < visible)
        tensors = [*(inputs[i] for i in self.given), *self.held]
        unaligned = [i for i, tensor in enumerate(tensors) if tensor.data_ptr() & 15]
        self.device, self.symbols = device, sizes.symbols
        self.schedule = Schedule(graph, place, device.type == "cpu", unaligned)
        self.resolve = resolver(((*self.known.items(),), (*self.returned.items(),)))

    def _require(self, output: Node, translation: Translation, is_visible: bool) -> None:
        pending, views, graph = [output], [], translation.graph
        while pending:
            node = pending.pop()
            value = translation.values[node]
            if node in self.returned or node in self.views:
                continue
            if node.op == "placeholder":
                self.passed[node] = self.positions[node]
            elif is_view(node) and (is_visible or node.target not in _NEED_STRIDES):
                pending += node.all_input_nodes
                views.append(node)
            elif isinstance(value, Value):
                is_exact = is_visible and not is_opaque(value)
                self.returned[node] = strides = translation.eager(node).strides if is_exact else None
                index = graph.output(value, strides)
                graph.saved.update(() if is_visible else [index])
            else:
                self.known[node] = value
        self.views |= dict.fromkeys(reversed(views))


class Specialized:
    """For one set of sizes, at which the symbols have these `values`."""

    def __init__(self, translated: Translated, values: Sequence[Any], inputs: Sequence[Any]) -> None:
        given, held, self.translated = translated.given, translated.held, translated
        self.program = TorchProgram(translated.schedule, translated.device, values)
        self.program.load([tensor.data_ptr() for tensor in (*map(inputs.__getitem__, given), *held)])
        self.held = held
        self.read = [given[i] if i < len(given) else i - len(given) - len(held) for i in self.program.read]
        known, returned = map(dict, translated.resolve(values))
        self.strides = [(i, strides) for i, strides in enumerate(returned.values()) if strides is not None]
        # A call's values are listed in this order, with the views last.
        others = [x for x in translated.outputs if not isinstance(x, Node)]
        self.passed, self.known = [*translated.passed.values()], [*known.values(), *others]
        nodes = [*returned, *translated.passed, *known, *range(len(others)), *translated.views]
        self.places, spare = {node: i for i, node in enumerate(nodes)}, itertools.count()
        self.outputs = [self.places[x if isinstance(x, Node) else next(spare)] for x in translated.outputs]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        tensors = list(map([*inputs, *self.held].__getitem__, self.read))
        values = self.program.run(tensors, list(map(torch.Tensor.data_ptr, tensors)))
        for i, strides in self.strides:
            if values[i].stride() != strides:
                values[i] = with_strides(values[i], strides)
        values += map(inputs.__getitem__, self.passed)
        values += [x.clone() if isinstance(x, torch.Tensor) else x for x in self.known]
        for node in self.translated.views:  # what is only saved may have strides that `view` refuses
            target = torch.reshape if node.target is aten.view.default else None
            values.append(run_node(node, lambda source: values[self.places[source]], target))
        return list(map(values.__getitem__, self.outputs))

    def explain(self) -> ProgramExplanation:
        return self.program.explain()


class Unchanged:
    """A whole graph that stays with PyTorch."""

    def __init__(self, module: GraphModule, reason: str, loose: Sequence[Any] = ()) -> None:
        """`loose` are the inputs of a backward pass, which were saved with the strides that suited us."""
        self.module, self.reason, self.strides = module, reason, dict[int, Shape]()
        placeholders = module.graph.find_nodes(op="placeholder")
        plain = {i: x for i, x in enumerate(loose) if isinstance(x, torch.Tensor) and has_memory(x)}
        sizes = Sizes(placeholders if loose else (), loose)
        for i, x in plain.items():
            with suppress(Unsupported):
                if (traced := sizes.layout(placeholders[i].meta["val"])).shape == x.shape:
                    self.strides[i] = traced.strides

    def __call__(self, inputs: Sequence[Any]) -> Any:
        strides = self.strides
        return self.module(
            *[with_strides(x, strides[i]) if i in strides else x for i, x in enumerate(inputs)]
        )

    def explain(self) -> ProgramExplanation:
        return ProgramExplanation("PyTorch", (Left("the whole graph", self.reason),))

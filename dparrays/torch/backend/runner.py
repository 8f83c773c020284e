"""One of PyTorch's graphs: it keeps a program for each signature of its inputs, and runs them."""

from __future__ import annotations

import functools
import operator
import threading
import warnings
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from ... import backends, threads
from ...graph.builder import Graph
from ...graph.constants import Store
from ...graph.explanation import Left, ProgramExplanation
from ...graph.nodes import Foreign, Value
from ...selector import thread_state
from .calls import TorchProgram
from .devices import default_precisions, is_served
from .sizes import SYMBOLS, Sizes, Unsupported
from .translation import Translation, aten, is_view, run_node

PROGRAM_LIMIT = 64  # of one graph


def _find_device(module: GraphModule) -> torch.device:
    noted = (node.meta.get("val") for node in module.graph.nodes)
    floats = [x for x in noted if isinstance(x, torch.Tensor) and x.is_floating_point()]
    first = next((x for x in floats if not x.is_cpu), floats[0] if floats else None)
    if first is None or not is_served(first):
        raise Unsupported("it has no floats on a device that dparrays runs on")
    return first.device


class _Specialized:
    """For one signature. Outputs that are views stay so: PyTorch makes them from what the program returns."""

    def __init__(
        self, runner: Runner, inputs: Sequence[Any], precisions: dict[str, str], store: Store
    ) -> None:
        module, device = runner.module, _find_device(runner.module)
        place = (
            backends.default_place()
            if device.type == "cpu"
            else backends.find_place(str(device), tensor=True)
        )
        if device.type == "cpu" and not place.reads_host_memory:
            raise Unsupported("the CPU's driver cannot read PyTorch's memory")
        graph, self.store = Graph(place, device.type == "cpu"), store
        self.positions = {node: i for i, node in enumerate(runner.placeholders)}
        self.passed: dict[Node, int] = {}  # the inputs that are outputs too, or viewed by them
        translation = Translation(module, graph, device, Sizes(runner.placeholders, inputs), precisions)
        translation.translate(inputs, runner.frozen)
        self.given, self.held = translation.given, translation.held
        self.outputs = list(module.graph.output_node().args[0])
        self.known: dict[Node, Any] = {}  # numbers
        self.returned: dict[Node, int] = {}  # by the program
        self.views: dict[Node, None] = {}
        for i, node in enumerate(self.outputs):
            if isinstance(node, Node):
                self._require(node, translation, is_visible=runner.visible is None or i < runner.visible)
        tensors = [*(inputs[i] for i in self.given), *self.held]
        unaligned = [i for i, tensor in enumerate(tensors) if tensor.data_ptr() & 15]
        self.program = TorchProgram(graph, device, unaligned)
        self.program.load([tensor.data_ptr() for tensor in tensors], store)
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
            reshapes = node.target is aten.view.default
            values[node] = (
                torch.reshape(*map_arg(node.args, values.__getitem__))
                if reshapes
                else run_node(node, values.__getitem__)
            )
        return [values[node] if isinstance(node, Node) else node for node in self.outputs]

    def explain(self) -> ProgramExplanation:
        return self.program.explain()


_NEED_STRIDES = (aten.as_strided.default, aten.view.dtype, aten.view_as_complex.default)


class _Unchanged:
    """A whole graph that stays with PyTorch."""

    def __init__(self, module: GraphModule, reason: str) -> None:
        self.module, self.reason = module, reason

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self.module(*inputs)

    def explain(self) -> ProgramExplanation:
        return ProgramExplanation("PyTorch", (Left("the whole graph", self.reason),))


def _explained(program: Any, inputs: Sequence[Any]) -> Any:
    """Later graphs need its results, so even our own operations among PyTorch's calls have to run."""
    assert thread_state.explained is not None
    thread_state.explained.append(program.explain())
    thread_state.explaining = False
    try:
        return program(inputs)
    finally:
        thread_state.explaining = True


class Runner:
    def __init__(
        self,
        module: GraphModule,
        precision: str | None,
        *,
        frozen: Collection[int] = (),
        visible: int | None = None,
        is_guarded: bool = True,
    ) -> None:
        """Outputs after the `visible` ones may have any strides, as may inputs unless it `is_guarded`."""
        self.module, self.precision, self.visible = module, precision, visible
        self._boxed_call = True  # it takes its inputs as one list, which wrappers copy from here
        self.placeholders = module.graph.find_nodes(op="placeholder")
        noted = [node.meta.get("val") for node in self.placeholders]
        self.tensors = [i for i, x in enumerate(noted) if isinstance(x, torch.Tensor)]
        self.numbers = [i for i, x in enumerate(noted) if isinstance(x, SYMBOLS)]
        self.frozen = dict.fromkeys(i for i in frozen if i in self.tensors)
        self.others = [i for i in self.tensors if i not in self.frozen]
        self.varying = [i for i in self.tensors if not is_guarded or noted[i]._has_symbolic_sizes_strides]
        self.on_gpu = any(noted[i].is_cuda for i in self.tensors)
        # By the identity of the frozen inputs, since models of one class share their graphs.
        self.models: dict[tuple[int, ...], tuple[dict[object, Any], Store, list[Any]]] = {}
        self.lock = threading.Lock()

    def __call__(self, inputs: list[Any]) -> Any:
        precisions = default_precisions(self.precision, self.on_gpu)
        with threads.at_most(torch.get_num_threads()):
            addresses = [inputs[i].data_ptr() for i in self.others]
            key = (
                thread_state.forced,
                threads.allowed(),
                functools.reduce(operator.or_, addresses, 0) & 15
                and tuple([address & 15 == 0 for address in addresses]),
                *precisions.values(),
                *[inputs[i] for i in self.numbers],
                *[(inputs[i].shape, inputs[i].stride()) for i in self.varying],
            )
            model = tuple(map(id, map(inputs.__getitem__, self.frozen)))
            found = self.models[model][0].get(key) if model in self.models else None
            found = found or self._specialize(model, key, inputs, precisions)
            return found(inputs) if thread_state.explained is None else _explained(found, inputs)

    def _specialize(
        self, model: tuple[int, ...], key: object, inputs: list[Any], precisions: dict[str, str]
    ) -> Any:
        with self.lock:
            if model not in self.models:
                models = self.models
                watches = [weakref.ref(inputs[i], lambda _: models.pop(model, None)) for i in self.frozen]
                models[model] = {}, weakref.WeakValueDictionary(), watches
            programs, store, _ = self.models[model]
            if key not in programs:
                if len(programs) >= PROGRAM_LIMIT:
                    del programs[next(iter(programs))]
                try:
                    programs[key] = _Specialized(self, inputs, precisions, store)
                except Unsupported as reason:
                    programs[key] = _Unchanged(self.module, str(reason))
                except (TypeError, ValueError) as error:  # of a kernel, after its operation's checks
                    if thread_state.forced:
                        raise
                    warnings.warn(f"dparrays leaves a whole graph to PyTorch: {error}", stacklevel=2)
                    programs[key] = _Unchanged(self.module, str(error))
            return programs[key]

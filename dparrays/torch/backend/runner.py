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
from torch.fx import GraphModule

from ...planning import threads
from ...planning.selector import thread_state
from .contents import name_contents
from .devices import default_precisions
from .sizes import SYMBOLS, Unsupported
from .specialized import Specialized, Unchanged

PROGRAM_LIMIT = 64  # of one graph and model


class _Model:
    """One set of frozen inputs. There may be several, since models of one class share their graphs."""

    def __init__(self, frozen: Sequence[int], inputs: Sequence[Any], forget: Any) -> None:
        self.frozen = frozen
        self.tensors = {i: weakref.ref(inputs[i], forget) for i in frozen}
        self.counted = [i for i in frozen if not inputs[i].is_inference()]
        self.versions = self.versions_of(inputs)
        self.programs: dict[object, Specialized | Unchanged] = {}
        self.contents = {i: name_contents(inputs[i]) for i in frozen}

    def versions_of(self, inputs: Sequence[Any]) -> list[int]:
        return [inputs[i]._version for i in self.counted]

    def changed(self, inputs: Sequence[Any]) -> set[int]:
        """Which of them have been replaced or written to, unless these are another model's altogether."""
        replaced = {i for i, tensor in self.tensors.items() if tensor() is not inputs[i]}
        if len(replaced) == len(self.frozen):
            return set()
        pairs = zip(self.counted, self.versions, strict=True)
        return replaced | {i for i, version in pairs if i not in replaced and inputs[i]._version != version}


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
        self._boxed_call = True  # it takes its inputs as one list; wrappers copy this from the instance
        noted = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self.tensors = [i for i, x in enumerate(noted) if isinstance(x, torch.Tensor)]
        self.numbers = [i for i, x in enumerate(noted) if isinstance(x, SYMBOLS)]
        self.varying = [i for i in self.tensors if not is_guarded or noted[i]._has_symbolic_sizes_strides]
        self.on_gpu = any(noted[i].is_cuda for i in self.tensors)
        self.is_plain = all(noted[i].layout == torch.strided and not noted[i].is_nested for i in self.tensors)
        self.models: dict[tuple[int, ...], _Model] = {}  # by the identity of the frozen inputs
        self.latest: _Model | None = None
        self.lock = threading.Lock()
        self._freeze(set(frozen))

    def _freeze(self, chosen: Collection[int]) -> None:
        self.parts = [i for i in self.tensors if i in chosen], [i for i in self.tensors if i not in chosen]

    def __call__(self, inputs: list[Any]) -> Any:
        if not self.is_plain:
            return self._run(Unchanged(self.module, "a tensor is not a plain strided one"), inputs)
        precisions, (frozen, others) = default_precisions(self.precision, self.on_gpu), self.parts
        with threads.at_most(torch.get_num_threads()):
            addresses = [inputs[i].data_ptr() for i in others]
            key = (
                thread_state.forced,
                threads.allowed(),
                functools.reduce(operator.or_, addresses, 0) & 15
                and tuple([address & 15 == 0 for address in addresses]),
                *precisions.values(),
                *[inputs[i] for i in self.numbers],
                *[(inputs[i].shape, inputs[i].stride()) for i in self.varying],
            )
            model = self.models.get(tuple(map(id, map(inputs.__getitem__, frozen))))
            found = model.programs.get(key) if model and model.versions == model.versions_of(inputs) else None
            if not found:
                with self.lock:
                    model = self._model(frozen, inputs)
                    if model:
                        found = model.programs.get(key) or self._specialize(model, key, inputs, precisions)
            return self._run(found, inputs) if found else self(inputs)

    def _run(self, program: Specialized | Unchanged, inputs: list[Any]) -> Any:
        return program(inputs) if thread_state.explained is None else _explained(program, inputs)

    def _model(self, frozen: list[int], inputs: list[Any]) -> _Model | None:
        """None if fewer inputs are frozen from now on: those that are seen to change, as a cache does."""
        identity, models = tuple(id(inputs[i]) for i in frozen), self.models
        if frozen is not self.parts[0]:
            return None
        if (known := models.get(identity) or self.latest) and (changed := known.changed(inputs)):
            self._freeze(set(frozen) - changed)
            self.models, self.latest = {}, None
            return None
        if identity not in models:
            models[identity] = _Model(frozen, inputs, functools.partial(_forget, models, identity))
        self.latest = models[identity]
        return self.latest

    def _specialize(self, model: _Model, key: object, inputs: list[Any], precisions: dict[str, str]) -> Any:
        program: Specialized | Unchanged
        try:
            program = Specialized(self.module, inputs, precisions, model.contents, self.visible)
        except Unsupported as reason:
            program = Unchanged(self.module, str(reason))
        except (TypeError, ValueError) as error:  # of a kernel, after its operation's checks
            if thread_state.forced:
                raise
            warnings.warn(f"dparrays leaves a whole graph to PyTorch: {error}", stacklevel=2)
            program = Unchanged(self.module, str(error))
        if len(model.programs) >= PROGRAM_LIMIT:
            del model.programs[next(iter(model.programs))]
        model.programs[key] = program
        return program


def _forget(models: dict[tuple[int, ...], _Model], identity: tuple[int, ...], _reference: object) -> None:
    if model := models.pop(identity, None):
        model.programs.clear()  # it may live on as the latest

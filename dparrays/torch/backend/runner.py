"""One of PyTorch's graphs: it keeps a program for each signature of its inputs, and runs them."""

from __future__ import annotations

import functools
import operator
import threading
import warnings
import weakref
from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...backends.cache import no_collections
from ...planning import threads
from ...planning.selector import thread_state
from .calls import has_memory
from .contents import name_contents
from .devices import default_precisions
from .sizes import SYMBOLS, Unsupported, numbers_of
from .specialized import Specialized, Translated, Unchanged, find_device

PROGRAM_LIMIT, TRANSLATION_LIMIT = 64, 16  # of one graph and model
_kind_of = operator.attrgetter("dtype", "ndim")
Key = tuple[object, tuple[Any, ...]]  # the settings of a call, and its sizes


class _Model:
    """One set of frozen inputs. There may be several, since models of one class share their graphs."""

    def __init__(self, frozen: Sequence[int], tensors: Sequence[torch.Tensor], forget: Any) -> None:
        self.tensors = [weakref.ref(x, forget) for x in tensors]
        self.storages = [
            weakref.ref(x.untyped_storage(), forget) for x in tensors
        ]  # addresses are used again
        self.counted = [not x.is_inference() for x in tensors]
        self.state = self.state_of(tensors)
        self.versions = dict(zip(compress(frozen, self.counted), self.state[0], strict=True))
        self.programs: dict[object, Specialized | Unchanged] = {}
        self.translations: list[tuple[object, Translated]] = []  # with their settings, the latest first
        self.contents = dict(zip(frozen, map(name_contents, tensors), strict=True))

    def state_of(self, tensors: Sequence[torch.Tensor]) -> tuple[list[int], list[int]]:
        versions = list(map(operator.attrgetter("_version"), compress(tensors, self.counted)))
        return versions, list(map(torch.Tensor.data_ptr, tensors))

    def changes(self, tensors: Sequence[torch.Tensor]) -> tuple[set[int], set[int]]:
        """The inputs that were replaced or written to, and those that only have other memory."""
        changed, moved, trains = set[int](), set[int](), False
        known = zip(self.contents, tensors, self.tensors, self.storages, self.state[1], strict=True)
        for i, x, tensor, storage, address in known:
            if x is not tensor():
                changed.add(i)
            elif i in self.versions and x._version != self.versions[i]:
                changed.add(i)
                trains |= isinstance(x, torch.nn.Parameter)
            elif x.data_ptr() != address or storage() is None:
                moved.add(i)
        if trains:  # PyTorch counts no write to running statistics
            pairs = zip(self.contents, tensors, strict=True)
            changed |= {i for i, x in pairs if not isinstance(x, torch.nn.Parameter)}
        is_other_model = all(x is not tensor() for x, tensor in zip(tensors, self.tensors, strict=True))
        return (set(), set()) if is_other_model else (changed, moved)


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
        is_backward: bool = False,
        weights: str | None = None,
    ) -> None:
        """Outputs after the `visible` ones may have any strides, as may a backward pass's inputs."""
        self.module, self.precision, self.visible, self.is_backward = module, precision, visible, is_backward
        self.weights = weights
        self._boxed_call = True  # it takes its inputs as one list; wrappers copy this from the instance
        placeholders = module.graph.find_nodes(op="placeholder")
        noted = [node.meta.get("val") for node in placeholders]
        tensors = {i: x for i, x in enumerate(noted) if isinstance(x, torch.Tensor)}
        self.is_plain = all(x.layout == torch.strided and not x.is_nested for x in tensors.values())
        # The tokens that order effects are traced as empty vectors, and come as None.
        tokens = [i for i, x in tensors.items() if x.ndim == 1 and statically_known_true(x.shape[0] == 0)]
        self.tensors = [i for i, x in tensors.items() if not x.is_meta and i not in tokens]
        self.tangents = [i for i in self.tensors if is_backward and "tangents" in placeholders[i].name]
        self.varying = [i for i, x in enumerate(noted) if isinstance(x, SYMBOLS)]
        self.varying += [i for i in self.tensors if is_backward or noted[i]._has_symbolic_sizes_strides]
        self.unguarded = self.tensors if is_backward else []
        self.described: tuple[Any, Any] = None, None  # guards, and the description of inputs that pass them
        self.device = find_device(module)
        self.models: dict[tuple[int, ...], _Model] = {}  # by the identity of the frozen inputs
        self.latest: _Model | None = None
        self.moved: set[tuple[int, int]] = set()  # frozen inputs that have moved once, and their identity
        self.lock = threading.Lock()
        self._freeze(set(frozen))

    def _freeze(self, chosen: Collection[int]) -> None:
        self.parts = [i for i in self.tensors if i in chosen], [i for i in self.tensors if i not in chosen]

    def __call__(self, inputs: list[Any]) -> Any:
        # The graph spells out the casts of the autocast that it was traced under.
        with torch._C._DisableAutocast(), threads.at_most(torch.get_num_threads()):
            program = None
            while not program:
                program = self._find(inputs)
            return program(inputs) if thread_state.explained is None else _explained(program, inputs)

    def _find(self, inputs: list[Any]) -> Specialized | Unchanged | None:
        """None if fewer inputs are frozen from now on."""
        if not self.is_plain or not all(has_memory(inputs[i]) for i in self.tangents):
            return self._unchanged("a tensor is not a plain strided one", inputs)
        frozen, others = self.parts
        addresses = list(map(torch.Tensor.data_ptr, map(inputs.__getitem__, others)))
        if 0 in addresses and not all(has_memory(inputs[i]) for i in others):
            return self._unchanged("a tensor has no memory", inputs)
        precisions = default_precisions(self.precision, bool(self.device and self.device.type == "cuda"))
        kinds, numbers = self._describe(inputs)
        settings = (
            thread_state.forced,
            threads.allowed(),
            functools.reduce(operator.or_, addresses, 0) & 15
            and tuple([address & 15 == 0 for address in addresses]),
            *precisions.values(),
            kinds,
        )
        key = settings, numbers
        tensors = list(map(inputs.__getitem__, frozen))
        model = self.models.get(tuple(map(id, tensors)))
        is_same = model and model.state == model.state_of(tensors)
        if model and is_same and (found := model.programs.get(key)):
            return found
        with self.lock:
            if frozen is not self.parts[0]:
                return None
            if not (model and is_same and model is self.latest) and not (
                model := self._model(frozen, tensors)
            ):
                return None
            return model.programs.get(key) or self._specialize(model, key, inputs, precisions)

    def _describe(self, inputs: list[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The types and numbers that may differ between calls. Guards spare a backward pass the reading."""
        unguarded, (guards, found) = list(map(inputs.__getitem__, self.unguarded)), self.described
        if not (guards and guards.check(*unguarded)):
            found = tuple(map(_kind_of, unguarded)), tuple(numbers_of(inputs, self.varying))
            if (
                unguarded
                and self.varying == self.unguarded
                and {*map(type, unguarded)} <= {torch.Tensor, torch.nn.Parameter}
            ):
                self.described = (
                    TensorGuards(*unguarded, dynamic_dims_sizes=None, dynamic_dims_strides=None),
                    found,
                )
        return found  # type: ignore[no-any-return]

    def _model(self, frozen: list[int], tensors: list[torch.Tensor]) -> _Model | None:
        """Inputs that are seen to change thaw. One that moves, as by `share_memory`, may do so once."""
        identity, models = tuple(map(id, tensors)), self.models
        known = models.get(identity) or self.latest
        changed, moved = known.changes(tensors) if known else (set(), set())
        moves = {pair for pair in zip(frozen, identity, strict=True) if pair[0] in moved}
        if changed := changed | {i for i, _ in moves & self.moved}:
            self._freeze(set(frozen) - changed)
            self.models, self.latest = {}, None
            return None
        if moved or identity not in models:
            self.moved |= moves
            models[identity] = _Model(frozen, tensors, functools.partial(_forget, models, identity))
        self.latest = models[identity]
        return self.latest

    def _unchanged(self, reason: str, inputs: list[Any]) -> Unchanged:
        return Unchanged(self.module, reason, inputs if self.is_backward else ())

    def _specialize(
        self, model: _Model, key: Key, inputs: list[Any], precisions: dict[str, str]
    ) -> Specialized | Unchanged:
        program: Specialized | Unchanged
        try:
            translated, values = self._translated(model, key, inputs, precisions)
            with no_collections():
                program = Specialized(translated, values, inputs)
        except (Unsupported, TypeError, ValueError) as error:  # the last two of a kernel
            is_expected = isinstance(error, Unsupported)
            if thread_state.forced and not is_expected:
                raise
            if not is_expected or (self.is_backward and self.device):  # `explain` shows no backward pass
                whole = "backward pass" if self.is_backward else "graph"
                warnings.warn(f"dparrays leaves a whole {whole} to PyTorch: {error}", stacklevel=2)
            program = self._unchanged(str(error), inputs)
        if len(model.programs) >= PROGRAM_LIMIT:
            del model.programs[next(iter(model.programs))]
        model.programs[key] = program
        return program

    def _translated(
        self, model: _Model, key: Key, inputs: list[Any], precisions: dict[str, str]
    ) -> tuple[Translated, list[Any]]:
        """A translation whose guards these sizes pass, and the values of its symbols."""
        settings, numbers = key
        for known, translated in model.translations:
            if known == settings and (values := translated.symbols.evaluate(numbers)) is not None:
                return translated, values
        translated = Translated(
            self.module, inputs, self.varying, precisions, model.contents, self.visible, self.weights
        )
        model.translations = [(settings, translated), *model.translations[: TRANSLATION_LIMIT - 1]]
        return translated, translated.symbols.examples


def _forget(models: dict[tuple[int, ...], _Model], identity: tuple[int, ...], _reference: object) -> None:
    if model := models.pop(identity, None):
        model.programs.clear()  # it may live on as the latest
        model.translations.clear()

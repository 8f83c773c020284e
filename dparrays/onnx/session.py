"""A model that is ready to run, with the methods of ONNX Runtime's class of that name."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from .. import backends
from ..arrays import READERS, asnumpy, refuse_masks, weight_mode
from ..backends.cache import no_collections
from ..backends.place import Place
from ..dtypes import type_name
from ..graph.explanation import ProgramExplanation
from ..ops.arguments import word
from ..planning import threads
from ..planning.selector import thread_state
from ..problems import PRECISIONS
from .int8 import round_weights
from .model import Declared, Model, needed
from .stages import Context, Stage
from .translation import Weights

_CUDA = ("CUDAExecutionProvider", "TensorrtExecutionProvider")


class _Numbered(threading.local):
    numbers = itertools.count()

    def __init__(self) -> None:
        self.number = next(self.numbers)


_this_thread = _Numbered()


def _provider_device(providers: Sequence[Any] | None, options: Sequence[Any] | None) -> str | None:
    """The card that they ask for first. As in ONNX Runtime, one that is not there gives way to the CPU."""
    if isinstance(providers, str):
        raise TypeError(f"providers must be a list, such as [{providers!r}]")
    for at, provider in enumerate(providers or ()):
        name, own = (provider, options[at] if options else {}) if isinstance(provider, str) else provider
        if name == "CPUExecutionProvider":
            break
        if name in _CUDA and backends.has_cuda() and backends.cuda_arrays().list_devices():
            return f"cuda:{own.get('device_id', 0)}"
    return None


def _checked(feed: Any, wanted: Declared) -> Any:
    if wanted.type.startswith("seq") and not isinstance(feed, list):
        raise TypeError(f"input {wanted.name!r} must be a list of arrays, not {type(feed).__name__}")
    if wanted.dtype is None:
        return feed
    refuse_masks(feed)
    if isinstance(feed, list):
        feed = np.array(feed, wanted.dtype)
    elif isinstance(feed, np.generic) or "torch" in backends.library_of(type(feed)):
        feed = asnumpy(feed)
    elif not READERS[type(feed)]:
        raise TypeError(f"input {wanted.name!r} must be an array, not {type(feed).__name__}")
    if feed.dtype != wanted.dtype:
        is_text = wanted.dtype.kind == "O" and feed.dtype.kind in "US"
        if not is_text and type_name(feed.dtype) != type_name(wanted.dtype):
            raise TypeError(f"input {wanted.name!r} must be {wanted.dtype}, not {feed.dtype}")
        feed = feed.astype(wanted.dtype)
    pairs = zip(feed.shape, wanted.shape, strict=False)
    if wanted.has_rank and (
        feed.ndim != len(wanted.shape) or any(n != m for n, m in pairs if type(m) is int)
    ):
        raise ValueError(f"input {wanted.name!r} must have the shape {wanted.shape}, not {list(feed.shape)}")
    return feed


def _handed(y: Any, home: Place | None, is_new: bool) -> Any:
    """A result that is the caller's own, where the feeds were."""
    if isinstance(y, list):
        return [_handed(part, home, False) for part in y]
    if not hasattr(y, "dtype"):
        return y
    if is_new:
        return y if home else asnumpy(y)
    copy = np.array(asnumpy(y), order="C")
    return home.asarray(copy) if home and copy.dtype != object else copy


class InferenceSession:
    """An ONNX model, from a path or from bytes. Threads may share it.

    Of `sess_options`, `intra_op_num_threads` counts. `providers` may choose a CUDA device, unless `device`
    names one. NumPy feeds give NumPy results, and dpnp or CuPy feeds give results on their device.

    >>> import numpy as np, onnx.parser
    >>> from dparrays.onnx import InferenceSession
    >>> text = '<opset_import: ["": 17]> twice (float[n] x) => (float[n] y) { y = Add(x, x) }'
    >>> session = InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    >>> session.run(None, {"x": np.array([1, 2], "float32")})
    [array([2., 4.], dtype=float32)]
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        device: Any = None,
        precision: str = "float32",
        weights: str | None = None,
    ) -> None:
        self._precision, self._narrow = (
            word("precision", precision, PRECISIONS),
            weight_mode("weights", weights),
        )
        self._threads = getattr(sess_options, "intra_op_num_threads", 0) or sys.maxsize
        device = _provider_device(providers, provider_options) if device is None else device
        self._place = None if device is None else backends.find_place(device)
        with no_collections():
            self._model = model = Model(path_or_bytes)
        if weights:
            round_weights(model)
        self._weights, self._inputs = Weights(model), {x.name: x for x in model.inputs}
        self._required = {x.name for x in self.get_inputs() if not x.type.startswith("optional")}
        self._outputs = tuple(y.name for y in model.outputs)
        self._contexts: dict[object, Context] = {}
        self._stages: dict[object, Stage] = {}
        self._generators: dict[str, np.random.Generator] = {}

    def get_inputs(self) -> list[Declared]:
        """Each has a `name`, a `type` and a `shape`."""
        return [x for x in self._model.inputs if x.name not in self._model.constants]

    def get_overridable_initializers(self) -> list[Declared]:
        """The inputs that have a default."""
        return [x for x in self._model.inputs if x.name in self._model.constants]

    def get_outputs(self) -> list[Declared]:
        return list(self._model.outputs)

    def get_modelmeta(self) -> SimpleNamespace:
        return SimpleNamespace(**self._model.meta)

    def get_providers(self) -> list[str]:
        is_cuda = self._place and str(self._place.device).startswith("cuda")
        return [*_CUDA[: bool(is_cuda)], "CPUExecutionProvider"]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The named outputs, or all of them. Each is a new array."""
        names = self._output_names(output_names)
        feeds = self._feeds(input_feed)
        home = self._home(feeds)
        with threads.at_most(min(self._threads, threads.limits.own)):
            # Calls of one program take turns, so those that leave cores idle get programs of their own.
            place = home or self._place or backends.default_place()
            lane = _this_thread.number % max(place.cores // threads.allowed(), 1)
            key = names, tuple(feeds), home, threads.allowed(), thread_state.forced, lane
            stage = self._stages.get(key) or self._stages.setdefault(
                key, self._first_stage(names, feeds, place, home)
            )
            explained: dict[object, Any] | None = None if thread_state.explained is None else {}
            results, made = stage.run(dict(feeds), explained)
        if explained is not None and thread_state.explained is not None:
            thread_state.explained += explained.values() or [
                ProgramExplanation(stage.context.place.label, ())
            ]
        is_new = [name in made and name not in names[:at] for at, name in enumerate(names)]
        return [_handed(y, home, new) for y, new in zip(results, is_new, strict=True)]

    def __call__(self, input_feed: Mapping[str, Any]) -> list[Any]:
        """All the outputs. So `dparrays.explain(session, input_feed)` lists what a run does."""
        return self.run(None, input_feed)

    def _output_names(self, names: Sequence[str] | None) -> tuple[str, ...]:
        if isinstance(names, str):
            raise TypeError(f"output_names must be a list of names, such as [{names!r}], or None")
        if unknown := [name for name in names or () if name not in self._outputs]:
            raise ValueError(f"the model has no output {unknown[0]!r}, but {list(self._outputs)}")
        return tuple(names or self._outputs)

    def _feeds(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Checked, and in the model's order."""
        if not isinstance(given, Mapping):
            raise TypeError(f"input_feed must map names to arrays, but is a {type(given).__name__}")
        if unknown := given.keys() - self._inputs.keys():
            raise ValueError(
                f"the model has no input {unknown.pop()!r}, but {[x.name for x in self.get_inputs()]}"
            )
        if missing := self._required - given.keys():
            raise ValueError(f"input_feed lacks {sorted(missing)}")
        return {
            name: _checked(given.get(name), wanted)
            for name, wanted in self._inputs.items()
            if name in given or name not in self._model.constants
        }

    def _home(self, feeds: Mapping[str, Any]) -> Place | None:
        """Where the feeds lie, unless all are on the host."""
        readers = [(READERS[type(x)], x) for x in feeds.values() if not isinstance(x, np.ndarray)]
        places = [place for read, x in readers if read and (place := read(x)[1].place)]
        if other := next(
            (p for p in (*places, self._place) if places and p and p.device != places[0].device), None
        ):
            raise ValueError(
                f"a session and its feeds must share one device, not {places[0].label} and {other.label}: "
                "move a feed with dparrays.asarray"
            )
        return places[0] if places else None

    def _first_stage(
        self, names: Sequence[str], feeds: Mapping[str, Any], place: Place, home: Place | None
    ) -> Stage:
        on_host = not home and place.reads_host_memory
        context = Context(self._weights, place, on_host, self._precision, self._narrow, self._generators)
        hints = {
            name: [f"{name} {axis}" if n is None else n for axis, n in enumerate(self._inputs[name].shape)]
            for name in feeds
        }
        nodes = needed(self._model.body.nodes, names)
        return Stage(self._contexts.setdefault((place, on_host), context), nodes, names, hints)

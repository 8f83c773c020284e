"""`jit`: from a call's arguments to the program for their signature."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple, TypeVar, cast, overload

import numpy as np

from .. import backends
from ..arrays import DESCRIBERS, LazyTensorError
from ..backends.place import Spec
from ..ops import arguments as checks
from ..planning import selector, threads
from ..planning.selector import thread_state
from . import trees
from .captures import Captures, snapshot
from .compiled import Compiled
from .mistakes import refusal
from .scalars import TracedFloat
from .tracer import Tracer, is_array

F = TypeVar("F", bound=Callable[..., Any])

PROGRAM_LIMIT = 64  # of one function
_FLOATS, _NUMBERS = (float, np.floating), (int, float, np.number)


def _is_data(thing: Any) -> bool:
    """A NumPy array of integers may well be a shape or a stride."""
    return is_array(thing) and not (isinstance(thing, np.ndarray) and thing.dtype.kind not in "fbV")


def _is_watched(thing: Any) -> bool:
    """Whether a captured variable is read again for each call."""
    leaves: list[Any] = []
    trees.flatten(thing, leaves)
    return isinstance(thing, _NUMBERS) or any(map(_is_data, leaves))


def _check_containers(tree: Any, outline: trees.Outline, given: list[Any]) -> None:
    """The function got copies of them, so an assignment would be lost."""
    leaves: list[Any] = []
    if trees.flatten(tree, leaves) != outline or any(map(operator.is_not, leaves, given)):
        raise refusal(
            "it assigns to a member of a list, dict or dataclass that it was given; "
            "write into the array with `[...] =`, or return the new value"
        )


class _Fixed(NamedTuple):
    """Something captured that the function sees as it is."""

    value: Any


class Jitted:
    def __init__(self, function: Callable[..., Any], precision: str | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.traced_function, self._precision = function, precision
        self._captures: Captures | None = None
        self._compiled: dict[object, Compiled] = {}
        self._pinned: tuple[int, ...] = ()  # the floats whose values are part of the signature
        self._lock = threading.RLock()

    def __get__(self, instance: object, _owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        return vars(self).get("__qualname__") or (Jitted, (self.traced_function, self._precision))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if thread_state.tracer:
            return self.traced_function(*args, **kwargs)
        captures = self._captures = self._captures or Captures(self.traced_function, _is_watched)
        leaves: list[Any] = []
        own, captured = trees.flatten((args, kwargs), leaves), list[Any]()
        outline: trees.Outline = tuple, (), (own, trees.flatten(captures.read(), captured))
        leaves += [x if _is_data(x) else _Fixed(x) for x in captured]
        arrays, specs, addresses, floats, signature = (list[Any]() for _ in range(5))
        places: dict[int, int] = {}
        for at, leaf in enumerate(leaves):
            if describe := DESCRIBERS[type(leaf)]:
                if id(leaf) in places:
                    signature.append(places[id(leaf)])
                    continue
                try:
                    address, spec = describe(leaf)
                except LazyTensorError:
                    leaves[at] = leaf = leaf.clone()
                    address, spec = describe(leaf)
                    spec = spec._replace(writable=False)  # a write would miss the tensor itself
                places[id(leaf)] = len(arrays)
                signature.append(leaf if spec.frozen else spec)
                arrays.append(leaf)
                specs.append(spec)
                addresses.append(address)
            elif type(leaf) is _Fixed:
                signature.append(snapshot(leaf.value))
            elif isinstance(leaf, _FLOATS):
                signature.append(type(leaf))
                floats.append(leaf)
            else:
                signature.append((type(leaf), repr(leaf) if isinstance(leaf, slice) else leaf))
        key = outline, thread_state.forced, threads.allowed(), *signature
        try:
            compiled = self._compiled.get(self._with_pinned(key, floats))
        except TypeError as error:
            raise TypeError(
                f"what is neither an array nor a float is part of the signature, but is an {error}"
            ) from None
        if compiled is None:
            with self._lock:
                compiled = self._compiled.get(self._with_pinned(key, floats)) or self._trace(
                    key, outline, leaves, arrays, specs, floats
                )
        if thread_state.explaining:
            raise selector.Explained(compiled.program.explain())
        return compiled(arrays, addresses, floats)

    def _with_pinned(self, key: object, floats: Sequence[float]) -> object:
        assert self._captures
        return (
            key,
            *self._captures.settings(),
            *[(i, repr(floats[i])) for i in self._pinned if i < len(floats)],
        )

    def _trace(
        self,
        key: object,
        outline: trees.Outline,
        leaves: list[Any],
        arrays: list[Any],
        specs: list[Spec],
        floats: list[Any],
    ) -> Compiled:
        assert self._captures
        placed = next((spec.place for spec in specs if spec.place), None)
        place = placed or backends.default_place()
        tracer = Tracer(place, not placed and place.reads_host_memory, self._precision)
        traced = {id(x): tracer.argument(x, spec.writable) for x, spec in zip(arrays, specs, strict=True)}
        count = iter(range(len(floats)))
        stand_ins = (
            TracedFloat.argument(tracer, next(count), x) if isinstance(x, _FLOATS) else traced.get(id(x), x)
            for x in leaves
        )
        given = [x.value if type(x) is _Fixed else x for x in stand_ins]
        (args, kwargs), captured = tree = trees.rebuild(outline, iter(given))
        thread_state.tracer, settings = tracer, self._captures.settings()
        try:
            result = self._captures.substituted(captured)(*args, **kwargs)
            _check_containers(tree, outline, given)
            compiled = Compiled(tracer, result, arrays, is_placed=bool(placed))
        finally:
            thread_state.tracer, tracer.finished = None, True
        self._captures.forget_changed(settings)
        self._pinned = tuple(sorted({*self._pinned, *tracer.pinned}))
        if len(self._compiled) >= PROGRAM_LIMIT:
            del self._compiled[next(iter(self._compiled))]
        self._compiled[self._with_pinned(key, floats)] = compiled
        return compiled


@overload
def jit(function: F, *, precision: str | None = None) -> F: ...
@overload
def jit(function: None = None, *, precision: str | None = None) -> Callable[[F], F]: ...
def jit(function: Callable[..., Any] | None = None, *, precision: str | None = None) -> Any:
    """Run a function of dparrays' operations and NumPy's array arithmetic as one fused program.

    It is traced once for each signature: the types, shapes and strides of its arrays, and the values of its
    other arguments except floats. `precision` goes to the operations that are left at their default.

    >>> import numpy as np, dparrays as dpa
    >>> step = dpa.jit(lambda weight, grad, rate: weight - rate * np.sign(grad))
    >>> step(np.ones(2), np.array([-3.0, 2.0]), 0.25)
    array([1.25, 0.75])
    """
    if precision is not None:
        checks.precision(precision)
    if function is None:
        return functools.partial(jit, precision=precision)
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}")
    return cast("Any", Jitted(function, precision))

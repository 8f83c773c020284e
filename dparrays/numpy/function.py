"""`jit`: from a call to the program for what it reads."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, TypeVar, cast, overload

from ..ops import arguments as checks
from ..planning import selector, threads
from ..planning.selector import thread_state
from .compiled import Compiled
from .mistakes import Again, line_that_causes, refusal, refuse_stand_ins
from .reads import Guard
from .tracer import Lessons, Tracer

F = TypeVar("F", bound=Callable[..., Any])
Found = tuple[Compiled, list[Any], list[Any], list[Any]]  # a program, and what it is called with

PROGRAM_LIMIT = 64  # of one function


class Jitted:
    def __init__(self, function: Callable[..., Any], precision: str | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.traced_function, self._precision = function, precision
        self._compiled: dict[tuple[Any, ...], Compiled] = {}  # by guard, signature and the thread's settings
        self._guards: list[Guard] = []  # the latest first. Calls that read the same things share one.
        self._floats: dict[int, Any] = {}
        self._lock = threading.RLock()

    def share_programs(self, other: Jitted) -> None:
        """A guard reads the function as it reads the arguments, so a program serves all like functions."""
        self._compiled, self._guards = other._compiled, other._guards
        self._floats, self._lock = other._floats, other._lock

    def __get__(self, instance: object, _owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """By name if it has taken its function's, as a decorator does."""
        name = vars(self).get("__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Jitted, (self.traced_function, self._precision))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if tracer := thread_state.tracer:
            outer, tracer.precision = tracer.precision, self._precision or tracer.precision
            try:
                return self.traced_function(*args, **kwargs)
            finally:
                tracer.precision = outer
        roots = self.traced_function, args, kwargs
        if not (found := self._find(roots)):
            with self._lock:
                found = self._find(roots) or self._trace(roots)
        compiled, values, arrays, numbers = found
        if thread_state.explaining:
            raise selector.Explained(compiled.program.explain())
        return compiled(values, arrays, numbers)

    def _find(self, roots: tuple[Any, ...]) -> Found | None:
        for guard in self._guards:
            values = [*roots]
            try:
                if guard.follow(values):
                    signature, arrays = guard.signature(values)
                    key = guard, signature, thread_state.forced, threads.allowed()
                    if compiled := self._compiled.get(key):
                        return compiled, values, arrays, compiled.tape.replay(values)
            except Exception:  # something is of another kind now. If that is a mistake, tracing reports it.
                continue
        return None

    def _trace(self, roots: tuple[Any, ...]) -> Found:
        tracer, compiled = self._compile(roots)
        values, new = [*tracer.reads.values], tracer.reads.guard()
        tracer.reads.values.clear()  # the tracer is in cycles, and must not keep the caller's objects alive
        guard = next((old for old in self._guards if (old.steps, old.checks) == (new.steps, new.checks)), new)
        signature, arrays = guard.signature(values)
        key, programs = (guard, signature, thread_state.forced, threads.allowed()), self._compiled
        for old in [*programs][: -PROGRAM_LIMIT + 1]:
            programs.pop(old, None)
        programs[key] = compiled
        compiled.watchers = [
            weakref.ref(values[at], lambda _: programs.pop(key, None)) for at in guard.checks.frozen
        ]
        self._guards[:] = [*dict.fromkeys(old[0] for old in [*programs][::-1])]
        return compiled, values, arrays, compiled.tape.replay(values)

    def _compile(self, roots: tuple[Any, ...]) -> tuple[Tracer, Compiled]:
        """A function that is refused may yet do with `np.ndarray` as a creator, or with real new arrays."""
        try:
            return self._attempt(roots, Lessons())
        except TypeError:
            for lessons in Lessons(calls_array_class=True), Lessons(traces_made=False):
                with contextlib.suppress(Exception):
                    return self._attempt(roots, lessons)
            raise

    def _attempt(self, roots: tuple[Any, ...], lessons: Lessons) -> tuple[Tracer, Compiled]:
        """It has no effects, so it may be given up at any point."""
        start = functools.partial(Tracer, roots, self._precision, lessons, self._floats)
        while True:
            with contextlib.suppress(Again), _tracing(tracer := start()):
                result = tracer.run()
                if tracer.refusal or tracer.is_abandoned:  # the function caught it
                    raise tracer.refusal or Again
                _refuse_changes(tracer, start)
                return tracer, Compiled(tracer, result)


@contextlib.contextmanager
def _tracing(tracer: Tracer) -> Iterator[None]:
    outer, thread_state.tracer = thread_state.tracer, tracer
    try:
        yield
    except Exception as error:
        if tracer.is_abandoned:
            raise Again from None
        tracer.start_again_with(tracer.varying)  # as constants, its floats might have done
        refuse_stand_ins(error)
        if tracer.refusal and tracer.refusal is not error:
            raise tracer.refusal from None
        if real := tracer.mirror.real_classes.get(type(error)):  # or the caller could not catch it
            vars(object)["__class__"].__set__(error, real)
        raise
    finally:
        thread_state.tracer = outer


def _refuse_changes(tracer: Tracer, start: Callable[[], Tracer]) -> None:
    """To find the line that makes a change, it traces once more and watches that copy."""
    for at, watcher in enumerate(tracer.mirror.watchers):
        if cause := watcher():
            raise refusal(cause, line=_line_of_change(start(), at))


def _line_of_change(tracer: Tracer, at: int) -> str:
    def run() -> None:
        with contextlib.suppress(Again), _tracing(tracer):
            tracer.run()

    watchers = tracer.mirror.watchers
    return line_that_causes(lambda: at < len(watchers) and watchers[at](), run)


@overload
def jit(function: F, *, precision: str | None = None) -> F: ...
@overload
def jit(function: None = None, *, precision: str | None = None) -> Callable[[F], F]: ...
def jit(function: Callable[..., Any] | None = None, *, precision: str | None = None) -> Any:
    """Run a function of NumPy's functions and dparrays' operations as one fused program.

    Each call gives what the plain function would give with NumPy, or raises a `TypeError`. It is traced
    again when something that it reads has changed, other than a float or an array's contents. `precision`
    goes to the operations that are left at their default.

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

"""The variables that a function reads from outside, so that arrays among them are treated as arguments.

Otherwise NumPy would work out `weight * mask` once, while tracing, and later changes would not reach it.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from . import trees

_ARRAY_LIBRARIES = ("dpnp", "cupy")  # their functions take no stand-ins, so NumPy's are called in their place
_LIBRARIES = (*_ARRAY_LIBRARIES, "dparrays", "numpy", "scipy", "torch", *sys.stdlib_module_names)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@functools.lru_cache(maxsize=1024)
def _variables(code: CodeType) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The globals and cells that it only reads. With a copy of the globals, it could assign to none."""
    used: dict[str, set[str]] = {}
    for instruction in _instructions(code):
        if instruction.opname.endswith(("_GLOBAL", "_DEREF")):
            used.setdefault(instruction.opname, set()).add(instruction.argval)
    names = () if "STORE_GLOBAL" in used else tuple(sorted(used.get("LOAD_GLOBAL", ())))
    return names, tuple(
        i for i, name in enumerate(code.co_freevars) if name not in used.get("STORE_DEREF", ())
    )


def _only_read_globals(code: CodeType) -> set[str]:
    used = [(each.opname, each.argval) for each in _instructions(code) if each.opname.endswith("_GLOBAL")]
    return {name for _, name in used} - {name for how, name in used if how != "LOAD_GLOBAL"}


def snapshot(thing: Any) -> object:
    """Equal as long as a trace that saw this setting holds."""
    if isinstance(thing, (int, float, str, np.generic)):
        return repr(thing)
    if isinstance(thing, np.ndarray) and thing.dtype.kind in "iu":
        return thing.shape, thing.dtype, hashlib.sha256(thing.tobytes()).digest()
    leaves: list[Any] = []
    outline = trees.flatten(thing, leaves)
    return (outline, *map(snapshot, leaves)) if outline else id(thing)


def _is_users(thing: object) -> bool:
    return isinstance(thing, FunctionType) and str(thing.__module__).split(".")[0] not in _LIBRARIES


def _is_set(cell: CellType) -> bool:
    return cell != CellType()


class Captures:
    """Those of a function, and of the functions that it names."""

    def __init__(self, function: Callable[..., Any], is_watched: Callable[[Any], bool]) -> None:
        self.function, self.is_watched = function, is_watched
        self.functions: dict[FunctionType, None] = {}
        self.readers: dict[tuple[FunctionType, str | int], Callable[[], Any]] = {}  # of the watched ones
        self._settings: list[Callable[[], Any]] = []  # read the others, which the function sees as they are
        self._visit(getattr(function, "__func__", function))

    def _visit(self, function: Any) -> None:
        function = getattr(function, "traced_function", function) if callable(function) else function
        if not _is_users(function) or function in self.functions:
            return
        self.functions[function] = None
        for where, read in self._sources(function):
            if self.is_watched(held := read()):
                self.readers[function, where] = read
            elif callable(held) or isinstance(held, ModuleType):
                self._visit(held)
            else:
                self._settings.append(read)
        for name in sorted(_only_read_globals(function.__code__) - set(_variables(function.__code__)[0])):
            self._settings.append(functools.partial(function.__globals__.get, name))

    def _sources(self, function: FunctionType) -> Iterator[tuple[str | int, Callable[[], Any]]]:
        names, cells = _variables(function.__code__)
        for name in names:
            if name in function.__globals__:
                yield name, functools.partial(function.__globals__.get, name)
        for index, cell in enumerate(function.__closure__ or ()):
            if index in cells and _is_set(cell):
                yield index, functools.partial(getattr, cell, "cell_contents")

    def read(self) -> list[Any]:
        return [read() for read in self.readers.values()]

    def settings(self) -> list[object]:
        return [snapshot(read()) for read in self._settings]

    def forget_changed(self, before: list[object]) -> None:
        """What the function itself changes, such as a log, is no setting."""
        pairs = zip(self._settings, before, strict=True)
        self._settings = [read for read, old in pairs if snapshot(read()) == old]

    def substituted(self, values: list[Any]) -> Callable[..., Any]:
        """A copy of the function that sees these values in place of those that `read` gives."""
        given, copies = dict(zip(self.readers, values, strict=True)), {}
        for function in self.functions:
            names, cells = _variables(function.__code__)
            scope = dict(function.__globals__) if names else function.__globals__
            closure = tuple(CellType() if i in cells else c for i, c in enumerate(function.__closure__ or ()))
            copies[function] = FunctionType(
                function.__code__, scope, function.__name__, function.__defaults__, closure
            )
            copies[function].__kwdefaults__ = function.__kwdefaults__
        for function, copy in copies.items():
            for where, read in self._sources(function):
                value = given[function, where] if (function, where) in given else _replacement(read(), copies)
                if isinstance(where, str):
                    copy.__globals__[where] = value
                else:
                    copy.__closure__[where].cell_contents = value  # type: ignore[index]
        if isinstance(self.function, MethodType):
            return MethodType(_replacement(self.function.__func__, copies), self.function.__self__)
        return _replacement(self.function, copies)  # type: ignore[no-any-return]


def _replacement(thing: Any, copies: dict[FunctionType, FunctionType]) -> Any:
    if isinstance(thing, ModuleType) and thing.__name__ in _ARRAY_LIBRARIES:
        return np
    function = getattr(thing, "traced_function", thing) if callable(thing) else None
    return copies.get(function, thing) if isinstance(function, FunctionType) else thing

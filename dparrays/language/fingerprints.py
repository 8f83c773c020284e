"""How the cache tells kernels apart: a digest of a function's code, and of all that the code names."""

from __future__ import annotations

import dis
import enum
import functools
import hashlib
import inspect
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

_PACKAGE = __name__.split(".")[0]
COMPILER_PARTS = ("language", "backends")  # their source is in every key of the cache
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...), np.generic, np.dtype)
_WIDE_NAMES = ("float64", "double", "complex128", "cdouble", "f8")
_LOAD_GLOBAL, _NAME_SHIFT = dis.opmap["LOAD_GLOBAL"], int(sys.version_info >= (3, 11))
_MISSING = object()

_settled: dict[object, str] = {}  # the library's own classes and closure-free functions, which never change


class Fingerprinted:
    """Keeps its fingerprint for as long as nothing that went into it changes."""

    _fingerprint: Fingerprint | None = None

    def ingredients(self) -> object:
        raise NotImplementedError


class Fingerprint:
    def __init__(self, value: object, path: tuple[object, ...] = ()) -> None:
        self.names_float64 = False
        self._checks: list[Callable[[], bool]] = []  # on a user's globals and captured variables
        self._path, self._outermost = list(path), len(path)  # how far back along the path a cycle reaches
        self.digest = _hash(self._text(value, frozenset()))

    @classmethod
    def of(cls, function: Fingerprinted, path: tuple[object, ...] = ()) -> Fingerprint:
        found = function._fingerprint
        if found is None or not found.is_current():
            found = cls(function.ingredients(), (*path, function))
            if found._outermost >= len(path):
                function._fingerprint = found
        return found

    def is_current(self) -> bool:
        for check in self._checks:  # noqa: SIM110  (on every launch, where a generator is slower)
            if not check():
                return False
        return True

    def _text(self, value: Any, attributes: frozenset[str]) -> str:
        """`attributes` are those that the function which holds `value` may ask of it."""
        if isinstance(value, _PLAIN) and not isinstance(value, enum.Enum):
            self.names_float64 |= str(getattr(value, "dtype", value)) in _WIDE_NAMES and not isinstance(
                value, str
            )
            return repr(value)
        if isinstance(value, tuple):
            kind = "" if type(value) is tuple else self._text(type(value), attributes)
            return f"{kind}({','.join([self._text(member, attributes) for member in value])})"
        for depth, outer in enumerate(self._path):
            if outer is value:
                self._outermost = min(self._outermost, depth)
                return f"cycle {len(self._path) - depth}"
        if isinstance(value, Fingerprinted):
            inner = Fingerprint.of(value, tuple(self._path))
            self._checks += inner._checks
            self._outermost = min(self._outermost, inner._outermost)
            self.names_float64 |= inner.names_float64
            return inner.digest
        settles = isinstance(value, (type, types.FunctionType)) and _is_ours(value)
        if settles and value in _settled:
            return _settled[value]
        outermost, self._outermost = self._outermost, len(self._path)
        self._path.append(value)
        text = _hash(self._contents(value, attributes))
        self._path.pop()
        if settles and self._outermost >= len(self._path) and "<locals>" not in value.__qualname__:
            _settled[value] = text
        self._outermost = min(self._outermost, outermost)
        return text

    def _contents(self, value: Any, attributes: frozenset[str]) -> str:
        if isinstance(value, types.ModuleType):
            names = sorted(attributes & vars(value).keys())
            self.names_float64 |= not attributes.isdisjoint(_WIDE_NAMES)
            watched = not _is_library(value) and value.__name__.split(".")[0] != _PACKAGE
            return value.__name__ + self._variables(vars(value), names, attributes, watched)
        if isinstance(value, (type, types.FunctionType)):
            # A kernel or helper of an installed package is read like a user's own, since it has constants.
            is_compiled = any(isinstance(outer, Fingerprinted) for outer in self._path[-2:-1])
            if (
                (is_compiled and _is_foreign(value))
                or (getattr(value, "__closure__", None) and _is_ours(value))
                or not _is_library(_module_of(value))
            ):
                return self._class(value) if isinstance(value, type) else self._function(value)
            return self._library_object(value)
        if isinstance(value, (list, dict, set, frozenset)):
            return self._collection(value, attributes)
        if isinstance(value, enum.Enum):
            return self._text((type(value), value.name, value.value), attributes)
        if isinstance(value, functools.partial):
            return self._text((value.func, value.args, value.keywords), attributes)
        if isinstance(value, types.MethodType):
            return self._text((value.__func__, value.__self__), attributes)
        if isinstance(value, (property, functools.cached_property, classmethod, staticmethod)):
            getters = (getattr(value, name, None) for name in ("fget", "func", "__func__"))
            return self._text(next(filter(None, getters)), attributes)
        if hasattr(value, "__wrapped__") and not isinstance(value, types.FunctionType):
            return self._text(value.__wrapped__, attributes)
        if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type):
            raise TypeError("it is an array: pass it as an argument")
        if _is_library(sys.modules.get(type(value).__module__)) and not isinstance(
            value, types.SimpleNamespace
        ):
            return self._library_object(value)
        fields = getattr(value, "__dict__", None)
        if fields is None:
            raise TypeError(f"a kernel cannot use a {type(value).__name__}")
        return self._text(type(value), attributes) + self._variables(fields, sorted(fields), attributes, True)

    def _library_object(self, value: Any) -> str:
        """Known by its name, and by when its package's file was written."""
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None) or str(value)
        self.names_float64 |= name in _WIDE_NAMES
        module = _module_of(value) or sys.modules.get(type(value).__module__)
        file = getattr(module, "__file__", None) if _is_foreign(value) else None
        line = value.__code__.co_firstlineno if isinstance(value, types.FunctionType) else ""  # for lambdas
        return str(
            (getattr(module, "__name__", ""), name.partition(" at 0x")[0], line, file and _written(file))
        )

    def _function(self, function: types.FunctionType) -> str:
        code, names, attributes = read_code(function.__code__)
        watched, scope = not _is_ours(function), function.__globals__
        captured = []
        for cell in function.__closure__ or ():
            captured.append(self._text(held := _held(cell), attributes))
            if watched:
                self._checks.append(lambda cell=cell, held=held: _held(cell) is held)  # type: ignore[misc]
        if watched:
            self._checks.append(lambda code=function.__code__: function.__code__ is code)  # type: ignore[misc]
        defaults = self._text(
            (function.__defaults__, *sorted((function.__kwdefaults__ or {}).items())), attributes
        )
        return f"{code} {captured} {defaults} {self._variables(scope, names, attributes, watched)}"

    def _class(self, kind: type) -> str:
        members = vars(kind)
        names = [name for name, member in members.items() if _is_behaviour(name, member)]
        bases = tuple(base for base in kind.__bases__ if base not in (object, tuple))
        variables = self._variables(members, names, frozenset(), not _is_ours(kind))
        return f"{kind.__qualname__} {self._text(bases, frozenset())} {variables}"

    def _collection(self, value: Any, attributes: frozenset[str]) -> str:
        def members() -> list[Any]:
            return [*value, *value.values()] if isinstance(value, dict) else list(value)

        before = members()
        if not any(_is_ours(outer) for outer in self._path[-2:-1]):
            self._checks.append(lambda: list(map(id, members())) == list(map(id, before)))
        texts = [self._text(member, attributes) for member in before]
        return str(sorted(texts) if isinstance(value, (set, frozenset)) else texts)

    def _variables(self, scope: Any, names: Any, attributes: frozenset[str], watched: bool) -> str:
        texts = []
        for name in names:
            value = scope.get(name, _MISSING)
            try:
                texts.append(f"{name}={'' if value is _MISSING else self._text(value, attributes)}")
            except TypeError as error:
                raise TypeError(f"{name}: {error}") from None
            if watched:
                self._checks.append(lambda name=name, value=value: scope.get(name, _MISSING) is value)  # type: ignore[misc]
        return ",".join(texts)


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _held(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _is_behaviour(name: str, member: object) -> bool:
    if isinstance(member, types.FunctionType):
        return True
    if name.startswith("__") or name == "_abc_impl" or inspect.isdatadescriptor(member):
        return isinstance(member, property)
    return not name.endswith("_")  # an enumeration's own tables


def _module_of(value: object) -> types.ModuleType | None:
    return sys.modules.get(getattr(value, "__module__", None) or "")


def _is_ours(value: object) -> bool:
    return str(getattr(value, "__module__", "")).split(".")[0] == _PACKAGE


def _is_foreign(value: object) -> bool:
    """From a package other than those whose versions are in every key of the cache."""
    package = str(getattr(value, "__module__", "")).split(".")[0]
    return package not in (_PACKAGE, "numba", "numpy") and package not in sys.stdlib_module_names


def _is_library(module: types.ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    package, part, *_ = [*module.__name__.split("."), ""]
    if package == _PACKAGE:
        return part in ("lang", *COMPILER_PARTS)
    file = getattr(module, "__file__", None)
    return file.startswith(_LIBRARY_FOLDERS) if file else package in sys.builtin_module_names


@functools.cache
def _written(file: str) -> int:
    return os.stat(file).st_mtime_ns


def _global_names(code: types.CodeType) -> Iterator[str]:
    """Read from the bytes, since `dis` would double the time to a first result from the cache."""
    raw, argument = code.co_code, 0
    for operation, byte in zip(raw[::2], raw[1::2], strict=True):
        argument |= byte
        if operation == _LOAD_GLOBAL:
            yield code.co_names[argument >> _NAME_SHIFT]
        argument = argument << 8 if operation == dis.EXTENDED_ARG else 0


class Reading(NamedTuple):
    """Of a function's code, and that of the functions inside it."""

    digest: str
    globals: tuple[str, ...]
    attributes: frozenset[str]  # that it may ask for


@functools.lru_cache(maxsize=4096)
def read_code(code: types.CodeType) -> Reading:
    names, attributes, constants = set(_global_names(code)), set(code.co_names), []
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            digest, inner_names, inner_attributes = read_code(constant)
            names.update(inner_names)
            attributes.update(inner_attributes)
            constants.append(digest)
        else:
            constants.append(
                repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)
            )
            attributes.update([constant] if isinstance(constant, str) else [])  # for `getattr`
    form = code.co_argcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames, code.co_freevars
    text = repr((code.co_code, constants, code.co_names, form, getattr(code, "co_exceptiontable", b"")))
    return Reading(_hash(text), tuple(sorted(names)), frozenset(attributes))

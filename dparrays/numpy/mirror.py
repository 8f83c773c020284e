"""The copy of the world in which a function is traced.

The function never sees an object that outlives the call. It gets a copy of each variable, attribute,
container, function and class, with stand-ins for the arrays. Variables and attributes are copied when they
are first read, and every read goes through `Reads`, so the guard covers what the trace depends on. A change
that the function makes reaches only a copy, where it is found afterwards. Other threads notice nothing.

A user's class is copied with its bases, so `isinstance`, `super`, properties and operators work as they did.
"""

from __future__ import annotations

import abc
import builtins
import enum
import functools
import operator
import random
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import TYPE_CHECKING, Any

import numpy as np

from ..arrays import DESCRIBERS
from ..language import Kernel
from .libraries import ATOMS, Opaque, has_attributes, holds_data, is_plain, is_setting, is_users, name_of
from .mistakes import ARRAY_LIBRARIES, refusal
from .namespaces import LazyAttribute, LazyDataAttribute, LazyDict, Names, Scope, Unset, is_same, whole
from .objects import COMPOUNDS, MEMBERS, can_be_copied, native_base, slots_of
from .offers import ArrayClass, offer
from .passing import BUILTINS, TypeOfStandIns
from .reads import MISSING, cell_contents, decimal_context, detached, identity, untraced
from .scalars import known

if TYPE_CHECKING:
    from .tracer import Tracer


_FUNCTION = operator.attrgetter(
    "__code__", "__globals__", "__defaults__", "__kwdefaults__", "__dict__", "__closure__"
)
_PLAIN_MODULES = ("math", "cmath", "operator", "itertools")  # all of whose names are settings
_NOT_COPIED = ("__dict__", "__weakref__", "__slots__", "__del__", "__init_subclass__", "_abc_impl")
_WHOLE = ("__dict__", "__getstate__", "__reduce__", "__reduce_ex__")  # these read every attribute
_TORCH_MEMBERS = ("_parameters", "_buffers", "_modules")
_SAMPLERS = ("statistics.NormalDist", "statistics.kde_random")  # pure, but for their draws
_CURE = "write into an array with `[...] =`, or return the new value"


class Mirror:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.reads = tracer, tracer.reads
        self.origins: dict[int, tuple[int, Any]] = {}  # by a copy's id: its original's position, and itself
        self.real_classes: dict[type, type] = {}
        self.watchers: list[Callable[[], str | None]] = []  # each says how a copy has been changed
        self._copies: dict[int, Any] = {}  # by the original's id
        self._scopes: dict[int, Scope] = {}  # likewise
        self._classes: dict[type, type] = {}
        self._attributes: dict[int, Names] = {}  # by a copy's id
        self._enums: set[type] = set()
        self._unfilled: list[tuple[int, CellType]] = []
        self._builtins = BUILTINS | {"id": self._id, "__import__": self._import}

    def of(self, at: int, is_argument: bool = False) -> Any:
        """The copy of the value at this position. What is in an argument's containers counts as one too."""
        real = self.reads.values[at]
        kind = type(real)
        if kind in (float, complex) or issubclass(kind, np.inexact):
            return self.tracer.number(
                at, is_argument and not np.iscomplexobj(real)
            )  # which Python may compare
        if is_setting(real):
            return self._setting(self.reads.setting(at))
        if kind not in (tuple, slice, MethodType):  # each use of these may be a new object
            self.reads.objects.append(at)
            if id(real) in self._copies:
                return self._copies[id(real)]
        return self._note(at, self._copy(at, is_argument))

    def _setting(self, real: Any) -> Any:
        kind = real if isinstance(real, type) else type(real)
        if "decimal" in (getattr(real, "__module__", ""), *(base.__module__ for base in kind.__mro__)):
            self.reads.setting(self.reads.one(decimal_context, 0, None))
        if issubclass(kind, enum.Enum) and is_users(kind) and kind not in self._enums:  # it may gain some
            self._enums.add(kind)
            self.reads.setting(self.reads.one(has_attributes, self.reads.root(kind), None))
            cause = f"it assigns to an attribute of the enum {kind.__name__}; {_CURE}"
            self.watchers.append(lambda: cause if has_attributes(kind) else None)
        if name_of(real) in _SAMPLERS:
            state, draws = (
                random.getstate(),
                "it draws random numbers without a seed; pass them as an argument",
            )
            self.watchers.append(lambda: None if random.getstate() == state else draws)
        if real is np.ndarray and self.tracer.lessons.calls_array_class:
            return ArrayClass
        return TypeOfStandIns if real is type else offer(real)

    def _note(self, at: int, copy: Any) -> Any:
        self._copies[id(self.reads.values[at])] = copy
        self.origins.setdefault(id(copy), (at, copy))
        return copy

    def _copy(self, at: int, is_argument: bool) -> Any:
        real = self.reads.values[at]
        kind = type(real)
        if DESCRIBERS[kind] and not (isinstance(real, np.ndarray) and real.dtype.hasobject):
            return self._array(at, is_argument)
        if kind is Kernel:  # its fingerprint covers all that it reads
            self.reads.setting(self.reads.one(getattr, at, "fingerprint"))
            return real
        if kind is FunctionType:
            return self._function(at)
        if kind is CellType:
            return self._cell(at)
        if kind is functools._lru_cache_wrapper and is_users(real):
            return self._cache(at)
        if kind in COMPOUNDS and not (
            kind is BuiltinFunctionType and isinstance(real.__self__, ModuleType | None)
        ):
            parts, join = COMPOUNDS[kind]
            return join(*map(self.of, self.reads.many(parts, at)))
        if issubclass(kind, type):
            self.reads.setting(at)
            is_copied = is_users(real) and (can_be_copied(real) or issubclass(real, BaseException))
            return self._class(real) if is_copied else Opaque(real)
        if kind is ModuleType and self.reads.setting(at).__name__ in (*_PLAIN_MODULES, *ARRAY_LIBRARIES):
            return real if real.__name__ in _PLAIN_MODULES else self.of(self.reads.root(np))
        if kind is dict and not is_argument:
            return self._dict(at)
        if can_be_copied(kind) and (holds_data(kind) or issubclass(kind, ModuleType)):
            return self._instance(at, is_argument)
        if callable(real) and hasattr(real, "__name__"):  # it may be one that takes a seed
            self.reads.setting(at)
        return Opaque(real)

    def _array(self, at: int, is_argument: bool) -> Any:
        array = self.tracer.array(at, is_argument)
        if type(array) is np.ndarray:
            before = array.tobytes()
            cause = "it writes to an array whose data Python also needs; keep those in separate arrays"
            self.watchers.append(lambda: None if array.tobytes() == before else cause)
        return array

    def detached(self, at: int) -> Any:
        return self.of(self.reads.one(detached, at, None))

    def _function(self, at: int) -> Any:
        real, reads = self.reads.values[at], self.reads
        code, scope, defaults, keywords, attributes, closure = reads.many(_FUNCTION, at)
        places = reads.many(tuple.__iter__, closure) if real.__closure__ else ()
        if is_users(real):
            if _names(real.__code__, "__subclasses__"):
                raise refusal(
                    f"{real.__qualname__} uses `__subclasses__`, whose answer may change; pass the classes"
                )
            cells, names = dict.fromkeys(places), self._scope(scope)
        else:  # a library's decorator, in which only the user's function is replaced
            wrapped, names = getattr(reads.setting(at), "__wrapped__", MISSING), real.__globals__
            cells = {
                cell: None
                for cell in places
                if wrapped is not MISSING and cell_contents(reads.values[cell]) is wrapped
            }
            if not cells or not is_users(wrapped):
                return Opaque(real)
        copies = [self.of(cell) if cell in cells else reads.values[cell] for cell in places]
        if id(real) in self._copies:  # one of its cells led back to it
            return self._copies[id(real)]
        copy = self._note(at, FunctionType(reads.setting(code), names, real.__name__, None, tuple(copies)))
        copy.__qualname__, copy.__defaults__, copy.__kwdefaults__ = (
            real.__qualname__,
            self.of(defaults),
            whole(self.of(keywords)),
        )
        copy.__dict__ = whole(self.of(attributes))
        return copy

    def _cell(self, at: int) -> CellType:
        """Only the outermost call fills cells, so that a long chain of closures needs no recursion."""
        cell = CellType()
        self._unfilled.append((at, self._note(at, cell)))
        if len(self._unfilled) == 1:
            for pair in self._unfilled:  # it grows
                self._fill(*pair)
            self._unfilled.clear()
        return cell

    def _fill(self, at: int, cell: CellType) -> None:
        if (value := self.of(self.reads.one(cell_contents, at, None))) is not MISSING:
            cell.cell_contents = value
        cause = f"it assigns to a variable of an enclosing function; {_CURE}"
        self.watchers.append(lambda: None if is_same(cell_contents(cell), value) else cause)

    def _scope(self, at: int) -> Scope:
        real = self.reads.values[at]
        self.reads.objects.append(at)
        if id(real) not in self._scopes:
            scope = self._scopes[id(real)] = Scope(real, self._builtin)
            scope.names = Names(lambda name: self.of(self.reads.one(dict.get, at, name)), scope)
            self._watch(scope.names, "the global")
        return self._scopes[id(real)]

    def _watch(self, names: Names, what: str) -> None:
        self.watchers.append(lambda: (name := names.changed()) and f"it assigns to {what} `{name}`; {_CURE}")

    def _builtin(self, name: str) -> Any:
        real = self._builtins.get(name) or vars(builtins)[name]
        return (
            real
            if name in self._builtins or is_setting(real)
            else self._copies.setdefault(id(real), Opaque(real))
        )

    def _id(self, thing: Any) -> int:
        if id(thing) not in self.origins:
            return id(thing)
        return self.reads.setting(self.reads.one(identity, self.origins[id(thing)][0], None))  # type: ignore[no-any-return]

    def _import(self, *arguments: Any) -> Any:
        return self.of(self.reads.root(__import__(*arguments)))

    def _cache(self, at: int) -> Callable[..., Any]:
        """The real cache is asked, now and by the guard."""

        def cached(*args: Any, **kwargs: Any) -> Any:
            call = known(args), known(tuple(kwargs.items()))
            if not is_plain(call):
                raise refusal("a cached function may be given only numbers and strings; call it outside")
            return self.of(self.reads.one(untraced, at, call))

        self.reads.setting(at)
        return cached

    def _class(self, real: type) -> type:
        """A user's class is copied. A library's gets a subclass, for the copies of its instances."""
        if real in self._classes:
            return self._classes[real]
        namespace: dict[str, Any] = {"__class__": property(lambda _: real), "__module__": real.__module__}
        metaclass, bases = type(real), (real,)
        if is_users(real):
            metaclass, *others = (self._class(x) if is_users(x) else x for x in (metaclass, *real.__bases__))
            namespace, bases = self._class_attributes(real), tuple(others)  # type: ignore[assignment]
        namespace |= dict.fromkeys(slots_of(real), Unset()) | {"__qualname__": real.__qualname__}
        if hasattr(real, "__del__"):  # the original still needs what that would close
            namespace["__del__"] = lambda _: None
        if real is SimpleNamespace:  # its own `==` would miss the attributes that have not been read
            namespace |= {
                "__eq__": lambda a, b: isinstance(b, real) and vars(a) == vars(b),
                "__ne__": object.__ne__,
            }
        if not _has_own_lookup(real):
            namespace["__getattribute__"] = self._lookup(real.__getattribute__)
        if type(real.__delattr__) is WrapperDescriptorType:
            namespace["__delattr__"] = self._lookup(real.__delattr__)
        copy: type = type.__new__(metaclass, real.__name__, bases, namespace)
        self._classes[real], self.real_classes[copy] = copy, real
        if isinstance(copy, abc.ABCMeta):
            abc._abc_init(copy)  # type: ignore[attr-defined]
        before = dict(vars(copy))
        names = Names(lambda name: before.get(name, MISSING), vars(copy))  # type: ignore[arg-type]
        names.seen |= before
        self._watch(names, f"{real.__name__}'s attribute")
        return copy

    def _class_attributes(self, real: type) -> dict[str, Any]:
        table = self.reads.one(getattr, self.reads.root(real), "__dict__")
        self.reads.equal += self.reads.many(MappingProxyType.keys, table)  # none may be added or removed
        names = Names(lambda name: self.of(self.reads.one(MappingProxyType.get, table, name)), {})
        namespace = {}
        for name, value in vars(real).items():
            is_special = name.startswith("__") and name != "__dataclass_fields__"
            if is_special and not callable(value) and not hasattr(value, "__get__"):
                namespace[name] = value
            else:
                namespace[name] = (LazyDataAttribute if hasattr(value, "__set__") else LazyAttribute)(
                    names, name
                )
        return {name: value for name, value in namespace.items() if name not in _NOT_COPIED}

    def _lookup(self, plain: Callable[..., Any]) -> Callable[[Any, str], Any]:
        """A method that first copies the attribute that it is about."""

        def lookup(copy: Any, name: str) -> Any:
            if (names := self._attributes.get(id(copy))) and name != "__class__":
                caller = sys._getframe(1)
                if name not in _WHOLE:
                    names.load(name)
                elif caller.f_code.co_name == "__getattr__" and "torch.nn" in caller.f_globals["__name__"]:
                    names.load_all(_TORCH_MEMBERS)  # so a module's other attributes are free to change
                else:
                    names.load_all()
            return plain(copy, name)

        return lookup

    def _dict(self, at: int) -> LazyDict:
        def fill() -> dict[Any, Any]:
            self._add_members(
                at, copy := dict[Any, Any](), self.reads.many(MEMBERS[dict], at), is_argument=False
            )
            return copy

        return LazyDict.of(Names(lambda key: self.of(self.reads.one(dict.get, at, key)), {}), fill)

    def _instance(self, at: int, is_argument: bool) -> Any:
        real, reads = self.reads.values[at], self.reads
        base: Any = native_base(type(real))
        kind = base if type(real) in MEMBERS else self._class(type(real))
        places = reads.many(MEMBERS[base], at) if base in MEMBERS else range(0)
        if base in (tuple, frozenset):
            copy = base.__new__(kind, [self.of(place, is_argument) for place in places])
        else:
            contents = base.__getnewargs__(reads.setting(at)) if base in ATOMS else ()
            copy = self._note(at, base.__new__(kind, *contents))
        if base is ModuleType:
            base.__init__(copy, real.__name__)
        if kind is not base:
            self._add_attributes(at, copy, is_argument and hasattr(type(real), "__dataclass_fields__"))
        if base in MEMBERS and base not in (tuple, frozenset):
            self._add_members(at, copy, places, is_argument)
        return copy

    def _add_members(self, at: int, copy: Any, places: range, is_argument: bool) -> None:
        base: Any = native_base(type(copy))
        keys = len(places) // 2 if issubclass(base, dict) else 0
        members = [
            self.of(place, is_argument and i >= keys and base is not set) for i, place in enumerate(places)
        ]
        if base is defaultdict:
            defaultdict.__init__(copy, self.of(self.reads.one(getattr, at, "default_factory")))
        if base is deque:
            deque.__init__(copy, members, self.of(self.reads.one(getattr, at, "maxlen")))
        elif not issubclass(base, dict):
            base.__init__(copy, members)
        for key, member in zip(members[:keys], members[keys:], strict=False):
            base.__setitem__(copy, key, member)
        before = [*MEMBERS[base](copy)]

        def change() -> str | None:
            now = [*MEMBERS[base](copy)]
            cause = (
                f"it assigns to a member of a {base.__name__} that outlives the call, or adds or removes one"
            )
            return None if len(now) == len(before) and all(map(is_same, now, before)) else f"{cause}; {_CURE}"

        self.watchers.append(change)

    def _add_attributes(self, at: int, copy: Any, is_argument: bool) -> None:
        reads, kind = self.reads, type(self.reads.values[at])
        slots, is_module = slots_of(kind), issubclass(kind, ModuleType)
        table = reads.one(getattr, at, "__dict__") if kind.__dictoffset__ and not is_module else None

        def find(name: str) -> Any:
            if is_module or name in slots:
                return self.of(reads.one(getattr, at, name), is_argument)
            if any(type(vars(base).get(name)) is functools.cached_property for base in kind.__mro__):
                untraced(getattr, ((reads.values[at], name), ()))
            return MISSING if table is None else self.of(reads.one(dict.get, table, name), is_argument)

        def every() -> list[str]:
            has_table = kind.__dictoffset__ or is_module
            places = reads.many(dict.keys, reads.one(getattr, at, "__dict__")) if has_table else ()
            return [*slots, *map(reads.setting, places)]

        names = self._attributes[id(copy)] = Names(find, object.__getattribute__(copy, "__dict__"), every)
        self._watch(names, "the attribute")
        if _has_own_lookup(kind) or (hasattr(kind, "__getattr__") and is_users(kind.__getattr__)):
            self._note(at, copy)
            names.load_all()


def _names(code: CodeType, name: str) -> bool:
    inner = (x for x in code.co_consts if type(x) is CodeType)
    return name in (*code.co_names, *code.co_consts) or any(_names(x, name) for x in inner)


def _has_own_lookup(kind: type) -> bool:
    return isinstance(kind.__getattribute__, FunctionType)

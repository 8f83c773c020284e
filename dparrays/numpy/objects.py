"""How Python's containers and objects are taken apart, and put together again."""

from __future__ import annotations

import functools
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from types import (
    BuiltinFunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

from .libraries import ATOMS, Opaque, holds_data

_HEAP_TYPE, _BASE_TYPE = 1 << 9, 1 << 10  # CPython's flags: made at run time; may be subclassed
_ENDS = operator.attrgetter("start", "stop", "step")


def _items(mapping: Any) -> Iterable[Any]:
    return *dict.keys(mapping), *dict.values(mapping)


# The members of each kind of container. No reader calls a subclass's method, or takes another type.
MEMBERS: dict[type, Callable[[Any], Iterable[Any]]] = {
    **{kind: kind.__iter__ for kind in (tuple, frozenset, list, set, deque)},
    **dict.fromkeys((dict, defaultdict), _items),
    OrderedDict: lambda mapping: (*OrderedDict.keys(mapping), *OrderedDict.values(mapping)),
}
BASES = (object, type, *ATOMS, SimpleNamespace, ModuleType, *MEMBERS)  # of which instances can be copied
# What is immutable, but holds other things: how to take it apart, and how to put it together.
COMPOUNDS: dict[type, tuple[Callable[[Any], Iterable[Any]], Callable[..., Any]]] = {
    MethodType: (operator.attrgetter("__func__", "__self__"), MethodType),
    BuiltinFunctionType: (operator.attrgetter("__self__", "__name__"), lambda *parts: _method(*parts)),
    MethodWrapperType: (operator.attrgetter("__self__", "__name__"), lambda *parts: _method(*parts)),
    slice: (_ENDS, slice),
    property: (operator.attrgetter("fget", "fset", "fdel"), property),
    staticmethod: (lambda method: [method.__func__], staticmethod),
    classmethod: (lambda method: [method.__func__], classmethod),
    MappingProxyType: (
        lambda proxy: [x for pair in MappingProxyType.items(proxy) for x in pair],
        lambda *parts: MappingProxyType(dict(zip(parts[::2], parts[1::2], strict=True))),
    ),
    functools.partial: (
        operator.attrgetter("func", "args", "keywords"),
        lambda function, args, keywords: functools.partial(function, *args, **keywords),
    ),
    functools.cached_property: (operator.attrgetter("func", "attrname"), lambda *parts: _cached(*parts)),
}


def leaves(thing: Any, atom: type | None = None) -> Iterator[Any]:
    """What is in a call's arguments or results, through their sequences, dicts and slices."""
    kind = type(thing)
    if kind is atom or not issubclass(kind, (tuple, list, dict, slice)):
        yield thing
        return
    for member in _ENDS(thing) if kind is slice else thing.values() if issubclass(kind, dict) else thing:
        if type(member) in ATOMS:
            yield member
        else:
            yield from leaves(member, atom)


def mapped(function: Callable[[Any], Any], thing: Any, atom: type | None = None) -> Any:
    """With each of its `leaves` replaced."""
    kind = type(thing)
    if kind is atom or not issubclass(kind, (tuple, list, dict, slice)):
        return function(thing)
    if issubclass(kind, dict):
        return {key: mapped(function, member, atom) for key, member in thing.items()}
    members = [mapped(function, member, atom) for member in (_ENDS(thing) if kind is slice else thing)]
    if kind is slice or hasattr(kind, "_make"):
        return slice(*members) if kind is slice else kind._make(members)
    return tuple(members) if issubclass(kind, tuple) else members


def take_apart(thing: Any) -> tuple[list[Any], dict[str, Any]] | None:
    """A container's or an object's members and attributes, if `put_together` can make another of them."""
    kind = thing.__class__  # of the original, if it is a copy
    base: Any = native_base(type(thing))
    if base not in BASES or base in (type, ModuleType, defaultdict, deque) or not holds_data(kind):
        return None
    slots = {name: getattr(thing, name) for name in slots_of(kind) if hasattr(thing, name)}
    members = MEMBERS[base](thing) if base in MEMBERS else base.__getnewargs__(thing) if base in ATOMS else ()
    return [*members], slots | getattr(thing, "__dict__", {})


def put_together(kind: Any, members: list[Any], attributes: dict[str, Any], base: Any = None) -> Any:
    """`base` is its `native_base`, if that is known."""
    base = base or native_base(kind)
    thing = base.__new__(kind, *([members] if base in (tuple, frozenset) else members * (base in ATOMS)))
    if base in (list, set):
        base.__init__(thing, members)
    elif issubclass(base, dict):
        half = len(members) // 2
        for key, member in zip(members[:half], members[half:], strict=True):
            base.__setitem__(thing, key, member)
    for name, attribute in attributes.items():
        base.__setattr__(thing, name, attribute)  # its own class may be frozen
    return thing


def can_be_copied(kind: type) -> bool:
    return native_base(kind) in BASES and bool(kind.__flags__ & _BASE_TYPE)


def native_base(kind: type) -> type:
    """The first of its bases that is written in C."""
    return next(base for base in kind.__mro__ if base in BASES or _is_native(base))


def _is_native(kind: type) -> bool:
    methods = (x for x in vars(kind).values() if type(x) in (MethodDescriptorType, WrapperDescriptorType))
    return not kind.__flags__ & _HEAP_TYPE or any(method.__objclass__ is kind for method in methods)


def slots_of(kind: type) -> list[str]:
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for base in bases for name, x in vars(base).items() if type(x) is MemberDescriptorType]


def _method(owner: Any, name: str) -> Any:
    return owner if type(owner) is Opaque else getattr(owner, name)


def _cached(function: Any, name: str) -> Any:
    copy = functools.cached_property(function)
    copy.attrname = name
    return copy

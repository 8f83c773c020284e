"""The mirror's globals, attributes and dicts, whose entries are copied one by one as they are read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

from .libraries import is_plain
from .reads import MISSING


def is_same(a: Any, b: Any) -> bool:
    """Assigning one where the other was changes nothing."""
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and repr(a) == repr(b))


class Names:
    def __init__(
        self, find: Callable[[str], Any], store: dict[str, Any], every: Callable[[], list[str]] = list
    ) -> None:
        """`find` copies a name's value, `store` is where Python looks, and `every` lists the names."""
        self.find, self.store, self.every = find, store, every
        self.seen: dict[str, Any] = {}

    def load(self, name: str) -> Any:
        if name not in self.seen:
            self.seen[name] = self.find(name)
            if self.seen[name] is not MISSING and name not in self.store:
                self.store[name] = self.seen[name]
        return self.seen[name]

    def load_all(self, names: Iterable[str] = ()) -> None:
        if not names:
            names, self.every = self.every(), list
        for name in names:
            self.load(name)
            if name in self.store:  # into the original's order
                self.store[name] = self.store.pop(name)

    def changed(self) -> str | None:
        """A name that has been assigned to or deleted. Python's own bookkeeping does not count."""
        for name in [name for name in (*self.store, *self.seen) if not name.startswith("__")]:
            before = self.seen[name] if name in self.seen else self.find(name)
            if not is_same(self.store.get(name, MISSING), before):
                return name
        return None


class Scope(dict[str, Any]):
    """A module's globals. It also serves as the built-ins, since a class's body asks only those for more."""

    names: Names

    def __init__(self, real: dict[str, Any], builtin: Callable[[str], Any]) -> None:
        super().__init__({name: real.get(name) for name in ("__name__", "__package__")})
        self.update(__builtins__=self, __import__=builtin("__import__"))
        self.builtin, self.real_names = builtin, {*real}

    def __missing__(self, name: str) -> Any:
        value = self.names.load(name)
        return self.builtin(name) if value is MISSING else value

    def keys(self) -> Any:
        """A Python activation is copied again, with the globals that it names."""
        return self.real_names


class LazyAttribute:
    """Of a class."""

    def __init__(self, names: Names, name: str) -> None:
        self.names, self.name = names, name

    def __get__(self, instance: Any, owner: type) -> Any:
        value = self.names.load(self.name)
        return type(value).__get__(value, instance, owner) if hasattr(type(value), "__get__") else value


class LazyDataAttribute(LazyAttribute):
    """A property or its like, which comes before an instance's own attribute."""

    def __set__(self, instance: Any, value: Any) -> None:
        self.names.load(self.name).__set__(instance, value)

    def __delete__(self, instance: Any) -> None:
        self.names.load(self.name).__delete__(instance)


class Unset:
    """Hides a slot, whose value a copy keeps among its other attributes."""

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            return self
        raise AttributeError(f"a slot of {owner.__name__} is not set")


class LazyDict:
    """A dict from outside. Until it is used as a whole, the trace depends only on the keys that it asks for.

    It is no subclass, since C code would then read an empty table without asking.
    """

    _names: Names
    _fill: Callable[[], dict[Any, Any]]
    _copy: dict[Any, Any] | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """For `type(x)(...)` in a library."""
        return dict(*args, **kwargs)

    @classmethod
    def of(cls, names: Names, fill: Callable[[], dict[Any, Any]]) -> LazyDict:
        lazy = object.__new__(cls)
        lazy._names, lazy._fill = names, fill
        return lazy

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return dict

    def get(self, key: Any, default: Any = None) -> Any:
        if self._copy is not None or not is_plain(key):
            return whole(self).get(key, default)
        return default if self._names.load(key) is MISSING else self._names.load(key)

    def __getitem__(self, key: Any) -> Any:
        if (value := self.get(key, MISSING)) is MISSING:
            raise KeyError(key)
        return value

    def __contains__(self, key: Any) -> bool:
        return self.get(key, MISSING) is not MISSING

    def __getattr__(self, name: str) -> Any:
        getattr({}, name)  # raises unless a dict has it
        return getattr(whole(self), name)


def whole(thing: Any) -> Any:
    """A real dict for a lazy one."""
    if type(thing) is not LazyDict:
        return thing
    if thing._copy is None:
        thing._copy = thing._fill()
    return thing._copy


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(whole(self), name)(
        *map(whole, others) if name in _PAIRED else others
    )


_PAIRED = ("__eq__", "__ne__", "__or__", "__ror__", "__ior__")
for _name in (
    *_PAIRED,
    "__len__",
    "__iter__",
    "__reversed__",
    "__setitem__",
    "__delitem__",
    "__repr__",
    "__reduce_ex__",
):
    setattr(LazyDict, _name, _forwarded(_name))
MutableMapping.register(LazyDict)  # for `match`

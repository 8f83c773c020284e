"""What a trace has read of its arguments and of the world outside, and the guard that reads it again.

All that is read goes into one flat list of values, which starts as `[function, args, kwargs]`. Each step
takes an earlier value and appends one of its attributes, or all of its members. A later call takes the same
steps, and may run the same program if it finds the same types, settings and layouts. A guard names only
positions in that list, so it keeps no object alive, and a new object that is like the old one passes.
"""

from __future__ import annotations

import hashlib
import itertools
import sys
from collections.abc import Callable, Iterable
from operator import attrgetter, itemgetter
from types import CellType
from typing import Any, NamedTuple

from ..arrays import DESCRIBERS, LazyTensorError
from ..backends.place import Spec
from ..planning.selector import thread_state

MISSING: Any = object()  # in place of an attribute or a variable that is not there
# How to read, from which position, and either a name or the list's length after all the members.
Step = tuple[Callable[..., Any], int, Any, int]
_SPEC, _NAME = itemgetter(2), attrgetter("_name")


def described(array: Any) -> tuple[Any, int, Spec]:
    """The array or a clone that holds its values, with its address and spec."""
    describe: Any = DESCRIBERS[type(array)]
    try:
        return array, *describe(array)
    except LazyTensorError:
        address, spec = describe(clone := array.clone())
        return clone, address, spec._replace(writable=False)  # a write would miss the tensor itself


class Checks(NamedTuple):
    """The positions of the values that a program depends on. It depends on the type of every one."""

    equal: tuple[int, ...]  # settings, functions and classes
    spelled: tuple[int, ...]  # settings that `==` does not tell apart, such as 0.0 and -0.0
    objects: tuple[int, ...]  # of which it matters which are the same one
    arrays: tuple[int, ...]  # by their specs
    contents: tuple[int, ...]  # arrays whose data Python has seen
    frozen: tuple[int, ...]


def _picker(positions: tuple[int, ...]) -> Callable[[list[Any]], Any]:
    """An `itemgetter` that gives a sequence for any number of positions."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class Guard:
    def __init__(self, steps: tuple[Step, ...], checks: Checks) -> None:
        self.steps, self.checks, self._pickers = steps, checks, [*map(_picker, checks)]

    def follow(self, values: list[Any]) -> bool:
        """Takes the steps. False if a container has another length; it may raise if a type is another."""
        for read, source, name, length in self.steps:
            if not length:
                values.append(read(values[source], name, MISSING))
                continue
            values += read(values[source])
            if len(values) != length:
                return False
        return True

    def signature(self, values: list[Any]) -> tuple[object, list[tuple[Any, int, Spec]]]:
        """Equal for the calls that one program serves. With it come the arrays that the program is given."""
        equal, spelled, objects, given, contents, frozen = self._pickers
        arrays, ids = [*map(described, given(values))], [*map(id, objects(values))]
        firsts: dict[int, Any] = {}
        signature = (
            *map(type, values),
            *equal(values),
            *map(repr, spelled(values)),
            len({*ids}) < len(ids) and (*map(firsts.setdefault, ids, itertools.count()),),
            *map(_SPEC, arrays),
            *map(_NAME, frozen(values)),
            *map(_digest, contents(values)),
        )
        return signature, arrays


def _digest(array: Any) -> bytes:
    return hashlib.sha256(array.tobytes()).digest()


class Reads:
    """A guard in the making. Its methods return positions."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.values = list(roots)
        self.steps: list[Step] = []
        self.equal, self.spelled, self.objects, self.arrays, self.contents, self.frozen = (
            list[int]() for _ in range(6)
        )

    def one(self, read: Callable[[Any, Any, Any], Any], source: int, name: Any) -> int:
        """`read` is called as `getattr` is, with a default."""
        self.values.append(read(self.values[source], name, MISSING))
        self.steps.append((read, source, name, 0))
        return len(self.values) - 1

    def many(self, read: Callable[[Any], Iterable[Any]], source: int) -> range:
        start = len(self.values)
        self.values += read(self.values[source])
        self.steps.append((read, source, None, len(self.values)))
        return range(start, len(self.values))

    def root(self, thing: Any) -> int:
        """Of a class or a module, which the guard then holds."""
        return self.one(_itself, 0, thing)

    def setting(self, at: int) -> Any:
        """The value, on which the program now depends."""
        value = self.values[at]
        is_vague = isinstance(value, (complex, slice)) or value != value
        is_vague = is_vague or ("float" in type(value).__name__ and value == 0)
        (self.spelled if is_vague else self.equal).append(at)
        return value

    def guard(self) -> Guard:
        groups = self.equal, self.spelled, self.objects, self.arrays, self.contents, self.frozen
        return Guard(tuple(self.steps), Checks(*(tuple(dict.fromkeys(group)) for group in groups)))


# Further ways to read, which are called as `getattr` is.


def cell_contents(cell: CellType, _name: None = None, empty: Any = MISSING) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return empty


def untraced(function: Callable[..., Any], call: tuple[Any, Any], _default: Any = None) -> Any:
    """For filling a cache, whose contents outlive the trace."""
    tracer, thread_state.tracer = thread_state.tracer, None
    try:
        return function(*call[0], **dict(call[1]))
    finally:
        thread_state.tracer = tracer


def detached(tensor: Any, _name: None, _default: Any) -> Any:
    return tensor.detach()


def decimal_context(_function: Any, _name: None, _default: Any) -> str:
    context = sys.modules["decimal"].getcontext().copy()
    context.clear_flags()
    return repr(context)


def identity(thing: Any, _name: None, _default: Any) -> int:
    return id(thing)


def _itself(_source: Any, thing: Any, _default: Any) -> Any:
    return thing

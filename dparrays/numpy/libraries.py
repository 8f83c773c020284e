"""Which of the libraries' functions and objects a traced function may use.

A library's code runs as it is, and only while tracing. So it is allowed only if it is known to depend on
nothing but its arguments, and to change nothing else. All other Python code is the user's, and is mirrored.
"""

from __future__ import annotations

import collections
import enum
import functools
import numbers
import operator
import re
import types
from typing import Any, NoReturn

import numpy as np

from .mistakes import LIBRARIES, refusal
from .offers import Offer, is_generator, unwrapped

_PURE = re.compile(
    r"""_?(abc|bisect|builtins|cmath|collections|contextlib|copy|dataclasses|decimal|enum|fractions|functools
    |heapq|itertools|json|math|numbers|operator|re|statistics|string|textwrap|types|typing
    |argparse\.Namespace|dparrays|ml_dtypes|numpy|scipy\.(fft|linalg|ndimage|signal|special)
    |torch\.(Size|autograd\.grad_mode|nn\.modules|utils\._contextlib))\b""",
    re.VERBOSE,
)
_IMPURE = re.compile(
    r"""builtins\.(breakpoint|eval|exec|globals|input|open|print)$|_?decimal\.[gs]etcontext
    |numpy\.(random|matlib\.rand|testing|load|save|fromfile|fromregex|genfromtxt|memmap|seterr|set_print|setbuf)
    |dparrays\.(lang(?!\.launching\.call_kernel$|uage\.ranges|uage\.\w+\.LocalAccessor$)
    |ops\.streams|planning\.threads\.set_)""",
    re.VERBOSE,
)
# With a seed, these give the same numbers on every call.
_SEEDED = re.compile(r"random\.Random$|numpy\.random\.(.*\.)?(default_rng|[A-Z]\w+)$")
# Their instances are plain data, and are mirrored as the user's are.
_DATA = re.compile(
    r"(argparse|builtins|collections|dataclasses|dparrays|enum|functools|torch\.nn|types)\b|numpy\.(vector|poly|.*Result$)"
)
ATOMS = (int, float, str)  # a user's subclass of one may have attributes and methods
_IMMUTABLE = (
    *(type(None), type(...), type(NotImplemented), numbers.Number, str, bytes, range, enum.Enum),
    *(
        np.bool_,
        np.dtype,
        np.finfo,
        np.iinfo,
        re.Pattern,
        types.CodeType,
        types.GenericAlias,
        types.UnionType,
    ),
    *(operator.attrgetter, operator.itemgetter, operator.methodcaller),
    type(vars(collections.namedtuple("Pair", "first"))["first"]),
)
_IMMUTABLE_BY_NAME = re.compile(
    r"(builtins\.object|sys\.\w+_info|torch\.(Size|device|dtype)|ml_dtypes\.\w+)$"
    r"|dataclasses\.(?!Field$)|typing\.|numpy\.(errstate|lib\._index_tricks)"
    r"|dparrays\.language\.(ranges|\w+\.LocalAccessor$)"
)
_LIBRARY_FUNCTIONS = (
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(type(np.concatenate), functools._lru_cache_wrapper),
)


def name_of(thing: Any) -> str:
    """Of a function or a class, with its module. A decorator's wrapper goes by where it was written."""
    if isinstance(thing, types.FunctionType) and hasattr(thing, "__wrapped__"):
        home = str(thing.__globals__.get("__name__"))  # but SciPy keeps its own decorators apart
        return f"{thing.__module__ if home.startswith('scipy._lib') else home}.{thing.__name__}"
    owner = getattr(thing, "__objclass__", thing)
    return f"{getattr(owner, '__module__', None)}.{getattr(thing, '__name__', '')}"


def is_users(thing: Any) -> bool:
    """Of a function or a class."""
    return name_of(thing).partition(".")[0] not in LIBRARIES


def is_pure(thing: Any) -> bool:
    name = name_of(thing)
    return bool(_PURE.match(name)) and not _IMPURE.match(name)


def holds_data(kind: type) -> bool:
    return is_users(kind) or (is_pure(kind) and bool(_DATA.match(name_of(kind))))


def has_attributes(kind: Any, *_unused: Any) -> bool:
    """Whether an enum or its members have any but the module's own."""
    members = kind._member_map_
    names = vars(kind).keys() - members.keys()
    return not all(name[0] == name[-1] == "_" for name in names.union(*map(vars, members.values())))


def _is_immutable(kind: Any) -> bool:
    """An enum with methods, attributes or arrays is mirrored like any class: those may see changes."""
    if issubclass(kind, enum.Enum) and is_users(kind):
        parts = (x for base in kind.__mro__ if is_users(base) for x in vars(base).values())
        functions = (getattr(x, "fget", None) or getattr(x, "__func__", x) for x in parts)
        has_code = any(type(x) is types.FunctionType and is_users(x) for x in functions)
        return not has_code and not has_attributes(kind) and is_plain(tuple(member.value for member in kind))
    if is_users(kind) and (issubclass(kind, ATOMS) or kind.__dictoffset__):
        return False
    return issubclass(kind, _IMMUTABLE) or bool(_IMMUTABLE_BY_NAME.match(name_of(kind)))


def is_plain(thing: Any) -> bool:
    """A setting, or a tuple of them."""
    return all(map(is_plain, thing)) if type(thing) is tuple else is_setting(thing)


def is_setting(thing: Any) -> bool:
    """Whether it cannot change and has no effects, so that the function may have it as it is."""
    kind = type(thing)
    if _is_immutable(kind):
        return True
    if kind is slice:
        return is_plain((thing.start, thing.stop, thing.step))
    if issubclass(kind, type):
        return (
            _is_immutable(thing)
            or (issubclass(thing, BaseException) and not is_users(thing))
            or is_pure(thing)
        )
    if kind is np.ufunc:
        return not all("O" in loop for loop in thing.types)  # as from `frompyfunc`
    if kind is types.FunctionType:
        return is_pure(thing) and not (hasattr(thing, "__wrapped__") and is_users(thing.__wrapped__))
    return kind in _LIBRARY_FUNCTIONS and is_pure(thing)


class Opaque:
    """Stands for what has hidden state or effects: a generator, a file, `print`. Any use of it is refused."""

    def __init__(self, real: Any) -> None:
        object.__setattr__(self, "real", real)

    def __getattribute__(self, name: str) -> Any:
        return type(_real(self)) if name == "__class__" else _refuse(self)

    def __instancecheck__(self, thing: object) -> bool:
        return isinstance(thing, _real(self))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        seed = next(iter((*args, *kwargs.values())), None)
        is_seeded = _SEEDED.match(name_of(_real(self))) and seed is not None and type(seed) is not Opaque
        made = _real(self)(*map(unwrapped, args), **kwargs) if is_seeded else _refuse(self)
        return Offer(made) if is_generator(made) else made

    def __repr__(self) -> str:
        return f"Opaque({_real(self)!r})"

    __hash__ = object.__hash__


def _real(opaque: Opaque) -> Any:
    return object.__getattribute__(opaque, "real")


def _refuse(opaque: Opaque, *_arguments: Any) -> NoReturn:
    real = _real(opaque)
    what = name_of(real) if hasattr(real, "__name__") else f"a {name_of(type(real))}"
    raise refusal(
        f"it uses {re.sub('^(builtins|None).', '', what)}, which may have state or effects that a program "
        "cannot repeat; do that outside the function, and pass the result as an argument"
    )


_USES = """setattr delattr getitem setitem delitem contains iter next len bool eq enter exit str format
add radd sub rsub mul rmul truediv rtruediv matmul rmatmul lt le gt ge float int index"""
for _name in _USES.split():
    setattr(Opaque, f"__{_name}__", _refuse)

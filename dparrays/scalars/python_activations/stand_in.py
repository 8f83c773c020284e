"""The number that a traced function is given: it acts as Python's or NumPy's would, or it refuses."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from .rules import RULES, UFUNC_ALIASES, failures, whole_power
from .trace import Term, Trace, habits_of

Types = frozenset[type]

TRUTHS: Types = frozenset({bool, np.bool_})
INTEGERS: Types = TRUTHS | {int, np.int32, np.int64}
_SUPPORTED: Types = INTEGERS | {float, np.float32, np.float64}  # narrower types would wrap or round
_PYTHONS: Types = frozenset({bool, int, float})
_LARGEST_UNROLLED_POWER = 16
TRACED_BUILTINS = "__traced__"  # a name among the built-ins that know stand-ins


class StandIn:
    """A number that is only known on the device.

    It has one of `types` there: `max(0, v)` is an int or a float. `is_integer` then says which.
    """

    _is_array = False  # `np.where` gives an array without axes

    def __init__(self, term: Term, types: Types = frozenset({float}), is_integer: Term | None = None) -> None:
        self._term, self._types, self._is_integer = term, types, is_integer

    def _refuse(self, reason: str) -> NoReturn:
        self._term.trace.refuse(reason)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` asks."""
        if len(self._types) > 1 or self._is_array:
            self._refuse(
                "it tests the type of a value that is an array, or whose type depends on its argument"
            )
        return next(iter(self._types))

    def __bool__(self) -> bool:
        return bool(self._term)

    def __getattr__(self, name: str) -> Any:
        if name == "__array_struct__":  # NumPy is about to put it in an array of objects
            self._term.trace.in_array = True
            if self._types <= TRUTHS:
                self._refuse("it puts a truth value in an array")
        elif not name.startswith("__") and any(hasattr(kind, name) for kind in self._types):
            self._refuse(f"a number's attribute {name!r} has no counterpart on the device")
        raise AttributeError(f"a number has no attribute {name!r}")

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None:
            self._refuse("it rounds to a number of digits, which the device cannot do exactly")
        return apply("round", round, self)

    def __divmod__(self, other: Any) -> Any:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return operator.floordiv(other, self), operator.mod(other, self)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        name = UFUNC_ALIASES.get(ufunc.__name__, ufunc.__name__)
        if name not in RULES or id(getattr(np, ufunc.__name__, None)) != id(ufunc):
            self._refuse(f"the ufunc {ufunc.__name__} has no counterpart on the device")
        if method != "__call__" or keywords:
            self._refuse(f"numpy.{ufunc.__name__} may only be called, and with nothing but its operands")
        return apply(name, ufunc, *operands)

    def __array_function__(self, function: Any, _types: Any, operands: Any, keywords: Any) -> Any:
        if function not in _ARRAY_FUNCTIONS:
            self._refuse(f"numpy.{function.__name__} has no counterpart on the device")
        try:
            return _ARRAY_FUNCTIONS[function](*operands, **keywords)
        except TypeError:
            self._refuse(f"numpy.{function.__name__} has no counterpart on the device with these arguments")


def _type_of(value: Any, trace: Trace) -> type:
    if isinstance(value, (np.generic, np.ndarray)) and value.shape == () and value.dtype.kind in "biuf":
        return value.dtype.type
    if isinstance(value, int):
        return bool if isinstance(value, bool) else int
    if isinstance(value, numbers.Real):
        return float
    if getattr(value, "shape", None) == () and "float" in str(value.dtype):  # another library's scalar
        return np.float64
    trace.refuse(f"{value!r} is not a real number")


def _stand_in(value: Any, trace: Trace) -> StandIn:
    if type(value) is StandIn:
        if value._term.trace is not trace:
            trace.refuse("it uses a value that it kept from an earlier call")
        return value
    kind = _type_of(value, trace)
    if kind is int and value.bit_length() > 1023:
        trace.refuse("it uses an integer that is too large for a float")
    return StandIn(trace.constant(float(value)), frozenset({kind}))


def term_of(value: Any, trace: Trace) -> Term:
    return _stand_in(value, trace)._term


def trace_of(operands: Any) -> Trace | None:
    return next((operand._term.trace for operand in operands if type(operand) is StandIn), None)


@functools.cache
def _result_types(plain: Callable[..., Any], *operands: Types) -> Types:
    """Python and NumPy are asked, with ones. They raise a `TypeError` for what they do not define."""
    if getattr(plain, "__name__", "") == "atanh":  # the one function that one is outside of
        return frozenset({float})
    with np.errstate(all="ignore"):
        results = [plain(*(kind(1) for kind in kinds)) for kinds in itertools.product(*operands)]
    return frozenset(r.dtype.type if isinstance(r, np.ndarray) else type(r) for r in results)


def _is_integer(value: StandIn) -> Term | float:
    return float(value._types <= INTEGERS) if value._is_integer is None else value._is_integer


def _of_truths(name: str, operands: tuple[Any, ...], values: list[StandIn], types: Types) -> str:
    """The rule for an operation that may be one of logic."""
    if name in ("and", "or", "xor", "invert"):
        bits = all(
            value._types <= TRUTHS or (type(operand) is int and operand in (0, 1))
            for operand, value in zip(operands, values, strict=True)
        )
        if not bits or (name == "invert" and types != {np.bool_}):
            values[0]._refuse(f"the bitwise {name} of integers has no counterpart on the device")
    if name == "add" and np.bool_ in types:
        if len(types) > 1:
            values[0]._refuse("it adds truth values that are only sometimes NumPy's")
        return "or"
    return name


def _result(name: str, operands: tuple[Any, ...], values: list[StandIn], types: Types) -> Term:
    terms, last = [value._term for value in values], operands[-1]
    whole = type(last) is not StandIn and values[-1]._types <= INTEGERS
    if name == "pow" and whole and abs(last) <= _LARGEST_UNROLLED_POWER:
        return whole_power(terms[0], int(last))
    result = RULES[name](*terms)
    if name in ("floordiv", "mod", "fmod", "reciprocal") and types & (INTEGERS - _PYTHONS):
        if name == "reciprocal" or not types <= INTEGERS:
            values[0]._refuse("it divides what may be NumPy's integers")
        return (terms[1] == 0).select(0.0, result)
    return result


def apply(name: str, plain: Callable[..., Any], *operands: Any) -> Any:
    """`plain(*operands)`, as steps of the formula if any operand is a stand-in."""
    trace = trace_of(operands)
    if trace is None:
        return plain(*operands)
    values = [_stand_in(operand, trace) for operand in operands]
    try:
        types = _result_types(plain, *(value._types for value in values))
    except TypeError as error:
        trace.refuse(str(error))
    if not types <= _SUPPORTED:
        trace.refuse(f"NumPy would compute {name} in {min(kind.__name__ for kind in types - _SUPPORTED)}")
    if name == "hypot" and len(operands) != 2:
        trace.refuse("hypot takes two numbers on the device")
    result = _result(_of_truths(name, operands, values, types), operands, values, types)
    if _survey(trace):
        _raise_as_python(name, plain, result, values, types)
    if types <= TRUTHS:
        if trace.tests_identity and len(types) == 1:  # `is True` needs the real thing
            return next(iter(types))(bool(result))
        return StandIn(result, types)
    if types <= INTEGERS:  # which have no negative zero
        if name == "pow" and (type(operands[1]) is StandIn or operands[1] < 0):
            return StandIn(result + 0.0, types | {float}, values[1]._term >= 0)
        return StandIn(result + 0.0, types)
    if types & INTEGERS:
        is_integer = trace.literal(1.0)
        for value in values:
            is_integer = is_integer * _is_integer(value)
        return StandIn(is_integer.select(result + 0.0, result), types, is_integer)
    return StandIn(result, types)


def _survey(trace: Trace) -> bool:
    """Look at the running functions, which may be ones that were never copied. Can any catch an error?"""
    guarded = False
    for frame in trace.callers():
        habits = habits_of(frame.f_code)
        if "type" in habits.names and TRACED_BUILTINS not in frame.f_builtins:
            trace.refuse(f"{frame.f_code.co_name} uses type(), and is not called by a plain name")
        trace.tests_identity |= habits.tests_identity
        guarded |= habits.handles_errors
    return guarded


def _raise_as_python(name: str, plain: Any, result: Term, values: list[StandIn], types: Types) -> None:
    trace = result.trace
    if not types <= _PYTHONS and "raise" in np.geterr().values():
        trace.refuse("it has NumPy raise floating-point errors")
    for condition, error in failures(name, plain, result, *(value._term for value in values)):
        if types <= _PYTHONS:
            trace.fail_if(condition, error)
        elif types & _PYTHONS:
            trace.refuse("it may catch errors of a value that is only sometimes NumPy's")


def choose(condition: Any, yes: Any, no: Any) -> Any:
    """`yes if condition else no`, without another way through the function."""
    if type(condition) is not StandIn or condition._term.trace.tests_identity:
        return yes if condition else no
    term = condition._term
    a, b = _stand_in(yes, term.trace), _stand_in(no, term.trace)
    types = a._types | b._types
    mixed = types & INTEGERS and not types <= INTEGERS
    is_integer = term.select(_is_integer(a), _is_integer(b)) if mixed else None
    chosen = StandIn(term.select(a._term, b._term), types, is_integer)
    chosen._is_array = a._is_array or b._is_array
    return chosen


def _where(condition: Any, yes: Any, no: Any) -> Any:
    chosen = apply("where", np.where, condition, yes, no)
    if type(chosen) is not StandIn:
        return np.array(chosen)
    chosen._is_array = True
    return chosen


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    if low is None or high is None:
        return (
            np.maximum(a, low) if low is not None else np.positive(a) if high is None else np.minimum(a, high)
        )
    return np.minimum(high, np.maximum(low, a))


def _round(a: Any, decimals: int = 0) -> Any:
    if decimals != 0 or not (a._types <= INTEGERS - TRUTHS or not a._types & INTEGERS):
        raise TypeError
    return apply("rint", np.round, a)


_ARRAY_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: _where,
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
}


def _method(name: str, plain: Callable[..., Any], *, swapped: bool = False) -> Callable[..., Any]:
    return lambda self, *other: apply(name, plain, *((*other, self) if swapped else (self, *other)))


def _refusal(reason: str) -> Callable[..., NoReturn]:
    return lambda self, *_: self._refuse(reason)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(StandIn, f"__{_name}__", _method(_name, getattr(operator, f"__{_name}__")))
    setattr(StandIn, f"__r{_name}__", _method(_name, getattr(operator, f"__{_name}__"), swapped=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(StandIn, f"__{_name}__", _method(_name, getattr(operator, _name)))
for _name in ("floor", "ceil", "trunc"):
    setattr(StandIn, f"__{_name}__", _method(_name, getattr(math, _name)))
for _name in ("float", "int", "index", "complex", "hash", "repr", "str", "format", "reduce_ex"):
    setattr(
        StandIn, f"__{_name}__", _refusal("it passes its argument to something that needs a concrete number")
    )
for _name in ("lshift", "rlshift", "rshift", "rrshift"):
    setattr(StandIn, f"__{_name}__", _refusal("shifts have no counterpart on the device"))
StandIn.__copy__ = StandIn.__deepcopy__ = lambda self, *_: self  # type: ignore[attr-defined]

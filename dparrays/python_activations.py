"""A caller's Python function as an activation: run on a stand-in, it leaves a formula behind.

The function is run again for each way through its branches, and the ways are joined by selections,
so the formula serves vectors. It is traced on every call and known only by its formula, so nothing
that the function depends on can go stale.
"""

from __future__ import annotations

import builtins
import functools
import math
import numbers
import operator
from collections.abc import Callable
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

from .lang import Vec, builtin, splat, where

# ("input",), ("constant", its text), or an operation with the positions of its operands.
Step = tuple[Any, ...]
Formula = tuple[Step, ...]

MOST_PATHS, MOST_STEPS = 256, 2000

_ARITHMETIC = ("add", "sub", "mul", "truediv")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_IN_MATH = (
    "acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs floor "
    "fmod hypot lgamma log10 log1p log2 sin sinh sqrt tan tanh trunc"
)


class _Trace:
    def __init__(self) -> None:
        self.steps: dict[Step, int] = {}
        self.decisions: dict[int, bool] = {}  # on the path being run, by the condition's position
        self.paths = 0

    def step(self, *step: Any) -> _Value:
        if len(self.steps) > MOST_STEPS or len(self.decisions) > MOST_PATHS:
            raise RuntimeError("it is too long, or has a loop whose length depends on its argument")
        return _Value(self, self.steps.setdefault(step, len(self.steps)))

    def position(self, value: object) -> int:
        if isinstance(value, _Value):
            return value.position
        if not isinstance(value, numbers.Real) and getattr(value, "shape", None) != ():
            raise TypeError(f"{value!r} is not a real number")
        return self.step("constant", repr(float(value))).position  # type: ignore[arg-type]

    def explore(self, function: Callable[[Any], Any], decided: dict[int, bool]) -> int:
        """The result under these decisions. The function runs taking every further branch as true."""
        self.paths, self.decisions = self.paths + 1, dict(decided)
        if self.paths > MOST_PATHS:
            raise RuntimeError(f"it has more than {MOST_PATHS} ways through its branches")
        result, taken = self.position(function(self.step("input"))), list(self.decisions.items())
        for depth in reversed(range(len(decided), len(taken))):
            condition = taken[depth][0]
            other = self.explore(function, dict(taken[:depth]) | {condition: False})
            result = self.step("select", condition, result, other).position
        return result


def _operation(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    """A step of the formula if any operand is traced, and otherwise just `plain`."""

    def apply(*operands: Any) -> Any:
        trace = next((operand.trace for operand in operands if isinstance(operand, _Value)), None)
        return trace.step(name, *map(trace.position, operands)) if trace else plain(*operands)

    return apply


_select = _operation("select", lambda condition, yes, no: yes if condition else no)
_general_power, _log = _operation("pow", operator.pow), _operation("log", math.log)


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, _Value) and not isinstance(exponent, _Value) and exponent in range(-16, 17):
        factors: list[Any] = [base] * abs(int(exponent))
        product = math.prod(factors)
        return product if exponent >= 0 else 1 / product
    return _general_power(base, exponent)


def _extreme(better: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def choose(*values: Any) -> Any:
        candidates = values[0] if len(values) == 1 else values
        return functools.reduce(lambda best, new: _select(better(new, best), new, best), candidates)

    return choose


_MATH: dict[str, Any] = vars(math) | {
    name: _operation(name, getattr(math, name, abs)) for name in _IN_MATH.split()
}
_MATH |= {
    "pow": _power,
    "gamma": _operation("tgamma", math.gamma),
    "log": lambda v, base=None: _log(v) if base is None else _log(v) / _log(base),
    "isnan": lambda v: v != v,
    "isinf": lambda v: abs(v) == math.inf,
    "isfinite": lambda v: abs(v) < math.inf,
}
_MATH_MODULE = SimpleNamespace(**_MATH)
_BUILTINS: dict[str, Any] = vars(builtins) | {
    "max": _extreme(operator.gt),
    "min": _extreme(operator.lt),
    "float": lambda v: v if isinstance(v, _Value) else float(v),
    "int": _operation("trunc", int),
    "__import__": lambda name, *rest, **more: (
        _MATH_MODULE if name == "math" else __import__(name, *rest, **more)
    ),
}
_NUMPY: dict[str, Any] = _MATH | {
    "where": _select,
    "clip": lambda v, low, high: _BUILTINS["min"](_BUILTINS["max"](v, low), high),
    "maximum": _BUILTINS["max"],
    "minimum": _BUILTINS["min"],
    "absolute": abs,
    "negative": operator.neg,
    "power": _power,
    "square": lambda v: v * v,
    "sign": lambda v: (v > 0) - (v < 0),
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "add": operator.add,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def _numpy_function(name: str) -> Any:
    if name.replace("arc", "a") not in _NUMPY:
        raise TypeError(f"numpy.{name} has no counterpart on the device")
    return _NUMPY[name.replace("arc", "a")]


def _method(function: Callable[..., Any], *, swapped: bool = False) -> Callable[..., Any]:
    return lambda self, *other: function(*other, self) if swapped else function(self, *other)


def _floor_quotient(a: Any, b: Any) -> Any:
    return _MATH["floor"](a / b)


class _Value:
    """A number that is only known on the device. Truth values are zero and one."""

    def __init__(self, trace: _Trace, position: int) -> None:
        self.trace, self.position = trace, position

    def __bool__(self) -> bool:
        return self.trace.decisions.setdefault(self.position, True)

    def __float__(self) -> float:
        raise TypeError("it passes its argument to something that needs a concrete number")

    def __array_function__(self, function: Any, _types: Any, operands: Any, keywords: Any) -> Any:
        return _numpy_function(function.__name__)(*operands, **keywords)

    def __array_ufunc__(self, ufunc: Any, _method: str, *operands: Any) -> Any:
        function = _numpy_function(ufunc.__name__)
        return function(*(v if isinstance(v, _Value) else float(v) for v in operands))


_BINARY = {name: _operation(name, getattr(operator, name)) for name in _ARITHMETIC + _COMPARISONS}
_BINARY |= {"pow": _power, "floordiv": _floor_quotient, "mod": lambda a, b: a - b * _floor_quotient(a, b)}
_BINARY |= {"and": _BINARY["mul"], "or": _BUILTINS["max"]}
_UNARY = {
    "neg": lambda v: v * -1,
    "pos": lambda v: v,
    "abs": _MATH["fabs"],
    "round": _operation("rint", round),
}
for _name, _function in (_BINARY | _UNARY).items():
    setattr(_Value, f"__{_name}__", _method(_function))
    if _name in _BINARY and _name not in _COMPARISONS:
        setattr(_Value, f"__r{_name}__", _method(_function, swapped=True))


def _traceable(value: Any, done: dict[int, Any]) -> Any:
    """`value`, but with the `math` and built-ins above, also in the functions that it calls."""
    if value is math:
        return _MATH_MODULE
    if id(value) in done:
        return done[id(value)]
    if getattr(value, "__module__", None) == "math":
        return _MATH.get(value.__name__, value)
    if isinstance(value, functools.partial):
        return functools.partial(_traceable(value.func, done), *value.args, **value.keywords)
    if not isinstance(value, FunctionType):
        method = value if hasattr(value, "__func__") else type(value).__call__
        function = getattr(method, "__func__", method)
        if isinstance(value, type) or not isinstance(function, FunctionType):
            return value
        return functools.partial(_traceable(function, done), getattr(value, "__self__", value))
    scope, cells = {"__builtins__": _BUILTINS}, tuple(CellType() for _ in value.__closure__ or ())
    copy = done[id(value)] = FunctionType(value.__code__, scope, value.__name__, None, cells)
    copy.__defaults__ = tuple(_traceable(default, done) for default in value.__defaults__ or ())
    copy.__kwdefaults__ = value.__kwdefaults__
    for cell, original in zip(cells, value.__closure__ or (), strict=True):
        cell.cell_contents = _traceable(original.cell_contents, done)
    for name in _global_names(value.__code__) & value.__globals__.keys():
        scope[name] = _traceable(value.__globals__[name], done)
    return copy


@functools.lru_cache(maxsize=256)
def _global_names(code: Any) -> set[str]:
    inner = (_global_names(constant) for constant in code.co_consts if hasattr(constant, "co_names"))
    return set(code.co_names).union(*inner)


def trace_formula(function: Callable[[float], float]) -> Formula:
    """Its last step is the function's result."""
    trace = _Trace()
    try:
        result = trace.explore(_traceable(function, {}), {})
    except Exception as error:
        name = getattr(function, "__qualname__", type(function).__name__)
        raise TypeError(
            f"activation {name} cannot be compiled: {str(error)[:200] or type(error).__name__}. "
            "It must map one float to one float, with arithmetic, branches and the functions of `math`"
        ) from None
    return (*trace.steps, ("result", result))


def evaluate(formula: Formula, v: Vec) -> Vec:
    """For unrolled functions."""
    values: list[Vec] = []
    for name, *operands in formula:
        if name in ("input", "constant"):
            values.append(splat(float(operands[0])) if operands else v)
            continue
        first, *rest = (values[position] for position in operands)
        if name == "select":
            values.append(where(first != 0.0, *rest))
        elif name in _COMPARISONS:
            values.append(where(getattr(operator, name)(first, *rest), 1.0, 0.0))
        elif name in _ARITHMETIC:
            values.append(getattr(operator, name)(first, *rest))
        else:
            values.append(first if name == "result" else builtin(name)(first, *rest))
    return values[-1]

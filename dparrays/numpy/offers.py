"""What a traced function gets in place of NumPy's functions, so that the tracer sees every call of one.

NumPy tells a stand-in only of calls that have it as an operand: not of `np.zeros(3)` or `np.sum([a, b])`.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from ..planning.selector import thread_state

_GRIDS = (type(np.mgrid), type(np.ogrid), type(np.r_), type(np.c_))


class Offer:
    """It passes for a function, a ufunc or a generator with their methods, or `mgrid` and its like."""

    def __init__(self, real: Any) -> None:
        self.real = real

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tracer = thread_state.tracer
        return tracer.call(self.real, args, kwargs) if tracer else self.real(*args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        return Offer(self.real.__getitem__)(index)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.real, name)
        return Offer(found) if getattr(found, "__self__", None) is self.real else found

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.real)

    def __eq__(self, other: object) -> bool:
        return bool(self.real == unwrapped(other))

    def __deepcopy__(self, _memo: Any) -> Offer:
        return Offer(copy.deepcopy(self.real)) if is_generator(self.real) else self

    def __hash__(self) -> int:
        return hash(self.real)

    def __repr__(self) -> str:
        return repr(self.real)


class _PassesForArray(type):
    def __call__(cls, shape: Any, dtype: Any = float, order: Any = "C") -> Any:
        return Offer(np.empty)(shape, dtype, order)

    def __instancecheck__(cls, thing: object) -> bool:
        return isinstance(thing, np.ndarray)


class ArrayClass(metaclass=_PassesForArray):
    """In place of `np.ndarray`, for a function that makes its arrays with that."""


def unwrapped(thing: Any) -> Any:
    return thing.real if type(thing) is Offer else np.ndarray if thing is ArrayClass else thing


def is_generator(thing: Any) -> bool:
    """Of NumPy's. Naming their classes would import them."""
    return type(thing).__name__ in ("Generator", "RandomState") and type(thing).__module__.startswith("numpy")


_offers: dict[int, Offer] = {}


def offer(setting: Any) -> Any:
    """For one of NumPy's or SciPy's functions, always the same one. Anything else stays as it is."""
    kind, module = type(setting), str(getattr(setting, "__module__", ""))
    is_function = callable(setting) and not isinstance(setting, type) and hasattr(setting, "__name__")
    if kind is np.ufunc or kind in _GRIDS or (is_function and module.partition(".")[0] in ("numpy", "scipy")):
        return _offers.setdefault(id(setting), Offer(setting))
    return setting

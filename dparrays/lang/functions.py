"""The three kinds of function that make up a kernel, and how the cache tells them apart."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class Group(Protocol):
    """SYCL's `group`."""

    def get_group_id(self, dimension: int) -> int: ...


class Item(Protocol):
    """SYCL's `nd_item`. Every launch has one dimension."""

    def get_global_id(self, dimension: int) -> int: ...
    def get_global_range(self, dimension: int) -> int: ...
    def get_local_id(self, dimension: int) -> int: ...
    def get_group(self) -> Group: ...


class Function:
    """Python code that a backend compiles. Its closure holds its compile-time constants."""

    def __init__(self, body: Callable[..., Any]) -> None:
        self.body = cast("types.FunctionType", body)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Differs between any two functions of one release that compile to different code."""
        return _fingerprint(self.body)


class Kernel(Function):
    """An entry point: `body(item, *pointers, sizes)`."""


class DeviceFunc(Function):
    """A helper with run-time loops and branches."""


class Unrolled(Function):
    """A helper that runs while the kernel compiles, and leaves straight-line code behind."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.body(*args, **kwargs)


def kernel(body: Callable[..., None]) -> Kernel:
    """Mark an entry point."""
    return Kernel(body)


def device_func(body: F) -> F:
    """Mark a helper that Numba compiles. Kernels and other device functions may call it."""
    return cast("F", DeviceFunc(body))


def unrolled(body: F) -> F:
    """Mark a helper whose loops, comprehensions and `if`s are over constants.

    It is called with stand-ins for the run-time values, so it may use all of Python to build
    tuples of vectors, which stay in registers. It decides at run time with `where` or `branch`.
    """
    return cast("F", Unrolled(body))


def _fingerprint(value: object) -> str:
    if isinstance(value, Function):
        return value.fingerprint
    if isinstance(value, types.FunctionType):
        captured = tuple(cell.cell_contents for cell in value.__closure__ or ())
        place = f"{value.__module__}.{value.__qualname__}:{value.__code__.co_firstlineno}"
        return place + _fingerprint(captured)
    if isinstance(value, tuple):
        return f"({','.join(map(_fingerprint, value))})"
    if value is None or isinstance(value, (int, float, str, range)):
        return repr(value)
    raise TypeError(f"a kernel may capture numbers, strings, tuples and functions, not {value!r}")

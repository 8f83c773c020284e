"""The functions of NumPy's that become nodes of the graph, by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np

F = TypeVar("F", bound=Callable[..., Any])

# Each takes the tracer before NumPy's arguments, without `out`. It may return NotImplemented.
FUNCTIONS: dict[str, Callable[..., Any]] = {}


def offered(function: F, names: str = "", ignored: Collection[str] = ()) -> F:
    """Files it under these names, or its own. A call that does not fit its signature is not implemented."""
    signature = inspect.signature(function)

    def checked(*operands: Any, **options: Any) -> Any:
        options = {name: x for name, x in options.items() if name not in ignored}
        try:
            signature.bind(*operands, **options)
        except TypeError:
            return NotImplemented
        return function(*operands, **options)

    FUNCTIONS.update(dict.fromkeys(names.split() or [function.__name__.lstrip("_")], checked))
    return function


def function_name(function: Any) -> str:
    """Such as "sum" for the function and for the method, "linalg.norm" or "add.reduce"."""
    if type(owner := getattr(function, "__self__", None)) is np.ufunc:
        return f"{owner.__name__}.{function.__name__}"
    if owner is np.r_ or owner is np.c_:
        return "r_" if owner is np.r_ else "c_"
    if type(function) is np.ufunc or hasattr(function, "__objclass__"):
        return str(function.__name__)
    return f"{function.__module__}.{function.__name__}".removeprefix("numpy.")

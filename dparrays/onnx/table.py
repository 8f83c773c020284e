"""The table of handlers, each of which translates one ONNX operator into nodes of the graph.

A handler takes the translation, then the node's inputs in order, then its attributes by name:

    @handler("Unsqueeze", host=["axes"])
    def unsqueeze(t, x, axes): ...

An input is a `Value`, or None if it was left out. The result is a `Value`, or a sequence with one for each
output. A handler declines by raising `Unsupported`, or a `TypeError`, as it does when it has no parameter for
an attribute. Then the operator's function body is translated, or `onnx.reference` runs it. A `ValueError` or
an `IndexError` says that the node is wrong, and is final: the reference might run it all the same.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import onnx

from ..dtypes import GRAPH_TYPES, type_name

F = TypeVar("F", bound=Callable[..., Any])


class Unsupported(Exception):
    """A node is not ours to run, for this reason."""


class Handler(NamedTuple):
    function: Callable[..., Any]
    opsets: range
    host: frozenset[int]  # positions of inputs, like the next
    fixed: frozenset[int]


_HANDLERS = defaultdict[str, list[Handler]](list)


def handler(
    *operators: str,
    since: int = 1,
    until: int = sys.maxsize,
    host: Collection[str] = (),
    fixed: Collection[str] = (),
) -> Callable[[F], F]:
    """Files a function for the opsets from `since` on, and before `until`. Other domains go as "domain.Name".

    The inputs named in `host` come as Python numbers or nested lists of them, which may be symbolic. Those in
    `fixed` come as NumPy arrays, and other contents are translated again. If such an input depends on the
    data, the program is cut before the node.
    """

    def file(function: F) -> F:
        names = list(inspect.signature(function).parameters)[1:] if host or fixed else []
        places = (frozenset(map(names.index, chosen)) for chosen in (host, fixed))
        entry = Handler(function, range(since, until), *places)
        for operator in operators:
            _HANDLERS[operator].append(entry)
        return function

    return file


def find_handler(operator: str, opset: int) -> Handler | None:
    return next((entry for entry in _HANDLERS.get(operator, ()) if opset in entry.opsets), None)


@functools.cache
def graph_type(code: int) -> str:
    """The name of one of `TensorProto`'s element types, if kernels compute with it."""
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise ValueError(f"{code} is the number of no type")
    name = type_name(onnx.helper.tensor_dtype_to_np_dtype(code))
    if name not in GRAPH_TYPES:
        raise Unsupported(f"dparrays lacks the type {name}")
    return name

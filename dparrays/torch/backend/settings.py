"""Lets the tracer read the settings that a model keeps in integer buffers, such as a stride or a padding.

A branch on such a tensor, or a padding by it, would break the graph at every layer. Here it becomes a Python
number instead, and guards have the model traced again if a buffer changes. One that has been written to
since it was first seen, as a counter has, is no setting.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch._dynamo.guards import install_guard
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch.fx import Node, map_arg
from torch.utils.weak import WeakIdKeyDictionary

from .sizes import Unsupported

_NAMES = (
    "add sub mul truediv floordiv div mod neg abs ceil floor round maximum minimum clamp lt le gt ge eq ne"
)
_METHODS = {*_NAMES.split(), "to", "int", "long", "float"}
_FUNCTIONS = [
    getattr(module, name) for module in (operator, torch) for name in _METHODS & vars(module).keys()
]

_versions: Any = WeakIdKeyDictionary()


def _evaluate(node: Node, known: dict[Node, torch.Tensor]) -> torch.Tensor:
    fake = node.meta.get("example_value")
    if node in known:
        return known[node]
    if not isinstance(fake, torch.Tensor) or fake.ndim or (not fake.is_inference() and fake._version):
        raise Unsupported
    args, kwargs = map_arg((node.args, node.kwargs), lambda source: _evaluate(source, known))
    if node.op == "call_function" and node.target in _FUNCTIONS:
        known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    elif node.op == "call_method" and node.target in _METHODS:
        known[node] = getattr(torch.Tensor, node.target)(*args, **kwargs)
    elif "grapharg" in node.meta and "_buffers" in repr(node.meta["grapharg"].source):
        known[node] = buffer = node.meta["grapharg"].example
        if buffer.dtype not in (torch.int32, torch.int64) or buffer.is_inference():
            raise Unsupported
        if _versions.setdefault(buffer, buffer._version) != buffer._version:
            raise Unsupported
    else:
        raise Unsupported
    return known[node]


def _guard_values(values: dict[str, int], builder: Any, _guard: Any) -> None:
    """By value, since no write through `.data` is counted, and all at once, since a card is waited for."""
    code = [f"torch.stack([{', '.join(values)}]).tolist() == {list(values.values())}"]
    builder.add_python_lambda_leaf_guard_to_root(code, code)


def as_number(tracer: Any, variable: Any) -> Any:
    """A constant in place of a tensor that follows from settings alone."""
    if not isinstance(variable.realize(), TensorVariable):
        return variable
    known: dict[Node, torch.Tensor] = {}
    try:
        number = _evaluate(variable.as_proxy().node, known).item()
    except Unsupported:
        return variable
    guarded = vars(tracer.output).setdefault("dparrays_settings", {})  # the graph's, by device and expression
    for node, buffer in known.items():
        if node.op == "placeholder":
            values = guarded.setdefault(buffer.device, {})
            guard = node.meta["grapharg"].source.make_guard(functools.partial(_guard_values, values))
            if not values:
                install_guard(guard)
            values[guard.name] = buffer.item()
    return ConstantVariable.create(number)

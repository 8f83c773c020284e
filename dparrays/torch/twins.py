"""Derives a function with autograd from an operation's custom op. `torch.compile` traces that function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arrays import refuse_masks
from ..ops.declaration import Declaration, Named, Parameters
from . import dynamo
from .custom import CustomOp
from .running import is_transformed


def twin(
    declared: Declaration[Parameters, Any], doc: str, op: CustomOp | None = None
) -> Callable[Parameters, Any]:
    """It takes the declared arguments that the op has a place for."""
    custom = op or CustomOp(declared)
    parameters = declared.signature.parameters
    signature = _signature(declared, {"out", "keep", *custom.without})
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    positional = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    known = frozenset(signature.parameters)

    def function(*ordered: Any, **named: Any) -> Any:
        given = {**dict(zip(positional, ordered, strict=False)), **named}
        arguments = {**defaults, **given}
        if (
            len(given) < len(ordered) + len(named)
            or len(arguments) < len(parameters)
            or not known.issuperset(named)
        ):
            _refuse_binding(declared.name, signature, ordered, named)
        if isinstance(arguments[declared.lead], torch.fx.Proxy):
            return torch.overrides.handle_torch_function(
                function, [arguments[declared.lead]], *ordered, **named
            )
        if is_transformed():  # a custom op would give a tangent of zero, without a word
            raise NotImplementedError(
                f"dparrays.torch's {declared.name} supports neither forward-mode differentiation "
                "nor torch.func"
            )
        if torch.compiler.is_compiling():
            for name in declared.options:
                arguments[name] = dynamo.python_numbers(arguments[name])
        results = custom(_operands(declared, arguments), arguments)
        return declared.collect(results, arguments)

    # torch.compile keeps a limited number of graphs for each code object.
    function.__code__ = function.__code__.replace(co_name=declared.name)
    function.__name__ = function.__qualname__ = declared.name
    function.__module__, function.__doc__ = __package__, doc
    vars(function)["__signature__"] = signature
    return function


def _signature(declaration: Declaration[..., Any], without: Collection[str]) -> inspect.Signature:
    whole = declaration.signature
    parameters = [
        p.replace(annotation=p.annotation.replace("Array", "Tensor"))
        for p in whole.parameters.values()
        if p.name not in without
    ]
    return inspect.Signature(parameters, return_annotation=whole.return_annotation.replace("Array", "Tensor"))


def _refuse_binding(name: str, signature: inspect.Signature, ordered: Any, named: Named) -> None:
    try:
        signature.bind(*ordered, **named)
    except TypeError as error:
        raise TypeError(f"{name}(): {error}") from None


def _operands(declaration: Declaration[..., Any], arguments: Named) -> Named:
    x = arguments[declaration.lead]
    if not isinstance(x, Tensor):
        raise TypeError(f"{declaration.lead} must be a tensor, not {type(x).__name__}")
    return {
        name: value if value is None or isinstance(value, Tensor) else _small_operand(name, value, x)
        for name, value in zip(declaration.operands, declaration.split(arguments), strict=True)
    }


def _small_operand(name: str, value: Any, x: Tensor) -> Tensor:
    """It may be a list or a NumPy array, and joins `x`."""
    if not isinstance(value, (list, tuple, np.ndarray)):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if not torch.compiler.is_compiling():
        refuse_masks(value)
    if name in ("lengths", "indices"):
        return torch.tensor(value, dtype=None if len(value) else torch.int64)
    if name == "mask" and (mask := torch.tensor(value, device=x.device)).dtype == torch.bool:
        return mask
    return torch.tensor(value, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)

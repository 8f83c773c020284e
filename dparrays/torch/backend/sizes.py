"""What PyTorch's tracer noted of each value, with the sizes of one call in place of its symbols."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ...dtypes import type_name
from ...layout import Tensor

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Unsupported(Exception):
    """Something has to stay with PyTorch, for this reason."""


class Sizes:
    def __init__(self, placeholders: Sequence[Node], inputs: Sequence[Any]) -> None:
        sizes: list[Any] = []
        strides: list[Any] = []  # the last resort, since a saved tensor may have others than were traced
        for node, given in zip(placeholders, inputs, strict=True):
            noted = node.meta.get("val")
            if not isinstance(noted, torch.Tensor):
                sizes.append((noted, given))
            elif given is not None and given.layout == torch.strided and not given.is_nested:
                sizes += zip(noted.shape, given.shape, strict=False)
                strides += zip(noted.stride(), given.stride(), strict=False)
        self.known: dict[Any, Any] = {}
        for symbol, number in sizes + strides:
            if isinstance(symbol, SYMBOLS) and symbol.node.expr.is_Symbol:
                self.known.setdefault(symbol.node.expr, number)
        self.symbols = dict(self.known)

    def number(self, size: Any) -> Any:
        if not isinstance(size, SYMBOLS):
            return size
        expression = size.node.expr
        if expression not in self.known:
            value = expression.subs(self.symbols)
            if value.free_symbols:
                raise Unsupported("a size depends on the data")
            self.known[expression] = size.node.pytype(value)
        return self.known[expression]

    def layout(self, tensor: torch.Tensor) -> Tensor:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Unsupported("a tensor is not a plain strided one")
        shape, strides = (tuple(map(self.number, sizes)) for sizes in (tensor.shape, tensor.stride()))
        return Tensor("", type_name(tensor.dtype), shape, strides)

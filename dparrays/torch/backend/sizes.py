"""What PyTorch's tracer noted of each value, with our symbolic sizes in place of its own."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from ...dtypes import type_name
from ...graph.symbols import Symbols, example
from ...layout import Tensor, dense_strides, memory_order
from ...planning.deferral import deferred

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_FUNCTIONS = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}
_FUNCTIONS |= dict.fromkeys(("Mod", "PythonMod"), operator.mod) | {"CleanDiv": operator.floordiv}
_FUNCTIONS |= {"Max": functools.partial(deferred, max), "Min": functools.partial(deferred, min)}


class Unsupported(Exception):
    """Something has to stay with PyTorch, for this reason."""


def numbers_of(inputs: Sequence[Any], varying: Sequence[int]) -> list[Any]:
    """What may differ between calls: numbers, and the sizes and strides of tensors."""
    numbers: list[Any] = []
    for x in map(inputs.__getitem__, varying):
        if isinstance(x, torch.Tensor):
            numbers += x.shape
            numbers += x.stride()
        else:
            numbers.append(x)
    return numbers


def _substitute(expression: Any, symbols: Sequence[Any], kind: type, *numbers: Any) -> Any:
    return kind(expression.subs(dict(zip(symbols, numbers, strict=True))))


class Sizes:
    def __init__(
        self, placeholders: Sequence[Node], inputs: Sequence[Any], varying: Sequence[int] = ()
    ) -> None:
        """The `varying` inputs' numbers become symbols, if PyTorch has any."""
        noted = [node.meta.get("val") for node in placeholders]
        is_dynamic = any(
            isinstance(x, SYMBOLS) or getattr(x, "_has_symbolic_sizes_strides", False) for x in noted
        )
        self.symbols = Symbols(numbers_of(inputs, varying))
        given = iter(self.symbols.given if is_dynamic else self.symbols.examples[:])
        self.given = {  # for each input that varies: its numbers
            i: [next(given) for _ in range(2 * inputs[i].ndim if isinstance(inputs[i], torch.Tensor) else 1)]
            for i in varying
        }
        for size in () if is_dynamic else self.symbols.given:
            self.symbols.guard(operator.eq, size, example(size))
        self.known: dict[Any, Any] = {}
        # Symbols that are equal now, as the lengths of a model's caches are, mostly stay so.
        alike: dict[Any, Any] = {}
        for symbol, number in self._pairs(noted, inputs):
            if isinstance(symbol, SYMBOLS) and symbol.node.expr.is_Symbol:
                self.known.setdefault(symbol.node.expr, alike.setdefault(repr(example(number)), number))
        self.inputs = {i: self._guarded(noted[i], numbers) for i, numbers in self.given.items()}

    def _pairs(self, noted: Sequence[Any], inputs: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        """Strides are the last resort, since a saved tensor may have others than were traced."""
        later: list[Any] = []
        for i, (traced, x) in enumerate(zip(noted, inputs, strict=True)):
            if not isinstance(traced, torch.Tensor):
                yield traced, self.given[i][0] if i in self.given else x
            elif x is not None and x.layout == torch.strided and not x.is_nested:
                numbers = self.given.get(i) or numbers_of([x], [0])
                yield from zip(traced.shape, numbers[: x.ndim], strict=False)
                later += zip(traced.stride(), numbers[x.ndim :], strict=False)
        yield from later

    def _guarded(self, traced: Any, numbers: list[Any]) -> list[Any]:
        """An input's numbers as the few expressions that other values have too, wherever they now agree."""

        def simplest(number: Any, *candidates: Any) -> Any:
            agreeing = (c for c in candidates if repr(example(c)) == repr(example(number)))
            return next((c for c in agreeing if c == number), number)  # the comparison leaves the guard

        if not isinstance(traced, torch.Tensor):
            return [simplest(numbers[0], self.number(traced))]
        rank = len(numbers) // 2
        if rank != traced.ndim:
            return numbers
        layout, now = self.layout(traced), [*map(example, numbers)]
        shape = [*map(simplest, numbers[:rank], layout.shape)]
        dense = dense_strides(shape, memory_order(Tensor("", "", tuple(now[:rank]), tuple(now[rank:]))))
        return [*shape, *map(simplest, numbers[rank:], layout.strides, dense)]

    def number(self, size: Any) -> Any:
        if not isinstance(size, SYMBOLS):
            return size
        number = self._expression(size.node.expr, size.node.pytype)
        return bool(number) if isinstance(size, torch.SymBool) else number

    def _expression(self, expression: Any, kind: type) -> Any:
        if expression in self.known:
            return self.known[expression]
        symbols, name = [*expression.free_symbols], type(expression).__name__
        if not self.known.keys() >= set(symbols):
            raise Unsupported("a size depends on the data")
        if name in _FUNCTIONS and kind is int and all(part.is_integer for part in expression.args):
            number = functools.reduce(
                _FUNCTIONS[name], [self._expression(part, int) for part in expression.args]
            )
        elif name == "Pow" and expression.is_integer and expression.exp.is_Integer and expression.exp > 0:
            number = self._expression(expression.base, int) ** int(expression.exp)
        else:  # SymPy takes a hundred times as long
            substitute = functools.partial(_substitute, expression, symbols, kind)
            number = deferred(substitute, *map(self.known.__getitem__, symbols))
        self.known[expression] = number
        return number

    def layout(self, tensor: torch.Tensor, index: int | None = None) -> Tensor:
        """Of a traced tensor, or of a real one that is the input with this `index`."""
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Unsupported("a tensor is not a plain strided one")
        numbers = (
            self.inputs[index]
            if index in self.given
            else [*map(self.number, (*tensor.shape, *tensor.stride()))]
        )
        return Tensor(
            "", type_name(tensor.dtype), tuple(numbers[: tensor.ndim]), tuple(numbers[tensor.ndim :])
        )

"""Works out integers that are affine in the coordinates, as `arange` and the arithmetic on it are.

Tests that always come out the same then vanish, range checks among them, and a gather becomes a view.
An affine form is kept as a `Tensor` whose offset for each element is that element's value, so views apply.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...layout import Shape, Tensor
from ...scalars.formulas import operations
from ..builder import Graph
from ..nodes import Assembly, Elementwise, Node, Operation, Positions, Value, View
from ..scans import ACCUMULATE
from ..symbols import example
from ..views import Picked, Slice, span

_RANGES = {"bool": (0, 1), "int32": (-(2**31), 2**31 - 1), "int64": (-(2**63), 2**63 - 1)}
_ORDERS = {"ge": (1, 0), "gt": (1, -1), "le": (-1, 0), "lt": (-1, -1)}  # true if sign * (a - b) + margin >= 0
_LOGIC = {"bitwise_and": 0, "logical_and": 0, "bitwise_or": 1, "logical_or": 1}  # the value that decides it
_DEEPEST = 8  # nodes that lead to an index


def affine(shape: Shape, steps: Sequence[int], start: int) -> Tensor:
    return Tensor(
        "", "int64", shape, tuple(s if n > 1 else 0 for n, s in zip(shape, steps, strict=True)), start
    )


def _uniform(shape: Shape, number: int) -> Tensor:
    return affine(shape, [0] * len(shape), number)


def scaled(x: Tensor, factor: int, shift: int = 0) -> Tensor:
    return affine(x.shape, [step * factor for step in x.strides], x.offset * factor + shift)


def _sum(a: Tensor, b: Tensor) -> Tensor:
    return affine(a.shape, [x + y for x, y in zip(a.strides, b.strides, strict=True)], a.offset + b.offset)


def extremes(x: Tensor) -> tuple[int, int]:
    low, high = x.span()
    return x.offset + low, x.offset + high - 1


def margin(name: str, a: Tensor, b: Tensor) -> Tensor | None:
    """Of an inequality: what is not negative exactly where that holds."""
    return scaled(_sum(a, scaled(b, -1)), *_ORDERS[name]) if name in _ORDERS else None


def _number(x: Tensor | None) -> Any:
    return None if x is None or any(x.strides) else x.offset


def _decided(name: str, a: Tensor, b: Tensor) -> bool | None:
    low, high = extremes(margin(name, a, b) or _sum(a, scaled(b, -1)))
    if name in _ORDERS:
        return True if low >= 0 else False if high < 0 else None
    is_equal = False if low > 0 or high < 0 else True if low == high else None
    return None if is_equal is None else is_equal == (name == "eq")


def _binary(name: str, a: Tensor, b: Tensor) -> Tensor | None:
    if name in ("add", "sub"):
        return _sum(a, b if name == "add" else scaled(b, -1))
    if name == "mul":
        return next((scaled(x, n) for x, y in ((a, b), (b, a)) if (n := _number(y)) is not None), None)
    truth = _decided(name, a, b) if name in (*_ORDERS, "eq", "ne") else None
    return None if truth is None else _uniform(a.shape, int(truth))


def _joined(node: Assembly, parts: Sequence[Tensor]) -> Tensor | None:
    """A concatenation whose parts all lie on one form."""
    largest, region = max(zip(parts, node.regions, strict=True), key=lambda pair: example(pair[0].size))
    whole = affine(node.shape, largest.strides, 0)
    whole = whole.but(offset=largest.offset - region.of(whole).offset)
    errors = (_sum(x, scaled(region.of(whole), -1)) for x, region in zip(parts, node.regions, strict=True))
    return whole if all(_number(error) == 0 for error in errors) else None


class Forms(dict[Value, Tensor]):
    """Those of the values that have one."""

    def note(self, nodes: Sequence[Node]) -> None:
        """They come in the order in which they run."""
        for node in nodes:
            y = node.outputs[0] if len(node.outputs) == 1 else None
            if y and y.dtype in _RANGES and (form := self._derived(node)) and y.size:
                (low, high), (least, most) = extremes(form), _RANGES[y.dtype]
                if least <= low and high <= most:
                    self[y] = affine(form.shape, form.strides, form.offset)

    def operands(self, node: Elementwise) -> list[Tensor | None]:
        """Those of its one step. A number has to be of the arrays' type, as they all have to be."""
        types = {x.dtype for x in node.inputs}
        least, most = _RANGES.get(types.pop(), (0, -1)) if len(types) == 1 else (0, -1)

        def form(x: Any) -> Tensor | None:
            if isinstance(x, Value):
                return self.get(x) if least < most else None
            return _uniform(node.shape, x) if type(example(x)) is int and least <= x <= most else None

        return [*map(form, node.sole_step[1])]

    def _derived(self, node: Node) -> Tensor | None:
        known = [self[x] for x in node.inputs if x in self]
        if isinstance(node, Positions):
            return affine((node.count,), [1], 0)
        if isinstance(node, Elementwise) and not node.inputs and not operations(node.formula):
            number = node.formula[0].detail
            return _uniform(node.shape, number) if type(example(number)) is int else None
        if not known or len(known) < len(node.inputs):
            return None
        if isinstance(node, View):
            return node.look.of(known[0])
        if isinstance(node, Assembly):
            return None if node.overlaps else _joined(node, known)
        if isinstance(node, Operation):
            return _running_sum(node, known[0])
        return self._stepped(node, known) if isinstance(node, Elementwise) else None

    def _stepped(self, node: Elementwise, known: Sequence[Tensor]) -> Tensor | None:
        name, operands = node.sole_step[0], self.operands(node)
        if name in ("cast", "neg") or not operations(node.formula):
            return scaled(known[0], -1 if name == "neg" else 1)
        if name == "logical_not" and node.inputs[0].dtype == "bool":
            return scaled(known[0], -1, 1)
        if node.dtypes == ["bool"] and name in (
            "add",
            "sub",
            "mul",
        ):  # their operands become truth values first
            return None
        return _binary(name, *operands) if len(operands) == 2 and all(operands) else None  # type: ignore[arg-type]


def _running_sum(node: Operation, x: Tensor) -> Tensor | None:
    step = _number(x) if node.declaration is ACCUMULATE and node.options["combine"] == "add" else None
    return None if step is None else affine(x.shape, [0, step, 0], step)


def _form_of(x: Value) -> Tensor | None:
    forms = Forms()

    def visit(value: Value, depth: int) -> None:
        if value.node and depth and value.dtype in _RANGES:
            for source in value.node.inputs:
                visit(source, depth - 1)
            forms.note([value.node])

    visit(x, _DEEPEST)
    return forms.get(x)


def region_of(shape: Shape, indices: Sequence[Value]) -> Slice | None:
    """The slice whose elements these indices name, each once and in order. They have one shape."""
    ranges, walked = [*Slice.whole(shape).ranges], []
    for axis, index in enumerate(indices):
        if not (form := _form_of(index)) or not 0 <= extremes(form)[0] <= extremes(form)[1] < shape[axis]:
            return None
        if len(moving := [a for a, step in enumerate(form.strides) if step]) > 1:
            return None
        walked += moving
        ranges[axis] = span(form.offset, math.prod(form.shape[a] for a in moving), sum(form.strides) or 1)
    return Slice(tuple(ranges)) if walked == [a for a, n in enumerate(indices[0].shape) if n > 1] else None


def _shortcut(graph: Graph, forms: Forms, node: Elementwise) -> Any:
    """What a step comes to, if a known operand spares it."""
    name, operands = node.sole_step
    known = [forms.get(x) if isinstance(x, Value) else None for x in operands]
    if name == "read" and (index := known[1]):
        (low, high), table = extremes(index), operands[0]
        return (
            graph.view(table, Picked(index.offset, index.strides))
            if low >= 0 and high < table.shape[-1]
            else None
        )
    if name in ("check", "select") and (condition := _number(known[0])) is not None:
        return operands[1] if condition else operands[2] if name == "select" else None
    if name in _LOGIC and all(isinstance(x, Value) and x.dtype == "bool" for x in operands):
        for form, x, other in zip(known, operands, operands[::-1], strict=True):
            if (truth := _number(form)) is not None:
                return x if truth == _LOGIC[name] else other
    return None


def fold_positions(graph: Graph) -> None:
    forms = Forms()

    def rule(node: Node) -> Sequence[Value] | None:
        forms.note([node])
        if isinstance(node, View) or len(node.outputs) != 1 or forms.keys().isdisjoint(node.inputs):
            return None
        (y,), start = node.outputs, len(graph.nodes)
        if (number := _number(forms.get(y))) is not None:
            found: Any = graph.full(y.shape, number, y.dtype)
        else:
            found = (
                _shortcut(graph, forms, node) if isinstance(node, Elementwise) and not node.order else None
            )
        forms.note(graph.nodes[start:])
        return [found] if isinstance(found, Value) and found.dtype == y.dtype else None

    if any(isinstance(node, Positions) for node in graph.nodes):
        graph.rewrite(rule)

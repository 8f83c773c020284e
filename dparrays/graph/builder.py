"""The graph: a flat list of nodes in the order in which they run, and the ways to add to it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ..backends.place import Place
from ..dtypes import FLOAT_TYPES, itemsize
from ..layout import Shape
from ..scalars.activations import parse_activation
from .expressions import Scalar, Steps
from .nodes import Assembly, Elementwise, Foreign, Node, Operation, Pad, Value, View
from .views import Expand, Look, Permute, Reshape, Slice

if TYPE_CHECKING:
    from ..ops.declaration import Declaration

Operand: TypeAlias = "Value | Scalar | float"
Rule: TypeAlias = "Callable[[Node], Sequence[Value] | None]"


class Graph:
    def __init__(self, place: Place, on_host: bool) -> None:
        """`on_host` says that its arrays are host arrays, which the place can read."""
        self.place, self.on_host = place, on_host
        self.nodes: list[Node] = []
        self.inputs: list[Value] = []
        self.contents: list[str | None] = []  # of each input, if it is constant
        self.outputs: list[Value] = []
        self.output_strides: list[Shape | None] = []  # None where any will do
        self.overwritten: dict[int, Value] = {}  # the inputs that outputs go to, by the output's index
        self.saved: set[int] = set()  # outputs that only a later program reads, which share one allocation

    def input(self, dtype: str, shape: Shape, strides: Shape, constant: str | None = None) -> Value:
        """`constant` names contents that never change. Graphs that give the same name share packed forms."""
        self.inputs.append(Value(dtype, shape, strides, constant=bool(constant)))
        self.contents.append(constant)
        return self.inputs[-1]

    def output(self, value: Value, strides: Shape | None = None) -> int:
        value.uses += 1
        self.outputs.append(value)
        self.output_strides.append(strides)
        return len(self.outputs) - 1

    def add(self, node: Node) -> list[Value]:
        node.outputs = [Value(t.dtype, t.shape, t.strides, node, node.is_constant) for t in node.layouts()]
        for value in node.inputs:
            value.uses += 1
        self.nodes.append(node)
        return node.outputs

    def rewrite(self, rule: Rule) -> None:
        """Asks `rule` about each node in turn. It may add nodes, and return what replaces the outputs."""
        self.prune()
        nodes, self.nodes, replaced = self.nodes, [], dict[Value, Value]()
        for node in nodes:
            node.inputs = [replaced.get(value, value) for value in node.inputs]
            if (values := rule(node)) is None:
                self.nodes.append(node)
                continue
            for old, new in zip(node.outputs, values, strict=True):
                replaced[old], new.uses = new, new.uses + old.uses
            _release(node)
        self.outputs = [replaced.get(value, value) for value in self.outputs]
        self.prune()

    def prune(self) -> None:
        """Drops the nodes that nothing needs, and counts the uses afresh."""
        for value in itertools.chain(self.inputs, *(node.outputs for node in self.nodes)):
            value.uses = 0
        for value in self.outputs:
            value.uses += 1
        kept = []
        for node in reversed(self.nodes):
            if isinstance(node, Foreign) or any(value.uses for value in node.outputs):
                kept.append(node)
                for value in node.inputs:
                    value.uses += 1
        self.nodes = kept[::-1]

    def view(self, x: Value, look: Look) -> Value:
        if isinstance(x.node, View) and type(x.node.look) is type(look):
            if isinstance(look, Permute):
                return self.permute(x.node.inputs[0], [x.node.look[0][axis] for axis in look.axes])  # type: ignore[misc]
            if isinstance(look, (Reshape, Expand)):
                return self.view(x.node.inputs[0], look)
        idle = {
            Permute: tuple(range(len(x.shape))),
            Slice: tuple(map(range, x.shape)),
            Reshape: x.shape,
            Expand: x.shape,
        }
        return x if idle.get(type(look)) == look[0] else self.add(View([x], look))[0]

    def permute(self, x: Value, axes: Sequence[int]) -> Value:
        return self.view(x, Permute(tuple(axis % len(axes) for axis in axes)))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.view(x, Reshape(tuple(shape)))

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        return self.view(x, Expand(tuple(shape)))

    def cut(self, x: Value, axis: int, part: range | slice) -> Value:
        return self.view(x, Slice.along(x.shape, axis, part))

    def along(self, vector: Value, axis: int, rank: int) -> Value:
        """A vector that broadcasts against this axis."""
        return self.reshape(vector, [vector.size if a == axis % rank else 1 for a in range(rank)])

    def map(self, name: str, *operands: Operand | str, dtype: str | None = None) -> Value:
        """One step of a formula on broadcast operands, with the type of the first array by default."""
        arrays = list(dict.fromkeys(x for x in operands if isinstance(x, Value)))
        shape, dtype = np.broadcast_shapes(*(x.shape for x in arrays)), dtype or arrays[0].dtype
        steps, real = Steps(), self._real([dtype, *(x.dtype for x in arrays)])
        places = [
            steps.add("input", arrays.index(x))
            if isinstance(x, Value)
            else steps.add("constant", _number(x, dtype))
            for x in operands
        ]
        result = places[0] if name == "identity" else steps.add(name, *places)
        if "int" in dtype and not name.startswith("as "):
            result = steps.add(f"as {dtype}", result)
        inputs = [self.expand(x, shape) for x in arrays]
        return self.add(Elementwise(inputs, steps.finish(result), shape, [dtype], real))[0]

    def full(self, shape: Sequence[int], number: Scalar | float, dtype: str) -> Value:
        return self.expand(self.map("identity", number, dtype=dtype), shape)

    def cast(self, x: Value, dtype: str) -> Value:
        if x.dtype == dtype:
            return x
        if dtype == "bool":
            return self.map("ne", x, 0.0, dtype=dtype)
        exact = dtype in ("float32", "float64") and self._real([x.dtype, dtype]) == dtype
        return self.map("identity" if exact else f"as {dtype}", x, dtype=dtype)

    def call(self, declaration: Declaration[..., Any], **arguments: Any) -> Value:
        """The first result of an operation, with the defaults of its function."""
        return next(iter(self.results(declaration, arguments).values()))

    def results(self, declaration: Declaration[..., Any], arguments: Mapping[str, Any]) -> dict[str, Value]:
        operands = {name: x for name in declaration.operands if (x := arguments.get(name)) is not None}
        parameters = declaration.signature.parameters
        options = {name: arguments.get(name, parameters[name].default) for name in declaration.options}
        node = Operation(list(operands.values()), declaration, list(operands), options)
        outputs = self.add(node)
        return dict(zip(node.results, outputs, strict=True))

    def activate(self, x: Value, activation: object, residual: Value | None = None) -> Value:
        steps, inputs = Steps(), [x] if residual is None else [x, residual]
        places = [steps.add("input", i) for i in range(len(inputs))]
        total = places[0] if residual is None else steps.add("add", *places)
        formula = steps.finish(steps.activate(parse_activation(activation), total))
        dtype = x.dtype if x.dtype in FLOAT_TYPES else "float32"
        return self.add(
            Elementwise(inputs, formula, x.shape, [dtype], self._real([v.dtype for v in inputs]))
        )[0]

    def concatenate(self, parts: Sequence[Value], axis: int) -> Value:
        ends = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
        shape = tuple(
            ends[-1] if a == axis % len(parts[0].shape) else n for a, n in enumerate(parts[0].shape)
        )
        regions = [Slice.along(shape, axis, range(*pair)) for pair in itertools.pairwise(ends)]
        return parts[0] if len(parts) == 1 else self.add(Assembly(list(parts), regions, shape))[0]

    def overlay(self, x: Value, region: Slice, part: Value) -> Value:
        """`x` with a region replaced."""
        whole = Slice(tuple(map(range, x.shape)))
        return part if region == whole else self.add(Assembly([x, part], [whole, region], x.shape, True))[0]

    def pad(
        self,
        x: Value,
        widths: Sequence[tuple[int, int]],
        border: str = "constant",
        fill: Scalar | float = 0.0,
    ) -> Value:
        return self.add(Pad([x], list(widths), border, fill))[0] if any(map(any, widths)) else x

    def _real(self, dtypes: Sequence[str]) -> str:
        wide = any(dtype == "float64" or ("int" in dtype and itemsize(dtype) > 2) for dtype in dtypes)
        return "float64" if wide and self.place.info.has_float64 else "float32"


def _number(number: Any, dtype: str) -> Any:
    """Integers stay exact in integer arithmetic."""
    if isinstance(number, (Scalar, str)):
        return number
    whole = "int" in dtype and isinstance(number, int) and abs(number) < math.ldexp(1, 63)
    return int(number) if whole else float(number)


def _release(node: Node) -> None:
    """Takes back a replaced node's uses, and those of the nodes that only it needed."""
    unused = [node]
    while unused:
        for value in unused.pop().inputs:
            value.uses -= 1
            source = value.node
            if source and not isinstance(source, Foreign) and not any(v.uses for v in source.outputs):
                unused.append(source)

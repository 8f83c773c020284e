"""The graph: a flat list of nodes in the order in which they run, and the ways to add to it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from ..dtypes import FLOAT_TYPES, INTEGER_TYPES, itemsize
from ..language.typed import kind_of
from ..layout import Shape, Tensor
from ..planning.deferral import deferred
from ..planning.plan import DeviceInfo
from ..scalars.activations import parse_activation
from ..scalars.formulas import Scalar, Steps
from ..scalars.primitives import PRIMITIVES
from .nodes import Assembly, Elementwise, Foreign, Node, Operation, Pad, Positions, Value, View
from .views import Expand, Look, Permute, Reshape, Slice, Span, broadcast_shapes, span

if TYPE_CHECKING:
    from ..ops.declaration import Declaration

Operand: TypeAlias = "Value | Scalar | float"
Rule: TypeAlias = "Callable[[Node], Sequence[Value] | None]"

_SMALL_POWERS = (0.5, -0.5, 1.5, -1.5, 2.5, -2.5, -3, -2, -1, 1, 2, 3, 4)  # which take no logarithm


class Graph:
    def __init__(self, device: DeviceInfo) -> None:
        self.device = device  # a description, by which passes choose what is quicker
        self.weights: str | None = None  # "int8" has products keep their constant weights so
        self.nodes: list[Node] = []
        self.inputs: list[Value] = []
        self.contents: dict[Value, str] = {}  # the constant inputs' keys in `arrays.unchanging`
        self.outputs: list[Value] = []
        self.output_strides: list[Shape | None] = []  # None where any will do
        self.overwritten: dict[int, Value] = {}  # the inputs that outputs go to, by the output's index
        self._known_shapes: dict[object, dict[str, Tensor]] = {}
        self.saved: set[int] = set()  # outputs that only a later program reads, which share one allocation

    def input(self, dtype: str, shape: Shape, strides: Shape, constant: str | None = None) -> Value:
        """`constant` names contents that never change. Graphs that give the same name share packed forms."""
        value = Value(Tensor("", dtype, shape, strides), constant=bool(constant))
        self.inputs.append(value)
        if constant:
            self.contents[value] = constant
        return value

    def output(self, value: Value, strides: Shape | None = None) -> int:
        value.uses += 1
        self.outputs.append(value)
        self.output_strides.append(strides)
        return len(self.outputs) - 1

    def add(self, node: Node) -> list[Value]:
        is_constant = node.is_constant
        node.outputs = [Value(layout, node, is_constant) for layout in node.layouts()]
        for value in node.inputs:
            value.uses += 1
        self.nodes.append(node)
        return node.outputs

    def rewrite(self, rule: Rule) -> None:
        """Asks `rule` about each node in turn. It may add nodes, and return what replaces the outputs."""
        nodes, self.nodes, replaced = self.nodes, [], dict[Value, Value]()
        for node in nodes:
            if replaced:
                node.inputs = [replaced.get(value, value) for value in node.inputs]
            if (values := rule(node)) is None:
                self.nodes.append(node)
                continue
            for old, new in zip(node.outputs, values, strict=True):
                replaced[old], new.uses = new, new.uses + old.uses
            _release(node)
        if replaced or len(self.nodes) > len(nodes):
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
        if isinstance(x.node, View):
            (source,), first = x.node.inputs, x.node.look
            if isinstance(first, Permute) and isinstance(look, Permute):
                return self.permute(source, [first.axes[axis] for axis in look.axes])
            if isinstance(first, Slice) and isinstance(look, Slice):
                return self.view(source, first.then(look))
            if type(first) is type(look) and isinstance(look, (Reshape, Expand)):
                return self.view(source, look)
        if isinstance(look, Permute):
            is_idle = look.axes == tuple(range(len(x.shape)))
        elif isinstance(look, Slice):
            is_idle = look.covers(x.shape)
        else:
            is_idle = (
                isinstance(look, (Reshape, Expand))
                and len(look.shape) == len(x.shape)
                and look.shape == x.shape
            )
        return x if is_idle else self.add(View([x], look))[0]

    def permute(self, x: Value, axes: Sequence[int]) -> Value:
        return self.view(x, Permute(tuple(axis % len(axes) for axis in axes)))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.view(x, Reshape(tuple(shape)))

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        return self.view(x, Expand(tuple(shape)))

    def cut(self, x: Value, axis: int, part: range | Span | slice) -> Value:
        return self.view(x, Slice.along(x.shape, axis, part))

    def along(self, vector: Value, axis: int, rank: int) -> Value:
        """A vector that broadcasts against this axis."""
        return self.reshape(vector, [vector.size if a == axis % rank else 1 for a in range(rank)])

    def positions(self, count: int) -> Value:
        """The integers below `count`. Views of them give a formula its coordinates."""
        return self.add(Positions([], count))[0]

    def map(self, name: str, *operands: Operand, dtype: str | None = None, slope: int | None = None) -> Value:
        """A primitive, or its `slope` by one operand, in the type of the first array by default."""
        arrays, primitive = list(dict.fromkeys(x for x in operands if type(x) is Value)), PRIMITIVES[name]
        dtype = kind = dtype or arrays[0].dtype
        if primitive.compares:
            floats = [x.dtype for x in arrays if x.dtype in FLOAT_TYPES]
            whole = arrays and not any(isinstance(x, float) for x in operands)
            kind = floats[0] if floats else arrays[0].dtype if whole else self.widest_float
        if not (primitive.floats if kind in FLOAT_TYPES else primitive.integers):
            raise TypeError(f"{name} is not defined for {kind}")
        if (
            name == "pow"
            and arrays
            and slope is None
            and (power := self._power(operands[0], operands[1], dtype))
        ):
            return power
        steps = Steps()
        places = [
            steps.input(arrays.index(x), x.dtype)
            if type(x) is Value
            else steps.add("number", kind, detail=_number(x, kind))
            for x in operands
        ]
        if name != "identity" or slope is not None:
            places = [steps.apply(name, dtype, *places, slope=slope)]
        return self.formula(arrays, steps, places[0], dtype)

    def _power(self, base: Operand, exponent: Operand, dtype: str) -> Value | None:
        """By a known exponent, as products and roots."""
        if not isinstance(exponent, (int, float)) or not isinstance(base, Value):
            return None
        if exponent not in _SMALL_POWERS if dtype in FLOAT_TYPES else exponent < 1:
            return None
        if exponent < 0:
            return self.map("reciprocal", self.map("pow", base, -exponent, dtype=dtype))
        if exponent <= 1:
            return self.map("sqrt" if exponent < 1 else "identity", base, dtype=dtype)
        if exponent % 1:
            whole = self.map("abs", self.map("pow", base, int(exponent), dtype=dtype))
            return self.map("mul", whole, self.map("half_power", base, dtype=dtype))
        root = self.map("pow", base, exponent // 2, dtype=dtype)
        square = self.map("mul", root, root)
        return self.map("mul", square, base) if exponent % 2 else square

    def formula(
        self, arrays: Sequence[Value], steps: Steps, result: int, dtype: str, table: Value | None = None
    ) -> Value:
        """One of these steps, whose inputs are the broadcast arrays, and then the table."""
        if kind_of(steps.steps[result].dtype) != kind_of(dtype):
            result = steps.add("identity", dtype, result)
        shape, types = (
            broadcast_shapes([x.shape for x in arrays] + ([table.shape[:-1]] if table else [])),
            {dtype, *(s.dtype for s in steps.steps)},
        )
        real = (
            self.widest_float if "float64" in types else "float32" if types & {*FLOAT_TYPES, "real"} else None
        )
        inputs = [x if x.shape is shape else self.expand(x, shape) for x in arrays]
        inputs += [self.expand(table, (*shape, table.shape[-1]))] if table else []
        return self.add(Elementwise(inputs, steps.finish(result), shape, [dtype], real))[0]

    def checked(self, x: Value, holds: Value, rule: str, error: type[Exception] = ValueError) -> Value:
        """These integers, with an error that states the `rule` unless it `holds` for each."""
        steps = Steps()
        operands = steps.input(0, "bool"), steps.input(1, x.dtype)
        return self.formula(
            [holds, x], steps, steps.add("check", x.dtype, *operands, detail=(rule, error)), x.dtype
        )

    @property
    def widest_float(self) -> str:
        return "float64" if self.device.has_float64 else "float32"

    def full(self, shape: Sequence[int], number: Scalar | float, dtype: str) -> Value:
        return self.expand(self.map("identity", number, dtype=dtype), shape)

    def cast(self, x: Value, dtype: str) -> Value:
        if x.dtype == dtype:
            return x
        steps = Steps()
        value, widens = steps.input(0, x.dtype), itemsize(dtype) > itemsize(x.dtype)
        is_exact = widens and x.dtype in FLOAT_TYPES and dtype in FLOAT_TYPES
        return self.formula([x], steps, value if is_exact else steps.add("cast", dtype, value), dtype)

    def call(self, declaration: Declaration[..., Any], **arguments: Any) -> Value:
        """The first result of an operation, with the defaults of its function."""
        return next(iter(self.results(declaration, arguments).values()))

    def results(self, declaration: Declaration[..., Any], arguments: Mapping[str, Any]) -> dict[str, Value]:
        operands = {name: x for name in declaration.operands if (x := arguments.get(name)) is not None}
        parameters = declaration.signature.parameters
        options = {name: arguments.get(name, parameters[name].default) for name in declaration.options}
        node = Operation(list(operands.values()), declaration, list(operands), options, self._known_shapes)
        outputs = self.add(node)
        return dict(zip(node.results, outputs, strict=True))

    def activate(self, x: Value, activation: object, residual: Value | None = None) -> Value:
        steps, arrays = Steps(), [x] if residual is None else [x, residual]
        places, dtype = [steps.input(*pair) for pair in enumerate(v.dtype for v in arrays)], x.dtype
        dtype = dtype if dtype in FLOAT_TYPES else "float32"
        total = places[0] if residual is None else steps.add("add", dtype, *places)
        return self.formula(arrays, steps, parse_activation(activation).add_to(steps, total, dtype), dtype)

    def concatenate(self, parts: Sequence[Value], axis: int) -> Value:
        lengths, shape = [part.shape[axis] for part in parts], list(parts[0].shape)
        *starts, shape[axis] = itertools.accumulate(lengths, operator.add, initial=0)
        regions = [Slice.along(tuple(shape), axis, span(*pair)) for pair in zip(starts, lengths, strict=True)]
        return parts[0] if len(parts) == 1 else self.add(Assembly(list(parts), regions, tuple(shape)))[0]

    def overlay(self, x: Value, region: Slice, part: Value) -> Value:
        """`x` with a region replaced. That happens in place if nothing needs `x` afterwards."""
        if region.covers(x.shape):
            return part
        return self.add(Assembly([x, part], [Slice.whole(x.shape), region], x.shape, overlaps=True))[0]

    def pad(
        self,
        x: Value,
        widths: Sequence[tuple[int, int]],
        border: str = "constant",
        fill: Scalar | float = 0.0,
    ) -> Value:
        return self.add(Pad([x], list(widths), border, fill))[0] if any(map(any, widths)) else x


def _wrapped(number: float) -> int:
    """As a kernel's integer argument, whose lowest bits count."""
    return (int(number) + 2**63) % 2**64 - 2**63


def _number(number: Any, dtype: str) -> Any:
    if isinstance(number, Scalar):
        return number
    if dtype == "bool":
        number = deferred(bool, number)
    return deferred(_wrapped if dtype in (*INTEGER_TYPES, "bool") else float, number)


def _release(node: Node) -> None:
    """Takes back a replaced node's uses, and those of the nodes that only it needed."""
    unused = [node]
    while unused:
        for value in unused.pop().inputs:
            value.uses -= 1
            source = value.node
            if source and not isinstance(source, Foreign) and not any(v.uses for v in source.outputs):
                unused.append(source)

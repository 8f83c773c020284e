"""What a graph is made of. No node changes an array: each gives new values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..backends.place import Spec
from ..layout import Shape, Tensor, dense_strides, memory_order
from ..scalars.formulas import Formula, Loops, Scalar, operations
from .symbols import Size, any_symbolic, sizes_in
from .views import Look, Slice, is_broadcast, seen

if TYPE_CHECKING:
    from ..ops.declaration import Declaration


class Value:
    def __init__(self, layout: Tensor, node: Node | None = None, constant: bool = False) -> None:
        self.dtype, self.shape, self.node = layout.dtype, layout.shape, node  # an input has no node
        self.expect(layout.strides)
        self.constant = constant  # its memory holds the same in every run
        moves = isinstance(node, View) and node.inputs[0].moves
        self.moves: bool = moves or any_symbolic([layout.offset])  # with the sizes, within that memory
        self.uses = 0

    def expect(self, strides: Shape) -> None:
        """Notes the strides that it will probably get."""
        self.strides, self.layout = strides, Tensor("", self.dtype, self.shape, strides)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def viewed(self) -> Value:
        """The value that it is a view of, or itself."""
        value = self
        while isinstance(value.node, View):
            value = value.node.inputs[0]
        return value

    @property
    def is_fixed(self) -> bool:
        """The same in every run, whatever the sizes."""
        return self.constant and not self.moves and not any_symbolic(self.shape + self.strides)

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape, self.strides, None, aligned=True)

    def __repr__(self) -> str:
        return f"Value({self.dtype}{list(self.shape)})"


def dense(dtype: str, shape: Sequence[int], order: Sequence[int] | None = None) -> Tensor:
    return Tensor("", dtype, tuple(shape), dense_strides(shape, order))


def real_type(dtype: str) -> str:
    """What kernels compute in for arrays of this type."""
    return "float64" if dtype == "float64" else "float32"


def common_order(operands: Sequence[Tensor]) -> Shape:
    """That of an operand which is not broadcast. One that differs from C's was chosen, so it prevails."""
    plain = tuple(range(len(operands[0].shape)))
    if len(plain) < 2:
        return plain
    whole = [x for x in operands if not is_broadcast(x)] or operands
    return next((order for order in map(memory_order, whole) if order != plain), plain)


@dataclass(eq=False)
class Node:
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list, init=False)
    line = ""  # of the user's program, as the end of a message, if the front end has noted it

    def layouts(self) -> list[Tensor]:
        """Those of the outputs, given those of the inputs."""
        raise NotImplementedError

    @property
    def is_constant(self) -> bool:
        return all(value.is_fixed for value in self.inputs)

    @property
    def overwritten(self) -> list[Value]:
        """The inputs that it changes in place, unless a later node still reads them."""
        return []


def _varies(formula: Formula) -> bool:
    return any(isinstance(step.detail, (Scalar, Size)) for step in formula)


@dataclass(eq=False)
class View(Node):
    look: Look

    def layouts(self) -> list[Tensor]:
        return [seen(self.look, self.inputs[0].layout)]

    @property
    def is_constant(self) -> bool:
        (x,) = self.inputs
        return x.is_fixed or (x.constant and self.look.of(x.layout) is not None)


@dataclass(eq=False)
class Positions(Node):
    """The integers from zero on. Formulas work out any view of them, so they are seldom stored."""

    count: int

    def layouts(self) -> list[Tensor]:
        return [dense("int64", [self.count])]

    @property
    def is_constant(self) -> bool:
        return not any_symbolic([self.count])


@dataclass(eq=False)
class Elementwise(Node):
    """Its inputs have its shape already, and tables an axis more."""

    formula: Formula
    shape: Shape
    dtypes: list[str]
    real: str | None  # the type that its floats are computed in, if it has any
    order: Shape | None = None

    def layouts(self) -> list[Tensor]:
        alike = [x.layout for x in self.inputs if len(x.shape) == len(self.shape)]
        order = self.order or (common_order(alike) if alike else None)
        return [dense(dtype, self.shape, order) for dtype in self.dtypes]

    @property
    def sole_step(self) -> tuple[str, list[Any]]:
        """The name of its one operation, or else "", and the values and numbers that it takes."""
        steps, formula = operations(self.formula), self.formula
        if len(steps) != 1 or len(self.dtypes) > 1:
            return "", []
        leaves = (formula[at] for at in steps[0].operands)
        return steps[0].name, [self.inputs[x.detail] if x.name == "input" else x.detail for x in leaves]

    @property
    def is_constant(self) -> bool:
        return super().is_constant and not _varies(self.formula)


@dataclass(eq=False)
class Reduction(Node):
    """The reduced axes stay, with size 1. `reductions.reduced` has the kinds."""

    kind: str
    axes: Shape
    correction: float = 0  # of a variance's count

    def layouts(self) -> list[Tensor]:
        x = self.inputs[0]
        shape = [1 if axis in self.axes else n for axis, n in enumerate(x.shape)]
        return [dense("int64" if self.kind.startswith("arg") else x.dtype, shape, memory_order(x.layout))]


@dataclass(eq=False)
class Nest(Node):
    """Element-wise steps and reductions, once they are joined into one loop nest."""

    formula: Formula
    shape: Shape
    loops: Loops
    axes: list[tuple[int | None, ...]]  # of each input and then each output, where it has each of the nest's
    real: str | None

    def layouts(self) -> list[Tensor]:
        return [y.layout for y in self.outputs]


@dataclass(eq=False)
class Operation(Node):
    """One of dparrays' own."""

    declaration: Declaration[..., Any]
    names: list[str]  # of the inputs
    options: dict[str, Any]
    known_shapes: dict[object, dict[str, Tensor]] = field(repr=False)  # of all the graph's operations
    epilogue: Formula = ()  # of its value and its residual, in place of their sum's activation
    order: Shape | None = None  # of "out", if that is not left to the operation
    folded: tuple[str, ...] = ()  # what else it stands for
    results: list[str] = field(default_factory=list, init=False)  # the names of the outputs

    @property
    def name(self) -> str:
        return self.declaration.name

    @property
    def operands(self) -> dict[str, Value]:
        return dict(zip(self.names, self.inputs, strict=True))

    def layouts(self) -> list[Tensor]:
        operands = {name: x.spec for name, x in self.operands.items()}
        key = self.declaration, *operands.items(), repr(self.options)  # a model repeats its layers
        if key not in self.known_shapes:
            self.known_shapes[key] = self.declaration.shapes(operands, self.options)
        results = dict(self.known_shapes[key])
        if self.order:
            results["out"] = dense(results["out"].dtype, results["out"].shape, self.order)
        self.results = list(results)
        return list(results.values())

    @property
    def is_constant(self) -> bool:
        return super().is_constant and not _varies(self.epilogue) and not sizes_in([*self.options.values()])


@dataclass(eq=False)
class Update(Node):
    """An operation that changes some operands, or copies of them. Its outputs are their new contents."""

    declaration: Declaration[..., Any]
    names: list[str]  # of the inputs
    options: dict[str, Any]
    written: list[int]  # the inputs that it changes

    def layouts(self) -> list[Tensor]:
        return [dense(x.dtype, x.shape, memory_order(x.layout)) for x in self.overwritten]

    @property
    def overwritten(self) -> list[Value]:
        return [self.inputs[i] for i in self.written]

    @property
    def is_constant(self) -> bool:
        return False


@dataclass(eq=False)
class Assembly(Node):
    """Each input goes to a region of the output: a concatenation, or an array with a part replaced."""

    regions: list[Slice]
    shape: Shape
    overlaps: bool = False  # then later parts cover earlier ones

    def layouts(self) -> list[Tensor]:
        return [dense(self.inputs[0].dtype, self.shape, common_order([x.layout for x in self.inputs]))]

    @property
    def is_constant(self) -> bool:
        return super().is_constant and not self.overlaps  # so that a chain of writes can happen in place

    @property
    def overwritten(self) -> list[Value]:
        return self.inputs[: self.overlaps]


@dataclass(eq=False)
class Pad(Node):
    widths: list[tuple[int, int]]
    border: str  # "constant", or how `numpy.pad` names the others
    fill: float | Scalar = 0.0

    def layouts(self) -> list[Tensor]:
        (x,) = self.inputs
        shape = [n + sum(pair) for n, pair in zip(x.shape, self.widths, strict=True)]
        return [dense(x.dtype, shape, memory_order(x.layout))]

    @property
    def is_constant(self) -> bool:
        return (
            super().is_constant
            and not isinstance(self.fill, Scalar)
            and not sizes_in([self.widths, self.fill])
        )


@dataclass(eq=False)
class Foreign(Node):
    """A call that is left to the front end's library. It runs even if nothing uses its results."""

    target: Any  # what the front end needs to make the call
    wanted: list[Shape]  # the strides that it gets each input with
    results: list[Tensor]
    name: str
    reason: str
    is_pure: bool = False  # so that it may run at any time

    def layouts(self) -> list[Tensor]:
        return self.results

    @property
    def is_constant(self) -> bool:
        return False

"""What a graph is made of. No node changes an array: each gives new values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..backends.place import Spec
from ..layout import Shape, Tensor, dense_strides, memory_order
from ..scalars.formulas import Formula
from .expressions import Scalar
from .views import Look, Slice, is_broadcast, seen

if TYPE_CHECKING:
    from ..ops.declaration import Declaration


@dataclass(eq=False)
class Value:
    dtype: str
    shape: Shape
    strides: Shape  # those that it is expected to get
    node: Node | None = field(default=None, repr=False)  # None for an input
    constant: bool = False  # the same in every run
    uses: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def layout(self) -> Tensor:
        return Tensor("", self.dtype, self.shape, self.strides)

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape, self.strides, None, aligned=True)


def dense(dtype: str, shape: Sequence[int], order: Sequence[int] | None = None) -> Tensor:
    return Tensor("", dtype, tuple(shape), dense_strides(shape, order))


def real_type(dtype: str) -> str:
    """What kernels compute in for arrays of this type."""
    return "float64" if dtype == "float64" else "float32"


def common_order(operands: Sequence[Tensor]) -> Shape:
    """That of an operand which is not broadcast. One that differs from C's was chosen, so it prevails."""
    plain = tuple(range(len(operands[0].shape)))
    whole = [x for x in operands if not is_broadcast(x)] or operands
    return next((order for order in map(memory_order, whole) if order != plain), plain)


@dataclass(eq=False)
class Node:
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list, init=False)

    def layouts(self) -> list[Tensor]:
        """Those of the outputs, given those of the inputs."""
        raise NotImplementedError

    @property
    def is_constant(self) -> bool:
        return all(value.constant for value in self.inputs)


def _has_scalars(formula: Formula) -> bool:
    return any(isinstance(step[-1], Scalar) for step in formula)


@dataclass(eq=False)
class View(Node):
    look: Look

    def layouts(self) -> list[Tensor]:
        return [seen(self.look, self.inputs[0].layout)]


@dataclass(eq=False)
class Elementwise(Node):
    """Its inputs have its shape already."""

    formula: Formula
    shape: Shape
    dtypes: list[str]
    real: str  # the type that it computes in
    order: Shape | None = None

    def layouts(self) -> list[Tensor]:
        order = self.order or (common_order([x.layout for x in self.inputs]) if self.inputs else None)
        return [dense(dtype, self.shape, order) for dtype in self.dtypes]

    @property
    def is_constant(self) -> bool:
        return super().is_constant and not _has_scalars(self.formula)


@dataclass(eq=False)
class Operation(Node):
    """One of dparrays' own."""

    declaration: Declaration[..., Any]
    names: list[str]  # of the inputs
    options: dict[str, Any]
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
        results = self.declaration.shapes({name: x.spec for name, x in self.operands.items()}, self.options)
        if self.order:
            results["out"] = dense(results["out"].dtype, results["out"].shape, self.order)
        self.results = list(results)
        return list(results.values())

    @property
    def is_constant(self) -> bool:
        return super().is_constant and not _has_scalars(self.epilogue)


@dataclass(eq=False)
class Assembly(Node):
    """Each input goes to a region of the output: a concatenation, or an array with a part replaced."""

    regions: list[Slice]
    shape: Shape
    overlaps: bool = False  # then later parts cover earlier ones

    def layouts(self) -> list[Tensor]:
        return [dense(self.inputs[0].dtype, self.shape, common_order([x.layout for x in self.inputs]))]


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
        return super().is_constant and not isinstance(self.fill, Scalar)


@dataclass(eq=False)
class Foreign(Node):
    """A call that is left to the front end's library. It runs even if nothing uses its results."""

    call: Callable[[list[Any]], Sequence[Any]]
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

"""An element-wise expression as plain data, and its meaning in a kernel.

A formula is a tuple of typed steps. A step names a primitive, which it applies to earlier steps, or else is:

    "input"       an element of the operand whose index is its `detail`
    "number"      in a graph, the number or `Scalar` that is its `detail`
    "parameter"   in a kernel, the number with that index, which is given at run time
    "bits"        likewise for a real whose bits are in an integer, so that it may change with each run
    "literal"     a number that is compiled in, as text
    "cast"        what would be left of its operand in an array of its type
    "slope"       a derivative: `detail` has the primitive's name and the index of the operand
    "check"       its second operand; an error unless the first is true. `detail` has the rule and the error.
    "read"        of an input whose type is "table", the element at an index
    "reduce"      its operand, combined along some axes as the `Fold` in `detail` says
    "result"      one that is stored, in this order

Operands are converted to the step's type, but for a comparison's and for the condition of a "select". All
floats have the precision of the launch, and the type "real" says no more than that.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..language import Vec
from ..language.typed import cast, from_bits, kind_of, rounded
from .primitives import PRIMITIVES


class Step(NamedTuple):
    name: str
    dtype: str = "real"
    operands: tuple[int, ...] = ()  # the positions of earlier steps
    detail: Any = None


Formula = tuple[Step, ...]
TABLE = "table"  # an input with one more axis than the others, last, along which it is read at an index


ROW, INNER = "row", "inner"
_DIVISIONS = ("pow", "floordiv", "truncdiv", "fmod", "remainder", "mod")  # slow even for integers


class Loops(NamedTuple):
    """How many of a loop nest's last axes are its row, its inner loop, and unrolled."""

    row: int = 0
    inner: int = 0
    short: int = 0


class Fold(NamedTuple):
    # A primitive; "argmax" or "argmin", whose second operand is the position; or "exp_sum", which adds up
    # exp(x - max(x)) times its second operand in one pass.
    kind: str
    loop: str  # ROW, INNER or ""
    short: tuple[int, ...]  # the unrolled axes that it also runs over, counted from the end


@dataclass(frozen=True)
class Scalar:
    """One of the numbers that each run is given."""

    index: int


class Steps:
    """A formula in the making. Its methods return the positions of steps."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._inputs: dict[int, int] = {}

    def add(self, name: str, dtype: str, *operands: int, detail: Any = None) -> int:
        self.steps.append(Step(name, dtype, operands, detail))
        return len(self.steps) - 1

    def apply(self, name: str, dtype: str, *operands: int, slope: int | None = None) -> int:
        """A primitive, or its slope by one operand."""
        if slope is None:
            return self.add(name, dtype, *operands)
        return self.add("slope", dtype, *operands, detail=(name, slope))

    def input(self, index: int, dtype: str = "real") -> int:
        if index not in self._inputs:
            self._inputs[index] = self.add("input", dtype, detail=index)
        return self._inputs[index]

    def splice(self, formula: Formula, inputs: Sequence[int]) -> list[int]:
        """The results of another formula, whose inputs are these steps."""
        places, results = list[int](), []
        for name, dtype, operands, detail in formula:
            if name == "input":
                places.append(inputs[detail])
            elif name == "result":
                places.append(places[operands[0]])
                results.append(places[-1])
            else:
                places.append(self.add(name, dtype, *[places[at] for at in operands], detail=detail))
        return results

    def finish(self, *results: int) -> Formula:
        return (*self.steps, *(Step("result", self.steps[at].dtype, (at,)) for at in results))


def copying(dtype: str) -> Formula:
    return Step("input", dtype, (), 0), Step("result", dtype, (0,))


def operations(formula: Formula) -> list[Step]:
    return [step for step in formula if step.operands and step.name != "result"]


def is_costly(step: Step) -> bool:
    """Whether it takes more than a few instructions."""
    primitive = PRIMITIVES.get(step.detail[0] if step.name == "slope" else step.name)
    return not primitive.cheap if primitive else step.name in ("cast", "read")


def cost_of(step: Step) -> int:
    """Roughly, in additions."""
    primitive = PRIMITIVES.get(step.name)
    is_quick = primitive and (primitive.cheap or primitive.integers) and step.name not in _DIVISIONS
    return 1 if is_quick or step.name in ("cast", "check") else 8


def results_of(formula: Formula) -> list[int]:
    return [at for at, step in enumerate(formula) if step.name == "result"]


def upstream(formula: Formula, wanted: Iterable[int], known: Container[int] = ()) -> list[int]:
    """The positions of these steps and of all that they need, in order, short of those that are known."""
    found, waiting = set[int](), list(wanted)
    while waiting:
        if (at := waiting.pop()) not in found and at not in known:
            found.add(at)
            waiting += formula[at].operands
    return sorted(found)


def restricted(formula: Formula, stored: Sequence[int]) -> tuple[Formula, list[int]]:
    """The formula whose results are these steps, and the inputs that it keeps, which go first."""
    kept, places, inputs = Steps(), dict[int, int](), list[int]()
    for at in sorted(upstream(formula, stored), key=lambda at: bool(formula[at].operands)):
        name, dtype, operands, detail = formula[at]
        if name == "input":
            inputs.append(detail)
            detail = len(inputs) - 1
        places[at] = kept.add(name, dtype, *map(places.__getitem__, operands), detail=detail)
    return kept.finish(*map(places.__getitem__, stored)), inputs


def levels_of(formula: Formula) -> list[int]:
    """How many passes over a row have to end before each step is known."""
    levels: list[int] = []
    for name, _, operands, detail in formula:
        levels.append(
            max((levels[at] for at in operands), default=0) + (name == "reduce" and detail.loop == ROW)
        )
    return levels


def parametrized(
    formula: Formula, variable: Callable[[Scalar, str], Any] | None = None
) -> tuple[Formula, tuple[Any, ...]]:
    """As kernels take it: with its numbers as parameters, so that others compile nothing.

    `variable` gives the parameter for a `Scalar` of a type.
    """
    steps, numbers = [], list[Any]()
    for name, dtype, operands, detail in formula:
        is_real = dtype != TABLE and kind_of(dtype) == "real"
        if name == "number":
            varies = variable and type(detail) is Scalar
            numbers.append(variable(detail, dtype) if variable and varies else detail)
            name, detail = "bits" if varies and is_real else "parameter", len(numbers) - 1
        steps.append(Step(name, "real" if is_real and name != "cast" else dtype, operands, detail))
    return tuple(steps), tuple(numbers)


def tables_of(formula: Formula) -> list[int]:
    """The indices of those inputs."""
    return [step.detail for step in formula if step.dtype == TABLE]


def describe(formula: Formula) -> str:
    labels = {"cast": "as {0.dtype}", "slope": "slope of {0.detail[0]}", "reduce": "reduce by {0.detail[0]}"}
    return ", ".join(labels.get(step.name, step.name).format(step) for step in operations(formula)) or "copy"


def evaluate(formula: Formula, inputs: Sequence[Any], parameters: Sequence[Any]) -> list[Vec]:
    """For unrolled functions: the results of a formula that reads no table and reduces nothing."""
    values = list[Vec]()
    for step in formula:
        operands = [inputs[step.detail]] if step.name == "input" else [values[at] for at in step.operands]
        values.append(value_of(step, operands, parameters))
    return [values[at] for at in results_of(formula)]


def value_of(step: Step, operands: Sequence[Any], parameters: Sequence[Any]) -> Vec:
    name, dtype, _, detail = step
    if name in ("parameter", "bits"):
        return cast(parameters[detail] if name == "parameter" else from_bits(parameters[detail]), dtype)
    if name == "literal":
        return cast(float(detail), dtype)
    if name in ("input", "cast", "check", "result"):
        return cast(rounded(operands[0], dtype) if name == "cast" else operands[-1], dtype)
    primitive, slope = detail or (name, None)
    return apply(primitive, dtype, operands, slope)


def apply(name: str, dtype: str, operands: Sequence[Any], slope: int | None = None) -> Vec:
    """For unrolled functions: a primitive's value, or its slope by one operand, in this type."""
    primitive, lanes, kind = PRIMITIVES[name], max(getattr(x, "lanes", 1) for x in operands), kind_of(dtype)
    if primitive.compares:
        kinds = {x.kind for x in operands}
        kind = kinds.pop() if len(kinds) == 1 else "real"
    given = [cast(x, "uint8" if kind == "mask" else kind, lanes) for x in operands]
    if name == "select":
        given[0] = cast(operands[0], "bool")
    value = primitive.floats if kind == "real" else primitive.integers
    arithmetic = value if slope is None else primitive.slopes[slope]
    assert arithmetic
    return cast(arithmetic(*given), dtype, lanes)

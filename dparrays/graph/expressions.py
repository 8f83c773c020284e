"""Building and taking apart formulas. In a graph, a "constant" step holds its number itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..scalars.activations import DEFINITIONS, Activation
from ..scalars.formulas import LEAVES, Formula, Step

COPY: Formula = (("input", 0), ("result", 0))


@dataclass(frozen=True)
class Scalar:
    """One of the numbers that each run is given."""

    index: int


class Steps:
    """A formula in the making. Its methods return the positions of steps."""

    def __init__(self) -> None:
        self.steps: list[Step] = []

    def add(self, *step: Any) -> int:
        if step[0] == "input" and step in self.steps:
            return self.steps.index(step)
        self.steps.append(step)
        return len(self.steps) - 1

    def splice(self, formula: Formula, inputs: Sequence[int]) -> list[int]:
        """The results of another formula, whose inputs are these steps."""
        places, results = [], []
        for name, *rest in formula:
            if name == "input":
                places.append(inputs[rest[0] if rest else 0])
            elif name == "result":
                places.append(places[rest[0]])
                results.append(places[-1])
            else:
                places.append(self.add(name, *(rest if name in LEAVES else (places[at] for at in rest))))
        return results

    def activate(self, activation: Activation, position: int) -> int:
        numbers = activation.parameters
        if activation.formula:
            inline = (
                ("constant", numbers[step[1]]) if step[0] == "constant" and type(step[1]) is int else step
                for step in activation.formula
            )
            return self.splice(tuple(inline), [position])[0]
        if activation.is_identity:
            return position
        return self.add(activation.name, position, *(self.add("constant", number) for number in numbers))

    def finish(self, *results: int) -> Formula:
        return (*self.steps, *(("result", position) for position in results))


def operations(formula: Formula) -> list[Step]:
    return [step for step in formula if step[0] not in (*LEAVES, "result")]


def describe(formula: Formula) -> str:
    return ", ".join(step[0] for step in operations(formula)) or "copy"


def parametrized(formula: Formula, variable: Callable[[Scalar], Any]) -> tuple[Formula, tuple[Any, ...]]:
    """With its numbers taken out as parameters, so that others compile nothing."""
    steps, parameters = [], []
    for step in formula:
        if step[0] == "constant" and not isinstance(step[1], str):
            varies = isinstance(step[1], Scalar)
            parameters.append(variable(step[1]) if varies else step[1])
            step = ("bits" if varies else "constant", len(parameters) - 1)
        steps.append(step)
    return tuple(steps), tuple(parameters)


def _readers(formula: Formula, leaf: Step) -> Iterator[int]:
    for position, (name, *rest) in enumerate(formula):
        if name not in LEAVES and any(formula[at] == leaf for at in rest):
            yield position


def of_the_sum(epilogue: Formula) -> Formula | None:
    """An epilogue as a function of its value plus its residual, if it is one."""
    if ("input", 1) not in epilogue:
        return epilogue
    first, second = (list(_readers(epilogue, ("input", i))) for i in range(2))
    if first != second or len(first) != 1 or epilogue[first[0]][0] != "add":
        return None
    steps = Steps()
    as_input = (*epilogue[: first[0]], ("input", 0), *epilogue[first[0] + 1 :])
    return steps.finish(*steps.splice(as_input, [steps.add("input", 0)] * 2))


def as_activation(epilogue: Formula, variable: Callable[[Scalar], Any]) -> Activation:
    """By its name if it has one, so that it shares its kernels with plain calls."""
    formula, parameters = parametrized(of_the_sum(epilogue) or epilogue, variable)
    count = len(parameters)
    name = formula[-2][0] if len(formula) > 2 else "identity"
    constants = (("constant", i) for i in range(count))
    named = (("input", 0), *constants, (name, *range(count + 1)), ("result", count + 1))
    if formula == COPY or (formula == named and name in DEFINITIONS):
        return Activation(name, parameters)
    return Activation("function", parameters, formula)

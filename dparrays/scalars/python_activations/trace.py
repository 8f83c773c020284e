"""Recording a function's arithmetic, on every way through its branches."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, NoReturn

from ..formulas import Formula, Steps

MOST_PATHS, MOST_STEPS = 256, 8000
MOST_CONSTANTS = 64  # given at run time; any more are compiled in
_Entry = tuple[Any, ...]  # of a tape: a name, and then a number as text or the positions of operands


class Habits(NamedTuple):
    """Bytecode features that tracing cannot intercept."""

    names: frozenset[str]
    handles_errors: bool
    tests_identity: bool  # of anything but None


@functools.lru_cache(maxsize=256)
def habits_of(code: CodeType) -> Habits:
    """Of the code and of the functions defined in it."""
    inner = [habits_of(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    instructions = list(dis.get_instructions(code))
    handles = any(i.opname in ("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH") for i in instructions)
    tests = any(
        second.opname == "IS_OP" and (first.opname, first.argval) != ("LOAD_CONST", None)
        for first, second in itertools.pairwise(instructions)
    )
    names = frozenset(code.co_names).union(*(habits.names for habits in inner))
    return Habits(names, handles, tests or any(habits.tests_identity for habits in inner))


def _operator(name: str, *, swapped: bool = False) -> Callable[[Term, Term | float], Term]:
    return lambda self, other: self.trace.step(name, *((other, self) if swapped else (self, other)))


class Term:
    """A real number on the device, in IEEE arithmetic. A Python number that it meets is compiled in.

    It has a position on each of its trace's two tapes.
    """

    def __init__(self, trace: Trace, by_value: int, by_use: int) -> None:
        self.trace, self.by_value, self.by_use = trace, by_value, by_use

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "truediv"))
    __rtruediv__ = _operator("truediv", swapped=True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __and__ = __mul__

    def __or__(self, other: Term) -> Term:
        return self.select(1.0, other)

    def __abs__(self) -> Term:
        return self.call("abs")

    def call(self, name: str, *others: Term | float) -> Term:
        return self.trace.step(name, self, *others)

    def select(self, yes: Term | float, no: Term | float) -> Term:
        return self.trace.step("select", self, yes, no)

    def __bool__(self) -> bool:
        return self.trace.decide(self)


class Trace:
    """Two tapes of the same steps.

    On `by_value`, equal constants are one, so a condition that is tested twice is decided once. On
    `by_use`, each use of a constant is its own, so the formula stays the same when their values change.
    """

    def __init__(self, tests_identity: bool) -> None:
        self.known_to_test_identity = tests_identity
        self.by_value: dict[_Entry, int] = {}
        self.by_use: dict[_Entry, int] = {}
        self.paths = 0
        self.refusal: TypeError | None = None
        self._begin({})

    def _begin(self, decided: dict[int, bool]) -> None:
        self.decided = decided  # by the condition's position
        self.conditions: dict[int, Term] = {}  # met on this run
        self.path, self.uses = 1, 0  # a bit for each decision so far, and the count of constants
        self.failure: Exception | None = None
        self.in_array, self.tests_identity = False, self.known_to_test_identity

    def _record(self, by_value: _Entry, by_use: _Entry) -> Term:
        if len(self.by_value) > MOST_STEPS or len(self.conditions) > MOST_PATHS:
            self.refuse("it is too long, or has a loop whose length depends on its argument")
        first = self.by_value.setdefault(by_value, len(self.by_value))
        return Term(self, first, self.by_use.setdefault(by_use, len(self.by_use)))

    def step(self, name: str, *operands: Term | float) -> Term:
        terms = [operand if isinstance(operand, Term) else self.literal(operand) for operand in operands]
        return self._record((name, *(t.by_value for t in terms)), (name, *(t.by_use for t in terms)))

    def literal(self, value: float) -> Term:
        step = "literal", repr(float(value))
        return self._record(step, step)

    def constant(self, value: float) -> Term:
        """One of the caller's numbers."""
        self.uses += 1
        return self._record(("given", repr(value)), ("given", repr(value), self.path, self.uses))

    def refuse(self, reason: str) -> NoReturn:
        """It holds even if the function catches the error."""
        self.refusal = self.refusal or TypeError(reason)
        raise self.refusal

    def fail_if(self, condition: Term, error: type[Exception]) -> None:
        """Raise where Python would, for the function to catch."""
        if condition:
            self.failure = error()
            raise self.failure

    def decide(self, condition: Term) -> bool:
        """As was decided before this run, and otherwise true."""
        if self.in_array:  # NumPy compares objects by other rules than numbers
            self.refuse("it compares after putting its argument in an array")
        decision = self.decided.get(condition.by_value, True)
        if condition.by_value not in self.conditions:
            self.conditions[condition.by_value], self.path = condition, 2 * self.path + decision
        return decision

    def callers(self) -> Iterator[FrameType]:
        """The frames of the traced function, and of what it has called."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code is not Trace._run.__code__:
            if not (frame.f_globals.get("__package__") or "").startswith((__package__, "numpy.")):
                yield frame
            frame = frame.f_back

    def _run(self, function: Callable[[Term], Term], decided: dict[int, bool]) -> Term | None:
        """None if Python has no value on this way. The other way's IEEE arithmetic then stands for it."""
        self.paths += 1
        if self.paths > MOST_PATHS:
            self.refuse(f"it has more than {MOST_PATHS} ways through its branches")
        self._begin(decided)
        try:
            result = function(self.step("input"))
        except Exception as error:
            if error is not self.failure:
                raise self.refusal or error from None
            result = None
        if self.refusal:
            raise self.refusal
        return result

    def _explore(self, function: Callable[[Term], Term], decided: dict[int, bool]) -> Term | None:
        result, met = self._run(function, decided), list(self.conditions.values())
        for depth in reversed(range(len(decided), len(met))):
            before = {condition.by_value: decided.get(condition.by_value, True) for condition in met[:depth]}
            other = self._explore(function, before | {met[depth].by_value: False})
            if other is not None:
                result = other if result is None else met[depth].select(result, other)
        return result

    def formula_of(self, function: Callable[[Term], Term]) -> tuple[Formula, tuple[float, ...]]:
        result = self._explore(function, {})
        if result is None:
            self.refuse("it raises an error for every argument")
        entries = _needed(list(self.by_use), result.by_use)
        if sum(entry[0] == "given" for entry in entries) > MOST_CONSTANTS:
            entries = _needed(list(self.by_value), result.by_value)
        steps, constants = Steps(), list[float]()
        for name, *rest in entries:
            if name == "given" and len(constants) < MOST_CONSTANTS:
                steps.add("parameter", "real", detail=len(constants))
                constants.append(float(rest[0]))
            elif name in ("given", "literal"):
                steps.add("literal", "real", detail=rest[0])
            elif name == "input":
                steps.input(0)
            else:
                steps.add(name, "real", *rest)
        return steps.finish(len(entries) - 1), tuple(constants)


def _operands(entry: _Entry) -> tuple[Any, ...]:
    return () if entry[0] in ("given", "literal") else entry[1:]


def _needed(tape: list[_Entry], result: int) -> list[_Entry]:
    """The entries that lead to the result, which comes last."""
    needed = {result}
    for position in range(result, -1, -1):
        if position in needed:
            needed.update(_operands(tape[position]))
    moved = {old: new for new, old in enumerate(sorted(needed))}
    entries = (tape[old] for old in moved)
    return [(each[0], *(moved[at] for at in each[1:])) if _operands(each) else each for each in entries]

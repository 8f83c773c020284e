"""How the library's kernels refuse a bad value that only the device sees, such as an index."""

from __future__ import annotations

from typing import Any

from .control import when
from .values import EMITTER, Struct


class Report(int):
    """Among a launch's arguments, the place for the address at which a kernel notes a bad value."""

    rule: str
    error: type[Exception]

    def check(self, is_broken: int, value: int) -> None:
        """Takes the two words at the address."""
        if is_broken:
            raise self.error(f"{self.rule}, but one is {value}")


class Complaint(Struct):
    """An argument that states a rule, such as "indices must not be negative". Its words are a constant.

    A broken rule raises `error` once the program's launches have ended. On NVIDIA, where nobody waits unless
    they ask to, it is otherwise a device-side assertion, which every later wait raises, as PyTorch's do.
    """

    parts, facts = ("report",), ("rule",)

    def __init__(self, rule: str, error: type[Exception] = ValueError) -> None:
        self.report: Any = Report()
        self.rule = self.report.rule = rule
        self.report.error = error

    def unless(self, holds: Any, value: int) -> None:
        """The kernel may go on, so it still has to skip or clamp the value."""
        when(holds ^ True, lambda: EMITTER.get().complain(self, value))

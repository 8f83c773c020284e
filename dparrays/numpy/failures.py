"""Errors that only a run can find, such as a bad index.

A kernel notes one and goes on, and the error is raised at the end. NumPy would have stopped, so each later
write to an array of the caller's depends on there having been none.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..graph.complexes import each
from ..graph.nodes import Elementwise, Foreign, Value
from ..graph.reductions import reduced
from ..layout import memory_order
from .arrays import Traced
from .masks import same_values

if TYPE_CHECKING:
    from .tracer import Tracer

LEAST, MOST = -(2**63), 2**63 - 1


class Failures:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self._expected: list[tuple[Value, range, str, type[Exception]]] = []
        self._met: set[tuple[Value, range]] = set()  # layers write at the same positions
        self._none: Value | None = None

    def expect(self, integers: Value, allowed: range, rule: str, error: type[Exception]) -> None:
        """Notes what a node checks. That costs nothing unless a write follows."""
        if integers.size and (integers, allowed) not in self._met:
            self._met.add((integers, allowed))
            self._expected.append((integers, allowed, rule, error))

    def are_none(self) -> Value | None:
        """One truth value, or None if nothing can have failed so far."""
        for expected in self._expected:
            holds = self._holds(*expected)
            self._none = self.tracer.graph.map("logical_and", self._none, holds) if self._none else holds
        self._expected.clear()
        return self._none

    def checked(self, result: Any, counts: Any, rule: str, error: type[Exception] = ValueError) -> Traced:
        """The result, with an error if any of the counts or truth values is zero."""
        t = self.tracer
        y, expected = t.traced(result), (t.value(counts, "int64"), range(1, MOST), rule, error)
        if not expected[0].size:
            return y
        self.expect(*expected)
        holds = self._holds(*expected)
        value = each(lambda x: t.graph.map("select", holds, x, 0, dtype=x.dtype), y.value)
        return Traced.new(t, value, memory_order(y.layout), y.is_scalar)

    def keep_unused_checks(self) -> None:
        """NumPy raises even if a result is empty or never used. So such checks get their own outputs."""
        t, graph = self.tracer, self.tracer.graph
        needed, checks = {*graph.outputs}, list[Value]()
        for node in reversed(graph.nodes):
            if isinstance(node, Foreign) or any(y.size and y in needed for y in node.outputs):
                needed.update(node.inputs)
            if isinstance(node, Elementwise) and node.sole_step[0] == "check":
                checks += (y for y in node.outputs if y.size)
        for y in [y for y in checks if y not in needed]:
            is_known = y.constant and not t.sources([y])  # and has been checked while tracing
            if not is_known and not any(same_values(y, other) for other in checks if other in needed):
                needed.add(y)
                graph.output(reduced(graph, y, "max", tuple(range(len(y.shape))), False) if y.shape else y)

    def _holds(self, integers: Value, allowed: range, rule: str, error: type[Exception]) -> Value:
        graph, x = self.tracer.graph, self.tracer.graph.cast(integers, "int64")
        ends = graph.map("ge", x, allowed.start, dtype="bool"), graph.map("lt", x, allowed.stop, dtype="bool")
        wrong = graph.map(
            "select",
            graph.map("logical_and", *ends),
            LEAST,
            graph.map("maximum", x, LEAST + 1),
            dtype="int64",
        )
        worst = reduced(graph, wrong, "max", tuple(range(len(x.shape))), False) if x.shape else wrong
        checked = graph.checked(worst, graph.map("eq", worst, LEAST, dtype="bool"), rule, error)
        return graph.map("eq", checked, LEAST, dtype="bool")

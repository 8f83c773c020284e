"""Reductions over any axes of an array: over the longest first, in pieces, and then over what that leaves."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .... import language as lang
from ....language import Vec
from ....layout import Tensor, memory_order, merge_axes
from ....planning.plan import Plan, ceil_div
from . import Reduction, Values, each
from .row import Elements, Row
from .rows import Arrays, broadcast, piece_length, plan_rows
from .sums import PLAIN_AND_COARSE, coarse, quotients

Entry = Callable[[Elements, Any], Values]  # what a reduction includes, from the elements and the scalars
Conclusion = Callable[[Values, Any], dict[str, Vec]]  # the outputs, from its last state and the scalars
_EXTREMES = {"max": each(lang.larger, -math.inf), "min": each(lang.smaller, math.inf)}


def plan_reduction(
    plan: Plan,
    family: str,
    reduction: Reduction,
    entry: Entry,
    conclude: Conclusion,
    inputs: Arrays,
    outputs: Arrays,
    scalars: Any = (),
) -> None:
    """Over the axes along which the outputs have one element. Inputs broadcast against the first."""
    given = {name: t for name, t in (*inputs.items(), *outputs.items()) if t}
    shape, stem = next(iter(given.values())).shape, "odd" if "even0" in inputs else "even"
    fields = tuple(f"{stem}{i}" for i in range(len(reduction.identity)))  # named apart from the last launch's
    views = (
        t.pick([None, *range(len(t.shape))])
        for t in merge_axes(*(broadcast(t, shape) for t in given.values()))
    )
    merged = dict(zip(given, views, strict=True))
    inputs, results = (
        {name: merged[name] for name in names if name in merged} for names in (inputs, outputs)
    )
    x, y = next(iter(merged.values())), next(iter(results.values()))
    reduced = [axis for axis, stride in enumerate(y.strides) if axis and not stride]
    axis = max(reduced, key=x.shape.__getitem__, default=0)
    span = piece_length(plan, family, x, axis)
    pieces, row = max(ceil_div(x.shape[axis], span), 1), range(axis, axis + 1)
    kept = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
    results = {name: t.view(kept, t.strides) for name, t in results.items()}

    def finish(row: Row, scalars: Any) -> None:
        row.record(conclude(row.reduce(reduction, lambda elements: entry(elements, scalars)), scalars))

    def leave_states(row: Row, scalars: Any) -> None:
        state = row.reduce(reduction, lambda elements: entry(elements, scalars))
        row.record(dict(zip(fields, state, strict=True)))

    def read_state(elements: Elements, _scalars: Any) -> Values:
        return tuple(getattr(elements, name) for name in fields)

    if pieces == 1 and len(reduced) <= 1:
        plan_rows(plan, family, finish, row, inputs, results, scalars, span=0)
        return
    left, order = (*x.shape[:axis], pieces, *x.shape[axis + 1 :]), memory_order(x)
    states = {name: plan.scratch(left, order=order) for name in fields}
    plan_rows(plan, family, leave_states, row, inputs, states, scalars, span)
    combining = reduction._replace(include=reduction.combine)
    plan_reduction(plan, family, combining, read_state, conclude, states, results, scalars)


def plan_extremes(plan: Plan, family: str, x: Tensor, y: Tensor, kind: str) -> None:
    """The "max" or "min", over the axes along which y has one element."""
    steps = lambda elements, _: (elements.x,), lambda state, _: {"y": state[0]}
    plan_reduction(plan, family, _EXTREMES[kind], *steps, {"x": x}, {"y": y})


def _summands(elements: Elements, _divisor: Vec) -> Values:
    return elements.x, coarse(elements.x)


def _quotient(sums: Values, divisor: Vec) -> dict[str, Vec]:
    return {"y": quotients(sums, True, divisor)[0]}


def plan_sums(plan: Plan, family: str, x: Tensor, y: Tensor, divisor: float = 1.0) -> None:
    """Over the axes along which y has one element."""
    plan_reduction(plan, family, PLAIN_AND_COARSE, _summands, _quotient, {"x": x}, {"y": y}, divisor)

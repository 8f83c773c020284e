"""Writes a formula along the rows of some arrays as arithmetic, for the `fused` block or for a graph.

    def softmax(t):
        e = t("fast_exp", (x := t.read(problem.x)) - t.reduce("maximum", x))
        return [(problem.y, e / t.reduce("add", e))]

A Python float is compiled in. Numbers that vary go through `t.number`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias

from ...dtypes import INDEX_TYPES
from ...layout import Tensor, memory_order
from ...planning.plan import Plan
from ...scalars.activations import IDENTITY, Activation
from ...scalars.formulas import ROW, Fold, Loops, Steps, restricted
from ...scalars.primitives import PRIMITIVES
from .copy import packed, packed_result, plan_copy
from .fused import Fused, plan_fused, unbroadcast
from .reduce.sums import COARSE_UNIT

Results: TypeAlias = "list[tuple[Tensor | None, Term]]"  # those for None are dropped
_LONGEST_LAZY = 1 << 15  # rows: longer ones may be cut into stages, which skip nothing


class Term:
    def __init__(self, terms: Terms, at: Any) -> None:
        self.terms, self.at = terms, at  # a step's position, or a graph's value

    def __add__(self, other: Term | float) -> Term:
        return self.terms("add", self, other)

    def __sub__(self, other: Term | float) -> Term:
        return self.terms("sub", self, other)

    def __mul__(self, other: Term | float) -> Term:
        return self.terms("mul", self, other)

    def __truediv__(self, other: Term | float) -> Term:
        return self.terms("truediv", self, other)


class Terms:
    """If it is `lazy`, a row skips the passes whose sums are all `sum_unless` something that holds."""

    def __init__(self, real: str, activation: Activation = IDENTITY, lazy: bool = False) -> None:
        self.real, self.activation, self.lazy, self.steps = real, activation, lazy, Steps()
        self.operands, self.parameters = list[Tensor](), list(activation.parameters)

    def __call__(self, name: str, *operands: Term | float, slope: int | None = None) -> Term:
        steps, dtype = self.steps, "bool" if PRIMITIVES[name].compares else "real"
        at = [x.at if isinstance(x, Term) else steps.add("literal", "real", detail=repr(x)) for x in operands]
        return Term(self, steps.apply(name, dtype, *at, slope=slope))

    def read(self, x: Tensor) -> Term:
        self.operands += [x] * (x not in self.operands)
        return Term(self, self.steps.input(self.operands.index(x)))

    def number(self, value: float) -> Term:
        self.parameters.append(float(value))
        return Term(self, self.steps.add("parameter", "real", detail=len(self.parameters) - 1))

    def reduce(self, kind: str, x: Term) -> Term:
        return Term(self, self.steps.add("reduce", "real", x.at, detail=Fold(kind, ROW, ())))

    def activated(self, x: Term, slope: int | None = None) -> Term:
        name, parameters, formula = self.activation
        if formula:  # its parameters are the first of ours
            return Term(self, self.steps.splice(formula, [x.at])[0])
        return self(name, x, *map(self.number, parameters), slope=slope)

    def sum_unless(self, spared: Term | None, x: Term) -> Term:
        return self.reduce("add", self("select", spared, 0.0, x) if spared else x)

    def scaled_sums(self, products: Sequence[Sequence[Term]], scale: Term | float, wide: bool) -> list[Term]:
        """The sum of each, times `scale`. If `wide`, the sums alone may overflow: see `reduce/sums.py`."""
        plain = [self.reduce("add", functools.reduce(Term.__mul__, factors)) for factors in products]
        if not wide:
            return [total * scale for total in plain]
        all_fit = self("isfinite", functools.reduce(Term.__add__, plain)) if self.lazy else None
        coarse = (functools.reduce(Term.__mul__, rest, a * (1 / COARSE_UNIT)) for a, *rest in products)
        rough = (self.sum_unless(all_fit, x) * scale * COARSE_UNIT for x in coarse)
        return [self("select", self("isfinite", a), a * scale, b) for a, b in zip(plain, rough, strict=True)]


def plan_terms(
    plan: Plan,
    family: str,
    x: Tensor,
    axes: Collection[int],
    define: Callable[[Terms], Results],
    activation: Activation = IDENTITY,
    may_skip: bool = True,
) -> None:
    """Rows run over these `axes` of x. Other arrays broadcast against x, and are copied into its order."""
    if not x.size:
        return
    order, length = memory_order(x), math.prod(x.shape[axis] for axis in axes)
    fastest = next((axis for axis in order[::-1] if x.shape[axis] > 1), None)
    t = Terms(
        plan.real, activation, may_skip and family == "cpu" and fastest in axes and length <= _LONGEST_LAZY
    )
    results = [(y, term.at) for y, term in define(t) if y]
    stored = [t.steps.add("identity", y.dtype, at) if y.dtype in INDEX_TYPES else at for y, at in results]
    formula, inputs = restricted(tuple(t.steps.steps), stored)
    loops = [*(axis for axis in range(len(x.shape)) if axis not in axes), None, *axes]  # a row, in any case

    def suits(y: Tensor) -> bool:
        return (
            family == "reference" or fastest is None or y.shape[fastest] == 1 or y.strides[fastest] in (0, 1)
        )

    def in_loops(y: Tensor) -> Tensor:
        return y.view(x.shape, [s if n > 1 else 0 for n, s in zip(y.shape, y.strides, strict=True)]).pick(
            loops
        )

    with ExitStack() as stack:
        read = [t.operands[i] for i in inputs]
        read = [y if suits(y) else packed(plan, unbroadcast(y), order) for y in read]
        written = [y if suits(y) else stack.enter_context(packed_result(plan, y, order)) for y, _ in results]
        views = [*map(in_loops, read)], [*map(in_loops, written)]
        plan_fused(plan, family, Fused(formula, tuple(t.parameters), *views, Loops(row=len(axes) + 1)))


def plan_sums(plan: Plan, family: str, x: Tensor, y: Tensor, divisor: float = 1.0) -> None:
    """Over the axes along which y has one element."""
    if not x.size:
        plan_copy(plan, plan.filled(y.shape), y)
        return
    axes = [axis for axis, size in enumerate(y.shape) if size == 1]

    def define(t: Terms) -> Results:
        total, rough = t.reduce("add", t.read(x)), t.reduce("add", t.read(x) * (1 / COARSE_UNIT))
        fits = t("isfinite", total)
        return [
            (y, t("select", fits, total, rough) / t.number(divisor) * t("select", fits, 1.0, COARSE_UNIT))
        ]

    plan_terms(plan, family, x, axes, define)

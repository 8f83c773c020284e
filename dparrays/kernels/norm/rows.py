"""Layer norm and RMS norm as formulas. They are those of group norm, with a row for a group.

    forward   reduce x to a pivot, then x - pivot and its square;  write y, and the standardizer if it is kept
    backward  the same, unless it was kept;  reduce g * weight and g * weight * z;  write dx
              a further launch sums g and g * z over the rows, for the bias and the weight

The RMS norm has no pivot, mean or level. Each array is read or written once, and x and the gradient once more
for the parameters. A CPU first tries a pivot of zero and plain sums, which nearly always will do.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from ...layout import Tensor, memory_order
from ...planning.plan import Plan
from ...problems import Backward, RowNorm
from ..blocks.copy import plan_copy
from ..blocks.reduce.moments import Moments, range_for
from ..blocks.reduce.sums import FLOOR, can_overflow
from ..blocks.terms import Results, Term, Terms, plan_terms

KEPT = ("double_scale", "half_mean", "shift")  # as in a `Standardizer`. The RMS norm has only the first.


def _length(problem: RowNorm) -> int:
    return math.prod(problem.x.shape[axis] for axis in problem.axes)


def _measure(t: Terms, problem: RowNorm) -> list[Term]:
    """A row's standardizer, by the steps of `Moments`."""
    x, eps, share = t.read(problem.x), t.number(problem.eps), t.number(1 / _length(problem))
    centred, coarse, will_do = problem.centred, Moments.of(problem.x, t.real).units[-1], None
    if t.lazy:  # a pivot of zero will do if the mean is within two deviations of it
        quick = t.reduce("add", x), t.reduce("add", x * x)
        moment, mean = quick[1] * share, quick[0] * share
        will_do = t("isfinite", moment)
        will_do = t("logical_and", will_do, t("le", mean * mean, moment * 0.8)) if centred else will_do
    pivot = t.sum_unless(will_do, x * share)
    pivot = t("select", t("isfinite", pivot), pivot, 0.0)
    d = x - pivot if centred else x
    total, squares = t.sum_unless(will_do, d), t.sum_unless(will_do, d * d)
    if will_do:
        total, squares = t("select", will_do, quick[0], total), t("select", will_do, quick[1], squares)
    unit: Term | float = 1.0
    if coarse > 1:
        d = t("linear", x, 1 / coarse, pivot * (-1 / coarse)) if centred else x * (1 / coarse)
        fits = t("isfinite", squares)
        total = t("select", fits, total, t.sum_unless(will_do, d))
        squares = t("select", fits, squares, t.sum_unless(will_do, t("linear", d, d, FLOOR)))
        unit = t("select", fits, 1.0, coarse)
    shift = total * share
    small = t("relu", squares * share - shift * shift) if centred else squares * share
    var = small * unit * unit
    is_huge = t("isinf", var)
    twice = t(
        "truediv", t("select", is_huge, 2 / coarse, 2.0), t("sqrt", t("select", is_huge, small, var + eps))
    )
    if not centred:
        return [twice]
    mean = pivot + (shift := shift * unit)
    return [
        twice,
        mean * -0.5,
        t("select", t("isfinite", twice), ((pivot - mean) + shift) * twice * -0.5, 0.0),
    ]


def _standardized(t: Terms, problem: RowNorm, standardizer: list[Term]) -> tuple[Term, Term]:
    """z, and what the activation is applied to."""
    x, (twice, *centre) = t.read(problem.x), standardizer
    z = t("linear", t("linear", x, 0.5, centre[0]), twice, centre[1]) if centre else x * (twice * 0.5)
    weight, bias = (p and t.read(_along_rows(problem, p)) for p in (problem.weight, problem.bias))
    y = t("linear", z, weight or 1.0, bias) if bias else z * weight if weight else z
    return z, y + t.read(problem.residual) if problem.residual else y


def _along_rows(problem: RowNorm, parameter: Tensor) -> Tensor:
    axes = problem.axes
    return parameter.pick([axes.index(a) if a in axes else None for a in range(len(problem.x.shape))])


def forward(problem: RowNorm, t: Terms) -> Results:
    standardizer = _measure(t, problem)
    y = _standardized(t, problem, standardizer)[1]
    y = y if problem.activation.is_identity else t.activated(y)
    return [(problem.y, y), *zip(problem.kept, standardizer, strict=False)]


def _g_and_z(t: Terms, problem: RowNorm, standardizer: list[Term]) -> tuple[Term, Term]:
    (z, y), grad = _standardized(t, problem, standardizer), t.read(problem.y)
    return grad if problem.activation.is_identity else grad * t.activated(y, slope=0), z


def gradient(problem: Backward[RowNorm], t: Terms, records: bool = False) -> Results:
    """Of x and the residual. If it `records`, the kept standardizer is still to be written."""
    call = problem.forward
    standardizer = [*map(t.read, call.kept)] if call.kept and not records else _measure(t, call)
    g, z = _g_and_z(t, call, standardizer)
    scaled = g * t.read(_along_rows(call, call.weight)) if call.weight else g
    summands = [(scaled, z), (scaled,)][: 1 + call.centred]
    slope, *level = t.scaled_sums(summands, t.number(1 / _length(call)), can_overflow(call.x, call.y))
    dx = t("linear", z, slope * -1.0, scaled - level[0] if level else scaled) * (standardizer[0] * 0.5)
    recorded = zip(call.kept if records else (), standardizer, strict=False)
    return [(problem.x_grad, dx), (problem.residual_grad, g), *recorded]


def _parameter_gradients(problem: Backward[RowNorm], t: Terms) -> Results:
    call, wanted = problem.forward, (problem.weight_grad, problem.bias_grad)
    g, z = _g_and_z(t, call, [*map(t.read, call.kept)])
    sums = t.scaled_sums([(g, z), (g,)], 1.0, can_overflow(call.x, call.y))
    return [(y and _along_rows(call, y), total) for y, total in zip(wanted, sums, strict=True)]


def plan_forward(family: str, problem: RowNorm, plan: Plan) -> None:
    with range_for(plan, problem.x, problem.eps):
        define = partial(forward, problem)
        plan_terms(plan, family, problem.x, problem.axes, define, problem.activation)


def plan_backward(family: str, problem: Backward[RowNorm], plan: Plan) -> None:
    call, x = problem.forward, problem.forward.x
    parameters = [y for y in (problem.weight_grad, problem.bias_grad) if y]
    with range_for(plan, x, call.eps):
        if records := bool(parameters and not call.kept):
            each_row = [1 if axis in call.axes else size for axis, size in enumerate(x.shape)]
            kept = [plan.scratch(each_row, order=memory_order(x)) for _ in KEPT[: 3 if call.centred else 1]]
            problem = replace(problem, forward=replace(call, kept=tuple(kept)))
        if records or problem.x_grad or problem.residual_grad:
            define = partial(gradient, problem, records=records)
            plan_terms(plan, family, x, call.axes, define, call.activation)
        for y in () if x.size else parameters:
            plan_copy(plan, plan.filled(y.shape), y)
        if parameters:
            others = [axis for axis in range(len(x.shape)) if axis not in call.axes]
            plan_terms(
                plan, family, x, others, partial(_parameter_gradients, problem), call.activation, False
            )

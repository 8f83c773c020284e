"""Softmax and its logarithm as formulas. With e = exp(x - max(x)) and p = e / sum(e):

    softmax       y = p                          dx = p * (grad - sum(grad * p))
    log_softmax   y = x - max(x) - log(sum(e))   dx = grad - p * sum(grad)

Each array is read or written once. Given the result, a gradient needs neither the maximum nor sum(e).
"""

from __future__ import annotations

from functools import partial

from ..planning.plan import Plan
from ..planning.selector import by_family
from ..problems import Backward, Softmax, SoftmaxBackward
from .blocks.terms import Results, Term, Terms, plan_terms


def _shifted(t: Terms, problem: Softmax) -> Term:
    x = t.read(problem.x)
    return x - t.reduce("fast_maximum", x)  # it may pass over a NaN, which the sum then meets


def _forward(problem: Softmax, t: Terms) -> Results:
    e = t("fast_exp", shifted := _shifted(t, problem))
    if not problem.log:
        return [(problem.y, e * t("reciprocal", t.reduce("add", e)))]
    # The maximum's own 1 stays out of the sum, where it would swallow a result near zero.
    is_top = t("eq", shifted, 0.0)
    below, ties = (t.reduce("add", t("select", is_top, *pair)) for pair in ((0.0, e), (1.0, 0.0)))
    return [(problem.y, shifted - t("log1p", below + (ties - 1.0)))]


def gradient(problem: SoftmaxBackward, t: Terms) -> Results:
    log, grad = problem.forward.log, t.read(problem.forward.y)
    if problem.from_result:
        e = t("fast_exp", t.read(problem.forward.x)) if log else t.read(problem.forward.x)
        share: Term | float = 1.0
    else:
        share = t("reciprocal", t.reduce("add", e := t("fast_exp", _shifted(t, problem.forward))))
    (level,) = t.scaled_sums([(grad,) if log else (grad, e)], share, wide=log or not problem.from_result)
    if log:
        return [(problem.x_grad, t("linear", e, level * -1.0, grad))]
    half = t("linear", grad, 0.5, level * -0.5)  # of a difference that may not fit
    return [(problem.x_grad, e * share * half * 2.0)]


def _plan(family: str, problem: Softmax | SoftmaxBackward, plan: Plan) -> None:
    call, define = (problem.forward, gradient) if isinstance(problem, Backward) else (problem, _forward)
    plan_terms(plan, family, call.x, [call.axis], partial(define, problem))  # type: ignore[arg-type]


IMPLEMENTATIONS = by_family(_plan, cpu="cpu_rows", gpu="gpu_rows")

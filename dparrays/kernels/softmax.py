"""Softmax and its logarithm as row programs. With e = exp(x - max(x)) and p = e / sum(e):

    softmax       y = p                          dx = p * (grad - sum(grad * p))
    log_softmax   y = x - max(x) - log(sum(e))   dx = grad - p * sum(grad)

Memory bounds them: each array is read or written once. Two exponentials cost less than storing the first.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from ..lang import Vec, builtin, fast_exp, fma, maximum, where
from ..plan import Plan
from ..problems import Softmax, SoftmaxBackward
from ..selector import by_family
from .blocks.reduce import Values, each
from .blocks.reduce.row import Elements, Row
from .blocks.reduce.rows import plan_rows
from .blocks.reduce.sums import SUM, coarse, quotients

_LARGEST = each(maximum, -math.inf)  # it may pass over a NaN, which the sum then meets
_TWO_SUMS, _THREE_SUMS = each(operator.add, 0.0, 0.0), each(operator.add, 0.0, 0.0, 0.0)


def _forward(log: bool, row: Row, _scalars: Any) -> None:
    def below_and_at_top(e: Elements) -> Values:
        gap = e.x - top
        return where(gap == 0.0, 0.0, fast_exp(gap)), where(gap == 0.0, 1.0, 0.0)

    (top,) = row.reduce(_LARGEST, lambda e: (e.x,))
    if log:  # the top's own 1 stays out of the sum, where it would swallow a log-probability near zero
        below, ties = row.reduce(_TWO_SUMS, below_and_at_top)
        term = builtin("log1p")(below + (ties - 1.0))
        row.write(lambda e: {"y": e.x - top - term})
    else:
        inverse = 1.0 / row.reduce(SUM, lambda e: (fast_exp(e.x - top),))[0]
        row.write(lambda e: {"y": fast_exp(e.x - top) * inverse})


def _backward(log: bool, row: Row, _scalars: Any) -> None:
    def summands(e: Elements) -> Values:
        power = fast_exp(e.x - top)
        weighted = e.grad if log else e.grad * power
        return power, weighted, coarse(weighted)

    def gradient(e: Elements) -> dict[str, Vec]:
        power = fast_exp(e.x - top)
        if log:
            return {"x_grad": fma(-power, level, e.grad)}
        share = power * inverse
        return {"x_grad": share * (e.grad * 0.5 - level * 0.5) * 2.0}  # halves, so that the difference fits

    (top,) = row.reduce(_LARGEST, lambda e: (e.x,))
    total, *sums = row.reduce(_THREE_SUMS, summands)
    (level,), inverse = quotients(tuple(sums), True, total), 1.0 / total
    row.write(gradient)


def _plan_forward(family: str, problem: Softmax, plan: Plan) -> None:
    program, row = functools.partial(_forward, problem.log), range(problem.axis, problem.axis + 1)
    if problem.x.size:
        plan_rows(plan, family, program, row, {"x": problem.x}, {"y": problem.y})


def _plan_backward(family: str, problem: SoftmaxBackward, plan: Plan) -> None:
    forward = problem.forward
    program, row = functools.partial(_backward, forward.log), range(forward.axis, forward.axis + 1)
    if forward.x.size:
        plan_rows(plan, family, program, row, {"x": forward.x, "grad": forward.y}, {"x_grad": problem.x_grad})


IMPLEMENTATIONS = by_family(_plan_forward, cpu="cpu_rows", gpu="gpu_rows")
BACKWARD_IMPLEMENTATIONS = by_family(_plan_backward, cpu="cpu_rows", gpu="gpu_rows")

"""Softmax and its logarithm as row programs. With e = exp(x - max(x)) and p = e / sum(e):

    softmax       y = p                          dx = p * (grad - sum(grad * p))
    log_softmax   y = x - max(x) - log(sum(e))   dx = grad - p * sum(grad)

Each array is read or written once. Each exponential is taken twice, unless a CPU can keep it in the result.
"""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

from .. import language as lang
from ..language import Vec
from ..planning.plan import Plan
from ..planning.selector import by_family
from ..problems import Backward, Softmax
from .blocks.reduce import Values, each
from .blocks.reduce.row import Elements, Row
from .blocks.reduce.rows import plan_rows
from .blocks.reduce.sums import SUM, coarse, quotients

_LARGEST = each(lang.maximum, -math.inf)  # it may pass over a NaN, which the sum then meets
_TWO_SUMS, _THREE_SUMS = each(operator.add, 0.0, 0.0), each(operator.add, 0.0, 0.0, 0.0)


class _Softmax(NamedTuple):
    log: bool
    stashes: bool  # whether the second pass leaves e in the result for the third

    def power(self, e: Elements, top: Vec, again: bool = False) -> Vec:
        if self.stashes and again:
            return e.result
        e.fetch_next_row()  # while the exponentials keep the core busy
        power = lang.fast_exp(e.x - top)
        if self.stashes:
            e.store({"result": power})
        return power

    def forward(self, row: Row, _scalars: Any) -> None:
        def below_and_at_top(e: Elements) -> Values:
            is_top = e.x - top == 0.0
            return lang.where(is_top, 0.0, self.power(e, top)), lang.where(is_top, 1.0, 0.0)

        (top,) = row.reduce(_LARGEST, lambda e: (e.x,))
        if self.log:  # the top's own 1 stays out of the sum, where it would swallow a result near zero
            below, ties = row.reduce(_TWO_SUMS, below_and_at_top)
            term = lang.builtin("log1p")(below + (ties - 1.0))
            row.write(lambda e: {"result": e.x - top - term})
        else:
            inverse = 1.0 / row.reduce(SUM, lambda e: (self.power(e, top),))[0]
            row.write(lambda e: {"result": self.power(e, top, again=True) * inverse})

    def backward(self, row: Row, _scalars: Any) -> None:
        def summands(e: Elements) -> Values:
            power = self.power(e, top)
            weighted = e.grad if self.log else e.grad * power
            return power, weighted, coarse(weighted)

        def gradient(e: Elements) -> dict[str, Vec]:
            power = self.power(e, top, again=True)
            if self.log:
                return {"result": lang.fma(-power, level, e.grad)}
            # In halves, so that the difference fits.
            return {"result": power * inverse * lang.fma(e.grad, 0.5, level * -0.5) * 2.0}

        (top,) = row.reduce(_LARGEST, lambda e: (e.x,))
        total, *sums = row.reduce(_THREE_SUMS, summands)
        (level,), inverse = quotients(tuple(sums), True, total), 1.0 / total
        row.write(gradient)


def _plan(family: str, problem: Softmax | Backward[Softmax], plan: Plan) -> None:
    call, result = (problem, problem.y) if isinstance(problem, Softmax) else (problem.forward, problem.x_grad)
    assert result
    stashes = family == "cpu" and result.dtype == plan.real and not (call.log and call is problem)
    softmax, axis = _Softmax(call.log, stashes), range(call.axis, call.axis + 1)
    program, grad = (softmax.forward, None) if call is problem else (softmax.backward, call.y)
    if result.size:
        plan_rows(plan, family, program, axis, {"x": call.x, "grad": grad}, {"result": result}, reductions=2)


IMPLEMENTATIONS = by_family(_plan, cpu="cpu_rows", gpu="gpu_rows")

"""The running softmax. For each block of a row's scores s:

    top'   = max(top, s)          factor = exp(top - top')
    total' = total * factor + sum(exp(s - top'))
    sums'  = sums * factor + exp(s - top') @ v

and at the end, the result is sums / total. A NaN score passes the maximum by, and then spoils the total.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ... import language as lang
from ...language import Number, Vec


class RunningSoftmax(NamedTuple):
    """Each lane is a row, or some keys of one, whose totals are added up at the end."""

    top: Vec
    total: Vec

    @classmethod
    def empty(cls, lanes: int = 1) -> RunningSoftmax:
        return cls(lang.splat(-math.inf, lanes), lang.splat(0.0, lanes))

    @property
    def level(self) -> Vec:
        """What is taken from the scores: while they are all hidden, nothing."""
        level: Vec = lang.where(self.top == -math.inf, 0.0, self.top)
        return level

    def raised(self, peak: Vec, exp: Callable[[Vec], Vec] = lang.fast_exp) -> tuple[RunningSoftmax, Vec]:
        """Ready for scores up to `peak`, with the factor for the sums so far."""
        raised = self._replace(top=lang.maximum(self.top, peak))
        factor = exp(self.top - raised.level)
        return raised._replace(total=self.total * factor), factor

    def weight(self, score: Vec) -> Vec:
        return lang.fast_exp(score - self.level)

    def added(self, weights: Vec) -> RunningSoftmax:
        return self._replace(total=self.total + weights)

    def result(self, sums: Vec, empty: Number) -> Vec:
        result: Vec = lang.where(self.total == 0.0, empty, sums * lang.fast_divide(1.0, self.total))
        return result

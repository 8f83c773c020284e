"""Sums that several work items took over different pixels, added in a fixed order."""

from __future__ import annotations

from ....layout import Tensor
from ....plan import Plan
from ...blocks.copy import plan_copy
from ...blocks.gemm.splits import plan_total


def plan_weights(plan: Plan, partials: Tensor, weight: Tensor) -> None:
    """From [split][group][input channel and tap, in reverse][output channel, and any spare ones]."""
    total, taps = plan_total(plan, partials), weight.shape[3:]
    group, row, column = total.strides
    by_tap = (row * taps[1] * taps[2], row * taps[2], row)
    found = total.view(weight.shape, (group, by_tap[0] * taps[0], column, *by_tap))
    plan_copy(plan, found, weight.flipped((3, 4, 5)))

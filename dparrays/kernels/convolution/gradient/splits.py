"""Sums that several work items took over different pixels, added in a fixed order."""

from __future__ import annotations

from typing import NamedTuple

from ....lang import NdItem, Pointer, kernel
from ....layout import Tensor
from ....plan import Plan
from ...blocks.copy import plan_copy
from ...norm.totals import add, empty_sum


class _Sizes(NamedTuple):
    splits: int
    size: int


@kernel
def add_splits(item: NdItem, partials: Pointer, s: _Sizes) -> None:
    for index in range(item.get_global_id(0), s.size, item.get_global_range(0)):
        total = empty_sum()
        for split in range(s.splits):
            total = add(total, partials[split * s.size + index])
        partials[index] = total[0]


def plan_total(plan: Plan, partials: Tensor) -> Tensor:
    """The sum over the first axis of a dense tensor, which takes the place of the first split."""
    total = partials.pick(range(1, len(partials.shape)))
    if not partials.shape[0]:
        return plan.filled(total.shape)
    if partials.shape[0] > 1:
        plan.launch_items(add_splits, total.size, partials, sizes=_Sizes(partials.shape[0], total.size))
    return total


def plan_weights(plan: Plan, partials: Tensor, weight: Tensor) -> None:
    """From [split][group][input channel and tap, in reverse][output channel, and any spare ones]."""
    total, taps = plan_total(plan, partials), weight.shape[3:]
    group, row, column = total.strides
    by_tap = (row * taps[1] * taps[2], row * taps[2], row)
    found = total.view(weight.shape, (group, by_tap[0] * taps[0], column, *by_tap))
    plan_copy(plan, found, weight.flipped((3, 4, 5)))

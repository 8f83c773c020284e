"""Split K: the sums that several work items took over different parts of K, added in a fixed order."""

from __future__ import annotations

from .... import language as lang
from ....language import Array, NdItem
from ....layout import Tensor
from ....planning.plan import Plan
from ..reduce.sums import add, empty_sum


@lang.kernel
def add_splits(item: NdItem, partials: Array) -> None:
    splits, size = partials.shape
    for index in range(item.get_global_id(0), size, item.get_global_range(0)):
        total = empty_sum()
        for split in range(splits):
            total = add(total, partials.at(split)[index])
        partials.at(0)[index] = total[0]


def plan_total(plan: Plan, partials: Tensor) -> Tensor:
    """The sum over the first axis of a dense tensor, which takes the place of the first split."""
    splits, total = partials.shape[0], partials.pick(range(1, len(partials.shape)))
    if not splits:
        return plan.filled(total.shape)
    if splits > 1:
        plan.launch_items(add_splits, total.size, sizes=partials.reshaped((splits, total.size)).array())
    return total

"""Products as their formulas."""

from __future__ import annotations

from .... import language as lang
from ....language import Array, NdItem, Pointer, Vec
from ....layout import Tensor
from ....planning.plan import Plan
from ..reduce.sums import add, empty_sum

_RUN = 64  # terms that are added without compensation


@lang.device_func
def dot(a: Pointer, a_step: int, b: Pointer, b_step: int, count: int) -> Vec:
    total = empty_sum()
    for first in range(0, count, _RUN):
        run = lang.splat(0.0)
        for k in range(first, min(first + _RUN, count)):
            run = lang.fma(a[k * a_step], b[k * b_step], run)
        total = add(total, run)
    return total[0]


@lang.kernel
def outer_products(item: NdItem, a: Array, b: Array, lengths: Array, c: Array) -> None:
    for index in range(item.get_global_id(0), c.size, item.get_global_range(0)):
        (group, i, j), total = lang.unravel(index, c.shape), empty_sum()
        for n in range(a.shape[0]):
            steps = lang.clamp(lengths.at(n)[0], 0, a.shape[1])
            total = add(
                total, dot(a.at(n, 0, group, i), a.strides[1], b.at(n, 0, group, j), b.strides[1], steps)
            )
        c.at(group, i, j)[0] = total[0]


def plan_outer_products(plan: Plan, a: Tensor, b: Tensor, lengths: Tensor, c: Tensor) -> None:
    plan.launch_items(outer_products, c.size, a.array(), b.array(), lengths.array(), sizes=c.array())

"""Sums of outer products for each group g, over rows that may lie anywhere (`rows.py`).

    c[g] = sum of outer(a[row, g, :], b[row, g, :])   # the rows are the GEMM's K

It takes 2 * rows * inputs * outputs operations. A task packs 256 rows of up to 192 of a's features and of one
panel of b's, so b is read once for each 192 rows of c. If a is b, it leaves out the tiles below the diagonal.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ..... import language as lang
from .....language import Array, Kernel
from .....layout import Tensor
from .....planning.plan import Plan, ceil_div, round_up
from ...work import Address, claiming
from .kernel import A, B, C, Microkernel, choose_microkernel, macro_kernel
from .products import FEWEST_ROWS, row_packer, with_adjacent_features
from .rows import Rows, as_rows, count_rows, list_rows, plan_rows
from .schedule import KC, Segment

_OUTER_ROWS, _OUTER_DEPTH = 192, 256


class _OuterProducts(NamedTuple):
    a: Array
    b: Array
    partials: Array  # (split of the rows, group, a's feature, b's feature)
    a_blocks: Array  # (worker, row, vector of features, lane), like the next
    b_blocks: Array
    features: Address  # where each starts in a's block, which has a strip for each vector of them
    is_symmetric: int


@functools.cache
def _outer_kernel(shape: Microkernel) -> Kernel:
    lanes, nr = shape.lanes, shape.nr
    multiply_block, pack_rows = macro_kernel(shape), row_packer(lanes)

    @lang.device_func
    def add_split(task: int, worker: int, rows: Rows, p: _OuterProducts) -> None:
        in_a, in_b = lang.private_array(_OUTER_DEPTH, "int64"), lang.private_array(_OUTER_DEPTH, "int64")
        a_block, b_block, height = p.a_blocks[worker], p.b_blocks[worker], p.a_blocks.shape[2] * lanes
        (splits, groups, features, columns), existing = p.partials.shape, count_rows(rows)
        split, group, index = lang.unravel(task, (splits, groups, lang.blocks_in(features, height)))
        top, begin, end = index * height, existing * split // splits, existing * (split + 1) // splits
        for first in range(begin, max(end, begin + 1), _OUTER_DEPTH):  # even no rows give zeros
            segment = Segment(a=0, b=0, depth=min(_OUTER_DEPTH, end - first))
            list_rows(rows, first, segment.depth, p.a, in_a, p.b, in_b)
            pack_rows(p.a, in_a, segment.depth, group, top, a_block)
            for column in range(top // nr * nr if p.is_symmetric else 0, columns, nr):
                pack_rows(p.b, in_b, segment.depth, group, column, b_block)
                a = A(start=a_block.at(0), rows=p.features, step=lanes)
                b = B(start=b_block.at(0), pitch=lanes, step=nr)
                c = C(start=p.partials.at(split, group, top, column), rows=columns)
                bottom = min(column + nr, features) if p.is_symmetric else features
                multiply_block(a, b, c, min(height, bottom - top), segment, 1, first == begin, False)

    return claiming("outer_products", add_split)


def plan_outer_partials(plan: Plan, a: Tensor, b: Tensor, lengths: Tensor | None) -> Tensor:
    """From two of (*rows, group, feature), as (split of the rows, group, a's feature, b's feature)."""
    (*rows, groups, features), columns, cores = a.shape, b.shape[-1], plan.device.compute_units
    shape, is_symmetric = choose_microkernel(plan.device, plan.lanes, columns), a == b
    k_blocks = ceil_div(math.prod(rows), _OUTER_DEPTH)
    for_cores = min(cores // (groups * max(k_blocks, 1)), features // FEWEST_ROWS) if cores > 2 else 1
    height = round_up(ceil_div(features, max(ceil_div(features, _OUTER_ROWS), for_cores)), plan.lanes)
    blocks = groups * ceil_div(features, height)
    # More splits keep the cores busy and the float32 sums short, but each holds a copy of c.
    even = min(cores, ceil_div(4 * cores, blocks)) if is_symmetric else cores // math.gcd(cores, blocks)
    splits = 1 if blocks >= 8 * cores else min(even, k_blocks)
    splits = max(splits, ceil_div(k_blocks, KC))
    partials = plan.scratch((splits, groups, features, round_up(columns, shape.nr)))
    tasks = plan.tasks(splits * blocks)
    strips = plan.scratch((tasks.workers, height // plan.lanes, _OUTER_DEPTH + 1, plan.lanes))  # an odd pitch
    a = with_adjacent_features(plan, a)
    operands = _OuterProducts(
        a=as_rows(a),
        b=as_rows(a if is_symmetric else with_adjacent_features(plan, b)),
        partials=partials.array(),
        a_blocks=strips.pick([0, 2, 1, 3]).array(),
        b_blocks=plan.scratch((tasks.workers, _OUTER_DEPTH, shape.vectors, plan.lanes)).array(),
        features=plan.table([i // plan.lanes * strips.strides[1] + i % plan.lanes for i in range(height)]),
        is_symmetric=int(is_symmetric),
    )
    plan.launch_workers(
        _outer_kernel(shape), tasks, tasks, sizes=(plan_rows(plan, operands.a, lengths), operands)
    )
    return partials.cut(3, 0, columns)

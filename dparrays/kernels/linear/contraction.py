"""`matmul` and its gradients: a product of tensors with any axes, as one batch of matrix products.

An axis that all three tensors have is one of the batch. One that only the right operand lacks is one of the
rows, so that a broadcast matrix is read or packed once. Likewise there are axes of columns and of k. The axes
of each kind are merged, and a tensor whose strides do not allow that goes through scratch memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ...layout import Tensor, memory_order
from ...planning.plan import Plan
from ...planning.selector import by_family, plan_part
from ...problems import Contractions, Linear
from ..blocks.copy import packed, plan_copy
from . import IMPLEMENTATIONS as LINEAR_IMPLEMENTATIONS

Kinds = Sequence[Sequence[int]]  # a tensor's axes that become each of its three


def _count(x: Tensor, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _repeated(x: Tensor, like: Tensor, axes: Sequence[int]) -> Tensor:
    shape = [like.shape[axis] if axis in axes else n for axis, n in enumerate(x.shape)]
    return x.view(shape, [0 if axis in axes else stride for axis, stride in enumerate(x.strides)])


def _merged(x: Tensor, kinds: Kinds) -> Tensor | None:
    for axes in kinds:
        if any(x.strides[a] != x.strides[b] * x.shape[b] for a, b in itertools.pairwise(axes)):
            return None
    return x.view([_count(x, axes) for axes in kinds], [x.strides[axes[-1]] if axes else 0 for axes in kinds])


def _both_merge(x: Tensor, y: Tensor, axes: Sequence[int]) -> bool:
    return bool(_merged(x, [axes]) and _merged(y, [axes]))


def _dense_order(x: Tensor, kinds: Kinds) -> list[int]:
    """One in which it can be merged, with the kind of its fastest axis last."""
    fastest = min((axis for axes in kinds[1:] for axis in axes), key=lambda a: abs(x.strides[a]), default=-1)
    order = [axis for axes in sorted(kinds, key=lambda axes: fastest in axes) for axis in axes]
    return [axis for axis in range(len(x.shape)) if axis not in order] + order


def _operand(plan: Plan, x: Tensor, kinds: Kinds) -> Tensor:
    merged = _merged(x, kinds) or _merged(packed(plan, x, _dense_order(x, kinds)), kinds)
    assert merged
    return merged


def _plan_contraction(plan: Plan, family: str, a: Tensor, b: Tensor, y: Tensor, precision: str) -> None:
    if not (a.size and b.size and y.size):
        plan_copy(plan, plan.filled(y.shape), y)
        return
    for axis in (axis for axis, n in enumerate(y.shape) if n > 1 and n == a.shape[axis] == b.shape[axis]):
        b = b if b.strides[axis] else b.cut(axis, 0, 1)
    kept = [axis for axis in memory_order(y) if y.shape[axis] > 1]
    batch = [axis for axis in kept if a.shape[axis] == b.shape[axis]]
    rows, columns = ([axis for axis in kept if other.shape[axis] == 1] for other in (b, a))
    depth = [axis for axis in memory_order(a) if a.shape[axis] > y.shape[axis]]
    # If those do not merge, the other operand is repeated over a batch, where that costs less than a copy.
    if not _both_merge(b, y, columns) and (not batch or _count(a, rows) <= y.shape[columns[-1]]):
        batch, columns, a = batch + columns[:-1], columns[-1:], _repeated(a, y, columns[:-1])
    elif not _both_merge(a, y, rows) and _count(b, columns) <= y.shape[rows[-1]]:
        batch, rows, b = batch + rows[:-1], rows[-1:], _repeated(b, y, rows[:-1])
    batch.sort(key=kept.index)
    kinds = batch, rows, columns
    whole = y if _merged(y, kinds) else plan.scratch(y.shape, y.dtype, _dense_order(y, kinds))
    x, weight = _operand(plan, a, (batch, rows, depth)), _operand(plan, b, (batch, columns, depth))
    result = _operand(plan, whole, kinds)
    if columns and result.strides[1] == 1 and (x.strides[0] or not batch):  # kernels store along the columns
        x, weight, result = weight, x, result.pick([0, 2, 1])
    product = Linear(x, weight, result, precision=precision, is_frozen=weight.buffer in plan.frozen)
    plan_part(LINEAR_IMPLEMENTATIONS, product, plan, family)
    if whole is not y:
        plan_copy(plan, whole, y)


def _plan(family: str, problem: Contractions, plan: Plan) -> None:
    for a, b, y in problem.products:
        _plan_contraction(plan, family, a, b, y, problem.precision)


IMPLEMENTATIONS = by_family(_plan, cpu="cpu_gemm", gpu="gpu_gemm")

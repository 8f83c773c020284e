"""The kernels of `integer_matmul`."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ... import language as lang
from ...language import Array, Kernel, NdItem, Pointer, typed
from ...layout import Tensor
from ...planning.plan import Plan
from ...planning.selector import Implementation
from ..blocks.copy import packed, packed_result
from ..blocks.epilogue import Ending, Epilogue, Target
from ..blocks.gemm.cpu.integers import plan_integer_matmul
from ..blocks.loops import Values, iterate


class IntegerProduct(NamedTuple):
    """`a @ b` in int32. With `scales` it is a float, which is scaled and then goes through the epilogue."""

    a: Tensor  # (batch, row, k)
    b: Tensor  # (batch, k, column)
    target: Target  # whose bias is a vector
    scales: Tensor | None  # of the columns
    factor: Tensor | None  # of all the scales

    def scaling(self, plan: Plan) -> tuple[Tensor, Tensor]:
        return self.scales or plan.filled([1]), self.factor or plan.filled([1], 1.0)


@functools.lru_cache(256)
def _reference_kernel(epilogue: Epilogue | None) -> Kernel:
    @lang.unrolled
    def store_dot(a: Array, b: Array, scales: Array, factor: Pointer, e: Ending, index: int) -> None:
        at = batch, row, column = lang.unravel(index, e.y.shape)

        def add(total: Values, k: int) -> Values:
            left, right = (typed.load_typed(p, 1) for p in (a.at(batch, row, k), b.at(batch, k, column)))
            return (total[0] + typed.cast(left, "int32") * typed.cast(right, "int32"),)

        (total,) = iterate(0, a.shape[2], (typed.cast(0, "int32"),), add)
        if epilogue:
            total = typed.cast(total, "float32") * (factor[0] * scales.at(column)[0]) + e.bias.at(*at)[0]
            total = epilogue.apply(total, e.residual.at(*at)[0], e.scalars)
        typed.store_typed(e.y.at(*at), total)

    @lang.kernel
    def integer_dots(item: NdItem, a: Array, b: Array, scales: Array, factor: Pointer, e: Ending) -> None:
        for index in range(item.get_global_id(0), e.y.size, item.get_global_range(0)):
            store_dot(a, b, scales, factor, e, index)

    return integer_dots


def _plan_reference(problem: IntegerProduct, plan: Plan) -> None:
    (scales, factor), target = problem.scaling(plan), problem.target
    bias = target.bias and target.bias.view(target.y.shape, (0, 0, *target.bias.strides))
    operands = problem.a.array(), problem.b.array(), scales.array(), factor
    kernel = _reference_kernel(target.epilogue if problem.scales else None)
    plan.launch_items(kernel, target.y.size, *operands, sizes=target._replace(bias=bias).ending(plan))


def _plan_tiles(problem: IntegerProduct, plan: Plan) -> None:
    residual = problem.target.residual and packed(plan, problem.target.residual)
    with packed_result(plan, problem.target.y) as y:
        target = problem.target._replace(y=y, residual=residual)
        plan_integer_matmul(
            plan, problem.a, problem.b, target, problem.scaling(plan) if problem.scales else None
        )


IMPLEMENTATIONS = (
    Implementation("cpu_tiles", "cpu", _plan_tiles),
    Implementation("reference", "reference", _plan_reference),
)

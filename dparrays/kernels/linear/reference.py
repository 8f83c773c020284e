"""`linear` as its formula: one work item for each result."""

from __future__ import annotations

import functools

from ... import language as lang
from ...language import Array, Kernel, NdItem, Vec
from ...layout import Shape
from ...planning.plan import Plan
from ...problems import Linear
from ..blocks.epilogue import Ending, Epilogue
from ..blocks.gemm.reference import dot
from .forms import target_of


@functools.lru_cache(256)
def _kernel(epilogue: Epilogue) -> Kernel:
    @lang.unrolled
    def finish(total: Vec, e: Ending, at: Shape) -> None:
        residual = e.residual.at(*at)[0] if epilogue.has_residual else None
        lang.store(e.y.at(*at), epilogue.apply(total + e.bias.at(*at)[0], residual, e.scalars))

    @lang.kernel
    def linear(item: NdItem, x: Array, weight: Array, e: Ending) -> None:
        for index in range(item.get_global_id(0), e.y.size, item.get_global_range(0)):
            at = batch, row, column = lang.unravel(index, e.y.shape)
            finish(
                dot(x.at(batch, row), x.strides[2], weight.at(batch, column), weight.strides[2], x.shape[2]),
                e,
                at,
            )

    return linear


def plan_linear(problem: Linear, plan: Plan) -> None:
    x, weight, target = problem.x.array(), problem.weight.array(), target_of(problem)
    plan.launch_items(_kernel(target.epilogue), problem.y.size, x, weight, sizes=target.ending(plan))

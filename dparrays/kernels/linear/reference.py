"""`linear` as its formula: one work item for each result."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ... import language as lang
from ...language import Array, Kernel, NdItem
from ...layout import Shape
from ...planning.plan import Plan
from ...problems import Linear
from ..blocks.copy import parameter
from ..blocks.epilogue import Epilogue, Output, apart, finisher, output
from ..blocks.gemm.reference import dot
from ..blocks.work import Address


class _Layer(NamedTuple):
    x: Array
    weight: Array
    bias: Address
    y: Array
    residual_strides: Shape


@functools.lru_cache(256)
def _kernel(epilogue: Epilogue) -> Kernel:
    finish = finisher(epilogue)

    @lang.kernel
    def linear(item: NdItem, out: Output, layer: _Layer) -> None:
        x, weight, y = layer.x, layer.weight, layer.y
        for index in range(item.get_global_id(0), y.size, item.get_global_range(0)):
            at = row, column = lang.unravel(index, y.shape)
            total = dot(x.at(row), x.strides[1], weight.at(column), weight.strides[1], x.shape[1])
            place = apart(out, lang.offset(at, y.strides), lang.offset(at, layer.residual_strides))
            finish(total + layer.bias[column], place)

    return linear


def plan_linear(problem: Linear, plan: Plan) -> None:
    y, residual = problem.y, problem.residual or problem.y
    layer = _Layer(
        x=problem.x.array(),
        weight=problem.weight.array(),
        bias=parameter(plan, problem.bias, y.shape[1]),
        y=y.array(),
        residual_strides=residual.strides,
    )
    linear = _kernel(Epilogue(problem.activation.function, problem.residual is not None))
    plan.launch_items(linear, y.size, output(y, residual, problem.activation.parameters), sizes=layer)

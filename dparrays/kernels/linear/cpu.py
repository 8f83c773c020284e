"""`linear` on the CPU: the GEMM block, or dot products if x has too few rows to pay for packing the weights.

    for each 4 outputs, and each 2 rows:    # the inputs lie in the lanes
        for each K block:
            y[rows, outputs] += lane_sum(x[rows, block] * weight[outputs, block])

Both take 2 * rows * inputs * outputs operations. The dot products read the weights once, where they lie.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ... import language as lang
from ...language import Array, Kernel, NdItem, Vec
from ...layout import Tensor
from ...planning.plan import DeviceInfo, Plan, Tasks, ceil_div
from ...problems import Linear
from ..blocks.copy import packed, packed_result, parameter
from ..blocks.epilogue import PLAIN, Epilogue, Output, finisher, output
from ..blocks.gemm.cpu.products import plan_matmul, plan_outer_products
from ..blocks.gemm.cpu.schedule import KC, refuse_depth
from ..blocks.work import Address, first_tasks, next_tasks, streaming_tasks
from . import thin

_OUTPUTS = 4
_FEW_ROWS = 8


def refuse(problem: Linear, _device: DeviceInfo) -> str | None:
    return None if _is_outer_product(problem) else refuse_depth(problem.x.shape[1])


def refuse_thin(problem: Linear, device: DeviceInfo) -> str | None:
    (rows, outputs), weight = problem.y.shape, problem.weight
    if rows == 1 and outputs >= _FEW_ROWS and weight.strides[1] == 1 and weight.shape[1] < thin.DEEP:
        return "cpu_tiles shares each load of x between several rows of the weight"
    return thin.refuse_thin(problem, device)


def refuse_deep(problem: Linear, device: DeviceInfo) -> str | None:
    return "cpu_tiles splits its sums" if _is_outer_product(problem) else thin.refuse_deep(problem, device)


def plan_batched(plan: Plan, x: Tensor, weight: Tensor, y: Tensor, _precision: str) -> None:
    plan_matmul(plan, x.pick([1, 0, 2]), weight.pick([0, 2, 1]), None, None, y.pick([1, 0, 2]))


def _epilogue(problem: Linear) -> Epilogue:
    return Epilogue(problem.activation.function, problem.residual is not None)


def _is_outer_product(problem: Linear) -> bool:
    """As the weight's gradient is: both operands have the summed axis outermost."""
    is_transposed = all(abs(m.strides[0]) < abs(m.strides[1]) for m in (problem.x, problem.weight))
    return is_transposed and problem.bias is None and _epilogue(problem) == PLAIN


class _Dots(NamedTuple):
    x: Array
    weight: Array
    bias: Address
    tasks: Tasks


@functools.lru_cache(256)
def _dot_kernel(lanes: int, epilogue: Epilogue) -> Kernel:
    finish, block = finisher(epilogue), KC * lanes

    @lang.unrolled
    def zeros() -> tuple[Vec, ...]:
        return (lang.splat(0.0, lanes),) * (2 * _OUTPUTS)

    @lang.unrolled
    def add_products(totals: Sequence[Vec], d: _Dots, row: int, column: int, k: int) -> tuple[Vec, ...]:
        def vectors(matrix: Array, first: int, count: int) -> list[Vec]:  # lines past the last repeat it
            lines = (matrix.at(lang.minimum(first + i, matrix.shape[0] - 1)) for i in range(count))
            return [lang.load(line + k, lanes, matrix.shape[1] - k) for line in lines]

        weights = vectors(d.weight, column, _OUTPUTS)
        pairs = [(x, weight) for x in vectors(d.x, row, 2) for weight in weights]
        return tuple(lang.fma(*pair, total) for pair, total in zip(pairs, totals, strict=True))

    @lang.unrolled
    def row_sums(totals: Sequence[Vec]) -> Vec:
        return lang.join([lang.lane_sum(total) for total in totals])

    @lang.device_func
    def multiply(start: int, stop: int, out: Output, d: _Dots) -> None:
        (rows, inputs), outputs = d.x.shape, d.weight.shape[0]
        for column in range(start * _OUTPUTS, stop * _OUTPUTS, _OUTPUTS):
            for row in range(0, rows, 2):
                upper = lower = lang.load(d.bias + column, _OUTPUTS, outputs - column)
                for first in range(0, inputs, block):
                    totals = zeros()
                    for k in range(first, min(first + block, inputs), lanes):
                        totals = add_products(totals, d, row, column, k)
                    upper, lower = upper + row_sums(totals[:4]), lower + row_sums(totals[4:])
                for i in range(min(rows - row, 2)):
                    finish(lower if i else upper, out, (row + i) * outputs + column, outputs - column)

    @lang.kernel
    def linear_dots(item: NdItem, out: Output, d: _Dots) -> None:
        start, stop = first_tasks(item, d.tasks)
        while start < stop:
            multiply(start, stop, out, d)
            start, stop = next_tasks(item, d.tasks, start)

    return linear_dots


def plan_linear(problem: Linear, plan: Plan) -> None:
    x, weight, (rows, outputs), epilogue = problem.x, problem.weight, problem.y.shape, _epilogue(problem)
    if _is_outer_product(problem):
        a, b = (matrix.pick([1, None, 0]) for matrix in (x, weight))
        plan_outer_products(plan, a, b, None, problem.y.pick([None, 0, 1]))
        return
    residual, scalars = problem.residual and packed(plan, problem.residual), problem.activation.parameters
    with packed_result(plan, problem.y) as y:
        out = output(y, residual, scalars)
        is_packed = weight.buffer in plan.frozen and weight.dtype == plan.real  # halves would double in size
        if weight.strides[1] == 1 and rows <= _FEW_ROWS and not is_packed:
            tasks = streaming_tasks(plan, ceil_div(outputs, _OUTPUTS), weight.size * ceil_div(rows, 2))
            dots = _Dots(
                packed(plan, x).array(), weight.array(), parameter(plan, problem.bias, outputs), tasks
            )
            plan.launch_workers(_dot_kernel(plan.lanes, epilogue), tasks, out, sizes=dots)
            return
        a, b, c = x.pick([0, None, 1]), weight.pick([None, 1, 0]), y.pick([0, None, 1])
        plan_matmul(plan, a, b, problem.bias, None, c, epilogue=epilogue, out=out)

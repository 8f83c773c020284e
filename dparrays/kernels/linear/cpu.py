"""Which form of the CPU's GEMM a product takes."""

from __future__ import annotations

from contextlib import nullcontext

from ...planning.plan import DeviceInfo, Plan, ceil_div
from ...problems import Linear
from ..blocks.copy import packed, packed_result
from ..blocks.epilogue import output
from ..blocks.gemm.cpu.outer_products import plan_outer_partials
from ..blocks.gemm.cpu.products import plan_matmul
from ..blocks.gemm.cpu.schedule import DEEPEST, refuse_depth
from ..blocks.gemm.thin import plan_sum
from . import forms

_DEEP = 1 << 15  # inputs: no network's layer has so many
_SHORTEST_PIECE, _TILE = 2048, 128  # of k, to pay for its partial sums; about the side of a task
_SHORTEST_DOT = 32  # k for each column, to pay for adding up lanes and for transposing the result
_SHALLOWEST_SYMMETRIC = 128  # k, whose halved products pay for the mirror


def refuse_thin(problem: Linear, _device: DeviceInfo) -> str | None:
    (_, rows, columns), depth = problem.y.shape, problem.x.shape[2]
    if min(rows, columns) > forms.FEW:
        return f"it takes up to {forms.FEW} rows or columns"
    if forms.has_few_columns(problem):
        return "its sums are short" if columns > 1 and depth < _SHORTEST_DOT * columns else None
    if (
        problem.is_frozen and problem.weight.itemsize > 2 and columns > forms.FEW
    ):  # halves would double in size
        return "cpu_tiles keeps a frozen weight packed"
    return None


def refuse_int8(problem: Linear, _device: DeviceInfo) -> str | None:
    if problem.paired:
        return "it takes no pairs"
    return refuse_depth(problem.x.shape[2]) if 1 in problem.weight.strides[1:] else "the weight is strided"


def _is_outer_product(problem: Linear) -> bool:
    """Unless the product is deep, transposing x for the plain product costs less than partial sums do."""
    (_, columns, depth), x, weight = problem.weight.shape, problem.x, problem.weight
    if x == weight:
        return depth >= _SHALLOWEST_SYMMETRIC
    return (
        forms.is_transposed(x) and forms.is_transposed(weight) and depth >= 4 * min(columns, _SHORTEST_PIECE)
    )


def plan_whole(problem: Linear, plan: Plan) -> None:
    y, residual = problem.y, problem.residual and packed(plan, problem.residual)
    with nullcontext(y) if y.strides[2] == 1 and not residual else packed_result(plan, y) as y:
        a, b, c = problem.x.pick([1, 0, 2]), problem.weight.pick([0, 2, 1]), y.pick([1, 0, 2])
        epilogue, out = forms.target_of(problem).epilogue, output(y, residual, problem.activation.parameters)
        scales = problem.scales and problem.scales.pick([2, 1])
        may_round = problem.precision != "direct" if scales else problem.precision == "half"
        may_round &= problem.x != problem.weight  # whose product has to be symmetric
        plan_matmul(
            plan, a, b, problem.bias, None, c, epilogue=epilogue, out=out, scales=scales, may_round=may_round
        )


def plan_tiles(problem: Linear, plan: Plan) -> None:
    (_, rows, columns), depth = problem.y.shape, problem.x.shape[2]
    if _is_outer_product(problem):
        partials = plan_outer_partials(plan, problem.x.pick([2, 0, 1]), problem.weight.pick([2, 0, 1]), None)
        plan_sum(plan, "cpu", partials, forms.target_of(problem))
        forms.plan_mirror(problem, plan)
        return
    filling = 2 * plan.device.compute_units // (ceil_div(rows, _TILE) * ceil_div(columns, _TILE))
    pieces = min(filling, depth // _SHORTEST_PIECE) if depth >= _DEEP else 1
    forms.plan_split("cpu", plan_whole, problem, plan, pieces, DEEPEST)

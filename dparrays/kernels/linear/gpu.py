"""`linear` on a GPU: the GEMM block's plain product, or for a weight's gradient its sum of outer products."""

from __future__ import annotations

from ...layout import Tensor
from ...planning.plan import DeviceInfo, Plan
from ...problems import Linear
from ..blocks.gemm import gpu
from . import thin


def _lifted(matrix: Tensor) -> Tensor:
    return matrix.pick([None, None, None, None, 0, 1])


def _as_product(problem: Linear) -> gpu.Product:
    return gpu.Product(
        x=_lifted(problem.x),
        weight=_lifted(problem.weight),
        y=_lifted(problem.y),
        bias=problem.bias,
        residual=problem.residual and _lifted(problem.residual),
        activation=problem.activation,
        precision=problem.precision,
    )


def _is_outer_product(problem: Linear) -> bool:
    """Neither operand has the summed axis innermost, and the sum is all there is."""
    transposed = problem.x.strides[1] != 1 and problem.weight.strides[1] != 1
    return transposed and not problem.bias and not problem.residual and problem.activation.is_identity


def refuse_deep(problem: Linear, device: DeviceInfo) -> str | None:
    return "gpu_tiles splits its sums" if _is_outer_product(problem) else thin.refuse_deep(problem, device)


def plan_batched(plan: Plan, x: Tensor, weight: Tensor, y: Tensor, precision: str) -> None:
    x, weight, y = (t.pick([0, None, None, None, 1, 2]) for t in (x, weight, y))
    gpu.plan_product(plan, gpu.Product(x, weight, y, precision=precision))


def refuse_hopper(problem: Linear, device: DeviceInfo) -> str | None:
    if _is_outer_product(problem):
        return "both operands are transposed"
    return gpu.hopper.refuse(_as_product(problem), device)


def plan_hopper(problem: Linear, plan: Plan) -> None:
    gpu.hopper.plan_product(plan, _as_product(problem))


def plan_tiles(problem: Linear, plan: Plan) -> None:
    if not _is_outer_product(problem):
        gpu.plan_gathered(plan, _as_product(problem))
        return
    y, x = (_lifted(matrix.pick([1, 0])) for matrix in (problem.x, problem.weight))
    gpu.plan_outer_products(plan, gpu.Product(x, _lifted(problem.y), y, precision=problem.precision))

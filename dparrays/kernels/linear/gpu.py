"""Which form of the GPU's GEMM a product takes."""

from __future__ import annotations

from dataclasses import replace

from ...layout import Tensor
from ...planning.plan import DeviceInfo, Plan, ceil_div
from ...problems import Linear
from ..blocks.copy import packed
from ..blocks.epilogue import PLAIN
from ..blocks.gemm import gpu
from ..blocks.gemm.thin import plan_sum
from ..blocks.gemm.thin.gpu import suits_tensor_cores
from . import forms

_FEWEST = 4  # rows or columns: a thin product's tile holds them all
_SMALL_RESULT = 32 * 32  # of each matrix in a batch, which would leave a GEMM's tile mostly empty
_LARGE_MATRIX = 1 << 21  # elements, from which tensor cores beat several tiles of a thin product
DEEPEST_PAIRS = 1 << 14  # k, that a thin product sums in one piece
_SHALLOWEST_OUTER = 128  # k: with fewer, the partial sums cost more than transposing both operands
_TILE, _LONGEST_PIECE = 128, 1 << 15  # the side of a large tile, and the k that Hopper's sums allow
_SHALLOWEST_SPLIT, _SHORTEST_PIECE = 3072, 768  # bytes of k, that pay for another launch and for a piece
_DEEP_HALVES, _MOSTLY_IDLE = 1 << 14, 16  # bytes of k; compute units for each large tile


def _lifted(matrices: Tensor) -> Tensor:
    return matrices.pick([0, None, None, None, 1, 2])


def _as_product(problem: Linear) -> gpu.Product:
    return gpu.Product(
        x=_lifted(problem.x),
        weight=_lifted(problem.weight),
        y=_lifted(problem.y),
        bias=problem.bias,
        residual=problem.residual and _lifted(problem.residual),
        activation=problem.activation,
        precision=problem.precision,
        scales=problem.scales,
    )


def refuse_thin(problem: Linear, device: DeviceInfo) -> str | None:
    (batch, rows, columns), x = problem.y.shape, problem.x
    if problem.paired and (rows > forms.FEW or x.shape[2] > DEEPEST_PAIRS):
        return "it takes pairs only for few rows and short sums"
    if min(rows, columns) <= _FEWEST or (batch > 1 and rows * columns <= _SMALL_RESULT):
        return None
    if min(rows, columns) > forms.FEW:
        return f"it takes up to {forms.FEW} rows or columns"
    if suits_tensor_cores(x, problem.weight, device) and not forms.has_few_columns(problem):
        return None
    matrix, needs_no_copy = (
        (x, x.strides[2] == 1) if forms.has_few_columns(problem) else (problem.weight, problem.is_frozen)
    )
    if needs_no_copy and matrix.size >= _LARGE_MATRIX * batch and not refuse_hopper(problem, device):
        return "gpu_hopper streams so large a matrix faster"
    return None


def _is_outer_product(problem: Linear) -> bool:
    """In float64, half the products also pay for transposing a symmetric product's operand."""
    x, weight = problem.x, problem.weight
    as_it_lies = forms.is_transposed(x) and forms.is_transposed(weight) and not problem.paired
    return (as_it_lies or (x == weight and x.dtype == "float64")) and x.shape[2] >= _SHALLOWEST_OUTER


def _count_pieces(problem: Linear, plan: Plan) -> int:
    """Of k, so that large tiles fill the device."""
    (_, rows, columns), depth = problem.y.shape, problem.x.shape[2] * problem.x.itemsize
    filling = plan.device.compute_units // (ceil_div(rows, _TILE) * ceil_div(columns, _TILE))
    if plan.device.hopper and problem.x.itemsize == 2:  # small tiles get through k quickly, and fill it too
        pays = depth >= _DEEP_HALVES or (depth >= 2 * _SHALLOWEST_SPLIT and filling >= _MOSTLY_IDLE)
        return min(filling, depth // (2 * _SHORTEST_PIECE)) if pays else 1
    return min(filling, depth // _SHORTEST_PIECE) if depth >= _SHALLOWEST_SPLIT else 1


def refuse_hopper(problem: Linear, device: DeviceInfo) -> str | None:
    if _is_outer_product(problem):
        return "both operands are transposed"
    x, weight = (t.cut(2, 0, min(t.shape[2], _LONGEST_PIECE)) for t in (problem.x, problem.weight))
    return gpu.hopper.refuse(_as_product(replace(problem, x=x, weight=weight)), device)


def _plan_hopper(problem: Linear, plan: Plan) -> None:
    def plan_whole(part: Linear, plan: Plan) -> None:
        gpu.hopper.plan_product(plan, _as_product(part))

    forms.plan_split("gpu", plan_whole, problem, plan, _count_pieces(problem, plan), _LONGEST_PIECE)


def plan_hopper(problem: Linear, plan: Plan) -> None:
    if problem.paired and problem.y.has_vectors(2, 8) and problem.x.shape[2] <= _LONGEST_PIECE:
        y = problem.y.but(shape=(*problem.y.shape[:2], problem.weight.shape[1]))
        gpu.hopper.plan_product(plan, replace(_as_product(replace(problem, y=y)), paired=True))
    else:
        forms.unpaired(_plan_hopper)(problem, plan)


def plan_tiles(problem: Linear, plan: Plan) -> None:
    def plan_whole(part: Linear, plan: Plan) -> None:
        gpu.plan_gathered(plan, _as_product(part))

    if not _is_outer_product(problem):
        forms.plan_split("gpu", plan_whole, problem, plan, _count_pieces(problem, plan), 1 << 40)
        return
    left, right, target = problem.x.pick([0, 2, 1]), problem.weight.pick([0, 2, 1]), forms.target_of(problem)
    if left == right and left.strides[2] != 1:
        left = right = packed(plan, left)
    is_plain = not problem.bias and target.epilogue == PLAIN
    total = problem.y if is_plain else plan.scratch(problem.y.shape)
    product = gpu.Product(_lifted(right), _lifted(total), _lifted(left), precision=problem.precision)
    gpu.plan_outer_products(plan, product)
    if not is_plain:
        plan_sum(plan, "gpu", total.pick([None, 0, 1, 2]), target)
    forms.plan_mirror(problem, plan)

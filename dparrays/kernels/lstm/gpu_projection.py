"""The input projection on a GPU: a product whose groups are the directions, and whose rows are the steps."""

from __future__ import annotations

from dataclasses import replace

from ...planning.plan import Plan
from ...problems import Projection
from ..blocks.gemm import gpu


def plan_projection(problem: Projection, plan: Plan) -> None:
    product = gpu.over_steps(problem.x, problem.weight, problem.y, problem.lengths)
    gpu.plan_product(plan, replace(product, bias=problem.bias, zero_fill=problem.zero_fill))

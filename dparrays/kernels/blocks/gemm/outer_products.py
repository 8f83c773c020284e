"""A product over the steps of sequences, on any device."""

from __future__ import annotations

from ....layout import Tensor
from ....planning.plan import Plan
from ..epilogue import Target
from . import gpu, reference
from .cpu.outer_products import plan_outer_partials
from .thin import plan_sum


def plan_outer_products(plan: Plan, family: str, a: Tensor, b: Tensor, lengths: Tensor, c: Tensor) -> None:
    """`c[g, i, j]` is the sum of `a[n, t, g, i] * b[n, t, g, j]` over n and `t < lengths[n]`."""
    if family == "gpu":
        gpu.plan_outer_products(plan, gpu.over_steps(b, c, a, lengths))
    elif family == "cpu":
        plan_sum(plan, family, plan_outer_partials(plan, a, b, lengths), Target(c))
    else:
        reference.plan_outer_products(plan, a, b, lengths, c)

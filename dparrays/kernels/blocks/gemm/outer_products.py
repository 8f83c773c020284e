"""A product over the steps of sequences, on any device."""

from __future__ import annotations

from ....layout import Tensor
from ....planning.plan import Plan
from . import gpu, reference
from .cpu import products as cpu


def plan_outer_products(plan: Plan, family: str, a: Tensor, b: Tensor, lengths: Tensor, c: Tensor) -> None:
    """`c[g, i, j]` is the sum of `a[n, t, g, i] * b[n, t, g, j]` over n and `t < lengths[n]`."""
    if family == "gpu":
        gpu.plan_outer_products(plan, gpu.over_steps(b, c, a, lengths))
    else:
        (cpu if family == "cpu" else reference).plan_outer_products(plan, a, b, lengths, c)

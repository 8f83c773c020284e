"""The backward pass of `linear`: two more products, of transposed views."""

from __future__ import annotations

from dataclasses import replace

from ...layout import Tensor
from ...planning.plan import Plan
from ...planning.selector import by_family, plan_part
from ...problems import Elementwise, Linear, LinearBackward
from ...scalars.activations import IDENTITY
from ..blocks.copy import elementwise, plan_copy
from ..blocks.terms import plan_sums
from . import IMPLEMENTATIONS as FORWARD_IMPLEMENTATIONS


def _plan_product(product: Linear, plan: Plan, family: str) -> None:
    plan_part(
        FORWARD_IMPLEMENTATIONS, product, plan, family if product.x.size and product.y.size else "reference"
    )


def _before_activation(forward: Linear, plan: Plan, family: str) -> Tensor:
    """The gradient of what the activation was applied to."""
    grad, activation = forward.y, forward.activation
    if activation.is_identity or not grad.size:
        return grad
    values = plan.scratch(grad.shape)
    _plan_product(replace(forward, y=values, activation=IDENTITY), plan, family)
    slope = Elementwise(values, grad, values, activation, slope=True)
    plan_part(elementwise.IMPLEMENTATIONS, slope, plan, family)
    return values


def _plan(family: str, problem: LinearBackward, plan: Plan) -> None:
    forward, grad = problem.forward, _before_activation(problem.forward, plan, family)
    if problem.residual_grad:
        plan_copy(plan, grad, problem.residual_grad)
    if problem.bias_grad:
        plan_sums(plan, family, grad.pick([1, 2]), problem.bias_grad.pick([None, 0]))
    weight, x, precision = forward.weight.pick([0, 2, 1]), forward.x.pick([0, 2, 1]), forward.precision
    if problem.x_grad:
        product = Linear(grad, weight, problem.x_grad, precision=precision, is_frozen=forward.is_frozen)
        _plan_product(product, plan, family)
    if problem.weight_grad:
        product = Linear(grad.pick([0, 2, 1]), x, problem.weight_grad.pick([None, 0, 1]), precision=precision)
        _plan_product(product, plan, family)


IMPLEMENTATIONS = by_family(_plan, cpu="cpu_tiles", gpu="gpu_tiles")

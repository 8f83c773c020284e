"""The backward pass of both convolutions, from kernels that mostly exist for other purposes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ....activations import IDENTITY
from ....layout import Tensor
from ....plan import Plan
from ....problems import ConvolutionBackward, Elementwise, WeightGradient
from ....selector import Implementation, by_family, plan_part
from ... import convolution, elementwise
from ...blocks.copy import image_order, plan_copy
from ...blocks.reduce.axes import plan_sums
from .. import gpu_dense
from . import cpu_weights, depthwise, serial_weights

WEIGHT_GRADIENTS = (
    Implementation("cpu_depthwise", partial(depthwise.plan_gradient, "cpu"), depthwise.refuse),
    Implementation("cpu_tiles", cpu_weights.plan_tiles),
    Implementation("gpu_depthwise", partial(depthwise.plan_gradient, "gpu"), depthwise.refuse_gpu),
    Implementation("gpu_tiles", gpu_dense.plan_weight_gradient),
    Implementation("reference", serial_weights.plan_scalars),
)


def _before_activation(problem: ConvolutionBackward, plan: Plan, family: str) -> Tensor:
    """The gradient of what the activation was applied to."""
    forward, grad = problem.forward, problem.forward.y
    if forward.activation.is_identity:
        return grad
    values = plan.scratch(grad.shape, order=image_order(grad))
    plan_part(convolution.IMPLEMENTATIONS, replace(forward, y=values, activation=IDENTITY), plan, family)
    plan_part(
        elementwise.IMPLEMENTATIONS,
        Elementwise(values, grad, values, forward.activation, slope=True),
        plan,
        family,
    )
    return values


def _plan(family: str, problem: ConvolutionBackward, plan: Plan) -> None:
    grad = _before_activation(problem, plan, family)
    forward = replace(problem.forward, y=grad)
    if problem.residual_grad:
        plan_copy(plan, grad, problem.residual_grad)
    if problem.x_grad:
        plan_part(convolution.IMPLEMENTATIONS, replace(forward.adjoint(), y=problem.x_grad), plan, family)
    if problem.weight_grad:
        learning = replace(forward, weight=problem.weight_grad)
        learning = learning.adjoint() if problem.transposed else learning
        lengths = plan.full_lengths(learning.y.shape[0], learning.y.shape[4])
        plan_part(WEIGHT_GRADIENTS, WeightGradient(learning, lengths), plan, family)
    if problem.bias_grad:
        plan_sums(plan, family, grad, problem.bias_grad.pick([None, 0, None, None, None]))


IMPLEMENTATIONS = by_family(_plan, "cpu_tiles", "gpu_tiles", "reference")

"""The backward pass of both convolutions, from kernels that mostly exist for other purposes."""

from __future__ import annotations

from dataclasses import replace

from ....layout import CHANNELS_LAST, Tensor
from ....planning.plan import Plan
from ....planning.selector import Implementation, best_for, by_family, plan_part
from ....problems import Convolution, ConvolutionBackward, Elementwise, WeightGradient
from ....scalars.activations import IDENTITY
from ... import convolution
from ...blocks.copy import elementwise, image_order, packed, plan_copy
from ...blocks.padding import reads_padding
from ...blocks.resample import plan_resampling
from ...blocks.terms import plan_sums
from .. import borders, gpu_dense
from ..pieces import whole
from . import cpu_depthwise, cpu_weights, gpu_columns, gpu_depthwise, serial_weights

WEIGHT_GRADIENTS = (
    Implementation("cpu_depthwise", "cpu", cpu_depthwise.plan_gradient, cpu_depthwise.refuse),
    Implementation("cpu_tiles", "cpu", cpu_weights.plan_tiles),
    Implementation("gpu_depthwise_channels", "gpu", gpu_depthwise.plan_depthwise, gpu_depthwise.refuse),
    Implementation("gpu_depthwise", "gpu", gpu_columns.plan_gradient, gpu_columns.refuse),
    Implementation("gpu_tiles", "gpu", gpu_dense.plan_weight_gradient),
    Implementation("reference", "reference", serial_weights.plan_scalars),
)


def _before_activation(problem: ConvolutionBackward, plan: Plan, family: str) -> Tensor:
    """The gradient of what the activation was applied to."""
    forward, grad = problem.forward, problem.forward.y
    if forward.activation.is_identity:
        return grad
    values = plan.scratch(grad.shape, order=image_order(grad))
    plan_part(convolution.IMPLEMENTATIONS, replace(forward, y=values, activation=IDENTITY), plan, family)
    times_slope = Elementwise(values, grad, values, forward.activation, slope=True)
    plan_part(elementwise.IMPLEMENTATIONS, times_slope, plan, family)
    return values


def _plan_x_gradient(forward: Convolution, x_grad: Tensor, plan: Plan, family: str) -> None:
    """With a border, that of all the cells that windows read comes first, and is folded back."""
    if forward.border == "zeros" or not x_grad.size:
        plan_part(convolution.IMPLEMENTATIONS, replace(forward.adjoint(), y=x_grad), plan, family)
        return
    unpadded, taps = borders.on_strip(forward, whole(forward), plan, plan.real)
    plan_part(convolution.IMPLEMENTATIONS, unpadded.adjoint(), plan, family)
    plan_resampling(family, plan, unpadded.x, x_grad, taps, transposed=True)


def _plan_weight_gradient(
    forward: Convolution, weight_grad: Tensor, transposed: bool, plan: Plan, family: str
) -> None:
    """It is the sum of those of a border's parts, and for a plain filter of every channel's."""
    forward = replace(forward, x=borders.as_floats(forward.x, plan))
    parts = [forward]
    if forward.border != "zeros":
        kernel = best_for(WEIGHT_GRADIENTS, WeightGradient(forward), plan, family)
        parts = borders.parts(forward, plan, family, reads_borders=kernel.plan is cpu_weights.plan_tiles)
    is_filter = forward.groups > 1 and not weight_grad.strides[0] and weight_grad.size
    partials = plan.scratch((len(parts), *weight_grad.shape)) if is_filter or len(parts) > 1 else None
    for index, part in enumerate(parts):
        learning = replace(
            part, weight=partials.cut(0, index, index + 1).pick(range(1, 7)) if partials else weight_grad
        )
        problem = WeightGradient(learning.adjoint() if transposed else learning)
        kernel = best_for(WEIGHT_GRADIENTS, problem, plan, family)
        kernel.plan(problem, plan)
        if kernel.family != "reference" and part.border == "zeros" and reads_padding(problem.conv):
            serial_weights.plan_mending(problem, plan)
    if partials and partials.size:
        target = weight_grad.cut(0, 0, 1) if is_filter else weight_grad
        plan_sums(plan, family, partials, target.pick([None, *range(6)]))


def _plan(family: str, problem: ConvolutionBackward, plan: Plan) -> None:
    grad = _before_activation(problem, plan, family)
    if family == "gpu" and problem.x_grad and problem.weight_grad and problem.forward.group_outputs >= 8:
        grad = grad if grad.strides[1] == 1 else packed(plan, grad, CHANNELS_LAST)  # once, for both products
    forward = replace(problem.forward, y=grad)
    if problem.residual_grad:
        plan_copy(plan, grad, problem.residual_grad)
    if problem.x_grad:
        _plan_x_gradient(forward, problem.x_grad, plan, family)
    if problem.weight_grad:
        _plan_weight_gradient(forward, problem.weight_grad, problem.transposed, plan, family)
    if problem.bias_grad:
        plan_sums(plan, family, grad, problem.bias_grad.pick([None, 0, None, None, None]))


IMPLEMENTATIONS = by_family(_plan, cpu="cpu_tiles", gpu="gpu_tiles")

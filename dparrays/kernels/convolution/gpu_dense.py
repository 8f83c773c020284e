"""Convolution on a GPU as the GEMM block's product: rows are positions, and columns output channels."""

from __future__ import annotations

from ...layout import CHANNELS_FIRST, Tensor
from ...planning.plan import DeviceInfo, Plan
from ...problems import Convolution, WeightGradient
from ..blocks.copy import image_order
from ..blocks.gemm import gpu
from . import gpu_narrow
from .phases import refuse_extremes


def _as_product(conv: Convolution) -> gpu.Product:
    def by_group(image: Tensor) -> Tensor:
        return image.split(1, conv.groups).pick([1, 0, 3, 4, 5, 2])

    return gpu.Product(
        x=by_group(conv.x),
        weight=conv.weight.pick([0, 3, 4, 5, 2, 1]),
        y=by_group(conv.y),
        bias=conv.bias,
        residual=conv.residual and by_group(conv.residual),
        activation=conv.activation,
        windows=conv.windows,
        padding=conv.padding,
        precision=conv.precision,
    )


def plan_dense(problem: Convolution, plan: Plan) -> None:
    gpu.plan_gathered(plan, _as_product(problem))


def refuse_hopper(problem: Convolution, device: DeviceInfo) -> str | None:
    if refusal := refuse_extremes(problem, device) or gpu.hopper.refuse(_as_product(problem), device):
        return refusal
    as_it_lies = problem.x.dtype == "float32" and image_order(problem.x) == CHANNELS_FIRST
    if as_it_lies and problem.group_outputs <= 4 and not gpu_narrow.refuse(problem, device):
        return "for so few outputs, moving the channels of x last would take longer than gpu_narrow"
    return None


def plan_hopper(problem: Convolution, plan: Plan) -> None:
    gpu.hopper.plan_product(plan, _as_product(problem))


def plan_weight_gradient(problem: WeightGradient, plan: Plan) -> None:
    gpu.plan_outer_products(plan, _as_product(problem.conv))

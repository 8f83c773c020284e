"""Unpooling's backward pass: pool the gradient, then multiply by the activation's slope at each share."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from ...language import (
    Kernel,
    NdItem,
    Pointer,
    Vec,
    kernel,
    maximum,
    minimum,
    offset,
    splat,
    unravel,
    unrolled,
)
from ...layout import Axes, Shape, Space
from ...planning.plan import DeviceInfo, Plan
from ...planning.selector import Implementation
from ...problems import UnpoolingBackward
from ...scalars.activations import ActivationFunction
from . import IMPLEMENTATIONS as POOLINGS


class _Sizes(NamedTuple):
    total: int
    x: Axes
    x_strides: Shape
    grad_strides: Shape
    window: Space
    stride: Space
    counted: tuple[Space, Space]
    parameters: tuple[float, ...]


def _kernel(activation: ActivationFunction, divides: bool) -> Kernel:
    @unrolled
    def slope_at_share(value: Vec, at: Shape, s: _Sizes) -> Vec:
        cells = splat(1.0)
        for index, window, stride, low, high in zip(at[2:], s.window, s.stride, *s.counted, strict=True):
            cells = cells * splat(minimum(index * stride + window, high) - maximum(index * stride, low))
        return activation.slope(value / cells if divides else value, s.parameters)

    @kernel
    def times_slope(item: NdItem, x: Pointer, grad: Pointer, s: _Sizes) -> None:
        for index in range(item.get_global_id(0), s.total, item.get_global_range(0)):
            at = unravel(index, s.x)
            grad[offset(at, s.grad_strides)] *= slope_at_share(x[offset(at, s.x_strides)], at, s)

    return times_slope


def _plan(pooling: Implementation, problem: UnpoolingBackward, plan: Plan) -> None:
    gathering, x, activation = problem.gathering, problem.x, problem.activation
    pooling.plan(gathering, plan)
    if activation.is_identity:
        return
    window = Space(*(axis.size for axis in gathering.windows))
    sizes = _Sizes(
        total=x.size,
        x=Axes(*x.shape),
        x_strides=x.strides,
        grad_strides=gathering.y.strides,
        window=window,
        stride=Space(*(axis.down_stride for axis in gathering.windows)),
        counted=gathering.counted or (window, window),
        parameters=activation.parameters,
    )
    plan.launch_items(
        _kernel(activation.function, gathering.counted is not None), x.size, x, gathering.y, sizes=sizes
    )


def _refuse(pooling: Implementation, problem: UnpoolingBackward, device: DeviceInfo) -> str | None:
    return pooling.refuse(problem.gathering, device)


IMPLEMENTATIONS = [
    each._replace(plan=partial(_plan, each), refuse=partial(_refuse, each)) for each in POOLINGS
]

"""Pooling and unpooling on the depthwise kernels, with a division in place of weights."""

from __future__ import annotations

from ...plan import DeviceInfo, Plan
from ...problems import Pooling
from ..blocks.stencil import cpu, cpu_channels, cpu_rows, gpu
from .share import as_spread


def refuse_rows(problem: Pooling, _device: DeviceInfo) -> str | None:
    return cpu.refuse_rows(problem.y, problem.windows)


def plan_rows(problem: Pooling, plan: Plan) -> None:
    cpu_rows.plan_rows(as_spread(problem), plan)


def plan_channels(problem: Pooling, plan: Plan) -> None:
    cpu_channels.plan_channels(as_spread(problem), plan)


def refuse_columns(problem: Pooling, _device: DeviceInfo) -> str | None:
    return gpu.refuse(problem.windows)


def plan_columns(problem: Pooling, plan: Plan) -> None:
    gpu.plan_columns(as_spread(problem), plan)

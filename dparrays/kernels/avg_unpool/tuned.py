"""Average unpooling: the depthwise kernels, with shares in place of weights."""

from __future__ import annotations

from ...plan import DeviceInfo, Plan
from ...problems import Unpool
from ..spread import Spread, cpu, gpu
from .share import NOTHING_COUNTED, sharer


def _as_spread(problem: Unpool) -> Spread:
    counted = problem.counted or NOTHING_COUNTED
    return Spread(problem.x, problem.y, problem.windows, problem.padding, sharer(problem), counted=counted)


def refuse_rows(problem: Unpool, _device: DeviceInfo) -> str | None:
    return cpu.refuse_rows(problem.y, problem.windows)


def plan_rows(problem: Unpool, plan: Plan) -> None:
    cpu.plan_rows(_as_spread(problem), plan)


def plan_channels(problem: Unpool, plan: Plan) -> None:
    cpu.plan_channels(_as_spread(problem), plan)


def refuse_columns(problem: Unpool, _device: DeviceInfo) -> str | None:
    return gpu.refuse(problem.windows)


def plan_columns(problem: Unpool, plan: Plan) -> None:
    gpu.plan_columns(_as_spread(problem), plan)

"""Average unpooling on the CPU: the depthwise kernels, with shares in place of weights."""

from __future__ import annotations

from ...plan import DeviceInfo, Plan
from ...problems import Unpool
from .. import spread
from .share import NOTHING_COUNTED, sharer


def _as_spread(problem: Unpool) -> spread.Spread:
    counted = problem.counted or NOTHING_COUNTED
    return spread.Spread(
        problem.x, problem.y, problem.windows, problem.padding, sharer(problem), counted=counted
    )


def refuse_rows(problem: Unpool, _device: DeviceInfo) -> str | None:
    return spread.refuse_rows(problem.y, problem.windows)


def plan_rows(problem: Unpool, plan: Plan) -> None:
    spread.plan_rows(_as_spread(problem), plan)


def plan_channels(problem: Unpool, plan: Plan) -> None:
    spread.plan_channels(_as_spread(problem), plan)

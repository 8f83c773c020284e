"""Unpooling's backward pass: pool the gradient, then multiply by the activation's slope at each share."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ...planning.plan import DeviceInfo, Plan
from ...planning.selector import Implementation
from ...problems import UnpoolingBackward
from ..blocks.reduce.row import Row
from ..blocks.reduce.rows import plan_rows
from . import IMPLEMENTATIONS as POOLINGS


def _plan(pooling: Implementation, problem: UnpoolingBackward, plan: Plan) -> None:
    gathering, x, slope = problem.gathering, problem.x, problem.activation.function.slope
    pooling.plan(gathering, plan)
    if problem.activation.is_identity or not x.size:
        return

    def times_slope(row: Row, parameters: Any) -> None:
        row.write(lambda e: {"y": e.grad * slope(e.x / (e.d * e.h * e.w), parameters)})

    inputs = {"x": x, "grad": gathering.y}
    for axis, (name, window) in enumerate(zip("dhw", gathering.windows, strict=True)):
        first, cells = np.arange(x.shape[2 + axis]) * window.down_stride, np.ones(1)
        if limits := gathering.counted:  # each window's cells that count, along this axis
            cells = np.minimum(first + window.size, limits[1][axis]) - np.maximum(first, limits[0][axis])
        inputs[name] = plan.table(cells.reshape(1, 1, *(-1 if a == name else 1 for a in "dhw")), plan.real)
    parameters = problem.activation.parameters
    plan_rows(plan, "reference", times_slope, range(0), inputs, {"y": gathering.y}, parameters)


def _refuse(pooling: Implementation, problem: UnpoolingBackward, device: DeviceInfo) -> str | None:
    return pooling.refuse(problem.gathering, device)


IMPLEMENTATIONS = [
    each._replace(plan=partial(_plan, each), refuse=partial(_refuse, each)) for each in POOLINGS
]

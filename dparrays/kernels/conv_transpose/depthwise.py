"""Depthwise transposed convolution."""

from __future__ import annotations

from ...lang import Vec
from ...plan import DeviceInfo, Plan
from ...problems import ConvTranspose
from ..epilogue import Epilogue
from ..spread import Spread, cpu, gpu


def _unchanged(value: Vec, *_: object) -> Vec:
    return value


def _as_spread(problem: ConvTranspose) -> Spread:
    return Spread(
        problem.x,
        problem.y,
        problem.windows,
        problem.padding,
        _unchanged,
        weight=problem.weight.pick([0, 2, 3, 4]),
        bias=problem.bias,
        residual=problem.residual,
        epilogue=Epilogue(problem.activation, problem.residual is not None),
    )


def refuse_mixing(problem: ConvTranspose) -> str | None:
    if (problem.group_inputs, problem.group_outputs) == (1, 1):
        return None
    return f"it is not depthwise: a group maps {problem.group_inputs} channels to {problem.group_outputs}"


def refuse_rows(problem: ConvTranspose, _device: DeviceInfo) -> str | None:
    return refuse_mixing(problem) or cpu.refuse_rows(problem.y, problem.windows)


def refuse_channels(problem: ConvTranspose, _device: DeviceInfo) -> str | None:
    return refuse_mixing(problem) or cpu.refuse_channels(problem.y)


def plan_rows(problem: ConvTranspose, plan: Plan) -> None:
    cpu.plan_rows(_as_spread(problem), plan)


def plan_channels(problem: ConvTranspose, plan: Plan) -> None:
    cpu.plan_channels(_as_spread(problem), plan)


def refuse_columns(problem: ConvTranspose, _device: DeviceInfo) -> str | None:
    return refuse_mixing(problem) or gpu.refuse(problem.windows)


def plan_columns(problem: ConvTranspose, plan: Plan) -> None:
    gpu.plan_columns(_as_spread(problem), plan)

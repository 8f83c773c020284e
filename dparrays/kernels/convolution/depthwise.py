"""Depthwise convolution, transposed or not, as a stencil."""

from __future__ import annotations

from ...plan import DeviceInfo, Plan
from ...problems import Convolution
from ..blocks.epilogue import Epilogue
from ..blocks.stencil import Stencil, cpu, cpu_channels, cpu_rows, gpu, summing


def _as_stencil(problem: Convolution) -> Stencil:
    return Stencil(
        problem.x,
        problem.y,
        problem.windows,
        problem.padding,
        summing(problem.windows),
        weight=problem.weight.pick([0, 3, 4, 5]),
        bias=problem.bias,
        residual=problem.residual,
        epilogue=Epilogue(problem.activation.function, problem.residual is not None),
        scalars=problem.activation.parameters,
    )


def refuse_mixing(problem: Convolution) -> str | None:
    if (problem.group_inputs, problem.group_outputs) == (1, 1):
        return None
    return f"it is not depthwise: a group maps {problem.group_inputs} channels to {problem.group_outputs}"


def refuse_rows(problem: Convolution, _device: DeviceInfo) -> str | None:
    return refuse_mixing(problem) or cpu.refuse_rows(problem.y, problem.windows)


def refuse_channels(problem: Convolution, _device: DeviceInfo) -> str | None:
    return refuse_mixing(problem) or cpu.refuse_channels(problem.y)


def plan_rows(problem: Convolution, plan: Plan) -> None:
    cpu_rows.plan_rows(_as_stencil(problem), plan)


def plan_channels(problem: Convolution, plan: Plan) -> None:
    cpu_channels.plan_channels(_as_stencil(problem), plan)


def refuse_columns(problem: Convolution, _device: DeviceInfo) -> str | None:
    return refuse_mixing(problem) or gpu.refuse(problem.windows, problem.padding)


def plan_columns(problem: Convolution, plan: Plan) -> None:
    gpu.plan_columns(_as_stencil(problem), plan)

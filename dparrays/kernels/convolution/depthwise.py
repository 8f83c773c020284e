"""Depthwise convolution, transposed or not, as a stencil."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from ...planning.plan import DeviceInfo, Plan
from ...problems import Convolution, Window
from ..blocks.epilogue import Epilogue
from ..blocks.stencil import Stencil, cpu, gpu, summing
from .pieces import plan_in_pieces


def as_stencil(problem: Convolution) -> Stencil:
    return Stencil(
        (problem.x,),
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


def as_column(problem: Convolution) -> Convolution:
    """For a GPU: 1-D signals with channels first as the rows of one image, so that they share weights."""
    x, y, residual = problem.x, problem.y, problem.residual
    if (
        problem.windows[1] != Window()
        or (x.shape[3], y.shape[3], problem.padding.h) != (1, 1, 0)
        or y.strides[4] != 1
    ):
        return problem
    axes = 3, 1, 2, 0, 4
    return replace(problem, x=x.pick(axes), y=y.pick(axes), residual=residual and residual.pick(axes))


def refuse_mixing(problem: Convolution) -> str | None:
    if (problem.group_inputs, problem.group_outputs) == (1, 1):
        return None
    return f"it is not depthwise: a group maps {problem.group_inputs} channels to {problem.group_outputs}"


def refuse_rows(problem: Convolution, _device: DeviceInfo) -> str | None:
    return refuse_mixing(problem) or cpu.refuse_rows(problem.y, problem.windows)


def refuse_channels(problem: Convolution, _device: DeviceInfo) -> str | None:
    return refuse_mixing(problem) or cpu.refuse_channels(problem.y)


def _plan_on_cpu(
    planner: Callable[[Stencil, Plan], None], axis: int, problem: Convolution, plan: Plan
) -> None:
    """The stencil copies the images whose elements are not adjacent along this axis or the batch."""

    def copied(part: Convolution) -> int:
        images = filter(None, (part.x, part.y, part.residual))
        return sum(t.size for t in images if 1 not in (t.shape[axis], t.strides[axis], t.strides[0]))

    plan_in_pieces(lambda part, plan: planner(as_stencil(part), plan), problem, plan, copied)


plan_rows = functools.partial(_plan_on_cpu, cpu.plan_rows, 4)
plan_channels = functools.partial(_plan_on_cpu, cpu.plan_channels, 1)


def refuse_columns(problem: Convolution, _device: DeviceInfo) -> str | None:
    return refuse_mixing(problem) or gpu.refuse(problem.windows, problem.padding)


def plan_columns(problem: Convolution, plan: Plan) -> None:
    gpu.plan_columns(as_stencil(as_column(problem)), plan)

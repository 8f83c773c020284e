"""The LSTM's products on the CPU's GEMM."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext

from ... import language as lang
from ...planning.plan import Plan, ceil_div, round_up
from ...problems import Projection
from ..blocks.copy import packed_result
from ..blocks.gemm.cpu.kernel import A, B, C, Microkernel, multiplier
from ..blocks.gemm.cpu.products import plan_matmul
from ..blocks.gemm.cpu.schedule import Schedule

VECTORS = 4  # of a panel of recurrent weights: in the forward pass, one of each gate
MR = 6
WIDEST_SLICE = 96  # of the batch


def plan_projection(problem: Projection, plan: Plan) -> None:
    weight = problem.weight.pick([0, 2, 1])
    with nullcontext(problem.y) if problem.y.strides[3] == 1 else packed_result(plan, problem.y) as y:
        plan_matmul(plan, problem.x, weight, problem.bias, problem.lengths, y, clears=problem.zero_fill)


def state_multiplier(widest: int, lanes: int) -> Callable[[A, B, C, int, Schedule], None]:
    """For as few rows as one. A microkernel that is not `VECTORS` wide takes a panel in parts."""
    tall = multiplier(Microkernel((MR, 4), widest, lanes))
    low = multiplier(Microkernel((2, 1), VECTORS, lanes))

    @lang.device_func
    def multiply(a: A, b: B, c: C, rows: int, schedule: Schedule) -> None:
        if rows <= 2:
            low(a, b, c, rows, schedule, 0)
            return
        for j in range(0, VECTORS, widest):
            part = B(start=b.start + j * b.pitch, pitch=b.pitch, step=b.step)
            tall(a, part, C(start=c.start + j * lanes, rows=c.rows), rows, schedule, 0)

    return multiply


def slice_size(plan: Plan, batch: int, directions: int, sharers: int = 1) -> int:
    """The sequences of a task, if `sharers` cores take each one together."""
    for_each_core = ceil_div(plan.device.compute_units // sharers, directions)
    return ceil_div(batch, round_up(ceil_div(batch, WIDEST_SLICE), for_each_core))

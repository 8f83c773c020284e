"""Group norm of small arrays on a GPU, where launches cost more than the work.

It is one launch without scratch memory: a work-group for each group, over any strides.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from ...lang import (
    Divisor,
    Kernel,
    NdItem,
    Pointer,
    Vec,
    barrier,
    device_func,
    divisor,
    fma,
    kernel,
    local_memory,
    maximum,
    offset,
    splat,
    sqrt,
    unravel,
)
from ...layout import Shape
from ...plan import SCRATCH, DeviceInfo, Plan
from ...problems import GroupNorm
from ..blocks.copy import parameter
from ..blocks.epilogue import Epilogue, Output, apart, finisher, output
from ..blocks.reduce.teams import Seat, add_up, team_reducer
from .formulas import epilogue_of

_MOST_ELEMENTS, _LARGEST_GROUP = 1 << 19, 1 << 13


class _Sizes(NamedTuple):
    group_size: int
    shape: tuple[Divisor, ...]
    x: Shape
    y: Shape
    residual: Shape


def refuse(problem: GroupNorm, _device: DeviceInfo) -> str | None:
    if problem.given or problem.moments.buffer != SCRATCH:
        return "it neither takes nor returns statistics"
    if problem.lengths or problem.out_scale != 1:
        return "it takes neither lengths nor out_scale"
    if problem.x.size > min(_MOST_ELEMENTS, _LARGEST_GROUP * problem.count.size):
        return f"it is for at most {_MOST_ELEMENTS} values, in groups of at most {_LARGEST_GROUP}"
    return None


@functools.cache
def _kernel(items: int, real_bytes: int, eps: float, epilogue: Epilogue) -> Kernel:
    reduce = team_reducer(items, add_up)
    finish = finisher(epilogue)
    shared_bytes = (2 * items + 2) * real_bytes

    @device_func
    def moments_about(
        centre: Vec, x: Pointer, first: int, member: int, shared: Pointer, s: _Sizes
    ) -> tuple[Vec, Vec]:
        total = squares = splat(0.0)
        for index in range(first + member, first + s.group_size, items):
            d = x[offset(unravel(index, s.shape), s.x)] - centre
            total, squares = total + d, fma(d, d, squares)
        sums = reduce((total, squares), shared + 2, Seat(member, member, items, 1))
        if member == 0:
            shared[0], shared[1] = sums
        barrier()
        return shared[0] / s.group_size, shared[1] / s.group_size

    @kernel
    def group_norm_small(
        item: NdItem, x: Pointer, weight: Pointer, bias: Pointer, out: Output, s: _Sizes
    ) -> None:
        member, first = item.get_local_id(0), item.get_group().get_group_id(0) * s.group_size
        shared, mean = local_memory(shared_bytes), x[offset(unravel(first, s.shape), s.x)]
        mean += moments_about(mean, x, first, member, shared, s)[0]
        remainder, squares = moments_about(mean, x, first, member, shared, s)
        scale = 1.0 / sqrt(maximum(squares - remainder * remainder, 0.0) + eps)
        for index in range(first + member, first + s.group_size, items):
            at = unravel(index, s.shape)
            value = fma((x[offset(at, s.x)] - mean - remainder) * scale, weight[at[1]], bias[at[1]])
            finish(value, apart(out, offset(at, s.y), offset(at, s.residual)))

    return group_norm_small


def plan_forward(problem: GroupNorm, plan: Plan) -> None:
    assert problem.y is not None
    x, y, residual, groups = problem.x, problem.y, problem.residual or problem.y, problem.count.size
    weight, bias = parameter(plan, problem.weight, x.shape[1], 1.0), parameter(plan, problem.bias, x.shape[1])
    sizes = _Sizes(x.size // groups, tuple(map(divisor, x.shape)), x.strides, y.strides, residual.strides)
    normalize = _kernel(plan.group_size, plan.real_bytes, problem.eps, epilogue_of(problem))
    plan.launch_groups(
        normalize, groups, x, weight, bias, output(y, residual, problem.activation.parameters), sizes=sizes
    )

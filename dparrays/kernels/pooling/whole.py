"""Global pooling and unpooling, where one window covers the image. One kernel serves every size."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ...lang import splat, unrolled
from ...plan import DeviceInfo, Plan
from ...problems import Pooling
from ..blocks.copy import image_order, packed, packed_result
from ..blocks.reduce import Pass
from ..blocks.reduce.channels import PLANNERS, plan_channel_sums
from ..blocks.reduce.lines import Lines


class _Result(NamedTuple):
    y: Any


class _Values(NamedTuple):
    x: Any
    cells: float
    activation: tuple[float, ...]


def refuse(problem: Pooling, _device: DeviceInfo) -> str | None:
    one, image = (problem.y, problem.x) if problem.gathers else (problem.x, problem.y)
    for size, window, padding in zip(image.shape[2:], problem.windows, problem.padding, strict=True):
        before = window.size - 1 - padding if problem.gathers else padding
        if one.shape[2:] != (1, 1, 1) or before < 0 or before + size > window.size:
            return "it is for one window that covers the whole image"
    return None


def plan_whole(family: str, problem: Pooling, plan: Plan) -> None:
    limits = zip(problem.windows, *problem.counted, strict=True) if problem.counted else ()
    cells = float(math.prod(min(stop, window.size) - max(start, 0) for window, start, stop in limits))
    if problem.gathers:
        plan_channel_sums(plan, family, problem.x, problem.y.pick([0, 1]), cells)
        return
    activation = problem.activation.function
    repeat = Pass(
        of_group=unrolled(
            lambda values, line: activation.value(values.x[line] / values.cells, values.activation)
        ),
        terms=unrolled(lambda _values, share, _channel: (share,)),
        term_count=1,
        apply=lambda elements, terms, _values: (splat(terms[0], elements.y.lanes),),
        writes=("y",),
    )
    values = _Values(packed(plan, problem.x.pick([0, 1])), cells, problem.activation.parameters)
    with packed_result(plan, problem.y, image_order(problem.y)) as y:
        PLANNERS[family](plan, [repeat], _Result(y), values, Lines.of(plan, y, groups=y.shape[1]))

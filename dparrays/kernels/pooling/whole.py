"""Global pooling and unpooling, where one window covers the image. Their kernels serve every size."""

from __future__ import annotations

import math
from typing import Any

from ...layout import Space
from ...planning.plan import DeviceInfo, Plan
from ...problems import MaxPooling, Pooling, Windows
from ..blocks.reduce.axes import plan_sums
from ..blocks.reduce.row import Row
from ..blocks.reduce.rows import broadcast, plan_rows

PIXELS = range(2, 5)


def adjoint_geometry(problem: Pooling | MaxPooling) -> tuple[Windows, Space]:
    """The windows and padding that lead from y back to x."""
    d, h, w = (window.adjoint() for window in problem.windows)
    padding = (window.reach - 1 - cells for window, cells in zip((d, h, w), problem.padding, strict=True))
    return (d, h, w), Space(*padding)


def refuse(problem: Pooling | MaxPooling, _device: DeviceInfo) -> str | None:
    gathers = isinstance(problem, MaxPooling) or problem.gathers
    image, one = (problem.x, problem.y) if gathers else (problem.y, problem.x)
    befores = adjoint_geometry(problem)[1] if gathers else problem.padding
    for size, window, before in zip(image.shape[2:], problem.windows, befores, strict=True):
        if one.shape[2:] != (1, 1, 1) or window.dilation > 1 or before < 0 or before + size > window.size:
            return "it is for one window that covers the whole image"
    return None


def plan_whole(family: str, problem: Pooling, plan: Plan) -> None:
    limits = zip(problem.windows, *problem.counted, strict=True) if problem.counted else ()
    cells = float(math.prod(min(stop, window.size) - max(start, 0) for window, start, stop in limits))
    activation = problem.activation.function

    def repeat(row: Row, scalars: Any) -> None:
        share = activation.value(row.first.x / scalars[0], scalars[1:])
        row.write(lambda _: {"y": share})

    if problem.gathers:
        plan_sums(plan, family, problem.x, problem.y, cells)
    else:  # y comes first among the inputs too, which makes its order the one to follow
        inputs = {"order": problem.y, "x": broadcast(problem.x, problem.y.shape)}
        scalars = cells, *problem.activation.parameters
        plan_rows(plan, family, repeat, PIXELS, inputs, {"y": problem.y}, scalars, reductions=0)

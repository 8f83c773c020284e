"""Average pooling and unpooling as their formula: one work item for each result."""

from __future__ import annotations

from typing import NamedTuple

from ...lang import Kernel, NdItem, Pointer, kernel, offset, splat, unravel
from ...layout import Axes, Shape, Space
from ...plan import Plan
from ...problems import Pooling
from ..blocks.stencil import Spread
from ..blocks.windows import pair, reach
from .share import as_spread


class _Sizes(NamedTuple):
    total: int
    x: Axes
    y: Axes
    x_strides: Shape
    y_strides: Shape
    padding: Space
    counted: tuple[Space, Space]


def _kernel(spread: Spread) -> Kernel:
    (deep, high, wide), contribution, conclusion = spread.windows, spread.contribution, spread.conclusion

    @kernel
    def pool(item: NdItem, x: Pointer, y: Pointer, s: _Sizes) -> None:
        for index in range(item.get_global_id(0), s.total, item.get_global_range(0)):
            n, c, depth, row, column = unravel(index, s.y)
            d = reach(depth, s.padding.d, s.x.d, deep)
            h = reach(row, s.padding.h, s.x.h, high)
            w = reach(column, s.padding.w, s.x.w, wide)
            total = splat(0.0)
            for i in range(d.count):
                for j in range(h.count):
                    for k in range(w.count):
                        jd, jh, jw = pair(d, i)[0], pair(h, j)[0], pair(w, k)[0]
                        total += contribution(
                            x[offset((n, c, jd, jh, jw), s.x_strides)], (jd, jh, jw), False, s
                        )
            y[offset((n, c, depth, row, column), s.y_strides)] = conclusion(
                total, (depth, row, column), False, s
            )

    return pool


def plan_reference(problem: Pooling, plan: Plan) -> None:
    x, y = problem.x, problem.y
    spread = as_spread(problem)
    sizes = _Sizes(
        y.size, Axes(*x.shape), Axes(*y.shape), x.strides, y.strides, problem.padding, spread.counted
    )
    plan.launch_items(_kernel(spread), y.size, x, y, sizes=sizes)

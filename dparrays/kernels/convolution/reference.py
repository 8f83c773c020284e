"""Convolution, transposed or not, as its formula: one work item for each result."""

from __future__ import annotations

from typing import NamedTuple

from ...lang import Kernel, NdItem, Pointer, fma, kernel, offset, splat, unravel
from ...layout import Axes, Shape, Space
from ...plan import Plan
from ...problems import Convolution, Windows
from ..blocks.copy import parameter
from ..blocks.epilogue import Epilogue, Output, apart, finisher, output
from ..blocks.windows import pair, reach


class _Sizes(NamedTuple):
    total: int
    x: Axes
    y: Axes
    padding: Space
    group_inputs: int
    group_outputs: int
    x_strides: Shape
    weight_strides: Shape
    y_strides: Shape
    residual_strides: Shape


def _kernel(windows: Windows, epilogue: Epilogue) -> Kernel:
    (deep, high, wide), finish = windows, finisher(epilogue)

    @kernel
    def convolve(item: NdItem, x: Pointer, weight: Pointer, bias: Pointer, out: Output, s: _Sizes) -> None:
        for index in range(item.get_global_id(0), s.total, item.get_global_range(0)):
            at = n, channel, depth, row, column = unravel(index, s.y)
            group, o = unravel(channel, (0, s.group_outputs))
            d = reach(depth, s.padding.d, s.x.d, deep)
            h = reach(row, s.padding.h, s.x.h, high)
            w = reach(column, s.padding.w, s.x.w, wide)
            total = bias[channel]
            for i in range(d.count):
                for j in range(h.count):
                    for k in range(w.count):
                        (jd, kd), (jh, kh), (jw, kw) = pair(d, i), pair(h, j), pair(w, k)
                        dot = splat(0.0)
                        for c in range(s.group_inputs):
                            value = x[offset((n, group * s.group_inputs + c, jd, jh, jw), s.x_strides)]
                            dot = fma(value, weight[offset((group, c, o, kd, kh, kw), s.weight_strides)], dot)
                        total += dot
            finish(total, apart(out, offset(at, s.y_strides), offset(at, s.residual_strides)))

    return convolve


def plan_reference(problem: Convolution, plan: Plan) -> None:
    x, weight, y, residual = problem.x, problem.weight, problem.y, problem.residual or problem.y
    sizes = _Sizes(
        y.size,
        Axes(*x.shape),
        Axes(*y.shape),
        problem.padding,
        problem.group_inputs,
        problem.group_outputs,
        x.strides,
        weight.strides,
        y.strides,
        residual.strides,
    )
    convolve = _kernel(problem.windows, Epilogue(problem.activation.function, problem.residual is not None))
    bias = parameter(plan, problem.bias, y.shape[1])
    plan.launch_items(
        convolve, y.size, x, weight, bias, output(y, residual, problem.activation.parameters), sizes=sizes
    )

"""Convolution, transposed or not, as its formula: one work item for each result."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ... import language as lang
from ...language import Array, Kernel, NdItem
from ...layout import Axes, Shape, Space
from ...planning.plan import Plan
from ...problems import Convolution, Windows
from ..blocks.copy import parameter
from ..blocks.epilogue import Epilogue, Output, apart, finisher, output
from ..blocks.gemm.reference import dot
from ..blocks.reduce.sums import add, empty_sum
from ..blocks.windows import pair, reach
from ..blocks.work import Address


class _Layer(NamedTuple):
    x: Array
    weight: Array  # (group, input channel, output channel, d, h, w)
    bias: Address
    y: Array
    residual_strides: Shape
    padding: Space


@functools.lru_cache(256)
def _kernel(windows: Windows, epilogue: Epilogue) -> Kernel:
    (deep, high, wide), finish = windows, finisher(epilogue)

    @lang.kernel
    def convolve(item: NdItem, out: Output, layer: _Layer) -> None:
        x, weight, (groups, inputs, outputs) = layer.x, layer.weight, layer.weight.shape[:3]
        for index in range(item.get_global_id(0), layer.y.size, item.get_global_range(0)):
            at = n, channel, depth, row, column = lang.unravel(index, layer.y.shape)
            group, o = lang.unravel(channel, (groups, outputs))
            d = reach(depth, layer.padding.d, x.shape.d, deep)
            h = reach(row, layer.padding.h, x.shape.h, high)
            w = reach(column, layer.padding.w, x.shape.w, wide)
            total = add(empty_sum(), layer.bias[channel])
            for i in range(d.count):
                for j in range(h.count):
                    for k in range(w.count):
                        (jd, kd), (jh, kh), (jw, kw) = pair(d, i), pair(h, j), pair(w, k)
                        pixel, tap = x.at(n, group * inputs, jd, jh, jw), weight.at(group, 0, o, kd, kh, kw)
                        total = add(total, dot(pixel, x.strides.c, tap, weight.strides[1], inputs))
            finish(
                total[0],
                apart(out, lang.offset(at, layer.y.strides), lang.offset(at, layer.residual_strides)),
            )

    return convolve


def plan_reference(problem: Convolution, plan: Plan) -> None:
    y, residual = problem.y, problem.residual or problem.y
    layer = _Layer(
        x=problem.x.array(Axes),
        weight=problem.weight.array(),
        bias=parameter(plan, problem.bias, y.shape[1]),
        y=y.array(),
        residual_strides=residual.strides,
        padding=problem.padding,
    )
    convolve = _kernel(problem.windows, Epilogue(problem.activation.function, problem.residual is not None))
    plan.launch_items(convolve, y.size, output(y, residual, problem.activation.parameters), sizes=layer)

"""Stencils over each channel on its own: depthwise convolution, pooling and unpooling.

    y[q] = epilogue(after(combine, over the taps k that join an input j to q, of before(x[j]) and weight[k]))

`problems.Window` says which taps those are. An operation chooses the `Combiner` and the `Border`. The kernels
gather, and write each result once: `cpu_rows` and `cpu_channels` on a CPU, and `gpu`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ....lang import Vec, clamp, fma, inside, lanes_between, splat, where
from ....layout import Space, Tensor
from ....plan import Plan, ceil_div
from ....problems import Windows
from ..copy import plan_copy
from ..epilogue import PLAIN, Epilogue
from ..reduce.sums import add

State = Any  # a vector, or a tuple of them
RUN = 64  # the most taps that a kernel includes before it settles
_LONGEST_PLAIN_SUM = 512  # taps, before float32 drifts


def _itself(state: State) -> State:
    return state


class Combiner(NamedTuple):
    start: Callable[[Vec], State]  # from the bias, or from zeros
    include: Callable[[State, Vec, Any], State]  # an input, and its tap's weight or None
    settle: Callable[[State], State] = _itself
    result: Callable[[State], Vec] = _itself


def summing(windows: Windows, unit: float = 1.0) -> Combiner:
    """Without weights, every tap has the weight `unit`. Long sums compensate each run's addition."""

    def include(total: Vec, value: Vec, weight: Vec | None) -> Vec:
        return (
            total + value
            if weight is None and unit == 1
            else fma(value, unit if weight is None else weight, total)
        )

    if (
        math.prod(ceil_div(w.size * math.gcd(w.up_stride, w.dilation), w.up_stride) for w in windows)
        <= _LONGEST_PLAIN_SUM
    ):
        return Combiner(_itself, include)
    return Combiner(  # its state is the current run's sum, and the compensated sum of those before
        start=lambda bias: (bias, (splat(0.0, bias.lanes),) * 2),
        include=lambda state, value, weight: (include(state[0], value, weight), state[1]),
        settle=lambda state: (splat(0.0, state[0].lanes), add(state[1], state[0])),
        result=lambda state: state[0] + state[1][0],
    )


class Border(NamedTuple):
    """What lies outside the image: a constant that leaves a combiner's state as it is.

    Loops over taps skip it. Along an axis whose taps are unrolled, kernels read through these methods.
    """

    fill: float = 0.0

    def read(self, value_at: Callable[[int], Vec], index: int, size: int) -> Vec:
        value: Vec = where(inside(index, size), value_at(clamp(index, 0, size - 1)), self.fill)
        return value

    def mask(self, lanes: Vec, row: int, column: int, height: int, width: int) -> Vec:
        """Adjacent pixels from `column` on, of which those outside hold anything."""
        wanted = lanes_between(-column, width - column, lanes.lanes) & inside(row, height)
        value: Vec = where(wanted, lanes, self.fill)
        return value


# Of a value, the position of its first lane, whether its lanes run along w, and the stencil's context.
Hook = Callable[[Vec, Space, bool, Any], Vec]


def unchanged(value: Vec, _at: Space, _along_row: bool, _context: Any) -> Vec:
    return value


class Stencil(NamedTuple):
    x: Tensor
    y: Tensor
    windows: Windows
    padding: Space
    combiner: Combiner
    border: Border = Border()
    before: Hook = unchanged  # for each input
    after: Hook = unchanged  # for each result
    context: Any = ()  # run-time values for the two
    weight: Tensor | None = None  # (channel, d, h, w)
    bias: Tensor | None = None  # only with a weight
    residual: Tensor | None = None
    epilogue: Epilogue = PLAIN
    scalars: tuple[float, ...] = ()  # of the epilogue


def weights_by_tap(plan: Plan, weight: Tensor, repeats: int = 1) -> Tensor:
    """A copy with adjacent channels, each `repeats` times in a row."""
    channels, *taps = weight.shape
    by_tap = weight.view((*taps, channels, repeats), (*weight.strides[1:], weight.strides[0], 0))
    with plan.packing(weight, by_tap.size) as packed:
        plan_copy(plan, by_tap, packed.reshaped(by_tap.shape))
    return packed.reshaped((*taps, channels * repeats)).pick([3, 0, 1, 2])

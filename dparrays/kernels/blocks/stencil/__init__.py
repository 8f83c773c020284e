"""Spreading each channel on its own: what depthwise convolutions, pooling and unpooling share.

The kernels gather, and write each result once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ....lang import Vec, unrolled
from ....layout import Space, Tensor
from ....plan import Plan
from ....problems import Windows
from ..copy import plan_copy
from ..epilogue import Epilogue

# adjust(value, (d, h, w) of its first lane, whether lanes run along w, sizes)
Adjustment = Callable[[Vec, tuple[int, int, int], bool, Any], Vec]
NOTHING_COUNTED = (Space(0, 0, 0), Space(0, 0, 0))


@unrolled
def unchanged(value: Vec, _at: tuple[int, int, int], _along_row: bool, _s: Any) -> Vec:
    return value


class Spread(NamedTuple):
    x: Tensor
    y: Tensor
    windows: Windows
    padding: Space
    contribution: Adjustment = unchanged  # of each input
    conclusion: Adjustment = unchanged  # of each sum
    weight: Tensor | None = None  # (channel, d, h, w); absent if every tap is one
    bias: Tensor | None = None
    residual: Tensor | None = None
    epilogue: Epilogue = Epilogue()
    scalars: tuple[float, ...] = ()  # of the epilogue
    counted: tuple[Space, Space] = NOTHING_COUNTED  # for the adjustments' use


def weights_by_tap(plan: Plan, weight: Tensor, repeats: int = 1) -> Tensor:
    """A copy with adjacent channels, each `repeats` times in a row."""
    channels, *taps = weight.shape
    by_tap = weight.view((*taps, channels, repeats), (*weight.strides[1:], weight.strides[0], 0))
    with plan.packing(weight, by_tap.size) as packed:
        plan_copy(plan, by_tap, packed.reshaped(by_tap.shape))
    return packed.reshaped((*taps, channels * repeats)).pick([3, 0, 1, 2])

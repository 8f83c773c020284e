"""Sums that several work items took over different pixels, added in a fixed order."""

from __future__ import annotations

import math

from ...layout import Tensor
from ...planning.plan import Plan, ceil_div, round_up
from ...problems import Convolution
from ..blocks.copy import plan_copy
from ..blocks.gemm.cpu.schedule import KC
from ..blocks.terms import plan_sums


def _most_splits(conv: Convolution) -> int:
    """Each holds a copy of the weights, and all of them should stay smaller than the images."""
    return max((conv.x.size + conv.y.size) // conv.weight.size // 2, 1)


def input_block(plan: Plan, conv: Convolution, fewest: int, panels: int = 1) -> int:
    """A task's input channels, for at least so many blocks. There are more if splits leave cores idle."""
    blocks = max(fewest, plan.device.compute_units // (2 * conv.groups * panels * _most_splits(conv)) * 2)
    return min(round_up(ceil_div(conv.group_inputs, blocks), plan.lanes), conv.group_inputs)


def plan_splits(plan: Plan, conv: Convolution, tasks: int, tiles: int, nr: int) -> Tensor:
    """(split, group, input channel and tap in reverse, output channel and any spare ones).

    More splits of the spatial tiles keep the cores busy and the float32 sums short.
    """
    (groups, inputs, outputs, *window), cores = conv.weight.shape, plan.device.compute_units
    most = max(min(tiles, _most_splits(conv)), 1)
    for_cores = 1 if tasks >= 8 * cores else cores // math.gcd(cores, tasks)
    splits = min(max(for_cores, ceil_div(tiles, KC)), most)
    return plan.scratch((splits, groups, inputs * math.prod(window), round_up(outputs, nr)))


def plan_weights(plan: Plan, partials: Tensor, weight: Tensor, merged: int) -> None:
    """From `plan_splits`' memory. Of each `merged` groups, only the blocks on the diagonal count."""
    total, (groups, inputs, outputs, *taps) = partials, weight.shape
    if partials.shape[0] > 1:
        plan_sums(plan, "cpu", partials, total := plan.scratch((1, *partials.shape[1:])))
    (_, group, row, column), weight = total.strides, weight.flipped((3, 4, 5)).split(0, groups // merged)
    channel, *by_tap = (row * math.prod(taps[axis:]) for axis in range(4))
    strides = group, inputs * channel + outputs * column, channel, column, *by_tap
    plan_copy(plan, total.view(weight.shape, strides), weight)

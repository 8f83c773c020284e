"""One small convolution for each stride phase, so that no zero is multiplied.

Output m * stride + r has position m and phase r. The taps of a phase read inputs at fixed shifts
from the position times the step. A convolution that is not transposed has a single phase.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...lang import NdItem, Pointer, kernel, offset, splat, unravel
from ...layout import Space, Tensor
from ...plan import Plan, ceil_div
from ...problems import Convolution
from ..blocks.windows import phase_taps
from ..blocks.work import my_tasks


class Tap(NamedTuple):
    weight_offset: int
    shift: Space


class Phases:
    def __init__(
        self, problem: Convolution, tap_strides: Sequence[int], lead: Sequence[int] = (0, 0, 0)
    ) -> None:
        """Positions count from `lead` cells before the first output."""
        axes = list(map(phase_taps, problem.windows, map(operator.sub, problem.padding, lead)))
        shifts = [[shift for phase in axis for _, shift in phase] for axis in axes]
        self.stride = Space(*(window.up_stride for window in problem.windows))
        self.step = Space(*(window.down_stride for window in problem.windows))
        self.positions = Space(*map(ceil_div, map(operator.add, problem.y.shape[2:], lead), self.stride))
        self.lowest_shift = Space(*map(min, shifts))
        self.halo = Space(*(max(axis) - min(axis) for axis in shifts))
        self.period = Space(*(math.gcd(*(shift - min(axis) for shift in axis)) or 1 for axis in shifts))
        sd, sh, sw = tap_strides
        # By phase, with the phase along w changing fastest.
        self.taps = [
            [
                Tap(kd * sd + kh * sh + kw * sw, Space(d, h, w))
                for (kd, d), (kh, h), (kw, w) in itertools.product(*phase)
            ]
            for phase in itertools.product(*axes)
        ]


class Slab(NamedTuple):
    """One row of packed weights for each input channel."""

    offsets: Sequence[int]  # of its columns' weights
    sign: int = 1


class _Packing(NamedTuple):
    tasks: int
    inputs: int
    slabs: int
    width: int
    strides: tuple[int, ...]  # of groups and input channels


@kernel
def pack_slabs(item: NdItem, weight: Pointer, table: Pointer, packed: Pointer, s: _Packing) -> None:
    start, stop = my_tasks(item, s.tasks)
    for channel in range(start, stop):
        group, c = unravel(channel, (0, s.inputs))
        source = weight + offset((group, c), s.strides)
        for slab in range(s.slabs):
            row = packed + ((group * s.slabs + slab) * s.inputs + c) * s.width
            entry = table + slab * (s.width + 2)
            used, sign = entry[s.width], splat(entry[s.width + 1])
            for column in range(used):
                row[column] = source[entry[column]] * sign
            for column in range(used, s.width):
                row[column] = 0


def pack_columns(plan: Plan, weight: Tensor, slabs: Sequence[Slab], width: int, packed: Tensor) -> None:
    """Weights as [group][slab][input channel][width], one at a time."""
    table = np.zeros((len(slabs), width + 2), np.int64)
    for entry, (offsets, sign) in zip(table, slabs, strict=True):
        entry[: len(offsets)], entry[width:] = offsets, (len(offsets), sign)
    groups, inputs = weight.shape[:2]
    sizes = _Packing(groups * inputs, inputs, len(slabs), width, weight.strides[:2])
    plan.launch_workers(pack_slabs, sizes.tasks, weight, plan.table(table), packed, sizes=sizes)

"""One small convolution for each stride phase, so that no zero is multiplied.

Output m * stride + r has position m and phase r. The taps of a phase read inputs at fixed shifts
from the position times the step. A convolution that is not transposed has a single phase.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from ...layout import Space
from ...planning.plan import DeviceInfo, ceil_div
from ...problems import Convolution, Windows
from ..blocks.gemm.cpu.schedule import refuse_depth
from ..blocks.windows import phase_taps

_FEW_PHASES, _MOST_PHASES_FOR_A_TAP = 64, 8


class Tap(NamedTuple):
    weight_offset: int
    shift: Space


def refuse_extremes(problem: Convolution, _device: DeviceInfo) -> str | None:
    """For kernels that list every phase: that list must follow the weight's size."""
    phases = math.prod(window.up_stride for window in problem.windows)
    taps = math.prod(window.size for window in problem.windows)
    if phases > max(_FEW_PHASES, _MOST_PHASES_FOR_A_TAP * taps):
        return f"its stride has {phases} phases, and most of them have no tap"
    return refuse_depth(taps * problem.group_inputs)


def common_lead(problem: Convolution) -> Space:
    """Counted from so many cells before the first output, the phases' taps have the same shifts."""
    return Space(*(p % w.up_stride for w, p in zip(problem.windows, problem.padding, strict=True)))


def positions_of(problem: Convolution, lead: Sequence[int]) -> Space:
    """Counted from `lead` cells before the first output."""
    axes = zip(problem.y.shape[2:], lead, problem.windows, strict=True)
    return Space(*[ceil_div(size + more, window.up_stride) for size, more, window in axes])


@functools.lru_cache(64)  # they do not depend on the image's size
def taps_by_phase(windows: Windows, padding: Space, strides: Space) -> tuple[tuple[Tap, ...], ...]:
    return tuple(
        tuple(
            Tap(kd * strides.d + kh * strides.h + kw * strides.w, Space(d, h, w))
            for (kd, d), (kh, h), (kw, w) in itertools.product(*phase)
        )
        for phase in itertools.product(*map(phase_taps, windows, padding))
    )


class Phases:
    def __init__(
        self, problem: Convolution, tap_strides: Sequence[int], lead: Sequence[int] = (0, 0, 0)
    ) -> None:
        """Positions count from `lead` cells before the first output."""
        self.lead, self.windows = Space(*lead), problem.windows
        self.padding = Space(*map(operator.sub, problem.padding, lead))
        self.stride = Space(*(window.up_stride for window in problem.windows))
        self.step = Space(*(window.down_stride for window in problem.windows))
        self.positions = positions_of(problem, lead)
        # By phase, with the phase along w changing fastest. Within a phase, the shifts descend.
        self.taps = taps_by_phase(problem.windows, self.padding, Space(*tap_strides))

    @property
    def shifts(self) -> list[tuple[int, ...]]:
        """Along each axis, those of all phases in ascending order."""
        axes = map(phase_taps, self.windows, self.padding)
        return [tuple(sorted({shift for phase in axis for _, shift in phase})) for axis in axes]

"""Which inputs reach an output, when each input is spread over a window."""

from __future__ import annotations

import math
from typing import NamedTuple

from ... import language as lang
from ...problems import Window


class Reach(NamedTuple):
    """Along one axis, `count` pairs of an input and a tap, from `(source, tap)` in even steps."""

    count: int  # type: ignore[assignment]
    source: int
    tap: int
    source_step: int
    tap_step: int


@lang.unrolled
def reach(position: int, padding: int, inputs: int, window: Window) -> Reach:
    """The solutions of `source * up_stride + tap * dilation == position * down_stride + padding`."""
    common = math.gcd(window.up_stride, window.dilation)
    tap_step, back = window.up_stride // common, window.dilation // common
    target = position * window.down_stride + padding
    residue, (high, low) = target // common % tap_step, divmod(pow(back, -1, tap_step), 1 << 16)
    tap = ((residue * high % tap_step << 16) + residue * low) % tap_step  # in halves, or it could overflow
    left = target - (lang.minimum(tap, window.size) if tap_step > window.size else tap) * window.dilation
    source = lang.maximum(left, 0) // window.up_stride
    first = lang.blocks_in(lang.maximum(source - inputs + 1, 0), back)
    stop = lang.minimum(lang.blocks_in(lang.maximum(window.size - tap, 0), tap_step), source // back + 1)
    most = -(-window.size // tap_step)  # never passed, but tells the compiler how short its loop is
    count = lang.where((target % common == 0) & (left >= 0), lang.clamp(stop - first, 0, most), 0)
    return Reach(count, source - first * back, tap + first * tap_step, -back, tap_step)


@lang.unrolled
def pair(reached: Reach, index: int) -> tuple[int, int]:
    return reached.source + index * reached.source_step, reached.tap + index * reached.tap_step


def phase_taps(window: Window, padding: int) -> list[list[tuple[int, int]]]:
    """For each phase r, the (tap, shift) pairs that join input m * step + shift to output m * stride + r."""
    phases: list[list[tuple[int, int]]] = [[] for _ in range(window.up_stride)]
    for tap in range(window.size):
        back, phase = divmod(tap * window.dilation - padding, window.up_stride)
        phases[phase].append((tap, -back))
    return phases

"""A dense image as lines, each one channel of one sample, and the partial results of their pieces."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ....lang import Divisor, clamp, divisor, unrolled, where
from ....layout import CHANNELS_LAST, Tensor
from ....plan import Plan
from ..copy import image_order
from . import Reduction, Values, store_values


class Lines(NamedTuple):
    samples: int
    channels: int
    pixels: int
    groups: int  # of consecutive channels, in a sample
    per_group: int
    channels_last: int  # one or zero
    lengths: Any  # of each sample, in steps of several pixels
    lengths_stride: int
    steps: int
    step_pixels: int

    @classmethod
    def of(
        cls, plan: Plan, image: Tensor, groups: int, lengths: Tensor | None = None, steps: int = 1
    ) -> Lines:
        (samples, channels), pixels = image.shape[:2], math.prod(image.shape[2:])
        last, lengths = int(image_order(image) == CHANNELS_LAST), lengths or plan.full_lengths(samples, steps)
        limits = lengths, lengths.strides[0], steps, pixels // max(steps, 1)
        return cls(samples, channels, pixels, groups, channels // groups, last, *limits)


@unrolled
def valid_pixels(lines: Lines, sample: int) -> int:
    """They come first in a line. The rest are never read, and are written as zeros."""
    length: int = clamp(lines.lengths[sample * lines.lengths_stride], 0, lines.steps)
    return length * lines.step_pixels


@unrolled
def element_at(lines: Lines, sample: int, channel: int, pixel: int) -> int:
    channel_stride: int = where(lines.channels_last != 0, 1, lines.pixels)
    pixel_stride: int = where(lines.channels_last != 0, lines.channels, 1)
    return sample * lines.channels * lines.pixels + channel * channel_stride + pixel * pixel_stride


class Partials(NamedTuple):
    states: Any  # [sample][channel][piece][field]
    pieces: Divisor  # of a line
    channels: Divisor
    of_group: int  # how many a group has

    @classmethod
    def of(cls, plan: Plan, lines: Lines, pieces: int, reduction: Reduction | None) -> Partials:
        states = plan.scratch(
            (lines.samples, lines.channels, pieces, len(reduction.identity) if reduction else 0)
        )
        return cls(
            states, divisor(pieces), divisor(lines.channels), lines.per_group * pieces if reduction else 0
        )


@unrolled
def store_partial(partials: Partials, line: int, piece: int, state: Values) -> None:
    store_values(partials.states + (line * partials.pieces.value + piece) * len(state), 1, state)

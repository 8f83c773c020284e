"""A dense image as lines, each one channel of one sample, and the partial results of their pieces."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from .... import language as lang
from ....language import Divisor
from ....layout import CHANNELS_LAST, Tensor
from ....planning.plan import Plan
from ...blocks.copy import image_order
from ...blocks.reduce import Reduction, Values, store_values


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
    group_pitch: int  # channels first: elements from a group to the next, and between its lines
    line_pitch: int
    repeats: Divisor  # lines that share a channel's parameters

    @classmethod
    def of(
        cls, plan: Plan, image: Tensor, groups: int, lengths: Tensor | None = None, steps: int = 1
    ) -> Lines:
        (samples, channels), pixels = image.shape[:2], math.prod(image.shape[2:])
        last, lengths = int(image_order(image) == CHANNELS_LAST), lengths or plan.full_lengths(samples, steps)
        return cls(
            samples=samples,
            channels=channels,
            pixels=pixels,
            groups=groups,
            per_group=channels // groups,
            channels_last=last,
            lengths=lengths,
            lengths_stride=lengths.strides[0],
            steps=steps,
            step_pixels=pixels // max(steps, 1),
            group_pitch=channels // groups * pixels,
            line_pitch=pixels,
            repeats=lang.divisor(1),
        )

    def across_batch(self) -> Lines:
        """As one sample, in which a group is one channel's lines. With channels last they make one line."""
        whole, pixels = self._replace(samples=1), self.samples * self.pixels
        if self.channels_last or not pixels:
            return whole._replace(pixels=pixels, step_pixels=pixels)
        return whole._replace(
            channels=self.channels * self.samples,
            per_group=self.samples,
            line_pitch=self.channels * self.pixels,
            repeats=lang.divisor(self.samples),
        )


@lang.unrolled
def parameter_of(lines: Lines, channel: int) -> int:
    return lang.branch(
        lines.repeats.value == 1, lambda: channel, lambda: lang.div_mod(channel, lines.repeats)[0]
    )


@lang.unrolled
def line_start(lines: Lines, group: int, within: int) -> int:
    """With channels first, of a group of the batch."""
    return group * lines.group_pitch + within * lines.line_pitch


@lang.unrolled
def valid_pixels(lines: Lines, sample: int) -> int:
    """They come first in a line. The rest are never read, and are written as zeros."""
    length: int = lang.clamp(lines.lengths[sample * lines.lengths_stride], 0, lines.steps)
    return length * lines.step_pixels


@lang.unrolled
def element_at(lines: Lines, sample: int, group: int, within: int, pixel: int) -> int:
    """Of a sample's group, and a line within that."""
    last = (sample * lines.pixels + pixel) * lines.channels + group * lines.per_group + within
    at: int = lang.where(
        lines.channels_last != 0, last, line_start(lines, sample * lines.groups + group, within) + pixel
    )
    return at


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
            states,
            lang.divisor(pieces),
            lang.divisor(lines.channels),
            lines.per_group * pieces if reduction else 0,
        )


@lang.unrolled
def store_partial(partials: Partials, line: int, piece: int, state: Values) -> None:
    store_values(partials.states + (line * partials.pieces.value + piece) * len(state), 1, state)

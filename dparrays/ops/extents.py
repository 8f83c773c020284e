"""Padding and output sizes, for operations that slide a window."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..layout import Space
from ..planning.plan import ceil_div
from ..problems import Window, Windows
from .arguments import WINDOW_LIMIT, as_list, flag, integer, one_per_axis, per_axis, sizes_per_axis


class Axis(NamedTuple):
    """One spatial axis of a call."""

    window: Window
    before: int
    after: int
    outputs: int


def space(values: Sequence[int], absent: int) -> Space:
    return Space(*[absent] * (3 - len(values)), *values)


def result_shape(samples_and_channels: Sequence[int], axes: Sequence[Axis]) -> tuple[int, ...]:
    return *samples_and_channels[:2], *space([axis.outputs for axis in axes], 1)


def geometry(axes: Sequence[Axis], gathers: bool) -> tuple[Windows, Space]:
    """The windows and padding of a problem. Gathering is spreading with the taps in reverse."""
    d, h, w = [Window(), Window(), *(axis.window for axis in axes)][-3:]
    return (d, h, w), space([a.window.reach - 1 - a.before if gathers else a.before for a in axes], 0)


def same_padding(padding: object) -> str | None:
    """The end that gets an odd cell, "upper" or "lower"; None unless the padding is a `same` form."""
    word = padding.lower() if isinstance(padding, str) else "valid"
    if word not in ("valid", "same", "same_upper", "same_lower"):
        raise ValueError(
            f"padding {padding!r} is unknown: give numbers, 'valid', 'same', 'same_upper' or 'same_lower', "
            "or for conv 'full'"
        )
    return None if word == "valid" else word.partition("_")[2] or "upper"


def split_padding(total: int, heavier: str) -> tuple[int, int]:
    half, rest = max(total, 0) // 2, (max(total, 0) + 1) // 2
    return (half, rest) if heavier == "upper" else (rest, half)


def padding_pairs(padding: object, rank: int) -> list[tuple[int, int]]:
    pairs, numbers = [], 0 if isinstance(padding, str) else padding
    for entry in one_per_axis("padding", numbers, rank, "; write a pair as [(before, after)]"):
        ends = as_list(entry)
        if ends is not None and len(ends) != 2:
            raise ValueError(f"padding must give each axis a number or a (before, after) pair, not {entry}")
        before, after = (integer("padding", end, 0, WINDOW_LIMIT) for end in ends or (entry, entry))
        pairs.append((before, after))
    return pairs


def spreading_axes(
    inputs: Sequence[int],
    windows: Sequence[Window],
    padding: object,
    output_padding: object,
    output_size: object,
) -> list[Axis]:
    rank, heavier, axes = len(inputs), same_padding(padding), []
    sizes = [0] * rank if output_size is None else sizes_per_axis("output_size", output_size, rank)
    extras = per_axis("output_padding", output_padding, rank, 0)
    for count, window, pair, extra, size in zip(
        inputs, windows, padding_pairs(padding, rank), extras, sizes, strict=True
    ):
        unpadded = (count - 1) * window.up_stride + window.reach + extra
        size = size or (count * window.up_stride if heavier else unpadded - sum(pair))
        if size < 1:
            raise ValueError(
                f"the output size must be at least 1, but padding {pair} leaves {size} of {unpadded}, "
                f"from x of size {tuple(inputs)}"
            )
        axes.append(Axis(window, *(split_padding(unpadded - size, heavier) if heavier else pair), size))
    return axes


def gathering_axes(
    inputs: Sequence[int], windows: Sequence[Window], padding: object, ceil_mode: bool = False
) -> list[Axis]:
    heavier, axes = same_padding(padding), []
    for count, window, pair in zip(inputs, windows, padding_pairs(padding, len(inputs)), strict=True):
        if heavier:
            pair = split_padding(
                (ceil_div(count, window.down_stride) - 1) * window.down_stride + window.reach - count, heavier
            )
        slack = count + sum(pair) - window.reach
        size = slack // window.down_stride + 1
        if ceil_mode and slack % window.down_stride and size * window.down_stride < count + pair[0]:
            size += 1
        if size < 1:
            raise ValueError(
                f"the output size must be at least 1, but a window of {window.reach} cells does not fit "
                f"{count} cells of x with padding {pair}"
            )
        axes.append(Axis(window, *pair, size))
    return axes


def full_padding(padding: Any, windows: Sequence[Window]) -> Any:
    """With numbers for "full", which gives every output whose window meets x."""
    is_full = isinstance(padding, str) and padding.lower() == "full"
    return [int(window.reach) - 1 for window in windows] if is_full else padding


def dilated_windows(sizes: Sequence[int], stride: object, dilation: object) -> list[Window]:
    """That spread: the stride is their `up_stride`."""
    strides = per_axis("stride", stride, len(sizes), 1)
    windows = list(map(Window, sizes, strides, per_axis("dilation", dilation, len(sizes), 1)))
    for window in windows:
        if window.reach - 1 > WINDOW_LIMIT:
            raise ValueError(
                f"dilation must leave at most {WINDOW_LIMIT} cells from a window's first tap to its last, "
                f"but is {window.dilation} for {window.size} taps"
            )
    return windows


def pooling_windows(rank: int, window: object, stride: object, dilation: object = 1) -> list[Window]:
    return dilated_windows(
        per_axis("window", window, rank, 1), window if stride is None else stride, dilation
    )


def pooling_axes(
    inputs: Sequence[int], windows: Sequence[Window], padding: object, ceil_mode: object
) -> list[Axis]:
    gathering = [window.adjoint() for window in windows]
    return within_windows(gathering_axes(inputs, gathering, padding, flag("ceil_mode", ceil_mode)))


def within_windows(axes: list[Axis]) -> list[Axis]:
    for axis in axes:
        if max(axis.before, axis.after) >= axis.window.reach:
            raise ValueError(f"padding must be below the window's {axis.window.reach}, but is {axis[1:3]}")
    return axes

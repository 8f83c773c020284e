"""Turns the many spellings of per-axis arguments into one, with errors that name the argument."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ..dispatch import Call
from ..layout import Layout, Space, Tensor
from ..problems import Window, Windows

Array: TypeAlias = Any
PerAxis: TypeAlias = "int | Sequence[int]"
Padding: TypeAlias = "int | str | Sequence[int | Sequence[int]]"
ActivationLike: TypeAlias = "str | Sequence[str | float] | None"

_LARGEST = 2**62


def integer(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= int(value) <= _LARGEST:
        limit = f"at least {least}" if int(value) < least else f"at most {_LARGEST}"
        raise ValueError(f"{name} must be {limit}, not {value}")
    return int(value)


def real(name: str, value: object) -> float:
    """A number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if math.isnan(value) or value < 0:
        raise ValueError(f"{name} must be at least 0, not {value}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, (int, np.bool_, np.integer)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def as_list(value: object) -> list[Any] | None:
    """The members of a list, tuple or NumPy vector; None for anything else."""
    if isinstance(value, (list, tuple, range)) or (isinstance(value, np.ndarray) and value.ndim):
        return list(value)
    return None


def _one_per_axis(name: str, value: object, rank: int, hint: str = "") -> list[Any]:
    members = as_list(value)
    if members is None:
        return [value] * rank
    if len(members) != rank:
        raise ValueError(
            f"{name} must have one entry for each of the {rank} spatial axes, not {len(members)}{hint}"
        )
    return members


def per_axis(name: str, value: object, rank: int, least: int) -> list[int]:
    return [integer(name, member, least) for member in _one_per_axis(name, value, rank)]


def image_layout(call: Call, layout: object, least_rank: int = 3) -> Layout:
    shape = call.specs["x"].shape
    if not least_rank <= len(shape) <= 5:
        raise ValueError(
            f"x must have {least_rank} to 5 axes (batch, channels and spatial axes), not shape {shape}"
        )
    return Layout.parse(layout, len(shape))


def image_result(call: Call, layout: Layout, shape: Sequence[int], name: str = "out") -> Tensor:
    """A result of this (n, c, d, h, w) shape, with the axes and memory order of x."""
    order = layout.order_of(call.given("x"))
    return layout.canonical(call.result(name, layout.shown(shape), order))


def image_operand(call: Call, layout: Layout, name: str, shape: Sequence[int]) -> Tensor | None:
    tensor = call.optional(name, layout.shown(shape), "the result's")
    return tensor and layout.canonical(tensor)


def space(values: Sequence[int], absent: int) -> Space:
    return Space(*[absent] * (3 - len(values)), *values)


def three_windows(windows: Sequence[Window]) -> Windows:
    d, h, w = [Window(), Window(), *windows][-3:]
    return d, h, w


def spread_extent(
    inputs: Sequence[int],
    windows: Sequence[Window],
    padding: object,
    output_padding: object,
    output_size: object,
) -> tuple[list[tuple[int, int]], list[int]]:
    """The (before, after) padding and the output size of each axis, when inputs spread over windows."""
    rank = len(inputs)
    extra = per_axis("output_padding", output_padding, rank, 0)
    unpadded = [
        (size - 1) * window.stride + (window.size - 1) * window.dilation + 1 + more
        for size, window, more in zip(inputs, windows, extra, strict=True)
    ]
    sizes = None if output_size is None else per_axis("output_size", output_size, rank, 1)
    word = padding.lower() if isinstance(padding, str) else None
    if word in ("same", "same_upper", "same_lower"):
        sizes = sizes or [size * window.stride for size, window in zip(inputs, windows, strict=True)]
        totals = [max(0, whole - size) for whole, size in zip(unpadded, sizes, strict=True)]
        pairs = [(total // 2, total - total // 2) for total in totals]
        if word == "same_lower":
            pairs = [(after, before) for before, after in pairs]
    elif word in (None, "valid"):
        pairs = _padding_pairs(0 if word else padding, rank)
        sizes = sizes or [whole - sum(pair) for whole, pair in zip(unpadded, pairs, strict=True)]
    else:
        raise ValueError(
            f"padding {padding!r} is unknown: give numbers, 'valid', 'same', 'same_upper' or 'same_lower'"
        )
    if min(sizes) < 1:
        raise ValueError(
            f"the output size must be at least 1, but padding {pairs} leaves {tuple(sizes)} "
            f"of {tuple(unpadded)}, from x of size {tuple(inputs)}"
        )
    return pairs, sizes


def _padding_pairs(padding: object, rank: int) -> list[tuple[int, int]]:
    pairs = []
    for entry in _one_per_axis("padding", padding, rank, "; write a pair as [(before, after)]"):
        ends = as_list(entry)
        if ends is not None and len(ends) != 2:
            raise ValueError(f"padding must give each axis a number or a (before, after) pair, not {entry}")
        before, after = ends or (entry, entry)
        pairs.append((integer("padding", before, 0), integer("padding", after, 0)))
    return pairs

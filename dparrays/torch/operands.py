"""Arguments in the plain forms that custom ops take. `torch.compile` can trace all of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import layout as layouts
from ..activations import parse_activation
from ..layout import Layout, dense_strides
from ..ops import arguments, extents


def tensor(name: str, value: Any, x: Tensor | None = None) -> Any:
    """A small operand may be a list or a NumPy array, which joins `x`."""
    if isinstance(value, Tensor) or (value is None and x is not None):
        return value
    if x is None or not isinstance(value, (list, tuple, np.ndarray)):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if name == "lengths":
        return torch.tensor(value, dtype=None if len(value) else torch.int64)
    return torch.tensor(value, dtype=real_type(x), device=x.device)


def spatial_rank(x: Tensor) -> int:
    return len(arguments.image_shape(tuple(tensor("x", x).shape))) - 2


def activation(given: Any) -> tuple[str, list[float]]:
    """Its name and parameters."""
    parts = given if isinstance(given, (tuple, list)) else ["identity" if given is None else given]
    if parts and isinstance(parts[0], str) and all(isinstance(p, (int, float)) for p in parts[1:]):
        return parts[0], [float(parameter) for parameter in parts[1:]]
    if callable(given):
        raise TypeError(
            "activation must be a name such as 'relu': a function or a module has no known derivative"
        )
    parsed = parse_activation(given)
    return parsed.name, list(parsed.parameters)


def padding(given: Any, rank: int) -> tuple[list[int], str | None]:
    """The cells before and after each axis, in one list, and the word if it is one."""
    ends = [end for pair in extents.padding_pairs(given, rank) for end in pair]
    return ends, given if isinstance(given, str) else None


def as_padding(ends: Sequence[int], word: str | None) -> Any:
    return word or list(zip(ends[::2], ends[1::2], strict=True))


def sizes(given: Any, rank: int) -> list[Any] | None:
    """Their values are checked when the op runs, since while it is traced they may be symbolic."""
    if given is None:
        return None
    members = arguments.one_per_axis("output_size", given, rank)
    return [
        n if isinstance(n, (int, torch.SymInt)) else arguments.integer("output_size", n, 1) for n in members
    ]


def layout_name(given: Any) -> str | None:
    if given is None or isinstance(given, str):
        return given
    raise TypeError(
        f"layout must be a string that names the axes, not {given}: memory order is read from the strides"
    )


def spatial_sizes(x: Tensor, layout: str | None) -> list[int]:
    return [x.shape[axis] for axis in Layout.parse(layout, x.ndim).axes[2:]]


def blank_image(
    x: Tensor, layout: str | None, shape: Sequence[int], dtype: torch.dtype | None = None
) -> Tensor:
    """With the memory order of `x`."""
    order = Layout.parse(layout, x.ndim).order_of(layouts.Tensor("x", "", tuple(x.shape), x.stride()))
    return x.new_empty_strided(shape, dense_strides(shape, order), dtype=dtype)


def blank_result(x: Tensor, layout: str | None, channels: int | None, spatial: Sequence[int]) -> Tensor:
    """With the axes of `x`, and by default its channels."""
    axes = Layout.parse(layout, x.ndim)
    batch, own_channels = (x.shape[axis] for axis in axes.axes[:2])
    return blank_image(
        x,
        layout,
        axes.shown((batch, own_channels if channels is None else channels, *extents.space(spatial, 1))),
    )


def real_type(x: Tensor) -> torch.dtype:
    """What a call on `x` computes in."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32

"""Turns the many spellings of per-axis arguments into one, with errors that name the argument."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..layout import Layout, Shape, Tensor
from ..planning.deferral import is_symbolic
from ..problems import AS_X, PRECISIONS
from ..runtime import Call

Array: TypeAlias = Any
PerAxis: TypeAlias = "int | Sequence[int]"
Axes: TypeAlias = "int | Sequence[int]"
Scales: TypeAlias = "float | Sequence[float]"
Padding: TypeAlias = "int | str | Sequence[int | Sequence[int]]"
ActivationLike: TypeAlias = "str | Sequence[str | float] | Callable[[float], float] | None"

_SIZE_LIMIT = 2**62
WINDOW_LIMIT = 2**32  # of a window, stride, dilation or padding


def _shown(value: Any) -> str:
    """Python refuses to print an integer of thousands of digits."""
    whole = int(value.numerator) // int(value.denominator) if isinstance(value, numbers.Rational) else 0
    if abs(whole) < 10**30:
        return str(value)
    return f"about {'-' * (whole < 0)}1e{round(math.log10(abs(whole)))}"


def integer(name: str, value: object, least: int, most: int = _SIZE_LIMIT) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= int(value) <= most:
        limit = f"at least {least}" if int(value) < least else f"at most {most}"
        raise ValueError(f"{name} must be {limit}, not {_shown(value)}")
    return int(value)


def real(name: str, value: object, signed: bool = False) -> float:
    """A number that is not negative, unless it may be `signed`."""
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{name} must fit a float, but is {_shown(value)}") from None
    if not (signed or number >= 0):
        raise ValueError(f"{name} must be at least 0, not {value}")
    return number


def precision(value: object) -> str:
    return AS_X if value is AS_X else word("precision", value, PRECISIONS)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, (int, np.bool_, np.integer)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def as_list(value: object) -> list[Any] | None:
    """The members of a list, tuple or NumPy vector; None for anything else."""
    if isinstance(value, (list, tuple, range)) or (isinstance(value, np.ndarray) and value.ndim):
        return list(value)
    return None


def one_per_axis(name: str, value: object, rank: int, hint: str = "") -> list[Any]:
    members = as_list(value)
    if members is None:
        return [value] * rank
    if len(members) != rank:
        raise ValueError(
            f"{name} must have one entry for each of the {rank} spatial axes, not {len(members)}{hint}"
        )
    return members


def per_axis(name: str, value: object, rank: int, least: int) -> list[int]:
    return [integer(name, member, least, WINDOW_LIMIT) for member in one_per_axis(name, value, rank)]


def sizes_per_axis(name: str, value: object, rank: int) -> list[int]:
    """Symbolic sizes pass, to be checked when the traced call runs."""
    symbolic = getattr(sys.modules.get("torch"), "SymInt", ())
    return [
        n if isinstance(n, symbolic) or is_symbolic(n) else integer(name, n, 1)
        for n in one_per_axis(name, value, rank)
    ]


def names_axes(layout: object) -> bool:
    """Whether it has a letter for each axis, and so may leave out the batch or the channels."""
    return isinstance(layout, str) and not layout.lower().startswith("channels_")


def spatial_rank(shape: Shape, layout: Any, least: int = 1) -> int:
    """`torch.compile` traces this."""
    if names_axes(layout):
        return len([letter for letter in layout.lower() if letter not in "ncbf"])
    if not least + 2 <= len(shape) <= 5:
        raise ValueError(
            f"x must have {least + 2} to 5 axes (batch, channels and spatial axes), not shape {shape}; "
            "a layout such as 'hw' may leave out the batch and the channels"
        )
    return len(shape) - 2


def image(call: Call, layout: object, least_spatial: int = 1) -> tuple[Tensor, Layout]:
    """x with the axes (n, c, d, h, w), and how the caller's axes lie among those."""
    shape = call.specs["x"].shape
    rank, parsed = spatial_rank(shape, layout, least_spatial), Layout.parse(layout, len(shape))
    if rank < least_spatial:
        raise ValueError(f"layout {layout!r} must name a spatial axis")
    return parsed.canonical(call.required("x")), parsed


def spatial_sizes(x: Tensor, layout: Layout) -> Shape:
    """Of an (n, c, d, h, w) image, which must not be empty along them."""
    sizes = x.shape[-layout.spatial_rank :]
    if 0 in sizes:
        raise ValueError(f"x must have at least one cell along each spatial axis, not {sizes}")
    return sizes


def axis(value: object, rank: int) -> int:
    if not rank:
        raise ValueError("x must have at least one axis")
    return integer("axis", value, -rank, rank - 1) % rank


def adjacent_axes(value: object, rank: int) -> range:
    members = as_list(value)
    axes = sorted(axis(member, rank) for member in ([value] if members is None else members))
    if not axes or axes != list(range(axes[0], axes[-1] + 1)):
        raise ValueError(f"axis must be one axis or several adjacent ones, each named once, not {value}")
    return range(axes[0], axes[-1] + 1)


def word(name: str, value: object, words: Collection[str]) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string such as {next(iter(words))!r}, not {value!r}")
    if value not in words:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, words))}, not {value!r}")
    return str(value)


def image_result(
    call: Call, layout: Layout, shape: Sequence[int], dtype: str | None = None, name: str = "out"
) -> Tensor:
    """A result of this (n, c, d, h, w) shape, with the axes and memory order of x."""
    order = layout.order_of(call.given("x"))
    return layout.canonical(call.result(name, layout.shown(shape), order, dtype))


def image_operand(call: Call, layout: Layout, name: str, shape: Sequence[int]) -> Tensor | None:
    tensor = call.optional(name, layout.shown(shape), "the result's")
    return tensor and layout.canonical(tensor)


def image_gradient(call: Call, layout: Layout, shape: Sequence[int]) -> Tensor:
    """The gradient of a result of this (n, c, d, h, w) shape."""
    return layout.canonical(call.shaped("grad", layout.shown(shape), "the result's"))


def image_gradients(call: Call, layout: Layout, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Room for the gradient of x, and the `image_gradient`."""
    x, grad = call.given("x"), image_gradient(call, layout, shape)
    like = x if any(x.strides) else call.given("grad")  # a stand-in that only gives the shape has no order
    return layout.canonical(call.result("x gradient", x.shape, layout.order_of(like))), grad

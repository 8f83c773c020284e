"""The records that operations return."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class GroupStats:
    """The mean, biased variance and number of values of each group, as `(N, groups)` arrays."""

    mean: Any
    var: Any
    count: Any = None
    # What rounding took from the mean. It matters when the spread is tiny beside the mean.
    _remainder: Any = field(default=None, repr=False, kw_only=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class Gradients:
    """The gradient of each differentiable argument, under its name; None if it was not given."""

    x: Any = None
    weight: Any = None
    bias: Any = None
    residual: Any = None

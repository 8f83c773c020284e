"""The statistics of group norm and batch norm, and their merging."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..kernels.norm.merging import IMPLEMENTATIONS
from ..layout import Shape, Tensor
from ..problems import GivenStats, StatsMerge
from ..runtime import Call, Operation
from . import integers
from .declaration import Bundle

_EACH = {1: "one value for each channel", 2: "one value for each sample and group"}  # by rank


@dataclass(frozen=True, eq=False)
class GroupStats:
    """The mean, biased variance and number of values of each group.

    They are `(N, groups)` arrays for group norm, and `(C,)` arrays for batch norm.
    """

    mean: Any
    var: Any
    count: Any = None
    # What rounding took from the mean. It matters when the spread is tiny beside the mean.
    _remainder: Any = field(default=None, repr=False, kw_only=True)
    # The root of the variance. It matters when the variance is too large or small for its type.
    _deviation: Any = field(default=None, repr=False, kw_only=True)

    def merge(self, other: GroupStats) -> GroupStats:
        """The statistics of two tiles together. Both need their `count`.

        >>> import numpy as np, dparrays as dpa
        >>> left, right = (dpa.group_stats(np.array([[tile]]), 1) for tile in ([0.0, 2.0], [10.0, 12.0]))
        >>> left.merge(right)
        GroupStats(mean=array([[6.]]), var=array([[26.]]), count=array([[4]]))
        """
        operands = []
        for name, stats in (("self", self), ("other", other)):
            if stats is None:
                raise TypeError("other must be a GroupStats, not None")
            mean, *others = stats_operands(name, stats)
            if stats.count is None:
                raise ValueError(f"merging needs the count of each group, but {name}.count is None")
            mean = np.asarray(mean, float) if isinstance(mean, (list, tuple)) else mean
            count = np.full(mean.shape, stats.count) if np.isscalar(stats.count) else stats.count
            operands += [mean, *others, count]
        return collect_stats(_merge(operands))


def stats_names(name: str) -> list[str]:
    return [f"{name}.{member}" for member in GivenStats._fields]


def stats_operands(name: str, stats: object) -> tuple[Any, ...]:
    if stats is None:
        return (None,) * len(GivenStats._fields)
    if not isinstance(stats, GroupStats):
        raise TypeError(f"{name} must be a GroupStats, not {type(stats).__name__}")
    return _operands(name, stats.mean, stats.var, stats._remainder, stats._deviation)


def _operands(
    name: str, mean: Any, var: Any, remainder: Any = None, deviation: Any = None
) -> tuple[Any, ...]:
    if mean is None or var is None:
        raise TypeError(f"{name} must hold arrays as its mean and var, not None")
    return mean, _beside(mean, remainder), var, _beside(var, deviation)


def _beside(array: Any, hidden: Any) -> Any:
    """A hidden field is dropped if its array has since been replaced by another kind."""
    return hidden if type(hidden) is type(array) and hidden.shape == array.shape else None


def _stats_or_pair(name: str, stats: object) -> tuple[Any, ...]:
    if isinstance(stats, (tuple, list)) and len(stats) == 2:
        return _operands(name, *stats)
    if not (stats is None or isinstance(stats, GroupStats)):
        raise TypeError(f"{name} must be a (mean, var) pair or a GroupStats, not {_described(stats)}")
    return stats_operands(name, stats)


def _described(value: object) -> str:
    kind = type(value).__name__
    return f"a {kind} of {len(value)}" if isinstance(value, (tuple, list)) else kind


STATS, STATS_OR_PAIR = Bundle(stats_names, stats_operands), Bundle(stats_names, _stats_or_pair)


def _as_table(tensor: Tensor) -> Tensor:
    """Kernels see a batch's statistics as those of one sample."""
    return tensor.pick([None, 0]) if len(tensor.shape) == 1 else tensor


def given_stats(call: Call, names: list[str], shape: Shape) -> GivenStats:
    found = (call.optional(name, shape, _EACH[len(shape)]) for name in names)
    return GivenStats._make(tensor and _as_table(tensor) for tensor in found)


def collect_stats(results: dict[str, Any]) -> GroupStats:
    mean, remainder, var, deviation = (results["moments"][row] for row in range(len(GivenStats._fields)))
    return GroupStats(mean, var, results["count"], _remainder=remainder, _deviation=deviation)


_SELF = ["x", *stats_names("self")[1:]]  # the first mean decides the result's kind
_OTHER = stats_names("other")


def _state_merge(call: Call) -> StatsMerge:
    shape = call.specs["x"].shape
    if len(shape) not in _EACH:
        raise ValueError(f"mean must be (N, groups) or (C,), not {shape}")
    first, second = (
        _as_table(integers.counts(call, f"{n}.count", shape, _EACH[len(shape)])) for n in ("self", "other")
    )
    tiles = given_stats(call, _SELF, shape), given_stats(call, _OTHER, shape)
    rows = len(GivenStats._fields)
    moments = call.result("moments", (rows, *shape), dtype=call.plan.real).reshaped((rows, *first.shape))
    return StatsMerge(tiles, (first, second), moments, _as_table(call.result("count", shape, dtype="int64")))


_merge = Operation(
    "GroupStats.merge", (*_SELF, "self.count", *_OTHER, "other.count"), _state_merge, IMPLEMENTATIONS
)

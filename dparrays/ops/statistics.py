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
            mean, remainder, var = stats_operands(name, stats)
            if stats.count is None:
                raise ValueError(f"merging needs the count of each group, but {name}.count is None")
            mean = np.asarray(mean, float) if isinstance(mean, (list, tuple)) else mean
            count = np.full(mean.shape, stats.count) if np.isscalar(stats.count) else stats.count
            operands += [mean, remainder, var, count]
        return collect_stats(_merge(operands))


def stats_names(name: str) -> list[str]:
    return [f"{name}.{member}" for member in GivenStats._fields]


def stats_operands(name: str, stats: object) -> tuple[Any, Any, Any]:
    if stats is None:
        return None, None, None
    if not isinstance(stats, GroupStats):
        raise TypeError(f"{name} must be a GroupStats, not {type(stats).__name__}")
    # A remainder is dropped if the mean has since been replaced by another kind of array.
    mean, rest = stats.mean, stats._remainder
    kept = rest is not None and type(rest) is type(mean) and rest.shape == mean.shape
    return _checked(name, mean, rest if kept else None, stats.var)


def _checked(name: str, mean: Any, remainder: Any, var: Any) -> tuple[Any, Any, Any]:
    if mean is None or var is None:
        raise TypeError(f"{name} must hold arrays as its mean and var, not None")
    return mean, remainder, var


def _stats_or_pair(name: str, stats: object) -> tuple[Any, Any, Any]:
    if isinstance(stats, (tuple, list)) and len(stats) == 2:
        return _checked(name, stats[0], None, stats[1])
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
    (mean, remainder, var), meaning = names, _EACH[len(shape)]
    rest = call.optional(remainder, shape, meaning)
    return GivenStats(
        _as_table(call.shaped(mean, shape, meaning)),
        rest and _as_table(rest),
        _as_table(call.shaped(var, shape, meaning)),
    )


def collect_stats(results: dict[str, Any]) -> GroupStats:
    moments = results["moments"]
    return GroupStats(moments[0], moments[2], results["count"], _remainder=moments[1])


_SELF, _OTHER = (
    ["x", *stats_names("self")[1:]],
    stats_names("other"),
)  # the first mean decides the result's kind


def _state_merge(call: Call) -> StatsMerge:
    shape = call.specs["x"].shape
    if len(shape) not in _EACH:
        raise ValueError(f"mean must be (N, groups) or (C,), not {shape}")
    first, second = (
        _as_table(integers.counts(call, f"{n}.count", shape, _EACH[len(shape)])) for n in ("self", "other")
    )
    tiles = given_stats(call, _SELF, shape), given_stats(call, _OTHER, shape)
    moments = call.result("moments", (3, *shape), dtype=call.plan.real).reshaped((3, *first.shape))
    return StatsMerge(tiles, (first, second), moments, _as_table(call.result("count", shape, dtype="int64")))


_merge = Operation(
    "GroupStats.merge", (*_SELF, "self.count", *_OTHER, "other.count"), _state_merge, IMPLEMENTATIONS
)

"""The associative primitives that scans and scatters combine elements with."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ...dtypes import FLOAT_TYPES, itemsize
from ...language import Pointer, Vec
from ...language.typed import cast, load_typed, store_typed
from ...scalars.formulas import apply

SET = "set"  # the later element replaces the earlier one
_FLOAT_IDENTITIES = {
    "add": -0.0,  # which keeps the sign of a zero
    "mul": 1.0,
    "maximum": -math.inf,
    "minimum": math.inf,
    "fmax": math.nan,
    "fmin": math.nan,
    "logaddexp": -math.inf,
}


def _identities(dtype: str) -> dict[str, float]:
    if dtype in FLOAT_TYPES:
        return _FLOAT_IDENTITIES
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    extremes = dict.fromkeys(("maximum", "fmax"), low) | dict.fromkeys(("minimum", "fmin"), high)
    return {"add": 0, "mul": 1, "bitwise_and": high | low, "bitwise_or": 0, "bitwise_xor": 0, **extremes}


class Combiner(NamedTuple):
    """Its methods serve unrolled functions."""

    primitive: str
    dtype: str  # of running values, which have at least 32 bits

    @classmethod
    def of(cls, primitive: str, stored: str) -> Combiner:
        """For results of the `stored` type."""
        dtype = stored if itemsize(stored) >= 4 else "float32" if stored in FLOAT_TYPES else "int32"
        if primitive != SET and primitive not in _identities(dtype):
            raise TypeError(f"elements of {stored} cannot be combined by {primitive}")
        return cls("bitwise_or" if (primitive, stored) == ("add", "bool") else primitive, dtype)

    @property
    def identity(self) -> float:
        return _identities(self.dtype)[self.primitive]

    @property
    def may_regroup(self) -> bool:
        """In another order, a product of floats could overflow where the true one does not."""
        return self.primitive != "mul" or self.dtype not in FLOAT_TYPES

    def empty(self, lanes: int = 1) -> Vec:
        return cast(self.identity, self.dtype, lanes)

    def combine(self, earlier: Vec, later: Vec) -> Vec:
        return later if self.primitive == SET else apply(self.primitive, self.dtype, (earlier, later))

    def load(self, source: Pointer, lanes: int = 1, count: int | None = None) -> Vec:
        return cast(load_typed(source, lanes, count), self.dtype)

    def update(self, target: Pointer, value: Vec, count: int | None = None) -> None:
        """Combines `value` into memory."""
        if self.primitive != SET:
            value = self.combine(self.load(target, value.lanes, count), value)
        store_typed(target, value, count)

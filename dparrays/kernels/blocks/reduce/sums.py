"""Sums that do not drift, and keep the infinities that a plain sum has."""

from __future__ import annotations

import math

from ....lang import Vec, fabs, splat, unrolled, where

Sum = tuple[Vec, Vec]  # a total, and what rounding has added to it


@unrolled
def empty_sum() -> Sum:
    return splat(0.0), splat(0.0)


@unrolled
def add(total: Sum, value: Vec) -> Sum:
    """Kahan's summation, for long serial sums."""
    corrected = value - total[1]
    grown = total[0] + corrected
    return grown, where(fabs(grown) < math.inf, (grown - total[0]) - corrected, 0.0)

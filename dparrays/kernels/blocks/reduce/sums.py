"""Compensated sums, and sums that avoid overflow on the way but keep the infinities of a plain sum.

A sum of finite values may overflow although their mean is finite. So where a type's range allows that, a
reduction adds everything twice: as it is, and in a coarse unit. The second counts if the first overflows.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from .... import language as lang
from ....dtypes import QUANTIZED_TYPES
from ....language import Number, Vec
from ....layout import Tensor
from . import Reduction, Values

COARSE_UNIT = 2.0**48  # more than any count
FLOOR = 2.0**-120  # keeps a coarse sum of tiny products from being subnormal, which is slow on some CPUs

Sum = tuple[Vec, Vec]  # a total, and what rounding has added to it


def is_finite(value: Vec) -> Any:
    return lang.fabs(value) < math.inf


@lang.unrolled
def empty_sum() -> Sum:
    return lang.splat(0.0), lang.splat(0.0)


@lang.unrolled
def add(total: Sum, value: Vec) -> Sum:
    """Kahan's summation, for long serial sums."""
    corrected = value - total[1]
    grown = total[0] + corrected
    return grown, lang.where(is_finite(grown), (grown - total[0]) - corrected, 0.0)


def can_overflow(*tensors: Tensor) -> bool:
    return any(tensor.dtype not in ("float16", *QUANTIZED_TYPES) for tensor in tensors)


def _add_products(state: Values, factors: Values) -> Values:
    sums: list[Vec] = []
    for at in range(0, len(state), 2):
        a, b = factors[at : at + 2]
        sums += [state[at] + a, lang.fma(a, b, state[at + 1])]
    return tuple(sums)


def _add(first: Values, second: Values) -> Values:
    return tuple(map(operator.add, first, second))


PLAIN_AND_COARSE = Reduction((0.0, 0.0), _add, _add)


@functools.cache
def sums_of_products(wide: bool, unit: float = COARSE_UNIT, other_unit: float = 1.0) -> Reduction:
    """The sums of a and of a * b. If `wide`, an element also brings both again, in these units."""
    plain = Reduction((0.0, 0.0), _add, _add_products)

    def widen(sums: Values) -> Values:
        return *sums, sums[0] * (1 / unit), sums[1] * (1 / unit) * (1 / other_unit)

    quick = plain._replace(widen=widen)
    return Reduction((0.0, 0.0, 0.0, FLOOR), _add, _add_products, quick) if wide else plain


def coarse(value: Vec) -> Vec:
    return value * (1 / COARSE_UNIT)


def factors(a: Vec, b: Vec, wide: bool) -> Values:
    return (a, b, coarse(a), b) if wide else (a, b)


def quotients(sums: Values, wide: bool, count: Number = 1.0) -> Values:
    """Each sum over `count`. If `wide`, the second half of `sums` is the first in the coarse unit."""
    half = len(sums) // 2
    if not wide:
        return tuple(total / count for total in sums)
    pairs = zip(sums[:half], sums[half:], strict=True)
    return tuple(
        lang.where(is_finite(plain), plain / count, rough / count * COARSE_UNIT) for plain, rough in pairs
    )

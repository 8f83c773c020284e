"""How a CPU's workers share a pass.

A unit is what lies together in memory and holds whole groups: a group if channels are first, and a sample
if they are last. If there are too few units for the cores, each is cut into parts.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from .... import language as lang
from ....planning.plan import Plan
from ...blocks.loops import store_zeros
from ...blocks.reduce import Reduction, Values
from ...blocks.reduce.sums import is_finite
from . import Context, Images, Pass
from .lines import Lines, Partials, store_partial

LONGEST_CHAIN = 128  # additions in a row, before float32 drifts
_SMALLEST_SHARED = 1 << 16  # elements: below this, the launches that parts need cost more than idle cores


class Cut(NamedTuple):
    lines: Lines
    partials: Partials
    units: int
    parts: int
    span: int  # elements of a piece
    width: int = 0  # channels last: elements of a row
    tables: Any = 0  # channels last: [worker][term, or field of the state][column]
    stack: int = 1  # channels first: the images' lines that each of `lines` stands for


Step = Callable[[Images, Context, Cut, int, int, int], Any]  # also the worker, the unit and the part


@lang.unrolled
def leave_partial(reduction: Reduction, cut: Cut, line: int, piece: int, state: Values) -> bool:
    """Whether it is finite, which a reducing step reports of all its partials."""
    store_partial(cut.partials, line, piece, reduction.widen(state))
    return functools.reduce(operator.and_, map(is_finite, state))  # type: ignore[no-any-return]


def count_parts(plan: Plan, lines: Lines, units: int) -> int:
    """So many that the cores get equal shares. Many cores get several each, as they may differ in speed."""
    cores, size = plan.device.compute_units, lines.samples * lines.channels * lines.pixels
    if units >= 8 * cores or units % cores == 0 or size < _SMALLEST_SHARED:
        return 1
    parts = cores // math.gcd(cores, units)
    return parts * max(min(cores // 4, size // (units * parts * _SMALLEST_SHARED), 4), 1)


@lang.unrolled
def portion(count: int, part: int, cut: Cut) -> tuple[int, int]:
    ends = count * part, count * (part + 1)
    return lang.branch(cut.parts == 1, lambda: ends, lambda: (ends[0] // cut.parts, ends[1] // cut.parts))


@lang.unrolled
def clear_between(step: Pass, images: Images, first: int, stop: int, lanes: int) -> None:
    for name in step.writes:
        store_zeros(getattr(images, name) + first, stop - first, lanes)

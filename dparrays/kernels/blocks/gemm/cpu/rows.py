"""The rows of a product's operands: evenly spaced lines of them, in a batch of up to three axes.

A kernel takes a block of consecutive rows, and lists where each lies in two operands. Lines may be sequences
with `lengths`, and the rows past those then do not exist.
"""

from __future__ import annotations

from typing import NamedTuple

from ..... import language as lang
from .....language import Array, Pointer
from .....layout import Shape, Tensor
from .....planning.plan import TABLES, Plan


class Rows(NamedTuple):
    batch: Shape
    length: int  # of a whole line
    lengths: Array  # of each line, or empty


def as_rows(operand: Tensor) -> Array:
    """From up to four axes of rows, the groups and the features, to exactly so many."""
    rank = len(operand.shape)
    return operand.pick([*[None] * (6 - rank), *range(rank)]).array()


def plan_rows(plan: Plan, operand: Array, lengths: Tensor | None) -> Rows:
    if not lengths or lengths.buffer == TABLES:  # see `Plan.full_lengths`
        lengths = plan.table([])
    return Rows(operand.shape[:3], operand.shape[3], lengths.array())


@lang.device_func
def length_of_line(rows: Rows, line: int) -> int:
    return lang.clamp(rows.lengths.at(line)[0], 0, rows.length) if rows.lengths.shape[0] else rows.length


@lang.device_func
def count_rows(rows: Rows) -> int:
    total = 0 if rows.lengths.shape[0] else rows.batch[0] * rows.batch[1] * rows.batch[2] * rows.length
    for line in range(rows.lengths.shape[0]):
        total += length_of_line(rows, line)
    return total


@lang.device_func
def list_rows(rows: Rows, first: int, count: int, a: Array, in_a: Pointer, b: Array, in_b: Pointer) -> None:
    """Fills two index tables, from the `first`-th row of those that exist."""
    line = 0 if rows.lengths.shape[0] else first // max(rows.length, 1)
    passed = line * rows.length
    while passed < first + count:
        length, at = length_of_line(rows, line), lang.unravel(line, rows.batch)
        for row in range(max(first - passed, 0), min(first + count - passed, length)):
            in_a[passed + row - first] = lang.offset(at, a.strides[:3]) + row * a.strides[3]
            in_b[passed + row - first] = lang.offset(at, b.strides[:3]) + row * b.strides[3]
        line, passed = line + 1, passed + length

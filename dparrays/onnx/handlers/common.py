"""Reading a node's inputs and attributes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from ...graph.builder import Operand
from ...graph.nodes import Value
from ..table import Unsupported
from ..translation import Translation

T = TypeVar("T")
Sizes = Sequence[int]


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} axes")
    return int(axis) % rank


def axes_in(axes: Sizes, rank: int) -> tuple[int, ...]:
    found = tuple(axis_in(axis, rank) for axis in listed(axes))
    if len(set(found)) < len(found):
        raise ValueError(f"the axes {axes} must differ")
    return found


def listed(numbers: Any) -> list[Any]:
    """Exporters mix up scalars and vectors of one element."""
    return [] if numbers is None else [*numbers] if isinstance(numbers, (list, tuple)) else [numbers]


def scalar(number: Any) -> Any:
    (only,) = listed(number)
    return only


def chosen(table: Mapping[Any, T], word: Any) -> T:
    if word not in table:
        raise Unsupported(f"dparrays lacks the option {word!r}")
    return table[word]


def operands(t: Translation, *values: Value) -> list[Operand]:
    """Known scalars become numbers, but one array stays that has the result's rank."""
    kept = max(values, key=lambda x: (len(x.shape), t.number(x) is None))
    return [x if x is kept or (number := t.number(x)) is None else number for x in values]


def unless_all(t: Translation, x: Value | None, neutral: float) -> Value | None:
    """None for a constant that would change nothing."""
    known = t.known(x)
    return None if known is not None and (known == neutral).all() else x

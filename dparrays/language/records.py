"""Tables of records with named fields, which a plan works out on the host."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Generic, TypeVar, cast

from .values import Struct

R = TypeVar("R")

# A record's class with the outline of each field, or None for an integer.
Outline = tuple[type, tuple["Outline", ...]] | None


def outline_of(record: object) -> Outline:
    if not isinstance(record, tuple):
        return None
    return type(record), tuple([None if type(field) is int else outline_of(field) for field in record])


def _width(outline: Outline) -> int:
    return sum(map(_width, outline[1])) if outline else 1


def _assemble(outline: Outline, numbers: Iterator[int]) -> Any:
    if outline is None:
        return next(numbers)
    kind, fields = outline
    return getattr(kind, "_make", tuple)([_assemble(field, numbers) for field in fields])


class Records(Struct, Generic[R]):
    """Named tuples of integers, perhaps nested, side by side. Fields that nobody reads cost nothing."""

    parts, facts = ("data",), ("outline",)

    def __init__(self, data: Any, outline: Outline) -> None:
        self.data, self.outline = data, outline

    def __add__(self, records: int) -> Records[R]:
        return Records(self.data + records * _width(self.outline), self.outline)

    def __getitem__(self, index: int) -> R:
        first = (self + index).data
        return cast("R", _assemble(self.outline, (first[i] for i in range(_width(self.outline)))))

    def __setitem__(self, index: int, record: R) -> None:
        first, numbers = (self + index).data, [record]
        while any(isinstance(number, tuple) for number in numbers):
            numbers = [leaf for n in numbers for leaf in (n if isinstance(n, tuple) else (n,))]
        for i, number in enumerate(numbers):
            first[i] = number

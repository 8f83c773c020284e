"""A scatter in the one form that its kernels take."""

from __future__ import annotations

from typing import NamedTuple

from ... import language as lang
from ...language.typed import as_index, cast, load_typed
from ...layout import Shape, Tensor
from ...planning.plan import Address
from ..blocks.combining import Combiner


class Arrays(NamedTuple):
    y: Address
    index: Address
    values: Address
    shape: Shape  # of y
    count: int  # type: ignore[assignment]
    index_stride: int
    value_strides: Shape

    def of_column(self, outer: int, column: int) -> Arrays:
        y = self.y + (outer * self.shape[1] * self.shape[2] + column)
        return self._replace(y=y, values=self.values + lang.offset((outer, 0, column), self.value_strides))


class Scatter(NamedTuple):
    """For each i in turn, `y[:, index[i]] = combine(y[:, index[i]], values[:, i])`."""

    y: Tensor  # (outer, bins, inner), dense
    index: Tensor  # type: ignore[assignment]  # (count,), each a bin or else -1, to be skipped
    values: Tensor  # (outer, count, inner)
    combiner: Combiner
    distinct: bool = False  # whether it is known that no index repeats

    def arrays(self) -> Arrays:
        y, index, values = self[:3]
        return Arrays(y, index, values, y.shape, index.size, index.strides[0], values.strides)


def bin_at(a: Arrays, i: int) -> int:
    at: int = as_index(cast(load_typed(a.index + i * a.index_stride, 1), lang.index_type()))
    return at

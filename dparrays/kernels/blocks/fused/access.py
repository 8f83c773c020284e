"""Loads and stores of one vector whose lanes lie any distance apart. Lanes from `count` on touch nothing."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

from .... import language as lang
from ....language import Pointer, Vec
from ....language.typed import as_index, cast, lane_numbers, load_typed, store_typed
from ....language.values import EMITTER


class Lanes(NamedTuple):
    first: Pointer
    stride: int
    pitch: int | None  # the stride, if it is a constant
    lanes: int
    count: int | None  # type: ignore[assignment]
    as_reals: bool  # which converts pixels as an epilogue does

    def _fetch(self, skip: int, lanes: int, count: int | None = None) -> Vec:
        return (lang.load if self.as_reals else load_typed)(self.first + skip, lanes, count)

    def _put(self, skip: int, value: Vec, count: int | None = None) -> None:
        (lang.store if self.as_reals else store_typed)(self.first + skip, value, count)

    def _skip(self, lane: int) -> int:
        return (lane if self.count is None else lang.minimum(lane, self.count - 1)) * self.stride

    def _counts(self, width: int) -> list[int | None]:
        """Of the adjacent vectors that hold `width` elements from each lane's place on."""
        assert self.pitch
        total = ((self.lanes if self.count is None else self.count) - 1) * self.pitch + width
        left = [total - i * self.lanes for i in range(self.pitch)]
        return [None if isinstance(n, int) and n >= self.lanes else n for n in left]

    def load(self) -> Vec:
        """One lane, if all have the same element."""
        if self.lanes == 1 or self.pitch == 0:
            return self._fetch(0, 1)
        if self.pitch is None:
            return lang.join([self._fetch(self._skip(lane), 1) for lane in range(self.lanes)])
        return self.load_woven(1)[0]

    def load_woven(self, width: int) -> list[Vec]:
        """So many vectors, of which each lies one element after the last."""
        lines = [self._fetch(i * self.lanes, self.lanes, n) for i, n in enumerate(self._counts(width))]
        return lines if len(lines) == 1 else [lang.every_nth(lines, first) for first in range(width)]

    def store(self, value: Vec) -> None:
        if self.lanes == 1 or self.pitch == 0:
            self._put(0, value[0])
        elif self.pitch == 1:
            self.store_woven([value])
        else:  # backwards, since idle lanes go to the last one's place
            spread = self._spread(value)
            for lane in reversed(range(self.lanes)):
                self._put(self._skip(lane), spread[lane])

    def store_woven(self, values: Sequence[Vec]) -> None:
        lines = [self._spread(value) for value in values]
        for i, (line, count) in enumerate(
            zip(lang.interleave(lines) if len(lines) > 1 else lines, self._counts(len(lines)), strict=True)
        ):
            self._put(i * self.lanes, line, count)

    def _spread(self, value: Vec) -> Vec:
        return cast(value, "bool" if value.kind == "mask" else value.kind, self.lanes)

    def read(self, depth: int, index: Vec, may_count_up: bool) -> Vec:
        """From a table, whose further axis has this stride. An index that counts up takes a single load."""
        skips = cast(index, "int64") * cast(depth, "int64")
        if index.lanes == 1:
            return self._replace(first=self.first + as_index(skips)).load()
        if self.count is not None:
            skips = lang.where(lang.lanes_between(0, self.count, self.lanes), skips, 0)

        def gather() -> Vec:
            places = [self.first + as_index(skips[lane]) for lane in range(self.lanes)]
            starts = places if self.pitch == 0 else [p + self._skip(i) for i, p in enumerate(places)]
            return lang.join([load_typed(start, 1) for start in starts])

        if not (may_count_up and self.pitch == 0 and EMITTER.get().has_masks):
            return gather()
        jumps = lang.lane_reduce((skips - lane_numbers(self.lanes)) ^ skips[0], operator.or_)
        return lang.branch(
            jumps == 0, lambda: load_typed(self.first + as_index(skips[0]), self.lanes), gather
        )

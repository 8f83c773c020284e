"""How a CPU's tile reads its inputs, near the border too.

A tile asks for the input `i` rows and `j` columns from its corner. A row outside the image is replaced by a
line of zeros, or else skipped by a branch. With channels in the lanes, so is a column outside it.

With a row's pixels in the lanes, columns outside the image are masked. With a stride s, a tap wants every
s-th pixel: s adjacent vectors are loaded as a run, and each of s neighbouring taps picks its lanes from it.

    stride 2, 4 lanes   run: x0 x1 x2 x3 | x4 x5 x6 x7   tap 0: x0 x2 x4 x6   tap 1: x1 x3 x5 x7
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .... import language as lang
from ....dtypes import itemsize
from ....language import Array, Pointer, Vec
from ....language._hardware import either, load_masked, prefetch
from ..loops import Values
from . import Place
from .tiles import Reader, Source, Tile

_FETCHED_AHEAD = 1024  # elements: a page of float32, so mostly in a later row
_FEW_TAPS = 4  # along a row: masks in vector registers then cost more than the taps


def _inside(index: int, size: int) -> bool:
    return lang.inside(index, lang.maximum(size, 0))  # which lets LLVM make it one comparison


def _read_line(
    source: Source, exists: Any, starts: Sequence[int], read: Callable[[list[Pointer]], Values], lanes: int
) -> Values:
    """`read` gets the start of a line in each image, unless that lies beyond the border."""
    lines = [image.data + start for image, start in zip(source.images, starts, strict=True)]
    if source.zeros:
        return read([either(exists, lines[0], source.zeros[0])])
    border = tuple(lang.splat(value, lanes) for value in source.combiner.border)
    return lang.branch(
        exists, lambda: tuple(lang.splat(value, lanes) for value in read(lines)), lambda: border
    )


def reading_channels(tile: Tile, source: Source, use: Callable[[Reader], Values]) -> Values:
    (_, high, wide), at, size = tile.spans, source.corner, source.images[0].shape
    count, corner = tile.channels_left(at.c, size.c), at._replace(c=0, w=at.w if wide.overhangs else 0)

    def read(i: int, j: int) -> Values:
        def prepared(lines: list[Pointer]) -> Values:
            shifts = (at.c + (0 if wide.overhangs else at.w * image.strides.w) for image in source.images)
            values = (
                lang.load(line + shift, tile.lanes, count) for line, shift in zip(lines, shifts, strict=True)
            )
            place = Place(at.d, at.h + i, at.w + j, tile.lanes, 0)
            return source.combiner.prepare(tuple(values), place, source.context)

        exists = not high.overhangs or _inside(at.h + i, size.h)
        exists &= not wide.overhangs or _inside(at.w + j, size.w)
        starts = [lang.offset(corner, x.strides) + lang.offset((i, j), x.strides[3:]) for x in source.images]
        return _read_line(source, exists, starts, prepared, tile.lanes)

    return use(read)


def _load_edge(image: Array, at: int, lanes: int, start: int, stop: int) -> Vec:
    """For types that the processor cannot mask: lanes outside the row are read too, if the array has them."""
    reaches = [(size - 1) * stride for size, stride in zip(image.shape, image.strides, strict=True)]
    low, high = sum(lang.minimum(r, 0) for r in reaches), sum(lang.maximum(r, 0) for r in reaches)
    safe, first = (at >= low) & (at + lanes - 1 <= high), image.data + at
    return lang.branch(
        safe, lambda: lang.load(first, lanes), lambda: lang.load_between(first, lanes, start, stop)
    )


class _RowReader:
    """A `Reader` with pixels in the lanes. Unless it is `masked`, they must all lie in the row."""

    def __init__(self, tile: Tile, source: Source, can_mask: bool, masked: bool) -> None:
        _, self.high, self.wide = tile.spans
        self.source, self.lanes, self.can_mask, self.masked = source, tile.lanes, can_mask, masked
        self.at, self.size, self.stride = source.corner, source.images[0].shape, self.wide.window.down_stride
        self.columns = sorted(j for j, _, _ in self.wide.links)
        # Taps share their loads, and rows their masks.
        self.vector, self.mask = functools.cache(self._vector), functools.cache(self._mask)

    def __call__(self, i: int, j: int) -> Values:
        start = self._run_start(j)
        runs = zip(*(self.vector(i, start + k * self.lanes) for k in range(self.stride)), strict=True)
        return tuple(lang.every_nth(_without_first(run, j - start)) for run in runs)  # one for each image

    def stays_inside(self) -> Any:
        """Whether the tile needs no masks. A tile that is one vector wide then has all its rows too."""
        at, size, reach = self.at, self.size, self._run_start(self.columns[-1]) + self.lanes * self.stride
        fits = (at.w + self.columns[0] >= 0) & (at.w + reach <= size.w)
        if self.wide.positions == 1 and self.high.overhangs:
            rows = [i for i, _, _ in self.high.links]
            fits &= (at.h + min(rows) >= 0) & (at.h + max(rows) < size.h)
        return fits

    def _run_start(self, j: int) -> int:
        """Runs start a stride apart, but the last one ends with the last tap, so that it reads no further."""
        first, last = self.columns[0], self.columns[-1]
        return min(j - (j - first) % self.stride, max(last - self.stride + 1, first))

    def _mask(self, j: int) -> Vec:
        return lang.lanes_between(-(self.at.w + j), self.size.w - (self.at.w + j), self.lanes)

    def _vector(self, i: int, j: int) -> Values:
        """The adjacent inputs from there on, prepared, with the border's value outside the image."""
        source, at, combiner = self.source, self.at, self.source.combiner
        starts = [lang.offset(at[:4], image.strides[:4]) + i * image.strides.h for image in source.images]
        mask = self.mask(j) if self.masked else None  # before any branch, since later rows use it too

        def prepared(lines: list[Pointer]) -> Values:
            values = tuple(self._load(*each, j) for each in zip(lines, source.images, starts, strict=True))
            values = combiner.prepare(values, Place(at.d, at.h + i, at.w + j, self.lanes, 1), source.context)
            if mask is None or (self.can_mask and combiner.has_zero_border):
                return values
            return tuple(lang.where(mask, *pair) for pair in zip(values, combiner.border, strict=True))

        has_all_rows = not self.high.overhangs or (not self.masked and self.wide.positions == 1)
        return _read_line(
            source, has_all_rows or _inside(at.h + i, self.size.h), starts, prepared, self.lanes
        )

    def _load(self, line: Pointer, image: Array, start: int, j: int) -> Vec:
        """`start` is where the line lies in the image."""
        w = self.at.w + j
        if self.high.window.down_stride > 1 and j == self.columns[0]:  # the processor foresees these badly
            prefetch(line + (w + _FETCHED_AHEAD))
        if not self.masked:
            return lang.load(line + w, self.lanes)
        if self.can_mask:
            return load_masked(line + w, self.mask(j))
        return _load_edge(image, start + w, self.lanes, -w, self.size.w - w)


def _without_first(run: Values, skip: int) -> Values:
    """Of vectors laid end to end. What moves in at the far end means nothing."""
    lanes = range(skip, skip + run[0].lanes)
    return (
        tuple(lang.shuffle(a, b, lanes) for a, b in zip(run, (*run[1:], run[-1]), strict=True))
        if skip
        else run
    )


@functools.cache
def reading_rows(has_mask_registers: bool) -> Callable[[Tile, Source, Callable[[Reader], Values]], Values]:
    def read_tile(tile: Tile, source: Source, use: Callable[[Reader], Values]) -> Values:
        """A tile is compiled twice, with masks and without, unless its masks are nearly free."""
        can_mask = has_mask_registers or all(itemsize(image.data.dtype) >= 4 for image in source.images)
        source, wide = source if can_mask else source._replace(zeros=()), tile.spans[2]
        plain, masked = (_RowReader(tile, source, can_mask, masked) for masked in (False, True))
        are_cheap = wide.positions == 1 and source.combiner.has_zero_border  # all rows share them
        if are_cheap and (has_mask_registers or wide.taps > _FEW_TAPS):
            return use(masked)
        return lang.branch(plain.stays_inside(), lambda: use(plain), lambda: use(masked))

    return read_tile

"""Interpolation along a row by a scale of 2, 4 or 8, where adjacent outputs share a few adjacent inputs.

    for each vector of outputs:
        window = the sums along d and h, for those inputs
        y = the sum over w's taps of weight * (a fixed shuffle of the window)

Doubling with cubic weights then reads 4 inputs for each of 8 outputs, in place of 16.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .... import language as lang
from ....language import Pointer, Vec
from .taps import Forms, Reader, Reading, dot, enlarged_sources, over_planes

Patterns = tuple[tuple[tuple[int, ...], ...], ...]  # [vector of a row][tap][lane]: a place in the window
RowRead = Callable[[Pointer, int], Vec]  # from a plane of x, and the first output's column


def suits(forms: Forms, lanes: int) -> bool:
    return 0 < forms[2].enlarges <= lanes


def _window_loader(lanes: int, by_element: bool) -> Reader:
    def read(x: Pointer, count: int | None) -> Vec:
        """The last of `count` inputs fills the lanes beyond."""
        if count is None:
            return lang.load(x, lanes)
        if by_element:
            return lang.join([x[lang.minimum(count - 1, lane)] for lane in range(lanes)])
        window: Vec = lang.where(
            lang.lanes_between(0, count, lanes), lang.load(x, lanes, count), x[count - 1]
        )
        return window

    return lambda _at, _s: read


def _spread(window: Vec, patterns: Patterns, column: int, vector: int = 0) -> tuple[Vec, ...]:
    """Each tap's inputs. The last pattern serves all further vectors."""
    return lang.branch(
        vector == len(patterns) - 1 or column == vector * len(patterns[0][0]),
        lambda: tuple(lang.shuffle(window, window, places) for places in patterns[vector]),
        lambda: _spread(window, patterns, column, vector + 1),
    )


def enlarger(forms: Forms, lanes: int, by_element: bool = False) -> Callable[[Any, Reading], RowRead]:
    """Like a `Reader`, for a row (d, h). A device whose vector loads must be aligned reads `by_element`."""
    wide = forms[2]
    lead = wide.taps // 2  # inputs that an output needs on either side of its own
    width = 1 << (lanes // wide.enlarges + 2 * lead - 1).bit_length()
    blender = over_planes(forms, width, _window_loader(width, by_element))
    # A row's first two vectors may be clipped at its start. The third is like all the others.
    sources = enlarged_sources(np.arange(3 * lanes), wide.taps, wide.enlarges).reshape(3, lanes, -1)
    patterns = tuple(dict.fromkeys(tuple(map(tuple, (v - v.min()).T.tolist())) for v in sources))

    def of_row(row: Any, s: Reading) -> RowRead:
        blend, table = blender(row, s), s.tables[2]

        def read(x: Pointer, column: int) -> Vec:
            first = lang.maximum(column // wide.enlarges - lead, 0)
            left = table.cells - first
            window = lang.branch(
                not by_element and left >= width,
                lambda: blend(x + first, None),
                lambda: blend(x + first, left),
            )
            weights = (lang.load(table.weights + column + k * table.pitch, lanes) for k in range(wide.taps))
            return dot(wide, list(zip(weights, _spread(window, patterns, column), strict=True)))

        return read

    return of_row

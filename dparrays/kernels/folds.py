"""Exact sums and extremes of integers and truth values, over any axes.

    for each reduced axis, the longest first, until it has one element left:
        for each piece of up to `_PIECE` elements, and each position along the other axes:    one item
            fold the piece

The first round reads x once, and every later one a 64th as much. The order changes no integer result.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from .. import language as lang
from ..language import Kernel, NdItem, Pointer
from ..language.typed import cast, load_typed, store_typed
from ..layout import Shape, Tensor, memory_order
from ..planning.plan import Plan, ceil_div
from ..planning.selector import Implementation
from ..problems import Reduce
from ..scalars.formulas import apply
from .blocks.fused import padded

PRIMITIVES = {"sum": "add", "max": "maximum", "min": "minimum"}
_PIECE = 64


class _Sizes(NamedTuple):
    total: int
    shape: Shape  # of y
    x: Shape  # strides, with that of whole pieces for the reduced axis
    y: Shape
    starts: Shape  # likewise for the position along the reduced axis
    length: int
    step: int


def _identity(kind: str, dtype: str) -> int:
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return int({"sum": 0, "max": low, "min": high}[kind])


@functools.cache
def _kernel(primitive: str, identity: int) -> Kernel:
    @lang.unrolled
    def fold(x: Pointer, y: Pointer, at: Any, s: _Sizes) -> None:
        source, total = x + lang.offset(at, s.x), lang.private_array(1, y.dtype)

        def include(i: int) -> None:
            operands = load_typed(total, 1), load_typed(source + i * s.step, 1)
            store_typed(total, apply(primitive, y.dtype, operands))

        store_typed(total, cast(identity, y.dtype))
        lang.repeat(0, lang.minimum(s.length - lang.offset(at, s.starts), _PIECE), include)
        store_typed(y + lang.offset(at, s.y), load_typed(total, 1))

    @lang.kernel
    def fold_pieces(item: NdItem, x: Pointer, y: Pointer, s: _Sizes) -> None:
        for i in range(item.get_global_id(0), s.total, item.get_global_range(0)):
            fold(x, y, lang.unravel(i, s.shape), s)

    return fold_pieces


def _plan(problem: Reduce, plan: Plan) -> None:
    order = memory_order(problem.x)
    x, y = (padded(each.pick(order)) for each in (problem.x, problem.y))
    fold, target = _kernel(PRIMITIVES[problem.kind], _identity(problem.kind, x.dtype)), None
    while target is not y:
        axis = max(
            range(len(x.shape)), key=lambda a: (x.shape[a] != y.shape[a], x.shape[a] * (y.shape[a] == 1))
        )
        piece = _PIECE if y.shape[axis] == 1 else 1
        shape = (
            *x.shape[:axis],
            max(ceil_div(x.shape[axis], piece), min(y.shape[axis], 1)),
            *x.shape[axis + 1 :],
        )
        target = y if shape == y.shape else plan.scratch(shape, x.dtype)
        plan.launch_items(fold, target.size, x, target, sizes=_sizes(x, target, axis, piece))
        x = target


def _sizes(x: Tensor, y: Tensor, axis: int, piece: int) -> _Sizes:
    strides = tuple(stride * piece if a == axis else stride for a, stride in enumerate(x.strides))
    starts = tuple(piece * (a == axis and piece > 1) for a in range(len(x.shape)))
    return _Sizes(
        y.size, y.shape, strides, y.strides, starts, x.shape[axis] if piece > 1 else 1, x.strides[axis]
    )


IMPLEMENTATIONS = (Implementation("reference", "reference", _plan),)

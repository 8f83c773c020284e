"""Prefetches a box of an image, a part at a time, while a kernel multiplies.

Staging and the writing of results do little but wait for memory, and the products in between leave it idle.
The box is that of a whole tile: to prefetch beyond an array's ends does no harm.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import language as lang
from ...dtypes import itemsize
from ...language import Pointer
from ...language._hardware import prefetch
from ...layout import Tensor, merge_axes
from ...planning.deferral import lesser
from ...planning.plan import Plan, ceil_div
from ..blocks.work import Address
from .spatial_tiles import Footprint

_LINE_BYTES, _RUN = 64, 2  # cache lines


class Lookahead(NamedTuple):
    runs: Address  # the offset of each run of adjacent elements
    run_count: int
    part_size: int  # in runs


@lang.unrolled
def prefetch_part(corners: Sequence[Pointer], box: Lookahead, part: int) -> None:
    def prefetch_run(run: int) -> None:
        for corner, line in itertools.product(corners, range(_RUN)):
            prefetch(corner + box.runs[run] + line * (_LINE_BYTES // itemsize(corner.dtype)))

    lang.repeat(part * box.part_size, lang.minimum((part + 1) * box.part_size, box.run_count), prefetch_run)


def _list_runs(dtype: str, start: int, *sizes_and_strides: int) -> NDArray[np.int64]:
    rank, line = len(sizes_and_strides) // 2, _LINE_BYTES // itemsize(dtype)
    (box,) = merge_axes(Tensor("box", dtype, sizes_and_strides[:rank], sizes_and_strides[rank:]))
    if box.strides[-1:] != (1,):
        return np.empty(0, np.int64)
    span = box.shape[-1] + (line - 1) * any(n % line for n in (start, *box.strides[:-1]))
    axes = [np.arange(size) * stride for size, stride in zip(box.shape[:-1], box.strides, strict=False)]
    return functools.reduce(np.add.outer, [*axes, np.arange(start, start + span, line * _RUN)]).ravel()


def plan_lookahead(plan: Plan, image: Tensor, shape: Sequence[int], start: int, parts: int) -> Lookahead:
    """For a box of this shape, which lies `start` elements after the corner that the kernel gives."""
    if image.size * image.itemsize <= plan.device.cache_bytes:
        return Lookahead(runs=plan.table([]), run_count=0, part_size=0)
    sizes = map(lesser, shape, image.shape)
    runs = plan.table_of(functools.partial(_list_runs, image.dtype), start, *sizes, *image.strides)
    return Lookahead(runs, run_count=runs.size, part_size=ceil_div(runs.size, parts))


def plan_inputs_lookahead(
    plan: Plan, x: Tensor, channels: int, footprint: Footprint, parts: int
) -> Lookahead:
    """The corner is the first position times the step."""
    start = sum(
        axis.pieces[0][0] * stride for axis, stride in zip(footprint.axes, x.strides[2:], strict=True)
    )
    return plan_lookahead(plan, x, (footprint.shape.n, channels, *footprint.shape[1:]), start, parts)

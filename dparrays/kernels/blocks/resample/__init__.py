"""Separable resampling: each output is a weighted sum of the inputs that a table for each axis names.

    for each output (n, c, d, h, w):
        y = sum over d's taps of weight * (sum over h's taps of weight * (sum over w's taps of weight * x))

It serves `resize`, convolution's borders, and by transposed tables their gradients. It reads x and writes
y once, with one multiply-add for each tap, so memory is the limit. A GPU's item makes one vector of y,
or a pixel of a few channels.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from .... import language as lang
from ....language import Array, Divisor, Kernel, NdItem, Pointer
from ....layout import CHANNELS_LAST, Axes, Shape, Space, Tensor
from ....planning.plan import Plan, ceil_div
from ..copy import image_order, packed, packed_result
from ..work import vector_lanes
from . import cpu, enlarging
from .taps import Form, Forms, Reading, Taps, along_row, at_once, loader, over_planes, summed, tabulate

__all__ = ["Taps", "plan_resampling"]

_FEW_CHANNELS = 4


class _Vectors(NamedTuple):
    total: int
    shape: tuple[Divisor, ...]  # of y in memory order, with the last axis counted in vectors
    reading: Reading


@functools.cache
def _reference_kernel() -> Kernel:
    read = at_once(over_planes((Form(0), Form(0)), 1, summed(2, Form(0), 1, loader(1))))

    @lang.kernel
    def resample(item: NdItem, x: Array, y: Array, s: Reading) -> None:
        for index in range(item.get_global_id(0), y.size, item.get_global_range(0)):
            n, c, d, h, w = lang.unravel(index, y.shape)
            y.at(n, c, d, h, w)[0] = read(x.at(n, c), (d, h, w), s)

    return resample


@functools.cache
def _gpu_kernel(forms: Forms, lanes: int, channels_last: bool, together: int) -> Kernel:
    """An item makes so many vectors of a pixel `together`, which share the reading of the tables."""
    along_w = summed(2, forms[2], lanes, loader(lanes)) if channels_last else along_row(forms[2], lanes)
    reader, enlarges = over_planes(forms, lanes, along_w), not channels_last and enlarging.suits(forms, lanes)
    enlarger = enlarging.enlarger(forms, lanes, by_element=True) if enlarges else None

    @lang.unrolled
    def write(target: Pointer, x: Pointer, at: Shape, s: Reading) -> None:
        if enlarger:
            lang.store(target, enlarger(at, s)(x, at[2]))
            return
        read = reader(at, s)
        for i, value in enumerate([read(x + i * lanes, None) for i in range(together)]):
            lang.store(target + i * lanes, value)

    @lang.kernel
    def resample_vectors(item: NdItem, x: Array, y: Pointer, s: _Vectors) -> None:
        index = item.get_global_id(0)
        if index < s.total:
            if channels_last:
                n, d, h, w, c = lang.unravel(index, s.shape)
                c *= lanes * together
            else:
                n, c, d, h, w = lang.unravel(index, s.shape)
                w *= lanes
            write(y + index * lanes * together, x.at(n, c), (d, h, w), s.reading)

    return resample_vectors


def _plan_gpu(plan: Plan, x: Tensor, y: Tensor, forms: Forms, reading: Reading, channels_last: bool) -> None:
    wide = forms[2]
    lanes = vector_lanes(1, y, x) if channels_last else vector_lanes(4, y) if wide.taps else 1
    if not channels_last and wide.repeats and not x.has_vectors(4, max(lanes // wide.repeats, 1)):
        forms = (*forms[:2], wide._replace(repeats=0))
    *outer, inner = (y.shape[axis] for axis in (CHANNELS_LAST if channels_last else range(5)))
    together = inner if channels_last and lanes == 1 and inner <= _FEW_CHANNELS and not wide.copies else 1
    shape = tuple(map(lang.divisor, (*outer, inner // (lanes * together))))
    vectors = _Vectors(y.size // (lanes * together), shape, reading)
    run = _gpu_kernel(forms, lanes, channels_last, together)
    plan.launch_groups(run, ceil_div(vectors.total, plan.group_size), x.array(Axes), y, sizes=vectors)


def plan_resampling(
    family: str, plan: Plan, x: Tensor, y: Tensor, taps: Sequence[Taps], transposed: bool = False
) -> None:
    """`taps` lead along d, h and w from x to y, or if they are `transposed`, from y to x."""
    if not y.size:
        return
    axes = zip(taps, y.shape[2:], strict=True)
    forms, tables = zip(
        *(tabulate(plan, *axis, transposed, family != "reference") for axis in axes), strict=True
    )
    if family == "reference":
        reading = Reading(tables, Space(*x.strides[2:]))
        plan.launch_items(_reference_kernel(), y.size, x.array(Axes), y.array(Axes), sizes=reading)
        return
    order = image_order(x if x.size > x.shape[0] * x.shape[1] else y)
    if not x.pick(order[3:] if order == CHANNELS_LAST else [4]).is_dense():
        x = packed(plan, x, order)
    reading = Reading(tables, Space(*x.strides[2:]))
    with packed_result(plan, y, order) as dense:
        (cpu.plan_rows if family == "cpu" else _plan_gpu)(
            plan, x, dense, forms, reading, order == CHANNELS_LAST
        )

"""Zero padding, and the fallback for weights that are not finite.

Tuned kernels multiply the zeros around an image like any input. The formula leaves those taps out, which
differs for an infinite or NaN weight. A kernel that meets one hands the results to `plain_writer`, which
reads the operands where they lie and works out one result at a time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ... import language as lang
from ...language import Array, Kernel, NdItem, Pointer, Records
from ...layout import Shape, Space, Tensor
from ...planning.plan import Plan, ceil_div
from ...problems import Convolution, Window
from .copy import parameter
from .epilogue import Epilogue, Output, apart, finisher
from .reduce.sums import Sum, add, empty_sum
from .work import Address


class Places(NamedTuple):
    """Unlike a `range`, it may have symbolic ends."""

    start: int
    stop: int


def places_read(window: Window, padding: int, outputs: int) -> Places:
    """From the first to the last that a window covers along an axis. Those outside x are padding."""
    last = ((outputs - 1) * window.down_stride + padding) // window.up_stride
    return Places(ceil_div(padding - (window.reach - 1), window.up_stride), last + 1)


def reads_padding(conv: Convolution) -> bool:
    places = map(places_read, conv.windows, conv.padding, conv.y.shape[2:])
    return any(
        read.start < 0 or read.stop > size for read, size in zip(places, conv.x.shape[2:], strict=True)
    )


class _Tap(NamedTuple):
    """Joins input `position * down_stride + shift` to output `position * up_stride + phase`."""

    phase: int
    shift: int
    weight: int  # its offset


class _Sizes(NamedTuple):
    weight: Shape  # (group, input channel, output channel, d, h, w)
    weight_strides: Shape  # of the first three
    x: Shape
    x_strides: Shape
    y: Shape
    y_strides: Shape
    residual_strides: Shape
    up_stride: Space
    down_stride: Space


class PlainSum(NamedTuple):
    """A convolution as it was given. Its sizes lie in a table, since few launches ever need them."""

    x: Address
    weight: Address
    bias: Address
    sizes: Records[_Sizes]
    taps: Records[_Tap]  # along d, then h, then w


def plan_plain_sum(plan: Plan, conv: Convolution, bias: Tensor | None = None) -> PlainSum:
    """`bias` is the convolution's, if the kernel has made a dense one already."""
    x, weight, y = conv.x, conv.weight, conv.y
    _, up_stride, _, down_stride = (Space(*field) for field in zip(*conv.windows, strict=True))
    sizes = _Sizes(
        weight=weight.shape,
        weight_strides=weight.strides[:3],
        x=x.shape,
        x_strides=x.strides,
        y=y.shape,
        y_strides=y.strides,
        residual_strides=(conv.residual or y).strides,
        up_stride=up_stride,
        down_stride=down_stride,
    )
    taps = []
    for window, padding, stride in zip(conv.windows, conv.padding, weight.strides[3:], strict=True):
        for tap in range(window.size):  # and not by `phase_taps`, since a stride may have billions of phases
            back, phase = divmod(tap * window.dilation - padding, window.up_stride)
            taps.append(_Tap(phase, -back, tap * stride))
    bias = bias or parameter(plan, conv.bias, y.shape[1])
    return PlainSum(x, weight, bias, plan.records([sizes]), plan.records(taps))


@lang.unrolled
def _place_in_box(index: int, corner: Shape, box: Shape, y: Shape) -> tuple[bool, Shape]:
    at = tuple(first + step for first, step in zip(corner, lang.unravel(index, box), strict=True))
    n, c, d, h, w = map(lang.inside, at, y)
    return n & c & d & h & w, at


def _axis_summer(axis: int, inner: Callable[..., Sum]) -> Callable[..., Sum]:
    """Adds `inner`'s terms for each tap along an axis that joins a cell of x to the result."""

    @lang.device_func
    def add_taps(total: Sum, x: Pointer, weights: Pointer, at: Shape, first_tap: int, p: PlainSum) -> Sum:
        s = p.sizes[0]
        position, phase = lang.div_mod(at[2 + axis], s.up_stride[axis])
        stop = first_tap + s.weight[3 + axis]
        for index in range(first_tap, stop):
            tap = p.taps[index]
            cell = position * s.down_stride[axis] + tap.shift
            if tap.phase == phase and lang.inside(cell, s.x[2 + axis]):
                total = inner(total, x + cell * s.x_strides[2 + axis], weights + tap.weight, at, stop, p)
        return total

    return add_taps


@lang.device_func
def _add_channels(total: Sum, x: Pointer, weights: Pointer, _at: Shape, _tap: int, p: PlainSum) -> Sum:
    s, k = p.sizes[0], 0
    while k < s.weight[1] and total[0] == total[0]:  # NaN is final
        total, k = add(total, x[k * s.x_strides[1]] * weights[k * s.weight_strides[1]]), k + 1
    return total


_add_window = _axis_summer(0, _axis_summer(1, _axis_summer(2, _add_channels)))


@functools.lru_cache(256)
def plain_writer(epilogue: Epilogue) -> Callable[[PlainSum, Output, Shape, Shape, int, int], None]:
    """`write(plain, out, corner, box, first, step)` makes every `step`-th result in a box of y."""
    finish = finisher(epilogue)

    @lang.device_func
    def write_plainly(p: PlainSum, out: Output, corner: Shape, box: Shape, first: int, step: int) -> None:
        for index in range(first, box[0] * box[1] * box[2] * box[3] * box[4], step):
            s = p.sizes[0]
            is_in_y, at = _place_in_box(index, corner, box, s.y)
            if is_in_y:
                group, column = lang.div_mod(at[1], s.weight[2])
                x = p.x + lang.offset((at[0], group * s.weight[1]), s.x_strides[:2])
                weights = p.weight + lang.offset((group, 0, column), s.weight_strides)
                target = apart(out, lang.offset(at, s.y_strides), lang.offset(at, s.residual_strides))
                finish(_add_window(add(empty_sum(), p.bias[at[1]]), x, weights, at, 0, p)[0], target)

    return write_plainly


@functools.cache
def finite_checker(lanes: int) -> Callable[[Array], bool]:
    """`are_finite(values)`, of a dense vector on a CPU."""

    @lang.device_func
    def are_finite(values: Array) -> bool:
        first, count = values.at(0), values.shape[0]
        a = b = lang.splat(0.0, lanes)  # zero times a value is zero or NaN
        for at in range(0, count, 2 * lanes):
            a += lang.load(first + at, lanes, count - at) * 0.0
            b += lang.load(first + (at + lanes), lanes, count - at - lanes) * 0.0
        return lang.lane_sum(a + b) == 0.0  # type: ignore[return-value]

    return are_finite


@functools.cache
def _checking_kernel(lanes: int) -> Kernel:
    are_finite = finite_checker(lanes)

    @lang.kernel
    def check_weights(_item: NdItem, weights: Array, verdict: Pointer) -> None:
        verdict[0] = 0.0 if are_finite(weights) else math.inf

    return check_weights


def plan_suspects(plan: Plan, conv: Convolution, arranged: Tensor) -> Array:
    """What each CPU worker gives to `finite_checker`, for weights that a kernel reads from `arranged`.

    That is nothing without padding, and for frozen weights one value that stands for all.
    """
    if not reads_padding(conv):
        return arranged.reshaped((0,)).array()
    (lowest, beyond), weight = conv.weight.span(), conv.weight
    if weight.buffer not in plan.frozen or beyond - lowest > weight.size:
        return arranged.reshaped((arranged.span()[1],)).array()
    with plan.packing(weight, 1, arranged.dtype) as verdict:
        values = weight.view((beyond - lowest,), (1,), lowest).array()
        plan.launch_workers(_checking_kernel(plan.lanes), 1, values, sizes=verdict)
    return verdict.array()

"""Spreading on the CPU. One kernel puts channels in the lanes, the other a row's pixels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...lang import (
    Item,
    Kernel,
    Pointer,
    Vec,
    branch,
    clamp,
    device_func,
    every_nth,
    fma,
    interleave,
    kernel,
    lanes_between,
    load,
    private_array,
    repeat,
    splat,
    unravel,
    unrolled,
    where,
)
from ...layout import CHANNELS_FIRST, CHANNELS_LAST, Axes, Space, Tensor, dense_strides
from ...plan import Plan, ceil_div
from ...problems import Windows
from ..copies import image_order, packed, packed_result, parameter
from ..epilogue import Output, finisher, output
from ..windows import Reach, pair, phase_taps, reach
from ..work import moved, my_tasks
from . import Spread, weights_by_tap

_WIDEST_STRIDE, _WIDEST_WINDOW = 8, 64  # along a row, which is unrolled
_FEWEST_CHANNELS = 8
_BATCH_LAST = (2, 3, 4, 1, 0)  # clDNN's yxfb: the batch then counts as further channels
_TASK_ELEMENTS = 1 << 14


class Sizes(NamedTuple):
    x: Axes
    y: Axes
    padding: Space
    counted: tuple[Space, Space]
    tasks: int
    grid: tuple[int, int, int, int]  # images (or planes), depth, blocks of rows, blocks of columns
    block_rows: int
    block_columns: int


def _has_batch_last(y: Tensor) -> bool:
    return y.shape[0] > 1 and y.is_dense(_BATCH_LAST)


def refuse_rows(y: Tensor, windows: Windows) -> str | None:
    if windows[2].stride * windows[2].step > _WIDEST_STRIDE or windows[2].size > _WIDEST_WINDOW:
        return f"it unrolls a row's stride up to {_WIDEST_STRIDE} and its window up to {_WIDEST_WINDOW}"
    if (image_order(y) == CHANNELS_LAST or _has_batch_last(y)) and not refuse_channels(y):
        return "the result has its channels or its batch last"
    return None


def refuse_channels(y: Tensor) -> str | None:
    few = y.shape[1] * (y.shape[0] if _has_batch_last(y) else 1) < _FEWEST_CHANNELS
    return f"fewer than {_FEWEST_CHANNELS} channels would leave most lanes idle" if few else None


def _channels_kernel(lanes: int, spread: Spread) -> Kernel:
    (deep, high, wide), conclusion = spread.windows, spread.conclusion
    contribution = spread.contribution
    weighted = spread.weight is not None
    finish = finisher(spread.epilogue)

    def pixel_function(vectors: int) -> Callable[..., None]:
        def read(source: Pointer, count: int) -> list[Vec]:
            return [load(source + j * lanes, lanes, count if vectors == 1 else None) for j in range(vectors)]

        @unrolled
        def begin(bias: Pointer, count: int) -> tuple[Vec, ...]:
            return tuple(read(bias, count) if weighted else [splat(0.0, lanes)] * vectors)

        @unrolled
        def add(totals: Sequence[Vec], x: Pointer, weight: Pointer, at: Any, count: int, s: Sizes) -> Any:
            (d, kd), (h, kh), (w, kw) = at
            values = read(x + ((d * s.x.h + h) * s.x.w + w) * s.x.c, count)
            values = [contribution(value, (d, h, w), False, s) for value in values]
            if not weighted:
                return tuple(total + value for total, value in zip(totals, values, strict=True))
            return tuple(
                map(
                    fma,
                    values,
                    read(weight + ((kd * high.size + kh) * wide.size + kw) * s.x.c, count),
                    totals,
                )
            )

        @unrolled
        def end(totals: Sequence[Vec], out: Output, at: Any, count: int, s: Sizes) -> None:
            for j, total in enumerate(totals):
                finish(conclusion(total, at, False, s), out, j * lanes, count if vectors == 1 else None)

        @device_func
        def gather(inputs: Any, out: Output, at: Any, reached: Sequence[Reach], count: int, s: Sizes) -> None:
            (x, weight, bias), (d, h, w) = inputs, reached
            totals = begin(bias, count)
            for i in range(d.count):
                for j in range(h.count):
                    for k in range(w.count):
                        totals = add(totals, x, weight, (pair(d, i), pair(h, j), pair(w, k)), count, s)
            end(totals, out, at, count, s)

        return gather

    gather_four, gather_one = pixel_function(4), pixel_function(1)

    @kernel
    def spread_channels(
        item: Item, x: Pointer, weight: Pointer, bias: Pointer, out: Output, s: Sizes
    ) -> None:
        in_fours = s.y.c - s.y.c % (4 * lanes)
        start, stop = my_tasks(item, s.tasks)
        for task in range(start, stop):
            n, depth, top, left = unravel(task, s.grid)
            inputs = x + n * s.x.d * s.x.h * s.x.w * s.x.c, weight, bias
            d = reach(depth, s.padding.d, s.x.d, deep)
            for row in range(top * s.block_rows, min((top + 1) * s.block_rows, s.y.h)):
                h = reach(row, s.padding.h, s.x.h, high)
                for column in range(left * s.block_columns, min((left + 1) * s.block_columns, s.y.w)):
                    w = reach(column, s.padding.w, s.x.w, wide)
                    pixel = moved(out, (((n * s.y.d + depth) * s.y.h + row) * s.y.w + column) * s.y.c)
                    for c in range(0, in_fours, 4 * lanes):
                        gather_four(moved(inputs, c), moved(pixel, c), (depth, row, column), (d, h, w), 0, s)
                    for c in range(in_fours, s.y.c, lanes):
                        gather_one(
                            moved(inputs, c), moved(pixel, c), (depth, row, column), (d, h, w), s.y.c - c, s
                        )

    return spread_channels


def _rows_kernel(lanes: int, spread: Spread) -> Kernel:
    (deep, high, wide), conclusion = spread.windows, spread.conclusion
    contribution = spread.contribution
    weighted = spread.weight is not None
    finish = finisher(spread.epilogue)
    # Whole strides of padding only shift the input, so they stay out of the compiled code.
    phases = tuple(map(tuple, phase_taps(wide, spread.padding.w % wide.stride)))
    stride, volume = wide.stride, deep.size * high.size * wide.size

    def read(x: Pointer, start: int, w: int, s: Sizes) -> Vec:
        """Lanes outside the row hold its neighbours, or anything at the ends of the array."""

        def carefully() -> Vec:
            copy = private_array(lanes)
            inside = clamp(-w, 0, lanes), clamp(s.x.w - w, 0, lanes)
            repeat(*inside, lambda lane: copy.__setitem__(lane, x[start + lane]))
            return load(copy, lanes)

        safe = (start >= 0) & (start + lanes <= math.prod(s.x))
        return branch(safe, lambda: load(x + start, lanes), carefully)

    @unrolled
    def begin(bias: Pointer) -> tuple[Vec, ...]:
        return (splat(bias[0] if weighted else 0.0, lanes),) * stride

    @unrolled
    def add(totals: Sequence[Vec], x: Pointer, plane: int, weight: Pointer, at: Any, m: int, s: Sizes) -> Any:
        (d, kd), (h, kh) = at
        row, taps = (((plane * s.x.d + d) * s.x.h + h) * s.x.w, weight + (kd * high.size + kh) * wide.size)
        values, sums = {}, list(totals)
        for shift in sorted({shift for phase in phases for _, shift in phase}):
            vectors, first = [], m * wide.step + s.padding.w // stride + shift
            for w in (first + i * lanes for i in range(wide.step)):
                value = contribution(read(x, row + w, w, s), (d, h, w), True, s)
                vectors.append(where(lanes_between(-w, s.x.w - w, lanes), value, 0.0))
            values[shift] = every_nth(vectors)
        for r, phase in enumerate(phases):
            for tap, shift in phase:
                sums[r] = fma(values[shift], taps[tap], sums[r]) if weighted else sums[r] + values[shift]
        return tuple(sums)

    @unrolled
    def end(totals: Sequence[Vec], out: Output, at: tuple[int, int, int], s: Sizes) -> None:
        for j, total in enumerate(interleave(totals)):
            finish(conclusion(total, at, True, s), out, j * lanes, s.y.w - at[2] - j * lanes)

    @kernel
    def spread_rows(item: Item, x: Pointer, weight: Pointer, bias: Pointer, out: Output, s: Sizes) -> None:
        start, stop = my_tasks(item, s.tasks)
        for task in range(start, stop):
            plane, depth, top, left = unravel(task, s.grid)
            d, c = reach(depth, s.padding.d, s.x.d, deep), plane % s.x.c
            columns = left * s.block_columns, min((left + 1) * s.block_columns, s.y.w)
            for row in range(top * s.block_rows, min((top + 1) * s.block_rows, s.y.h)):
                h = reach(row, s.padding.h, s.x.h, high)
                line = moved(out, ((plane * s.y.d + depth) * s.y.h + row) * s.y.w)
                for column in range(columns[0], columns[1], stride * lanes):
                    totals, m = begin(bias + c), unravel(column, (0, stride))[0]
                    for i in range(d.count):
                        for j in range(h.count):
                            totals = add(
                                totals, x, plane, weight + c * volume, (pair(d, i), pair(h, j)), m, s
                            )
                    end(totals, moved(line, column), (depth, row, column), s)

    return spread_rows


def _fold_batch(spread: Spread, plan: Plan) -> Spread:
    batch, channels = spread.y.shape[:2]

    def folded(image: Tensor) -> Tensor:
        image, shape = packed(plan, image, _BATCH_LAST), (1, channels * batch, *image.shape[2:])
        return image.view(shape, dense_strides(shape, CHANNELS_LAST))

    bias = spread.bias and packed(plan, spread.bias.view((channels, batch), (*spread.bias.strides, 0)))
    return spread._replace(
        x=folded(spread.x),
        y=folded(spread.y),
        residual=spread.residual and folded(spread.residual),
        bias=bias,
    )


def plan_channels(spread: Spread, plan: Plan) -> None:
    repeats = spread.y.shape[0] if _has_batch_last(spread.y) else 1
    weight = spread.weight and weights_by_tap(plan, spread.weight, repeats)
    if repeats > 1:
        spread = _fold_batch(spread, plan)
    columns = ceil_div(_TASK_ELEMENTS, spread.y.shape[1])
    _launch(plan, _channels_kernel(plan.lanes, spread), spread, weight, CHANNELS_LAST, columns)


def plan_rows(spread: Spread, plan: Plan) -> None:
    step = plan.lanes * spread.windows[2].stride
    weight = spread.weight and packed(plan, spread.weight)
    _launch(
        plan, _rows_kernel(plan.lanes, spread), spread, weight, CHANNELS_FIRST, _TASK_ELEMENTS // step * step
    )


def _launch(
    plan: Plan, spreader: Kernel, spread: Spread, weight: Tensor | None, order: Sequence[int], columns: int
) -> None:
    x, residual = (packed(plan, spread.x, order), spread.residual and packed(plan, spread.residual, order))
    size = Axes(*spread.y.shape)
    rows = ceil_div(columns, size.w)
    images = size.n if order == CHANNELS_LAST else size.n * size.c
    grid = images, size.d, ceil_div(size.h, rows), ceil_div(size.w, columns)
    sizes = Sizes(Axes(*x.shape), size, spread.padding, spread.counted, math.prod(grid), grid, rows, columns)
    bias = parameter(plan, spread.bias, size.c) if weight else x
    with packed_result(plan, spread.y, order) as y:
        plan.launch_workers(spreader, sizes.tasks, x, weight or x, bias, output(y, residual), sizes=sizes)

"""Spreading on the CPU with channels in the lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ....lang import Kernel, NdItem, Pointer, Vec, device_func, fma, kernel, load, splat, unravel, unrolled
from ....layout import CHANNELS_LAST, Tensor, dense_strides
from ....plan import Plan, ceil_div
from ..copy import packed
from ..epilogue import Output, finisher
from ..windows import Reach, pair, reach
from ..work import moved, my_tasks
from . import Spread, weights_by_tap
from .cpu import BATCH_LAST, TASK_ELEMENTS, Sizes, has_batch_last, launch


def _kernel(lanes: int, spread: Spread) -> Kernel:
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
        item: NdItem, x: Pointer, weight: Pointer, bias: Pointer, out: Output, s: Sizes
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


def _fold_batch(spread: Spread, plan: Plan) -> Spread:
    batch, channels = spread.y.shape[:2]

    def folded(image: Tensor) -> Tensor:
        image, shape = packed(plan, image, BATCH_LAST), (1, channels * batch, *image.shape[2:])
        return image.view(shape, dense_strides(shape, CHANNELS_LAST))

    bias = spread.bias and packed(plan, spread.bias.view((channels, batch), (*spread.bias.strides, 0)))
    return spread._replace(
        x=folded(spread.x),
        y=folded(spread.y),
        residual=spread.residual and folded(spread.residual),
        bias=bias,
    )


def plan_channels(spread: Spread, plan: Plan) -> None:
    repeats = spread.y.shape[0] if has_batch_last(spread.y) else 1
    weight = spread.weight and weights_by_tap(plan, spread.weight, repeats)
    if repeats > 1:
        spread = _fold_batch(spread, plan)
    columns = ceil_div(TASK_ELEMENTS, spread.y.shape[1])
    launch(plan, _kernel(plan.lanes, spread), spread, weight, CHANNELS_LAST, columns)

"""A stencil on the CPU with channels in the lanes.

    for each pixel of a tile, and each four vectors of its channels (then each one that is left):
        for each tap (d, h, w) that reaches it:  include the input's vectors, with the tap's weights
        store the results

That is one operation and one load (two with weights) for each tap and vector. Memory sees x and y once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ....lang import Kernel, NdItem, Pointer, Vec, device_func, kernel, load, splat, unravel, unrolled
from ....layout import CHANNELS_LAST, Space, Tensor, dense_strides
from ....plan import Plan, ceil_div
from ..copy import packed
from ..epilogue import Output, finisher
from ..windows import Reach, pair, reach
from ..work import moved, my_tasks
from . import RUN, State, Stencil, weights_by_tap
from .cpu import BATCH_LAST, TILE_ELEMENTS, Sizes, has_batch_last, launch


def _pixel_function(lanes: int, vectors: int, stencil: Stencil) -> Callable[..., None]:
    """With one vector, it touches only `count` channels."""
    (_, high, wide), combiner, weighted = stencil.windows, stencil.combiner, stencil.weight is not None
    before, after, finish, long_rows = (
        stencil.before,
        stencil.after,
        finisher(stencil.epilogue),
        wide.size > RUN,
    )

    def read(source: Pointer, count: int) -> list[Vec]:
        return [load(source + j * lanes, lanes, count if vectors == 1 else None) for j in range(vectors)]

    @unrolled
    def begin(bias: Pointer, count: int) -> tuple[State, ...]:
        return tuple(map(combiner.start, read(bias, count) if weighted else [splat(0.0, lanes)] * vectors))

    @unrolled
    def include(
        states: Sequence[State], x: Pointer, weight: Pointer, pairs: Any, count: int, s: Sizes
    ) -> Any:
        at, tap = map(Space._make, zip(*pairs, strict=True))
        values = read(x + ((at.d * s.x.h + at.h) * s.x.w + at.w) * s.x.c, count)
        weights = weight + ((tap.d * high.size + tap.h) * wide.size + tap.w) * s.x.c
        factors = read(weights, count) if weighted else [None] * vectors
        return tuple(
            map(combiner.include, states, [before(v, at, False, s.context) for v in values], factors)
        )

    settle: Callable[..., Any] = unrolled(lambda states: tuple(map(combiner.settle, states)))

    @unrolled
    def end(states: Sequence[State], out: Output, at: Any, count: int, s: Sizes) -> None:
        for j, state in enumerate(states):
            result = after(combiner.result(state), Space(*at), False, s.context)
            finish(result, out, j * lanes, count if vectors == 1 else None)

    @device_func
    def gather(inputs: Any, out: Output, at: Any, reached: Sequence[Reach], count: int, s: Sizes) -> None:
        (x, weight, bias), (d, h, w) = inputs, reached
        states = begin(bias, count)
        for i in range(d.count):
            for j in range(h.count):
                for k in range(w.count):
                    states = include(states, x, weight, (pair(d, i), pair(h, j), pair(w, k)), count, s)
                    if long_rows and k % RUN == 0:
                        states = settle(states)
                states = settle(states)
        end(states, out, at, count, s)

    return gather


def _kernel(lanes: int, stencil: Stencil) -> Kernel:
    deep, high, wide = stencil.windows
    gather_four, gather_one = _pixel_function(lanes, 4, stencil), _pixel_function(lanes, 1, stencil)

    @kernel
    def stencil_channels(
        item: NdItem, x: Pointer, weight: Pointer, bias: Pointer, out: Output, s: Sizes
    ) -> None:
        in_fours = s.y.c - s.y.c % (4 * lanes)
        start, stop = my_tasks(item, s.tiles)
        for tile in range(start, stop):
            n, depth, top, left = unravel(tile, s.grid)
            inputs = x + n * s.x.d * s.x.h * s.x.w * s.x.c, weight, bias
            d = reach(depth, s.padding.d, s.x.d, deep)
            for row in range(top * s.tile_rows, min((top + 1) * s.tile_rows, s.y.h)):
                h = reach(row, s.padding.h, s.x.h, high)
                for column in range(left * s.tile_columns, min((left + 1) * s.tile_columns, s.y.w)):
                    at, reached = (depth, row, column), (d, h, reach(column, s.padding.w, s.x.w, wide))
                    pixel = moved(out, (((n * s.y.d + depth) * s.y.h + row) * s.y.w + column) * s.y.c)
                    for c in range(0, in_fours, 4 * lanes):
                        gather_four(moved(inputs, c), moved(pixel, c), at, reached, 0, s)
                    for c in range(in_fours, s.y.c, lanes):
                        gather_one(moved(inputs, c), moved(pixel, c), at, reached, s.y.c - c, s)

    return stencil_channels


def _fold_batch(stencil: Stencil, plan: Plan) -> Stencil:
    (batch, channels), bias = stencil.y.shape[:2], stencil.bias

    def folded(image: Tensor) -> Tensor:
        image, shape = packed(plan, image, BATCH_LAST), (1, channels * batch, *image.shape[2:])
        return image.view(shape, dense_strides(shape, CHANNELS_LAST))

    bias = bias and packed(plan, bias.view((channels, batch), (*bias.strides, 0)))
    residual = stencil.residual and folded(stencil.residual)
    return stencil._replace(x=folded(stencil.x), y=folded(stencil.y), residual=residual, bias=bias)


def plan_channels(stencil: Stencil, plan: Plan) -> None:
    repeats = stencil.y.shape[0] if has_batch_last(stencil.y) else 1
    weight = stencil.weight and weights_by_tap(plan, stencil.weight, repeats)
    if repeats > 1:
        stencil = _fold_batch(stencil, plan)
    columns = ceil_div(TILE_ELEMENTS, stencil.y.shape[1])
    launch(plan, _kernel(plan.lanes, stencil), stencil, weight, CHANNELS_LAST, columns)

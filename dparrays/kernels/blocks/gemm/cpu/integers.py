"""Exact products of int16 matrices, whose sums wrap around in int32.

    c[batch, row, :] = a[batch, row, :] B[batch]
    or epilogue(float(that) * (factor * scales) + bias), with a scale for each column

These are `pairs` without scales, so all of k is one K block. A task takes a block of rows, where they lie,
through one panel of B. It takes rows * k * columns / 2 products of pairs.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple, cast

from ..... import language as lang
from .....language import Array, Kernel, Pointer, typed
from .....language._hardware import prefetch
from .....layout import Tensor
from .....planning.plan import Plan, ceil_div, round_up
from ...copy import packed, parameter, plan_copy
from ...epilogue import Epilogue, Output, Target, output
from ...work import Address, claiming, moved
from . import pairs
from .epilogue import Result, Sums, copy_bias, tile_finisher
from .kernel import A, B, Microkernel, Placement, Prefetch, Row, Tile, each_row, load_row, macro_kernel
from .products import MOST_ROWS, cut_rows
from .schedule import Segment
from .sharing import Product, cores_for


class _C(NamedTuple):
    start: Pointer
    pitch: int
    columns: int  # of the panel, that exist


class _Scaling(NamedTuple):
    """What turns the sums into floats."""

    scales: Array
    factor: Address
    bias: Address
    out: Output
    sums: Array  # (worker, row, NR), and after them the panel's bias and its scales


@lang.unrolled
def _as_words(start: Pointer) -> Pointer:
    return lang.carve(start, 0, "float32")


def _as_reals(sums: lang.Vec) -> lang.Vec:
    return typed.cast(typed.reinterpreted(sums, "int32"), "float32")


@lang.unrolled
def _store_tile(c: _C, tile: Tile, at: Placement) -> None:
    def store_row(index: int, row: Row) -> None:
        for j, vector in enumerate(row):
            target = c.start + (index * c.pitch + j * vector.lanes)
            lang.store(target, vector, c.columns - j * vector.lanes)
            prefetch(target + len(tile) * c.pitch)

    each_row(tile, at, store_row)


@functools.cache
def _packing_kernel(shape: Microkernel) -> Kernel:
    lanes, nr = shape.lanes, shape.nr

    @lang.unrolled
    def pack_panel(task: int, _worker: int, b: Array, panels: Array) -> None:
        batch, panel = lang.unravel(task, panels.shape[:2])

        def load(k: int, column: int) -> lang.Vec:
            count = lang.where(k < b.shape[1], b.shape[2] - column, 0)
            return typed.cast(typed.load_typed(b.at(batch, k) + column, lanes, count), "int32")

        def pack_row(word: int) -> None:
            for at in range(0, nr, lanes):
                low, high = (load(2 * word + i, panel * nr + at) for i in (0, 1))
                lang.store(panels.at(batch, panel, word) + at, pairs.as_words(low, high))

        lang.repeat(0, panels.shape[2], pack_row)

    return claiming("pack_integers", pack_panel)


@functools.lru_cache(256)
def _kernel(shape: Microkernel, epilogue: Epilogue | None) -> Kernel:
    """Without an epilogue, the result is int32."""
    lanes, nr, room = shape.lanes, shape.nr, MOST_ROWS + 2 * shape.mr
    finish_tile = tile_finisher(epilogue or Epilogue(), has_spare_columns=True)

    @lang.unrolled
    def scale_tile(c: Result, tile: Tile, at: Placement) -> None:
        scales = load_row(c.sums.start + (c.sums.bias + nr), shape.vectors, lanes)
        finish_tile(
            c, tuple(tuple(_as_reals(v) * s for v, s in zip(row, scales, strict=True)) for row in tile), at
        )

    @lang.unrolled
    def exact_c(c: Array, corner: Any, _scaling: Any, _worker: int, _places: Pointer) -> _C:
        return _C(_as_words(c.at(*corner)), c.strides[1], c.shape[2] - corner[2])

    @lang.device_func
    def scaled_c(c: Array, corner: Any, s: _Scaling, worker: int, places: Pointer) -> Result:
        height, left = s.sums.shape[1] - 2, corner[2]
        for row in range(height + room - MOST_ROWS):
            places[row] = row * c.strides[1]
        copy_bias(s.bias + left, c.shape[2] - left, s.sums.at(worker, height), shape)
        scales = s.sums.at(worker, height + 1)
        for column in range(nr):
            scales[column] = s.factor[0] * s.scales.at(min(left + column, c.shape[2] - 1))[0]
        out = moved(s.out, lang.offset(corner, c.strides))
        return Result(Sums(s.sums.at(worker), nr, height * nr), out, places, c.shape[2] - left)

    ahead, make_c = Prefetch(rows=True, panel=True, streams=True), scaled_c if epilogue else exact_c
    multiply_block = macro_kernel(shape, scale_tile if epilogue else _store_tile, ahead)

    @lang.device_func
    def run_task(
        task: int, worker: int, a: Array, panels: Array, c: Array, height: int, scaling: Any
    ) -> None:
        batch, block, panel = lang.unravel(task, (0, lang.blocks_in(c.shape[1], height), panels.shape[1]))
        top, segment = block * height, Segment(a=0, b=0, depth=panels.shape[2])
        rows = A(start=_as_words(a.at(batch, top)), rows=a.strides[1] // 2, step=1)
        b = B(start=panels.at(batch, panel), pitch=lanes, step=nr)
        result = make_c(c, (batch, top, panel * nr), scaling, worker, lang.private_array(room, "int64"))
        multiply_block(rows, b, result, min(height, c.shape[1] - top), segment, 1, True, True)

    return claiming("integer_matmul", run_task)


def _pack(plan: Plan, b: Tensor, shape: Microkernel) -> Array:
    sizes = b.shape[0], ceil_div(b.shape[2], shape.nr), pairs.words(b.shape[1]), shape.nr
    with plan.packing(b, math.prod(sizes)) as memory:
        panels, source = memory.reshaped(sizes).array(), packed(plan, b).array()
        count, cores = sizes[0] * sizes[1], plan.device.compute_units
        tasks = plan.tasks(count, parts=cores)  # no counters, which a packing lacks
        plan.launch_workers(_packing_kernel(shape), tasks, tasks, sizes=(source, panels))
    return panels


def _in_whole_words(plan: Plan, a: Tensor) -> Tensor:
    """What follows an odd row's last element meets a zero of B."""
    depth = a.shape[2]
    if a.strides[2] == 1 and depth % 2 == a.strides[1] % 2 == 0:
        return a
    copy = plan.scratch((*a.shape[:2], round_up(depth, 2)), a.dtype).cut(2, 0, depth)
    plan_copy(plan, a, copy)
    return copy


def plan_integer_matmul(
    plan: Plan, a: Tensor, b: Tensor, target: Target, scaling: tuple[Tensor, Tensor] | None
) -> None:
    """Each is (batch, row, column), and the target is dense. `scaling` has the scales and their factor."""
    (batch, depth, columns), rows, c = b.shape, a.shape[1], target.y
    cores = cores_for(plan, rows * b.size // plan.lanes // 2, fewest=2)
    shape, height = cut_rows(plan, rows, Product(batch, pairs.words(depth), columns, cores), "exact")
    panels = plan.for_any_size(_pack, b, shape)
    tasks, own = plan.tasks(batch * ceil_div(rows, height) * panels.shape[1], cores), cast("Any", ())
    if scaling:
        out, sums = (
            output(c, target.residual, target.activation.parameters),
            (tasks.workers, height + 2, shape.nr),
        )
        bias = parameter(plan, target.bias, columns)
        own = _Scaling(scaling[0].array(), scaling[1], bias, out, plan.scratch(sums).array())
    operands = _in_whole_words(plan, a).array(), panels, c.array(), height, own
    plan.launch_workers(_kernel(shape, target.epilogue if scaling else None), tasks, tasks, sizes=operands)

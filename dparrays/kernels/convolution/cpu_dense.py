"""Convolution on the CPU as an implicit GEMM: an algorithm for the loop in `cpu_layer`.

    prepare:    stage the spatial tile's inputs as [pixel][channel], with their border
    fill_sums:  sums[position, :NR] = bias + A B    # K runs over the phase's taps and the input channels

A's row for a position starts at its staged pixel, and each tap is a K segment at a fixed offset from
there, so no im2col matrix is made. B is one panel of the packed weights. It takes
2 * outputs * taps * input channels operations, where a transposed convolution has only its phase's taps.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ... import language as lang
from ...language import Array, Pointer
from ...layout import CHANNELS_LAST, Tensor
from ...planning.plan import DeviceInfo, Plan, ceil_div
from ...problems import Convolution
from ..blocks.copy import image_order
from ..blocks.gemm.cpu.epilogue import Sums, add_to_sums
from ..blocks.gemm.cpu.kernel import A, B, Placement, Prefetch, Tile, multiplier
from ..blocks.gemm.cpu.packing import Term, pack_panels
from ..blocks.gemm.cpu.schedule import Schedule, Segment, plan_schedule
from ..blocks.gemm.cpu.sharing import FETCH_TIME
from .cpu_layer import Algorithm, LayerPlanner, Work, merged_groups, most_scratch
from .cpu_tasks import Ahead, Kind, Layer, Task, all_finite, look_ahead, prefetch_ahead
from .phases import Tap, refuse_extremes
from .spatial_tiles import SINGLE, Extent, Tiling
from .staging import Staging, plan_staging, staged_pitch, stager

_FEWEST_OUTPUTS = 12
_FEWEST_POSITIONS, _MOST_POSITIONS = 96, 512  # of a spatial tile: enough to pay for fetching its weights


def refuse(problem: Convolution, device: DeviceInfo) -> str | None:
    merged = merged_groups(problem, device) if image_order(problem.y) == CHANNELS_LAST else 1
    if problem.group_outputs * merged < _FEWEST_OUTPUTS and all(
        window.down_stride == 1 for window in problem.windows
    ):
        return f"fewer than {_FEWEST_OUTPUTS} output channels in a group would leave lanes idle"
    return refuse_extremes(problem, device)


class _Dense(NamedTuple):
    staging: Staging
    pixel_strides: Extent  # between the staged inputs of neighbouring positions
    pixel_rows: Array  # (worker, position): A's index table
    sum_rows: Array  # and C's
    weights: Array  # (group, panel, tap, input channel, NR)
    schedule: Schedule  # with a product for each phase


class _C(NamedTuple):
    sums: Sums
    total: Pointer  # one vector, to which every tile is added
    ahead: Ahead


@functools.lru_cache(256)
def _algorithm(kind: Kind) -> Algorithm:
    lanes, nr = kind.shape.lanes, kind.shape.nr
    stage = stager(lanes, from_last=kind.from_last, to_last=True)

    @lang.unrolled
    def finish_tile(c: _C, tile: Tile, at: Placement) -> None:
        add_to_sums(c.sums, tile, at)
        lang.store(c.total, lang.load(c.total, lanes) + sum(sum(row[1:], row[0]) for row in tile))
        prefetch_ahead(c.ahead, kind, at)

    multiply = multiplier(kind.shape, finish_tile, Prefetch(panel=True))

    @lang.device_func
    def prepare(task: Task, layer: Layer, dense: _Dense) -> int:
        size, inputs = task.tile.size, dense.weights.shape[3]
        stage(layer.x, task.group * inputs, inputs, task.tile, task.worker, dense.staging)
        pixel_rows, sum_rows = dense.pixel_rows.at(task.worker), dense.sum_rows.at(task.worker)
        for line in range(size.n * size.d * size.h):
            n, d, h = lang.unravel(line, size[:3])
            for w in range(size.w):
                pixel_rows[line * size.w + w] = lang.offset((n, d, h, w), dense.pixel_strides)
                sum_rows[line * size.w + w] = lang.offset((n, d, h, w), layer.sum_strides)
        return size.n * size.d * size.h * size.w

    @lang.device_func
    def fill_sums(task: Task, phase: int, positions: int, layer: Layer, dense: _Dense) -> bool:
        first, total = layer.phases[phase].sums, lang.private_array(lanes)
        lang.store(total, lang.splat(0.0, lanes))
        a = A(start=dense.staging.memory.at(task.worker), rows=dense.pixel_rows.at(task.worker), step=1)
        b = B(start=dense.weights.at(task.group, task.panel), pitch=lanes, step=nr)
        sums = Sums(start=task.sums + first, rows=dense.sum_rows.at(task.worker), bias=-nr - first)
        c = _C(sums, total, look_ahead(task, phase, positions, kind, layer))
        multiply(a, b, c, positions, dense.schedule, phase)
        return all_finite(lang.load(total, lanes))

    return Algorithm(prepare, fill_sums)


def _pack_taps(plan: Plan, weight: Tensor, taps: Sequence[Sequence[Tap]], vectors: int, merged: int) -> Array:
    return pack_panels(
        plan, weight, [[Term(index)] for own in taps for index, _ in reversed(own)], vectors, merged
    )


def plan_dense(problem: Convolution, plan: Plan) -> None:
    layer, budget = LayerPlanner(problem, plan), plan.device.cache_bytes // 2 // plan.real_bytes
    phases, inputs, pitch = layer.phases, layer.inputs, staged_pitch(layer.inputs, plan.lanes)

    def too_large(tiling: Tiling, pixels: int) -> bool:
        positions, elements = math.prod(tiling.size), pixels * pitch + math.prod(layer.sums_shape(tiling))
        if positions <= _FEWEST_POSITIONS:
            return elements * plan.real_bytes > most_scratch(plan.device)
        return elements > budget or positions > _MOST_POSITIONS or layer.is_uneven(tiling)

    staging = math.prod(phases.step) * inputs / plan.lanes * FETCH_TIME
    work = Work(math.prod, math.prod(problem.weight.shape[3:]) * inputs, staging)
    tiling, footprint = layer.cut(phases.shifts, SINGLE, too_large, work)
    shape, workers, positions = layer.kind.shape, layer.workers(tiling), math.prod(tiling.size)
    weights = plan.for_any_size(_pack_taps, problem.weight, phases.taps, shape.vectors, layer.merged)
    starts = itertools.count(0, inputs * shape.nr)
    products = [  # taps go in the pixels' order, so that neighbours join into one segment
        [Segment(footprint.pixel(shift) * pitch, next(starts), inputs) for _, shift in reversed(taps)]
        for taps in phases.taps
    ]
    dense = _Dense(
        staging=plan_staging(
            plan, footprint, layer.cells, pitch=pitch, lines=footprint.pixels, workers=workers
        ),
        pixel_strides=footprint.position_strides(pitch),
        pixel_rows=plan.scratch((workers, positions), "int64").array(),
        sum_rows=plan.scratch((workers, positions), "int64").array(),
        weights=weights,
        schedule=plan_schedule(plan, products, a_step=1, b_step=shape.nr),
    )
    parts = len(products) * ceil_div(positions, shape.mr)
    layer.launch(_algorithm(layer.kind), dense, tiling, footprint, parts)

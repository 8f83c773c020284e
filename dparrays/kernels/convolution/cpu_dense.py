"""Convolution on the CPU as an implicit GEMM: an algorithm for the loop in `cpu_layer`.

    prepare:    stage the spatial tile's inputs as [pixel][channel], with their border
    fill_sums:  sums[position, :NR] = bias + A B    # K runs over the phase's taps and the input channels

A's row for a position starts at its staged pixel, and each tap is a K segment at a fixed offset from
there, so no im2col matrix is made. B is one panel of the packed weights. It takes
2 * outputs * taps * input channels operations, where a transposed convolution has only its phase's taps.

For 16-bit `pairs`, `prepare` also rounds each staged pixel, by its own scales. A K block is then one tap.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from ... import language as lang
from ...language import Array, Pointer
from ...layout import CHANNELS_LAST, Tensor
from ...planning.plan import DeviceInfo, Plan, ceil_div
from ...problems import Convolution
from ..blocks.copy import image_order
from ..blocks.gemm.cpu import pairs
from ..blocks.gemm.cpu.epilogue import Sums, add_to_sums
from ..blocks.gemm.cpu.kernel import (
    A,
    B,
    Microkernel,
    Placement,
    Prefetch,
    Tile,
    load_row,
    multiplier,
    row_start,
    spread_pitch,
    store_row,
)
from ..blocks.gemm.cpu.packing import Term, pack_panels
from ..blocks.gemm.cpu.schedule import Schedule, Segment, plan_blocks, plan_schedule
from ..blocks.gemm.cpu.sharing import FETCH_TIME
from .cpu_layer import Algorithm, LayerPlanner, Work, merged_groups, most_scratch
from .cpu_plain import plain_summer
from .cpu_tasks import Ahead, Kind, Layer, Task, look_ahead, prefetch_ahead
from .phases import Tap, refuse_extremes
from .spatial_tiles import SINGLE, Extent, Tiling
from .staging import Staging, plan_staging, staged_pitch, stager

_FEWEST_OUTPUTS = 12
_FEWEST_POSITIONS, _MOST_POSITIONS = 96, 512  # of a spatial tile: enough to pay for fetching its weights
_FEWEST_PAIRED = 64  # input channels, to pay for scaling the sums after each tap; and output channels


def takes_pairs(problem: Convolution, device: DeviceInfo) -> bool:
    """The size of the images has no say, so that no result depends on the rest of its batch."""
    is_allowed = problem.precision == "half" and problem.y.dtype != "float64" and device.has_quick_pairs
    return is_allowed and min(problem.group_inputs, problem.group_outputs) >= _FEWEST_PAIRED


def gain_of_pairs(problem: Convolution) -> float:
    """On the scale of Winograd's estimates. Fitted on a Zen 5, where the two tie at 1.8 with 128 channels."""
    channels = min(problem.group_inputs, problem.group_outputs)
    return 2.2 * channels / (channels + 40)


def refuse(problem: Convolution, device: DeviceInfo) -> str | None:
    merged = merged_groups(problem, device) if image_order(problem.y) == CHANNELS_LAST else 1
    if problem.group_outputs * merged < _FEWEST_OUTPUTS and all(
        window.down_stride == 1 for window in problem.windows
    ):
        return f"fewer than {_FEWEST_OUTPUTS} output channels in a group would leave lanes idle"
    return refuse_extremes(problem, device)


class _Rounded(NamedTuple):
    pixels: Array  # (worker, staged pixel, word)
    kc: int
    kept: Array  # (worker, position, NR): the sums of the pairs, while the fallback runs


class _Dense(NamedTuple):
    staging: Staging
    pixel_strides: Extent  # between the staged inputs of neighbouring positions
    pixel_rows: Array  # (worker, position): A's index table
    sum_rows: Array  # and C's
    weights: Array  # (group, panel, tap, input channel, NR)
    schedule: Schedule  # with a product for each phase
    rounded: Any  # `_Rounded` for pairs, or ()


class _C(NamedTuple):
    sums: Sums
    total: Pointer  # one vector, to which every tile is added
    ahead: Ahead


@functools.lru_cache(256)
def _algorithm(kind: Kind) -> Algorithm:
    lanes, nr = kind.shape.lanes, kind.shape.nr
    stage = stager(lanes, from_last=kind.from_last, to_last=True)
    has_pairs, vectors, sum_plainly = kind.shape.has_pairs, kind.shape.vectors, plain_summer(kind.shape)

    @lang.unrolled
    def finish_tile(c: _C, tile: Tile, at: Placement) -> None:
        add_to_sums(c.sums, tile, at)
        lang.store(c.total, lang.load(c.total, lanes) + sum(sum(row[1:], row[0]) for row in tile))
        prefetch_ahead(c.ahead, kind, at)

    multiply = multiplier(kind.shape, finish_tile, Prefetch(panel=True))

    @lang.device_func
    def prepare(task: Task, layer: Layer, dense: _Dense) -> int:
        size, inputs = task.tile.size, layer.weight.shape[1] * layer.merged
        staged = stage(layer.x, task.group * inputs, inputs, task.tile, task.worker, dense.staging)
        if has_pairs:
            pixels, kc = dense.rounded.pixels[task.worker], dense.rounded.kc
            for pixel in range(pixels.shape[0]):
                pairs.round_row(staged + pixel * dense.staging.pitch, inputs, kc, pixels.at(pixel))
        pixel_rows, sum_rows = dense.pixel_rows.at(task.worker), dense.sum_rows.at(task.worker)
        for line in range(size.n * size.d * size.h):
            n, d, h = lang.unravel(line, size[:3])
            for w in range(size.w):
                pixel_rows[line * size.w + w] = lang.offset((n, d, h, w), dense.pixel_strides)
                sum_rows[line * size.w + w] = lang.offset((n, d, h, w), layer.sum_strides)
        return size.n * size.d * size.h * size.w

    @lang.unrolled
    def mend_row(sums: Pointer, kept: Pointer) -> None:
        both = zip(load_row(kept, vectors, lanes), load_row(sums, vectors, lanes), strict=True)
        store_row(sums, [lang.where(lang.fabs(old) < math.inf, old, new) for old, new in both])

    @lang.device_func
    def mend_sums(task: Task, phase: int, sums: Sums, positions: int, layer: Layer, kept: Array) -> None:
        """Only those that are not finite get the fallback's values, so no other pixel changes."""
        for i in range(positions):
            store_row(kept.at(i), load_row(sums.start + row_start(sums.rows, i), vectors, lanes))
        sum_plainly(task, layer.phases[phase], layer)
        for i in range(positions):
            mend_row(sums.start + row_start(sums.rows, i), kept.at(i))

    @lang.unrolled
    def pixels_of(dense: _Dense) -> Array:
        return cast("Array", dense.rounded.pixels if has_pairs else dense.staging.memory)

    @lang.device_func
    def fill_sums(task: Task, phase: int, positions: int, layer: Layer, dense: _Dense) -> bool:
        first, total = layer.phases[phase].sums, lang.private_array(lanes)
        lang.store(total, lang.splat(0.0, lanes))
        a = A(start=pixels_of(dense).at(task.worker), rows=dense.pixel_rows.at(task.worker), step=1)
        b = B(start=dense.weights.at(task.group, task.panel), pitch=lanes, step=nr)
        sums = Sums(start=task.sums + first, rows=dense.sum_rows.at(task.worker), bias=-nr - first)
        c = _C(sums, total, look_ahead(task, phase, positions, kind, layer))
        multiply(a, b, c, positions, dense.schedule, phase)
        is_finite = pairs.all_finite(lang.load(total, lanes))
        if has_pairs and not is_finite:
            mend_sums(task, phase, sums, positions, layer, dense.rounded.kept[task.worker])
        return has_pairs or is_finite

    return Algorithm(prepare, fill_sums)


def _pack_taps(
    plan: Plan, weight: Tensor, taps: Sequence[Sequence[Tap]], shape: Microkernel, merged: int
) -> Array:
    blocks = [[Term(index)] for own in taps for index, _ in reversed(own)]
    return pack_panels(plan, weight, blocks, shape.vectors, merged, shape.has_pairs)


def _blocks_of_pairs(taps: Sequence[Segment], nr: int) -> list[list[Segment]]:
    blocks = []
    for a, b, depth in taps:
        kc = pairs.k_block(depth)
        for k in range(0, depth, kc):
            start = a + pairs.start_in_a(k, kc), b + pairs.start_in_b(k, kc) * nr
            blocks.append([Segment(*start, pairs.words(min(kc, depth - k)))])
    return blocks or [[]]


def plan_dense(problem: Convolution, plan: Plan) -> None:
    has_pairs = takes_pairs(problem, plan.device)
    uncut = LayerPlanner(problem, plan, numbers="scaled" if has_pairs else "reals")
    budget = plan.device.cache_bytes // 2 // plan.real_bytes
    phases, inputs, pitch = uncut.phases, uncut.inputs, staged_pitch(uncut.inputs, plan.lanes)
    a_pitch = spread_pitch(pairs.row_words(inputs), plan.lanes) if has_pairs else pitch

    def too_large(tiling: Tiling, pixels: int) -> bool:
        positions, elements = (
            math.prod(tiling.size),
            pixels * (pitch + a_pitch * has_pairs) + math.prod(uncut.sums_shape(tiling)),
        )
        if positions <= _FEWEST_POSITIONS:
            return elements * plan.real_bytes > most_scratch(plan.device)
        return elements > budget or positions > _MOST_POSITIONS or uncut.is_uneven(tiling)

    staging = math.prod(phases.step) * inputs / plan.lanes * FETCH_TIME
    work = Work(math.prod, math.prod(problem.weight.shape[3:]) * inputs, staging)
    layer, tiling, footprint = uncut.cut(phases.shifts, SINGLE, too_large, work)
    shape, workers, positions = layer.kind.shape, layer.workers(tiling), math.prod(tiling.size)
    weights = plan.for_any_size(_pack_taps, problem.weight, phases.taps, shape, layer.merged)
    starts = itertools.count(0, weights.shape[3] * shape.nr)
    products = [  # taps go in the pixels' order, so that neighbours join into one segment
        [Segment(footprint.pixel(shift) * a_pitch, next(starts), inputs) for _, shift in reversed(taps)]
        for taps in phases.taps
    ]
    rounded: Any = ()
    if has_pairs:
        schedule = plan_blocks(plan, [_blocks_of_pairs(taps, shape.nr) for taps in products])
        pixels, kept = (
            plan.scratch((workers, *s)) for s in ((footprint.pixels, a_pitch), (positions, shape.nr))
        )
        rounded = _Rounded(pixels.array(), pairs.k_block(inputs), kept.array())
    else:
        schedule = plan_schedule(plan, products, a_step=1, b_step=shape.nr)
    dense = _Dense(
        staging=plan_staging(
            plan, footprint, layer.cells, pitch=pitch, lines=footprint.pixels, workers=workers
        ),
        pixel_strides=footprint.position_strides(a_pitch),
        pixel_rows=plan.scratch((workers, positions), "int64").array(),
        sum_rows=plan.scratch((workers, positions), "int64").array(),
        weights=weights,
        schedule=schedule,
        rounded=rounded,
    )
    parts = len(products) * ceil_div(positions, shape.mr)
    layer.launch(_algorithm(layer.kind), dense, tiling, footprint, parts)

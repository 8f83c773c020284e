"""Winograd's minimal filtering on the GEMM block: an algorithm for the loop in `cpu_layer`.

    prepare:    V[point, tile, :] = B^T x B         # for each Winograd tile of the spatial tile
    fill_sums:  for each point:
                    M[point] = V[point] U[point]    # K runs over the window's pieces and the channels
                sums = bias + A^T M A               # for each Winograd tile

U = G w G^T is the packed weights. F(4 x 4, 3 x 3) takes 36 multiply-adds for 16 outputs of each pair
of channels, where the plain sum takes 144, and its U is four times the size of w. The transforms take
about 150 operations for each tile and channel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .... import language as lang
from ....language import Array, Pointer, Vec
from ....layout import Space, Tensor
from ....planning.plan import DeviceInfo, Plan, ceil_div
from ....problems import Convolution
from ...blocks.gemm.cpu import kernel as gemm
from ...blocks.gemm.cpu.kernel import A, B, C, Microkernel, Placement, Prefetch, Tile
from ...blocks.gemm.cpu.packing import pack_panels
from ...blocks.gemm.cpu.pairs import all_finite
from ...blocks.gemm.cpu.schedule import Schedule, Segment, plan_schedule
from ..cpu_dense import gain_of_pairs, takes_pairs
from ..cpu_layer import Algorithm, LayerPlanner, Work, most_scratch
from ..cpu_tasks import Ahead, Kind, Layer, Phase, Task, look_ahead, prefetch_ahead
from ..margins import covered_stretches
from ..phases import refuse_extremes
from ..spatial_tiles import Tiling
from .axes import AxisPlans, count_tiles, whole_weights
from .choice import SHARED_CACHE_BYTES, SHORT_PITCH, choose, pays
from .inputs import Inputs, input_transformer, list_tiles, origins_of, plan_inputs, plan_points, point_strides
from .tables import Table, chosen, plan_table, table_follower
from .transforms import Transforms, nested, transform_outputs, transposed_output_matrix

# How many tiles should share each fetch of U from a core's cache, from the shared one, and from memory.
_TILES_FOR_A_FETCH = 12, 32, 64
_INPUT_TIME = 9  # vector multiply-adds, to stage and transform a vector of V


def refuse(problem: Convolution, device: DeviceInfo) -> str | None:
    if problem.precision == "direct":
        return "precision='direct' asks for plain sums"
    if reason := refuse_extremes(problem, device):
        return reason
    if not pays(problem, device, "frozen"):
        return "its transforms would cost what they save"
    if takes_pairs(problem, device) and not pays(problem, device, "frozen", least=gain_of_pairs(problem)):
        return "plain sums of 16-bit integers are quicker"
    return None


class _Winograd(NamedTuple):
    inputs: Inputs
    m: Array  # (worker, point, tile, NR)
    table: Table  # from m to the sums
    u: Array  # (group, panel, weight block, input channel, NR)
    schedule: Schedule  # with a product for each phase and point


class _C(NamedTuple):
    m: C
    ahead: Ahead


def _output_transformer(kinds: Sequence[Transforms], shape: Microkernel) -> Callable[..., Vec]:
    lanes, follow = shape.lanes, table_follower(shape.vectors, shape.lanes, adds_bias=True)

    @lang.unrolled
    def transform(m: Pointer, bias: Pointer, sums: Pointer, strides: Space, w: _Winograd) -> Any:
        def apply(transforms: Transforms) -> Vec:
            def read(point: Sequence[int]) -> Vec:
                return lang.load(m + transforms.number(point) * w.m.strides[1], lanes)

            level, total = lang.load(bias, lanes), lang.splat(0.0, lanes)
            for at, value in nested(transform_outputs, transforms, read):
                lang.store(sums + lang.offset(at, strides), value + level)
                total += value
            return total

        return chosen(w.table, kinds, apply)

    @lang.device_func
    def transform_tiles(task: Task, phase: Phase, tiles: int, layer: Layer, w: _Winograd) -> Vec:
        """Returns the total of the sums."""
        between, apart, origins = layer.sum_strides, w.inputs.spacing, origins_of(task.worker, w.inputs)
        strides = Space(between.d * apart.d, between.h * apart.h, between.w * apart.w)
        total = lang.splat(0.0, lanes)
        for tile in range(tiles):
            m = w.m.at(task.worker, 0, tile)
            sums = task.sums + (phase.sums + lang.offset(origins[tile], between))
            if w.table.results:
                total += follow(m, sums, w.table, task.bias)
                continue
            for c in range(0, task.channels, lanes):
                total += transform(m + c, task.bias + c, sums + c, strides, w)
        return total

    return transform_tiles


@functools.lru_cache(256)
def _algorithm(kind: Kind, unrolled_kinds: tuple[Transforms, ...], is_short: bool) -> Algorithm:
    """V and M hold whole GEMM tiles, and a short V has a constant pitch: both spare index arithmetic."""
    mr, lowest, lanes = kind.shape.mr, kind.shape.heights[-1], kind.shape.lanes
    nr, fill_v = kind.shape.nr, input_transformer(unrolled_kinds, lanes, kind.from_last)
    transform_tiles = _output_transformer(unrolled_kinds, kind.shape)

    @lang.unrolled
    def finish_tile(c: _C, tile: Tile, at: Placement) -> None:
        gemm.store_tile(c.m, tile, at._replace(rows=mr))
        prefetch_ahead(c.ahead, kind, at)

    multiply = gemm.multiplier(kind.shape, finish_tile, Prefetch(panel=not is_short), is_padded=True)

    @lang.device_func
    def prepare(task: Task, layer: Layer, w: _Winograd) -> int:
        tiles, inputs, v = list_tiles(task.tile.size, task.worker, w.inputs), w.u.shape[3], w.inputs.v
        fill_v(layer.x, task.group * inputs, inputs, task.tile, tiles, task.worker, w.inputs)
        for point in range(v.shape[1]):  # stale rows may hold subnormal numbers, which are slow
            for at in range(tiles * v.strides[2], (tiles + -tiles % lowest) * v.strides[2], lanes):
                lang.store(v.at(task.worker, point) + at, lang.splat(0.0, lanes))
        return tiles

    @lang.device_func
    def fill_sums(task: Task, phase: int, tiles: int, layer: Layer, w: _Winograd) -> bool:
        u = B(start=w.u.at(task.group, task.panel), pitch=lanes, step=nr)
        pitch, points = SHORT_PITCH if is_short else w.inputs.v.strides[2], w.m.shape[1]
        for point in range(points):
            v = A(start=w.inputs.v.at(task.worker, point), rows=pitch, step=1)
            m, product = C(start=w.m.at(task.worker, point), rows=nr), phase * points + point
            multiply(v, u, _C(m, look_ahead(task, product, tiles, kind, layer)), tiles, w.schedule, product)
        return all_finite(transform_tiles(task, layer.phases[phase], tiles, layer, w))

    return Algorithm(prepare, fill_sums)


def _plan_weights(
    plan: Plan, weight: Tensor, axes: AxisPlans, shape: Microkernel, merged: int
) -> tuple[Array, Schedule]:
    """U, and a product for each phase and point, which has a K segment for each piece."""
    inputs, points = weight.shape[1] * merged, math.prod(axis.transform.points for axis in axes)
    weights = whole_weights(axes, Space(*weight.shape[3:]))
    products: list[list[Segment]] = [[] for _ in range(points * math.prod(axis.phases for axis in axes))]
    for block, (phase, point, piece, _) in enumerate(weights):
        products[phase * points + point].append(Segment(piece * inputs, block * inputs * shape.nr, inputs))
    u = pack_panels(plan, weight, [each.terms for each in weights], shape.vectors, merged)
    return u, plan_schedule(plan, products, a_step=1, b_step=shape.nr)


def plan_winograd(problem: Convolution, plan: Plan) -> None:
    choice = choose(problem, plan.device, "frozen" if problem.weight.buffer in plan.frozen else "repacked")
    uncut, cache = LayerPlanner(problem, plan, choice.lead), plan.device.cache_bytes
    inputs, (mr, nr), axes = uncut.inputs, (uncut.kind.shape.mr, uncut.kind.shape.nr), choice.axes
    points = math.prod([axis.transform.points for axis in axes])
    depth = math.prod([len(axis.starts) for axis in axes]) * inputs  # of V
    u_rows = math.prod([len(axis.weights) for axis in axes]) * inputs
    u_bytes, most_bytes = u_rows * uncut.panels * nr * plan.real_bytes, most_scratch(plan.device)
    wanted = _TILES_FOR_A_FETCH[(u_bytes > cache // 4) + (u_bytes > SHARED_CACHE_BYTES)]

    def too_large(tiling: Tiling, pixels: int) -> bool:
        tiles, sums = count_tiles(axes, tiling.size), math.prod(tiling.size) * math.prod(uncut.held) * nr
        size = (
            pixels * inputs + points * (tiles + mr) * (max(depth, SHORT_PITCH) + nr) + sums
        ) * plan.real_bytes
        if size > most_bytes or (size > cache * 3 // 4 and tiles > wanted):
            return True
        return uncut.is_uneven(tiling) and tiles > mr * (1 if uncut.tasks(tiling) < uncut.cores else 4)

    work = Work(functools.partial(count_tiles, axes), u_rows, points * depth / plan.lanes * _INPUT_TIME)
    shifts, unit = [axis.shifts for axis in axes], Space(*[axis.unit for axis in axes])
    layer, tiling, footprint = uncut.cut(shifts, unit, too_large, work)
    tiles, workers, shape = count_tiles(axes, tiling.size), layer.workers(tiling), layer.kind.shape
    u, schedule = plan.for_any_size(_plan_weights, problem.weight, axes, shape, layer.merged)
    rows = tiles + gemm.tallest(plan.device, shape).mr
    if choice.is_short:
        layer.kind = layer.kind._replace(shape=gemm.tallest(plan.device, shape))
    m, cells = plan_points(plan, points, workers, rows, shape.nr), covered_stretches(problem)
    targets = [a.spacing * stride for a, stride in zip(axes, layer.sum_strides(tiling)[1:], strict=True)]
    winograd = _Winograd(
        inputs=plan_inputs(plan, choice, footprint, cells, channels=inputs, tiles=rows, workers=workers),
        m=m,
        table=plan_table(plan, transposed_output_matrix, point_strides(choice, m), targets, choice),
        u=u,
        schedule=schedule,
    )
    parts = points * len(layer.phases.taps) * ceil_div(tiles, layer.kind.shape.mr)
    layer.launch(_algorithm(layer.kind, choice.unrolled, choice.is_short), winograd, tiling, footprint, parts)

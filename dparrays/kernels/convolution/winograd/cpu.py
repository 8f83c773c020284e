"""Convolution on the CPU by Winograd's minimal filtering, on the GEMM block.

    for each group and spatial tile:                        # a task is one panel of one spatial tile
        stage its inputs as [pixel][channel]                # this and V, once for all its panels
        V[point, tile, :] = B^T x B, for each Winograd tile and each piece of the window
        for each panel of NR output channels, and each stride phase:
            for each point:
                M[point] = V[point] U[point]                # K runs over the pieces and the input channels
            sums = bias + A^T M A, for each Winograd tile
            if a sum is not finite: take them all plainly
            y = epilogue(sums)

U = G w G^T is the packed weights. F(4 x 4, 3 x 3) takes 36 multiply-adds for 16 outputs of each pair
of channels, where the plain sum takes 144, and its U is four times the size of w. The transforms take
about 150 operations for each tile and channel. x is read once with each spatial tile's halo, y is written
once, and each spatial tile reads all of U.

An output that depends on a NaN or an infinity is never finite, so the finite ones need no second look.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....lang import (
    Array,
    Kernel,
    NdItem,
    Pointer,
    Vec,
    device_func,
    kernel,
    lane_sum,
    load,
    minimum,
    offset,
    splat,
    store,
    unravel,
    unrolled,
)
from ....layout import Space, dense_strides
from ....plan import DeviceInfo, Plan, ceil_div, round_up
from ....problems import Convolution
from ...blocks.gemm.cpu.kernel import A, B, C, choose_microkernel, multiplier, spread_pitch
from ...blocks.gemm.cpu.packing import Panels, Term, pack_panels
from ...blocks.gemm.cpu.schedule import KC, Schedule, Segment, plan_schedule
from ...blocks.work import Address, claim_task
from .. import cpu_dense
from ..cpu_layer import (
    Kind,
    Layer,
    Phase,
    Task,
    held_phases,
    is_uneven,
    open_task,
    plan_layer,
    staged_pitch,
    sums_writer,
)
from ..cpu_plain import plain_summer
from ..phases import Phases, common_lead
from ..spatial_tiles import Extent, Tiling, cut_tiles
from ..staging import stager
from .choice import TILES_FOR_A_FETCH, AxisPlan, choose_axes
from .transforms import Transform, nested, transform_inputs, transform_outputs

_FEWEST_INPUTS = 8


def refuse(problem: Convolution, device: DeviceInfo) -> str | None:
    if problem.precision == "direct":
        return "precision='direct' asks for plain sums"
    if problem.group_inputs < _FEWEST_INPUTS:
        return f"fewer than {_FEWEST_INPUTS} input channels in a group would leave lanes idle"
    if reason := cpu_dense.refuse(problem, device):
        return reason
    return None if _choose(problem, device) else "its transforms would cost what they save"


def _choose(problem: Convolution, device: DeviceInfo) -> Sequence[AxisPlan] | None:
    return choose_axes(problem, device, device.vector_bytes // (8 if problem.x.dtype == "float64" else 4))


class _Winograd(NamedTuple):
    spacing: Space  # between the positions of a tile
    input_strides: Space  # between its staged inputs
    pieces: Address  # the offset of each one's first staged input
    piece_count: int
    origins: Array  # (worker, tile, 2): where a tile's first position lies, staged and among the sums
    v: Array  # (worker, point, tile, piece and input channel)
    m: Array  # (worker, point, tile, NR)
    panels: Panels
    schedule: Schedule  # with a product for each phase and point
    ahead: int


@unrolled
def _count_tiles(size: Extent, transforms: Sequence[Transform], spacing: Space) -> Extent:
    """As `AxisPlan.tiles`."""
    units = (t.outputs * apart for t, apart in zip(transforms, spacing, strict=True))
    axes = zip(size[1:], units, spacing, strict=True)
    return Extent(
        size.n, *(count // unit * apart + minimum(count % unit, apart) for count, unit, apart in axes)
    )


class _Transforms(NamedTuple):
    d: Transform
    h: Transform
    w: Transform


def _tile_functions(transforms: _Transforms, lanes: int) -> tuple[Callable[..., None], Callable[..., Vec]]:
    points = dense_strides([transform.points for transform in transforms])

    @unrolled
    def transform_input(staged: Pointer, strides: Space, v: Pointer, plane: int) -> None:
        for point, value in nested(
            transform_inputs, transforms, lambda at: load(staged + offset(at, strides), lanes)
        ):
            store(v + offset(point, points) * plane, value)

    @unrolled
    def transform_output(m: Pointer, plane: int, bias: Pointer, sums: Pointer, strides: Space) -> Vec:
        """Returns the sum of its outputs times zero."""
        level, total = load(bias, lanes), splat(0.0, lanes)
        for at, value in nested(
            transform_outputs, transforms, lambda point: load(m + offset(point, points) * plane, lanes)
        ):
            store(sums + offset(at, strides), value + level)
            total += value
        return total * 0.0

    return transform_input, transform_output


@functools.cache
def _kernel(kind: Kind, transforms: _Transforms) -> Kernel:
    shape, points = kind.shape, math.prod(transform.points for transform in transforms)
    lanes, nr, (deep, high, wide) = shape.lanes, shape.nr, (transform.outputs for transform in transforms)
    stage, multiply = stager(lanes, from_last=kind.from_last, to_last=True), multiplier(shape)
    transform_input, transform_output = _tile_functions(transforms, lanes)
    sum_plainly, write_sums = plain_summer(shape), sums_writer(kind)

    @device_func
    def list_tiles(size: Extent, origins: Array, layer: Layer, spacing: Space) -> int:
        grid = _count_tiles(size, transforms, spacing)
        count = grid.n * grid.d * grid.h * grid.w
        for tile in range(count):
            n, d, h, w = unravel(tile, grid)
            at = n, _origin(d, deep, spacing.d), _origin(h, high, spacing.h), _origin(w, wide, spacing.w)
            origins[tile, 0], origins[tile, 1] = (
                offset(at, layer.staged_strides),
                offset(at, layer.sum_strides),
            )
        return count

    @device_func
    def fill_v(task: Task, tiles: int, inputs: int, worker: int, w: _Winograd) -> None:
        """A piece's last vector may reach into the next piece, which is written after it."""
        for tile in range(tiles):
            for piece in range(w.piece_count):
                staged = task.staged + (w.origins.at(worker, tile)[0] + w.pieces[piece])
                v = w.v.at(worker, 0, tile, piece * inputs)
                for c in range(0, inputs, lanes):
                    transform_input(staged + c, w.input_strides, v + c, w.v.strides[1])

    @device_func
    def fill_sums(task: Task, phase: Phase, tiles: int, worker: int, layer: Layer, w: _Winograd) -> bool:
        """Returns whether they are all finite."""
        between, check = layer.sum_strides, splat(0.0, lanes)
        strides = Space(between.d * w.spacing.d, between.h * w.spacing.h, between.w * w.spacing.w)
        for tile in range(tiles):
            m, sums = w.m.at(worker, 0, tile), task.sums + (phase.sums + w.origins.at(worker, tile)[1])
            for c in range(0, task.channels, lanes):
                check += transform_output(m + c, w.m.strides[1], task.bias + c, sums + c, strides)
        return bool(lane_sum(check) == 0.0)

    @kernel
    def convolve_winograd(item: NdItem, layer: Layer, w: _Winograd, claimed: Pointer) -> None:
        worker, inputs = item.get_global_id(0), layer.weight.shape[1]
        tasks, tiles = layer.tasks[0] * layer.tasks[1] * layer.tasks[2], 0
        index, staged, listed = claim_task(item, claimed, tasks), (-1, -1), Extent(0, 0, 0, 0)
        while index < tasks:
            task = open_task(index, worker, shape, layer)
            if task.tile.size != listed:
                listed, tiles = (
                    task.tile.size,
                    list_tiles(task.tile.size, w.origins[worker], layer, w.spacing),
                )
            if (task.group, task.tile_index) != staged:
                staged = task.group, task.tile_index
                stage(layer.x, task.group * inputs, inputs, task.tile, task.staged, layer.staging)
                fill_v(task, tiles, inputs, worker, w)
            u = B(start=w.panels.weights.at(task.group, task.panel), pitch=lanes, step=nr, ahead=w.ahead)
            for number in range(layer.phase_count):
                phase = layer.phases[number]
                for point in range(points):
                    v = A(start=w.v.at(worker, point), rows=w.v.strides[2], step=1)
                    multiply(
                        v,
                        u,
                        C(start=w.m.at(worker, point), rows=nr),
                        tiles,
                        w.schedule,
                        number * points + point,
                    )
                if not fill_sums(task, phase, tiles, worker, layer, w):
                    sum_plainly(task, phase, layer)
                if phase.is_last_held:
                    write_sums(task, phase, layer)
            index = claim_task(item, claimed, tasks)

    return convolve_winograd


@unrolled
def _origin(tile: int, outputs: int, spacing: int) -> int:
    """Along one axis, a tile's first position."""
    return tile // spacing * spacing * outputs + tile % spacing


@functools.lru_cache(16)
def _weight_blocks(axes: Sequence[AxisPlan], window: Space) -> list[list[tuple[int, list[Term]]]]:
    """For each phase and point, the pieces whose weights are not zero, with their terms."""
    strides = dense_strides(window)
    return [
        [
            (
                index,
                [
                    Term(offset(taps, strides), math.prod(factors))
                    for taps, factors in (zip(*t, strict=True) for t in itertools.product(*piece))
                ],
            )
            for index, piece in enumerate(itertools.product(*point))
            if all(piece)
        ]
        for phase in itertools.product(*(axis.weights for axis in axes))
        for point in itertools.product(*phase)
    ]


def _planes(plan: Plan, workers: int, points: int, tiles: int, pitch: int) -> Array:
    """Each point's starts in another cache set, since a transform goes through all of them at once."""
    plane = spread_pitch(tiles * pitch, plan.lanes)
    memory = plan.scratch((workers, points, plane))
    return memory.view((workers, points, tiles, pitch), (*memory.strides[:2], pitch, 1)).array()


def plan_winograd(problem: Convolution, plan: Plan) -> None:
    (groups, inputs, outputs), window = problem.weight.shape[:3], Space(*problem.weight.shape[3:])
    axes, shape = _choose(problem, plan.device), choose_microkernel(plan.device, plan.lanes, outputs)
    assert axes is not None
    phases = Phases(problem, dense_strides(window), common_lead(problem))
    pieces, points = (
        list(itertools.product(*(a.starts for a in axes))),
        math.prod(a.transform.points for a in axes),
    )
    pitch = staged_pitch(round_up(inputs, plan.lanes), plan.lanes)
    v_pitch = staged_pitch(round_up(len(pieces) * inputs + -inputs % plan.lanes, plan.lanes), plan.lanes)
    products: list[list[Segment]] = []
    blocks: list[list[Term]] = []
    for found in _weight_blocks(axes, window):
        products.append(
            [
                Segment(a=piece * inputs, b=(len(blocks) + i) * inputs * shape.nr, depth=inputs)
                for i, (piece, _) in enumerate(found)
            ]
        )
        blocks += [terms for _, terms in found]
    panel_count, cache = ceil_div(outputs, shape.nr), plan.device.cache_bytes // plan.real_bytes
    weights = len(blocks) * inputs * panel_count * shape.nr

    def count_tiles(size: Extent) -> int:
        return size.n * math.prod(map(AxisPlan.tiles, axes, size[1:]))

    def too_large(tiling: Tiling, pixels: int) -> bool:
        tiles, sums = (
            count_tiles(tiling.size),
            math.prod(tiling.size) * math.prod(held_phases(phases)) * shape.nr,
        )
        elements = pixels * pitch + points * tiles * (v_pitch + shape.nr) + sums
        if elements > 8 * cache:
            return True
        if tiles > 4 * shape.mr and is_uneven(groups * tiling.count * panel_count, plan.device.compute_units):
            return True
        return elements > cache // 2 and tiles > (TILES_FOR_A_FETCH if weights > cache // 2 else 2 * shape.mr)

    positions, unit = Extent(problem.x.shape[0], *phases.positions), Space(*(axis.unit for axis in axes))
    tiling, footprint = cut_tiles(positions, [axis.shifts for axis in axes], phases.step, too_large, unit)
    panels = pack_panels(plan, problem.weight, blocks, shape.vectors)
    with plan_layer(problem, plan, shape, phases, tiling, footprint, pitch) as (kind, layer):
        tasks, tiles = math.prod(layer.tasks), count_tiles(tiling.size)
        workers = plan.workers(tasks)
        winograd = _Winograd(
            spacing=Space(*(axis.spacing for axis in axes)),
            input_strides=Space(
                *(a.gap * stride * pitch for a, stride in zip(axes, footprint.strides[1:], strict=True))
            ),
            pieces=plan.table([footprint.pixel(start) * pitch for start in pieces]),
            piece_count=len(pieces),
            origins=plan.scratch((workers, round_up(tiles, 8), 2), "int64").array(),
            v=_planes(plan, workers, points, tiles, v_pitch),
            m=_planes(plan, workers, points, tiles, shape.nr),
            panels=panels,
            schedule=plan_schedule(plan, products, a_step=1, b_step=shape.nr),
            ahead=min(len(pieces) * inputs, KC) * shape.nr,
        )
        convolve = _kernel(kind, _Transforms(*(axis.transform for axis in axes)))
        plan.launch_workers(convolve, tasks, layer, winograd, sizes=plan.counters(workers))

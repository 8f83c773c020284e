"""Max unpooling and its gradient. Indices may repeat, so each output cell first gets a winner.

    for each input j of a plane:  winner[indices[j]] = the largest j
    forward,  for each cell:      y[cell] = x[winner[cell]], or 0 without one
    backward, for each input j:   x[j] = y[indices[j]] if j won there, else 0

There is no arithmetic. A CPU's worker goes through all of a plane's inputs in order, a block at a time.
A block's least and greatest index say whether it is in range, and how far to clear. With too few planes, a
worker only writes a range of the cells, or backward a block of the channels. `gpu_unpooling` has a GPU's way.
"""

from __future__ import annotations

import functools
import math

from ... import language as lang
from ...language import Array, Kernel, Pointer
from ...language.typed import as_index, cast, load_typed
from ...layout import CHANNELS_LAST, Tensor
from ...planning.plan import Plan, ceil_div
from ...planning.selector import by_family
from ...problems import MaxUnpooling
from ..blocks.copy import image_order, packed, packed_result
from ..blocks.loops import store_zeros
from ..blocks.work import claiming
from .gpu_unpooling import Planes, plan_unpooling

MOST_INPUTS = 2**31 - 2  # of a plane: a winner is an int32, counted from 1
_CHANNEL_BLOCK, _BLOCK, _SCANNED = 32, 512, 64  # elements
_PARTS_PER_CORE = 8


@lang.unrolled
def _widened(low: int, high: int, indices: Pointer, count: int) -> tuple[int, int]:
    """A range that also holds the next `_SCANNED` indices. If there are only `count`, it holds zero."""
    vectors = [cast(load_typed(indices + at, 8, count - at), "int64") for at in range(0, _SCANNED, 8)]
    least, most = (functools.reduce(pick, vectors) for pick in (lang.minimum, lang.maximum))
    return lang.minimum(low, as_index(lang.lane_min(least))), lang.maximum(
        high, as_index(lang.lane_max(most))
    )


@functools.cache
def _scattering_kernel(lanes: int, has_inner: bool) -> Kernel:
    @lang.device_func
    def scatter(x: Pointer, indices: Pointer, y: Pointer, first: int, stop: int, s: Planes) -> None:
        """Cells are cleared just before they are needed, so that they are still in cache."""
        inner = s.inner if has_inner else 1  # a constant spares a loop
        cleared, block = first, lang.blocks_in(_BLOCK, inner)
        for start in range(0, s.inputs, block):
            end, low, high = min(start + block, s.inputs), s.outputs, -1
            for at in range(start * inner, end * inner, _SCANNED):
                near = max(min(at, end * inner - _SCANNED), 0)  # the last ones overlap those before
                low, high = _widened(low, high, indices + near, end * inner - near)
            s.complaint.unless(low >= 0 and high < s.outputs, low if low < 0 else high)
            if low >= stop or high < first:
                continue
            needed = lang.clamp(high + 1, cleared, stop)
            store_zeros(y + cleared * inner, (needed - cleared) * inner, lanes)
            cleared = needed
            for j in range(start, end):
                for c in range(inner):
                    cell = indices[j * inner + c]
                    if first <= cell < stop:
                        y[cell * inner + c] = x[j * inner + c]
        store_zeros(y + cleared * inner, (stop - cleared) * inner, lanes)

    @lang.device_func
    def unpool(
        task: int, _worker: int, x: Pointer, indices: Pointer, y: Pointer, parts: int, s: Planes
    ) -> None:
        plane, part = task // parts, task % parts
        near, far = plane * s.inputs * s.inner, plane * s.outputs * s.inner
        first, stop = s.outputs * part // parts, s.outputs * (part + 1) // parts
        scatter(x + near, indices + near, y + far, first, stop, s)

    return claiming("unpool", unpool)


@functools.cache
def _gathering_kernel(block: int) -> Kernel:
    @lang.device_func
    def gather(x: Pointer, indices: Pointer, y: Pointer, won: Pointer, channels: int, s: Planes) -> None:
        for j in range(s.inputs):
            for c in range(channels):
                cell = indices[j * s.inner + c]
                if not lang.inside(cell, s.outputs):
                    s.complaint.unless(False, cell)
                    return
                won[cell * channels + c] = j
        for j in range(s.inputs):
            for c in range(channels):
                cell = indices[j * s.inner + c]
                x[j * s.inner + c] = y[cell * s.inner + c] if won[cell * channels + c] == j else 0.0

    @lang.device_func
    def unpool(
        task: int, worker: int, x: Pointer, indices: Pointer, y: Pointer, won: Array, s: Planes
    ) -> None:
        plane, part = lang.div_mod(task, lang.blocks_in(s.inner, block))
        first = part * block
        near, far = plane * s.inputs * s.inner + first, plane * s.outputs * s.inner + first
        channels = 1 if block == 1 else min(block, s.inner - first)  # a constant spares a loop
        gather(x + near, indices + near, y + far, won.at(worker), channels, s)

    return claiming("unpool_gradient", unpool)


def _plan_cpu(plan: Plan, arrays: tuple[Tensor, ...], s: Planes, backward: bool) -> None:
    cores, block = plan.device.compute_units, _CHANNEL_BLOCK if s.inner > 1 else 1
    parts = ceil_div(s.inner, block) if backward else max(cores // s.outer, 1)
    tasks = plan.tasks(s.outer * parts, parts=_PARTS_PER_CORE * cores)
    if backward:
        winners = plan.scratch((tasks.workers, s.outputs * min(s.inner, block)), "int32")
        plan.launch_workers(_gathering_kernel(block), tasks, tasks, sizes=(*arrays, winners.array(), s))
    else:
        plan.launch_workers(
            _scattering_kernel(plan.lanes, s.inner > 1), tasks, tasks, sizes=(*arrays, parts, s)
        )


def _plan(family: str, problem: MaxUnpooling, plan: Plan) -> None:
    if not problem.x.size:
        return
    order, (batch, channels) = image_order(problem.y), problem.y.shape[:2]
    inner = channels if order == CHANNELS_LAST else 1
    inputs, outputs = (math.prod(image.shape[2:]) for image in (problem.x, problem.y))
    planes = Planes(outer=batch * channels // inner, inputs=inputs, outputs=outputs, inner=inner)
    source, target = (problem.y, problem.x) if problem.backward else (problem.x, problem.y)
    source, indices = packed(plan, source, order), packed(plan, problem.indices, order)
    with packed_result(plan, target, order) as dense:
        arrays = (dense, indices, source) if problem.backward else (source, indices, dense)
        if family == "cpu":
            _plan_cpu(plan, arrays, planes, problem.backward)
        else:
            plan_unpooling(plan, arrays, planes, problem.backward, problem.overlaps or family == "reference")


IMPLEMENTATIONS = by_family(_plan, cpu="cpu_planes", gpu="gpu_winners")

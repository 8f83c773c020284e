"""Max unpooling and its gradient. Indices may repeat, so each output cell first gets a winner.

    for each input j of a plane:  winner[indices[j]] = the largest j
    forward,  for each cell:      y[cell] = x[winner[cell]], or 0 without one
    backward, for each input j:   x[j] = y[indices[j]] if j won there, else 0

There is no arithmetic. On a CPU one worker has a whole plane, or a block of channels, and goes through it
in order. `gpu_unpooling` has a GPU's way.
"""

from __future__ import annotations

import functools
import math

from ...lang import Array, Kernel, NdItem, Pointer, blocks_in, device_func, inside, kernel, splat, store
from ...layout import CHANNELS_LAST, Tensor
from ...plan import Plan, ceil_div
from ...problems import MaxUnpooling
from ...selector import by_family
from ..blocks.copy import image_order, packed, packed_result
from .gpu_unpooling import Planes, plan_unpooling

MOST_INPUTS = 2**31 - 2  # of a plane: a winner is an int32, counted from 1
_CHANNEL_BLOCK = 64  # with fewer, each core's prefetcher takes the other's lines
_CLEARED_AHEAD = 256  # elements


@functools.cache
def _serial_kernel(lanes: int, block: int, backward: bool) -> Kernel:
    """An item goes through a plane's inputs in order, for a `block` of channels."""

    @device_func
    def clear(y: Pointer, start: int, stop: int, channels: int, s: Planes) -> None:
        runs, length = (1, (stop - start) * s.inner) if channels == s.inner else (stop - start, channels)
        for run in range(start, start + runs):
            for i in range(0, length, lanes):
                store(y + run * s.inner + i, splat(0.0, lanes), length - i)

    @device_func
    def scatter(x: Pointer, indices: Pointer, y: Pointer, _won: Pointer, channels: int, s: Planes) -> None:
        """Cells are cleared just before they are needed, so that they are still in cache."""
        cleared, ahead = 0, _CLEARED_AHEAD // s.inner + 1
        for j in range(s.inputs):
            for c in range(channels):
                cell = indices[j * s.inner + c]
                if not inside(cell, cleared):
                    if not inside(cell, s.outputs):
                        continue
                    clear(y, cleared, min(cell + ahead, s.outputs), channels, s)
                    cleared = min(cell + ahead, s.outputs)
                y[cell * s.inner + c] = x[j * s.inner + c]
        clear(y, cleared, s.outputs, channels, s)

    @device_func
    def gather(x: Pointer, indices: Pointer, y: Pointer, won: Pointer, channels: int, s: Planes) -> None:
        for j in range(s.inputs):
            for c in range(channels):
                cell = indices[j * s.inner + c]
                if inside(cell, s.outputs):
                    won[cell * channels + c] = j
        for j in range(s.inputs):
            for c in range(channels):
                cell = indices[j * s.inner + c]
                wins = inside(cell, s.outputs) and won[cell * channels + c] == j
                x[j * s.inner + c] = y[cell * s.inner + c] if wins else 0.0

    move = gather if backward else scatter

    @kernel
    def unpool(item: NdItem, x: Pointer, indices: Pointer, y: Pointer, winners: Array, s: Planes) -> None:
        blocks, me = blocks_in(s.inner, block), item.get_global_id(0)
        for task in range(me, s.outer * blocks, item.get_global_range(0)):
            plane, first = task // blocks, task % blocks * block
            near, far = plane * s.inputs * s.inner + first, plane * s.outputs * s.inner + first
            channels = 1 if block == 1 else min(block, s.inner - first)  # a constant spares a loop
            move(x + near, indices + near, y + far, winners.at(me), channels, s)

    return unpool


def _launch_serial(plan: Plan, arrays: tuple[Tensor, ...], s: Planes, backward: bool, tuned: bool) -> None:
    lanes, block = (plan.lanes, 1 if s.inner == 1 else _CHANNEL_BLOCK) if tuned else (1, 1)
    tasks = s.outer * ceil_div(s.inner, block)
    launch, items = (plan.launch_workers, plan.workers(tasks)) if tuned else (plan.launch_items, tasks)
    winners = plan.scratch((items, s.outputs * min(s.inner, block) * backward), "int32")
    launch(_serial_kernel(lanes, block, backward), tasks, *arrays, winners.array(), sizes=s)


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
        if family == "gpu":
            plan_unpooling(plan, arrays, planes, problem.backward, problem.overlaps)
        else:
            _launch_serial(plan, arrays, planes, problem.backward, tuned=family == "cpu")


IMPLEMENTATIONS = by_family(_plan, cpu="cpu_planes", gpu="gpu_winners")

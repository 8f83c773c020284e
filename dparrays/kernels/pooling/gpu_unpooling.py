"""Max unpooling on a GPU. Where windows tile y, pooling's own indices each lie in their input's tile.

    for each input:  write its whole tile, and note if its index strays from it
    only if one did, or there are no tiles:
        clear the winners, claim each cell by an atomic maximum, and gather

Tiles move each array once. Winners move 12 more bytes for each cell, and always have 4 of scratch.
The winners alone are the reference.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import NamedTuple

from ... import language as lang
from ...language import Divisor, Kernel, NdItem, Pointer
from ...language.complaints import Complaint
from ...language.control import unravel_narrow
from ...layout import Space, Tensor
from ...planning.plan import NARROW_INDEX_LIMIT, Plan, ceil_div
from ..blocks.work import Address

_LARGEST_TILE = 27  # cells
_STANDBY_GROUPS = 16  # for each compute unit, of the launches that mostly find nothing to do


class Planes(NamedTuple):
    """Dense arrays as (outer, cell, inner), where inner is the channels if they are last."""

    outer: int
    inputs: int
    outputs: int
    inner: int
    complaint: Complaint = Complaint("indices must lie within a channel's output cells")


class _Tiles(NamedTuple):
    total: int
    grid: tuple[Divisor, ...]  # the inputs' d, h, w and inner
    y: Space
    strays: Address  # a flag


class _Winners(NamedTuple):
    planes: Planes
    cells: Address  # int32, like y: each one's winner, counted from 1
    strays: Address


@functools.cache
def _tile_kernel(tile: Space, backward: bool) -> Kernel:
    @lang.unrolled
    def move(x: Pointer, indices: Pointer, y: Pointer, index: int, s: _Tiles) -> bool:
        """Returns whether the input's index lies in its tile."""
        (plane, d, h, w, c), inner = unravel_narrow(index, s.grid), s.grid[3].value
        cells, wanted = y + (plane * (s.y.d * s.y.h * s.y.w * inner) + c), indices[index]
        corner = (d * tile.d * s.y.h + h * tile.h) * s.y.w + w * tile.w
        steps = [(i * s.y.h + j) * s.y.w + k for i, j, k in itertools.product(*map(range, tile))]
        found: bool = functools.reduce(operator.or_, (wanted - corner == step for step in steps))
        if backward:
            lang.when(found, lambda: lang.store(x + index, cells[wanted * inner]))
            return found
        value, first = x[index], cells + corner * inner
        for step in steps:
            first[step * inner] = lang.where(wanted - corner == step, value, 0.0)
        return found

    @lang.kernel
    def unpool_tiles(item: NdItem, x: Pointer, indices: Pointer, y: Pointer, s: _Tiles) -> None:
        has_strayed = False
        for index in range(item.get_global_id(0), s.total, item.get_global_range(0)):
            has_strayed |= not move(x, indices, y, index, s)
        if has_strayed and not s.strays[0]:  # stores to one address take turns
            s.strays[0] = 1

    return unpool_tiles


@lang.kernel
def clear_winners(item: NdItem, w: _Winners) -> None:
    size = w.planes.outer * w.planes.outputs * w.planes.inner if w.strays[0] else 0
    for index in range(item.get_global_id(0), size, item.get_global_range(0)):
        w.cells[index] = 0


@lang.kernel
def claim_cells(item: NdItem, indices: Pointer, w: _Winners) -> None:
    s = w.planes
    size = s.outer * s.inputs * s.inner if w.strays[0] else 0
    for index in range(item.get_global_id(0), size, item.get_global_range(0)):
        plane, j, c = lang.unravel(index, (s.outer, s.inputs, s.inner))
        s.complaint.unless(lang.inside(indices[index], s.outputs), indices[index])
        if lang.inside(indices[index], s.outputs):
            lang.atomic_max(w.cells + (plane * s.outputs + indices[index]) * s.inner + c, j + 1)


@lang.kernel
def gather_winners(item: NdItem, x: Pointer, y: Pointer, w: _Winners) -> None:
    s = w.planes
    size = s.outer * s.outputs * s.inner if w.strays[0] else 0
    for index in range(item.get_global_id(0), size, item.get_global_range(0)):
        plane, _, c = lang.unravel(index, (s.outer, s.outputs, s.inner))
        y[index] = x[(plane * s.inputs + w.cells[index] - 1) * s.inner + c] if w.cells[index] else 0.0


@lang.kernel
def gather_gradients(item: NdItem, x: Pointer, indices: Pointer, y: Pointer, w: _Winners) -> None:
    s = w.planes
    size = s.outer * s.inputs * s.inner if w.strays[0] else 0
    for index in range(item.get_global_id(0), size, item.get_global_range(0)):
        plane, j, c = lang.unravel(index, (s.outer, s.inputs, s.inner))
        cell = (plane * s.outputs + indices[index]) * s.inner + c
        x[index] = y[cell] if lang.inside(indices[index], s.outputs) and w.cells[cell] == j + 1 else 0.0


def _try_tiles(plan: Plan, arrays: tuple[Tensor, ...], inner: int, backward: bool) -> Tensor | None:
    """Returns the flag that asks for winners, if there are tiles."""
    x, _, y = arrays
    tile, rest = zip(*map(divmod, y.shape[2:], x.shape[2:]), strict=True)
    if any(rest) or math.prod(tile) > _LARGEST_TILE or x.size >= NARROW_INDEX_LIMIT:
        return None
    grid, strays = tuple(map(lang.divisor, (*x.shape[2:], inner))), plan.counters(1)
    tiles = _Tiles(x.size, grid, Space(*y.shape[2:]), strays)
    plan.launch_items(_tile_kernel(Space(*tile), backward), ceil_div(x.size, 4), *arrays, sizes=tiles)
    return strays


def plan_unpooling(plan: Plan, arrays: tuple[Tensor, ...], s: Planes, backward: bool, overlaps: bool) -> None:
    x, indices, y = arrays
    strays = None if overlaps else _try_tiles(plan, arrays, s.inner, backward)
    always = plan.table([1], "int32")
    winners = _Winners(s, plan.scratch((y.size,), "int32"), strays or always)
    size = min(plan.group_size, plan.device.max_group_size)
    items, groups = ceil_div(x.size, 8), ceil_div(y.size, 8 * size)
    if strays:
        groups = min(groups, _STANDBY_GROUPS * plan.device.compute_units)
        items = min(items, groups * size)
    plan.launch_groups(clear_winners, groups, sizes=winners, size=size)
    # Indices are read by `launch_items`, which keeps all 64 bits, so that one out of range stays so.
    plan.launch_items(claim_cells, items, indices, sizes=winners)
    if backward:
        plan.launch_items(gather_gradients, items, x, indices, y, sizes=winners)
    else:
        plan.launch_groups(gather_winners, groups, x, y, sizes=winners, size=size)

"""What the CPU's two stencil kernels share: which of them takes a call, and how it is cut into tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....lang import Kernel
from ....layout import CHANNELS_LAST, Axes, Space, Tensor
from ....plan import Plan, ceil_div, round_up
from ....problems import Windows
from ..copy import image_order, packed, packed_result, parameter
from ..epilogue import output
from . import RUN, Stencil

_WIDEST_STRIDE = 8  # along a row, which is unrolled
_FEWEST_CHANNELS = 8
BATCH_LAST = (2, 3, 4, 1, 0)  # clDNN's yxfb: the batch then counts as further channels
TILE_ELEMENTS = 1 << 14


class Sizes(NamedTuple):
    x: Axes
    y: Axes
    padding: Space
    context: Any
    tiles: int
    grid: tuple[int, int, int, int]  # images (or planes), depth, tiles down, tiles across
    tile_rows: int
    tile_columns: int


def has_batch_last(y: Tensor) -> bool:
    return y.shape[0] > 1 and y.is_dense(BATCH_LAST)


def refuse_rows(y: Tensor, windows: Windows) -> str | None:
    if windows[2].up_stride * windows[2].down_stride > _WIDEST_STRIDE or windows[2].size > RUN:
        return f"it unrolls a row's stride up to {_WIDEST_STRIDE} and its window up to {RUN}"
    if (image_order(y) == CHANNELS_LAST or has_batch_last(y)) and not refuse_channels(y):
        return "the result has its channels or its batch last"
    return None


def refuse_channels(y: Tensor) -> str | None:
    few = y.shape[1] * (y.shape[0] if has_batch_last(y) else 1) < _FEWEST_CHANNELS
    return f"fewer than {_FEWEST_CHANNELS} channels would leave most lanes idle" if few else None


def launch(
    plan: Plan, kernel: Kernel, stencil: Stencil, weight: Tensor | None, order: Sequence[int], columns: int
) -> None:
    """On arrays that are dense in this order, in tiles of so many columns."""
    x, residual = packed(plan, stencil.x, order), stencil.residual and packed(plan, stencil.residual, order)
    size = Axes(*stencil.y.shape)
    rows = round_up(ceil_div(columns, size.w), stencil.windows[1].up_stride)
    images = size.n if order == CHANNELS_LAST else size.n * size.c
    grid = images, size.d, ceil_div(size.h, rows), ceil_div(size.w, columns)
    sizes = Sizes(
        Axes(*x.shape), size, stencil.padding, stencil.context, math.prod(grid), grid, rows, columns
    )
    bias = parameter(plan, stencil.bias, size.c) if weight else x
    with packed_result(plan, stencil.y, order) as y:
        out = output(y, residual, stencil.scalars)
        plan.launch_workers(kernel, sizes.tiles, x, weight or x, bias, out, sizes=sizes)

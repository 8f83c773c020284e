"""What the CPU's two spreading kernels share: which of them takes a call, and how it is cut into tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....lang import Kernel
from ....layout import CHANNELS_LAST, Axes, Space, Tensor
from ....plan import Plan, ceil_div, round_up
from ....problems import Windows
from ..copy import image_order, packed, packed_result, parameter
from ..epilogue import output
from . import Spread

_WIDEST_STRIDE, _WIDEST_WINDOW = 8, 64  # along a row, which is unrolled
_FEWEST_CHANNELS = 8
BATCH_LAST = (2, 3, 4, 1, 0)  # clDNN's yxfb: the batch then counts as further channels
TASK_ELEMENTS = 1 << 14


class Sizes(NamedTuple):
    x: Axes
    y: Axes
    padding: Space
    counted: tuple[Space, Space]
    tasks: int
    grid: tuple[int, int, int, int]  # images (or planes), depth, blocks of rows, blocks of columns
    block_rows: int
    block_columns: int


def has_batch_last(y: Tensor) -> bool:
    return y.shape[0] > 1 and y.is_dense(BATCH_LAST)


def refuse_rows(y: Tensor, windows: Windows) -> str | None:
    if windows[2].up_stride * windows[2].down_stride > _WIDEST_STRIDE or windows[2].size > _WIDEST_WINDOW:
        return f"it unrolls a row's stride up to {_WIDEST_STRIDE} and its window up to {_WIDEST_WINDOW}"
    if (image_order(y) == CHANNELS_LAST or has_batch_last(y)) and not refuse_channels(y):
        return "the result has its channels or its batch last"
    return None


def refuse_channels(y: Tensor) -> str | None:
    few = y.shape[1] * (y.shape[0] if has_batch_last(y) else 1) < _FEWEST_CHANNELS
    return f"fewer than {_FEWEST_CHANNELS} channels would leave most lanes idle" if few else None


def launch(
    plan: Plan, spreader: Kernel, spread: Spread, weight: Tensor | None, order: Sequence[int], columns: int
) -> None:
    x, residual = (packed(plan, spread.x, order), spread.residual and packed(plan, spread.residual, order))
    size = Axes(*spread.y.shape)
    rows = round_up(ceil_div(columns, size.w), spread.windows[1].up_stride)
    images = size.n if order == CHANNELS_LAST else size.n * size.c
    grid = images, size.d, ceil_div(size.h, rows), ceil_div(size.w, columns)
    sizes = Sizes(Axes(*x.shape), size, spread.padding, spread.counted, math.prod(grid), grid, rows, columns)
    bias = parameter(plan, spread.bias, size.c) if weight else x
    with packed_result(plan, spread.y, order) as y:
        plan.launch_workers(
            spreader, sizes.tasks, x, weight or x, bias, output(y, residual, spread.scalars), sizes=sizes
        )

"""Weights as the Hopper kernel wants them: in panels, each just what a stage holds for one tap.

Each weight is read once and written once, or as two parts if products are split. Int8 is widened on the way,
into scratch memory, so that no floats of it are kept.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from ...... import language as lang
from ......dtypes import itemsize
from ......language import Array, Divisor, Kernel, NdItem, Pointer, Vec
from ......language._hardware import CHUNK_BYTES
from ......language._hopper import swizzled
from ......layout import Shape, Tensor
from ......planning.plan import Plan, ceil_div
from ......problems import INT8_BLOCK
from ....work import Address
from ..product import Tap
from ..widening import load_int8
from .arithmetic import rounded, split_right
from .results import QUAD, column_of
from .tile import Tile


class _Weights(NamedTuple):
    values: Address
    columns: Address  # where each starts, like the next
    taps: Address
    scales: Any  # an array, if the values are int8


class _Panels(NamedTuple):
    chunks: int
    grid: tuple[
        Divisor, ...
    ]  # groups, tiles of columns, rows of a panel, blocks of k, chunks, taps, rows again
    width: int  # of a tile
    columns: int
    run: int
    depth: int
    inner_columns: Divisor  # see `pack_weights`
    inner_depth: int
    pitch: Divisor
    diagonal: int
    group_stride: int
    depth_strides: Shape
    panel_strides: Shape  # of the group, tile of columns, block of k and tap


@functools.cache
def _panel_kernel(dtype: str, row_bytes: int, split: bool) -> Kernel:
    size = itemsize(dtype)
    lanes = CHUNK_BYTES // size

    @lang.unrolled
    def pack_chunk(index: int, weight: _Weights, panels: Pointer, s: _Panels) -> None:
        group, tile, row, block, chunk, tap, inner_row = lang.unravel(index, s.grid)
        row = row * s.grid[6].value + inner_row
        eight, quad_rank, odd = lang.unravel(row, (0, QUAD, 2))  # see `wgmma`
        column = tile * s.width + column_of(quad_rank, 2 * eight + odd, s.run)
        column = lang.minimum(column, s.columns - 1)
        source = weight.values + (group * s.group_stride + weight.columns[column] + weight.taps[tap])
        own_k = lang.div_mod(column, s.inner_columns)[0]

        def element(k: int) -> Vec:
            outer_k, inner_k = lang.div_mod(lang.minimum(k, s.depth - 1), s.pitch)
            wanted = (k < s.depth) & (inner_k < s.inner_depth) & ((s.diagonal == 0) | (outer_k == own_k))
            value: Vec = lang.where(
                wanted,
                source[lang.offset((outer_k, lang.minimum(inner_k, s.inner_depth - 1)), s.depth_strides)],
                0.0,
            )
            return value

        first = block * (row_bytes // size) + chunk * lanes
        if isinstance(weight.scales, Array):
            k = lang.minimum(first, s.depth - lanes)
            scale = lang.where(first < s.depth, weight.scales.at(group, column, k // INT8_BLOCK)[0], 0.0)
            widened = load_int8(source + k, lanes) * scale
            values = [widened[lane] for lane in range(lanes)]
        else:
            values = [element(first + lane) for lane in range(lanes)]
        within = swizzled(row * row_bytes + chunk * CHUNK_BYTES, row_bytes) // size
        target = panels + (lang.offset((group, tile, block, tap), s.panel_strides) + within)
        parts = (
            split_right(values) if split else [rounded(values) if dtype == "float32" else lang.join(values)]
        )
        for i, part in enumerate(parts):
            lang.store(target + i * (row_bytes // size) * s.width, part)

    @lang.kernel
    def pack_panels(item: NdItem, weight: _Weights, panels: Pointer, s: _Panels) -> None:
        if item.get_global_id(0) < s.chunks:
            pack_chunk(item.get_global_id(0), weight, panels, s)

    return pack_panels


def pack_weights(
    plan: Plan,
    weight: Tensor,
    starts: Sequence[int] | None,
    pitch: int,
    taps: Sequence[Tap],
    tile: Tile,
    run: int,
    scales: Tensor | None = None,
) -> Tensor:
    """As [group][tile of columns][block of k][tap][panel].

    `weight` is (group, outer column, inner column, outer k, inner k, the window's d, h and w). If there
    are several outer columns, it is block diagonal: each has only its own outer k. `starts` may say
    where other columns than those lie, and `pitch` may leave zeros between one outer k and the next.
    """
    by_column = starts or np.add.outer(*(np.arange(weight.shape[a]) * weight.strides[a] for a in (1, 2)))
    groups, columns, pitch = weight.shape[0], np.size(by_column), pitch or weight.shape[4]
    depth = weight.shape[3] * pitch
    panel_size = tile.panel_bytes // itemsize(tile.dtype)
    shape = groups, ceil_div(columns, tile.columns), ceil_div(depth, tile.depth), len(taps), panel_size
    abreast = tile.columns if weight.strides[2] == 1 else 1  # so that neighbouring items read neighbours
    grid = *shape[:2], tile.columns // abreast, shape[2], tile.row_bytes // CHUNK_BYTES, len(taps), abreast
    size, dtype = math.prod(shape), tile.dtype
    with nullcontext(plan.scratch((size,), dtype)) if scales else plan.packing(weight, size, dtype) as memory:
        panels = memory.reshaped(shape)
        sizes = _Panels(
            chunks=math.prod(grid),
            grid=tuple(map(lang.divisor, grid)),
            width=tile.columns,
            columns=columns,
            run=run,
            depth=depth,
            inner_columns=lang.divisor(weight.shape[2]),
            inner_depth=weight.shape[4],
            pitch=lang.divisor(pitch),
            diagonal=int(weight.shape[1] > 1),
            group_stride=weight.strides[0],
            depth_strides=weight.strides[3:5],
            panel_strides=panels.strides[:4],
        )
        by_tap = [lang.offset(tap.cell, weight.strides[5:]) for tap in taps]
        source = _Weights(weight, plan.table(by_column), plan.table(by_tap), scales.array() if scales else ())
        pack = _panel_kernel(tile.dtype, tile.row_bytes, tile.split)
        plan.launch_groups(pack, ceil_div(sizes.chunks, plan.group_size), source, panels, sizes=sizes)
    return panels

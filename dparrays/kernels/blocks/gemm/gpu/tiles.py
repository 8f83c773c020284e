"""The GPU's matrix tile: how a work-group multiplies two blocks of rows that lie in local memory.

The portable tile uses each item's registers. For halves, the other uses NVIDIA's tensor cores.
Both add up in reals.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from .....dtypes import HALF_TYPES, itemsize
from .....lang import Pointer, Vec, fma, load, shuffle, splat, store, unravel, unrolled
from .....lang._hardware import CHUNK_BYTES, load_fragments, mma
from .....plan import Plan

Totals = tuple[Vec, ...]
MMA_SUB_GROUP = 32


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int  # elements of a row that one stage holds
    stages: int
    items: int
    dtype: str
    real_bytes: int
    tensor_cores: bool
    resident: int = 2  # work-groups on a compute unit
    by_depth: bool = False  # if set, a stage has a line of all rows and columns for each step of the depth

    @property
    def chunk(self) -> int:
        return CHUNK_BYTES // itemsize(self.dtype)

    @property
    def pitch(self) -> int:
        if self.by_depth:
            return self.rows + self.columns + self.chunk
        return self.depth if self.tensor_cores else self.depth + self.chunk

    def place(self, row: int, k: int) -> int:
        """Where a stage holds an element, such that eight rows in turn share no bank.

        Permuting a row's chunks makes for quicker copies than padding it, but takes more registers.
        """
        if self.by_depth:
            return k * self.pitch + row
        chunks = self.depth // self.chunk
        turn = row * chunks // 8 % chunks if self.tensor_cores else 0
        return row * self.pitch + ((k // self.chunk) ^ turn) * self.chunk + k % self.chunk

    @property
    def stage_size(self) -> int:
        return (self.depth if self.by_depth else self.rows + self.columns) * self.pitch

    @property
    def result_pitch(self) -> int:
        return self.columns + 4

    @property
    def bytes(self) -> int:
        """The finished tile takes the place of the stages."""
        staged = self.stages * self.stage_size * itemsize(self.dtype)
        return max(staged, self.rows * self.result_pitch * self.real_bytes)


class Arithmetic(NamedTuple):
    begin: Callable[[], Totals]
    multiply: Callable[[Totals, Pointer, int], Totals]  # totals, stage, item
    spill: Callable[[Totals, Pointer, int], None]  # totals, result, item


def choose_tile(plan: Plan, dtype: str, columns: int, depth: int) -> Tile:
    device, chunk = plan.device, CHUNK_BYTES // itemsize(dtype)
    tensor_cores = device.tensor_cores and device.sub_group_size == MMA_SUB_GROUP and dtype in HALF_TYPES
    items = 4 * MMA_SUB_GROUP if tensor_cores else plan.group_size
    rows = 128 if items > 64 and dtype != "float64" and device.local_bytes >= 96 << 10 else 64
    width = min(rows, 32 if columns <= 32 else 64 if columns <= 64 else 128)
    chunks = 8 if depth > 4 * chunk and device.local_bytes >= 224 << 10 and tensor_cores else 4
    stages = 3 if device.tensor_cores else 2
    return Tile(rows, width, chunks * chunk, stages, items, dtype, plan.real_bytes, tensor_cores)


def arithmetic(tile: Tile) -> Arithmetic:
    if tile.tensor_cores:
        return _tensor_core_arithmetic(tile)
    return _outer_product_arithmetic(tile) if tile.by_depth else _portable_arithmetic(tile)


def _corner(item: int, side: int) -> tuple[int, int]:
    """Items go in 2 x 2 squares, since neighbours that read one address share the access."""
    top, left, high, across, low, right = unravel(item, (0, side // 8, 2, 4, 2, 2))
    return (top * 2 + high) * 2 + low, (left * 4 + across) * 2 + right


def _outer_product_arithmetic(tile: Tile) -> Arithmetic:
    side = round(tile.items**0.5)
    tall, wide = (min(count // side, tile.chunk, 4) for count in (tile.rows, tile.columns))  # lanes of a read
    rows, columns = range(0, tile.rows, side * tall), range(0, tile.columns, side * wide)

    @unrolled
    def begin() -> Totals:
        return (splat(0.0, wide),) * (len(rows) * tall * len(columns))

    @unrolled
    def multiply(totals: Totals, stage: Pointer, item: int) -> Totals:
        top, left = _corner(item, side)
        for k in range(tile.depth):
            a = [load(stage + tile.place(top * tall + row, k), tall) for row in rows]
            b = [load(stage + tile.place(tile.rows + left * wide + column, k), wide) for column in columns]
            products = itertools.product([vector[lane] for vector in a for lane in range(tall)], b)
            totals = tuple(fma(*pair, total) for pair, total in zip(products, totals, strict=True))
        return totals

    @unrolled
    def spill(totals: Totals, result: Pointer, item: int) -> None:
        top, left = _corner(item, side)
        for (row, lane, column), total in zip(
            itertools.product(rows, range(tall), columns), totals, strict=True
        ):
            store(result + ((top * tall + row + lane) * tile.result_pitch + left * wide + column), total)

    return Arithmetic(begin, multiply, spill)


def _portable_arithmetic(tile: Tile) -> Arithmetic:
    side = round(tile.items**0.5)
    rows, columns, lanes = range(0, tile.rows, side), range(0, tile.columns, side), min(tile.chunk, 4)

    @unrolled
    def begin() -> Totals:
        return (splat(0.0),) * (len(rows) * len(columns))

    @unrolled
    def multiply(totals: Totals, stage: Pointer, item: int) -> Totals:
        (top, left), sums = _corner(item, side), list(totals)
        for k in range(0, tile.depth, lanes):
            a, b = stage + tile.place(top, k), stage + tile.place(tile.rows + left, k)
            factors = [load(a + row * tile.pitch, lanes) for row in rows]
            for j, column in enumerate(columns):
                weights = load(b + column * tile.pitch, lanes)
                for lane in range(lanes):
                    for i, factor in enumerate(factors):
                        sums[j * len(rows) + i] = fma(factor[lane], weights[lane], sums[j * len(rows) + i])
        return tuple(sums)

    @unrolled
    def spill(totals: Totals, result: Pointer, item: int) -> None:
        top, left = _corner(item, side)
        first = result + (top * tile.result_pitch + left)
        for j, column in enumerate(columns):
            for i, row in enumerate(rows):
                first[row * tile.result_pitch + column] = totals[j * len(rows) + i]

    return Arithmetic(begin, multiply, spill)


def _tensor_core_arithmetic(tile: Tile) -> Arithmetic:
    height = min(tile.rows // 2, 64)  # of a sub-group's part of the tile
    abreast = tile.items // MMA_SUB_GROUP // (tile.rows // height)
    rows, columns = range(0, height, 16), range(0, tile.columns // abreast, 8)

    def corner(item: int) -> tuple[int, int, int]:
        down, across, lane = unravel(item, (0, abreast, MMA_SUB_GROUP))
        return down * height, across * columns.stop, lane

    @unrolled
    def begin() -> Totals:
        return (splat(0.0, 4),) * (len(rows) * len(columns))

    @unrolled
    def multiply(totals: Totals, stage: Pointer, item: int) -> Totals:
        (top, left, lane), sums = corner(item), list(totals)
        for k in range(0, tile.depth, 16):
            # Each item points to one line of one of four 8 x 8 blocks.
            (second, first, line), turned = unravel(lane, (0, 2, 8)), tile.by_depth
            across, along, step = (0, line, 1) if turned else (line, 0, tile.pitch)
            a = stage + tile.place(top + first * 8 + across, k + second * 8 + along)
            b = stage + tile.place(tile.rows + left + second * 8 + across, k + first * 8 + along)
            factors = [load_fragments(a + row * step, turned) for row in rows]
            weights = [f for column in columns[::2] for f in load_fragments(b + column * step, turned)]
            for i, factor in enumerate(factors):
                for j in range(len(columns)):
                    sums[i * len(columns) + j] = mma(
                        tile.dtype, factor, weights[2 * j : 2 * j + 2], sums[i * len(columns) + j]
                    )
        return tuple(sums)

    @unrolled
    def spill(totals: Totals, result: Pointer, item: int) -> None:
        top, left, lane = corner(item)
        first = result + ((top + lane // 4) * tile.result_pitch + left + lane % 4 * 2)
        for i, row in enumerate(rows):
            for j, column in enumerate(columns):
                total = totals[i * len(columns) + j]
                for half in range(2):
                    pair = shuffle(total, total, (2 * half, 2 * half + 1))
                    store(first + ((row + 8 * half) * tile.result_pitch + column), pair)

    return Arithmetic(begin, multiply, spill)

"""A GEMM's tile: how a stage of both operands lies in local memory, and how a work-group multiplies it.

A stage holds `depth` values of k for each of the tile's rows, and then for each of its columns, which
count on from the rows. Every kind of tile adds up in reals.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

from ..... import language as lang
from .....dtypes import HALF_TYPES, itemsize
from .....language import Pointer, Vec
from .....language._hardware import CHUNK_BYTES, await_copies, load_fragments, mma
from .....planning.plan import Plan

Totals = tuple[Vec, ...]
_WARP = 32


def longest_sum(dtype: str) -> int:
    """Of terms that can be added in a row, before their drift nears the type's tolerance."""
    return 1 << 11 if dtype == "float32" else 1 << 16


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int
    stages: int
    items: int
    dtype: str
    real_bytes: int
    k_adjacent: bool  # in a stage, as in the operands; otherwise rows and columns are
    resident: int = 2  # work-groups on a compute unit
    stages_in_use: ClassVar[int] = 1  # by the arithmetic; the others are being filled

    @property
    def chunk(self) -> int:
        return CHUNK_BYTES // itemsize(self.dtype)

    @property
    def pitch(self) -> int:
        """With a spare chunk, so that eight lines in turn share no bank."""
        return (self.depth if self.k_adjacent else self.rows + self.columns) + self.chunk

    @property
    def stage_size(self) -> int:
        return (self.rows + self.columns if self.k_adjacent else self.depth) * self.pitch

    @property
    def stages_start(self) -> int:
        """In bytes: the arithmetic may keep memory of its own before them."""
        return 0

    @property
    def result_pitch(self) -> int:
        return self.columns + 4

    @property
    def bytes(self) -> int:
        """The finished tile takes the place of the stages."""
        staged = self.stages_start + self.stages * self.stage_size * itemsize(self.dtype)
        return max(staged, self.rows * self.result_pitch * self.real_bytes)

    @property
    def longest_sum(self) -> int:
        return longest_sum(self.dtype)

    def place(self, row: int, k: int) -> int:
        return row * self.pitch + k if self.k_adjacent else k * self.pitch + row

    def await_stage(self, pending: int) -> None:
        await_copies(pending)

    def zeros(self) -> Totals:
        return (lang.splat(0.0, 4),) * (self.rows * self.columns // self.items // 4)

    def multiply(self, totals: Totals, stage: Pointer, member: int, memory: Pointer) -> Totals:
        raise NotImplementedError

    def settled(self, totals: Totals) -> Totals:
        """Once `multiply` has ended, which may run in the background."""
        return totals

    def spill(self, totals: Totals, result: Pointer, member: int) -> None:
        raise NotImplementedError


class RegisterTile(Tile):
    """For any GPU. The items form a square, and each takes short runs of rows and of columns."""

    def _lines(self, member: int) -> tuple[list[range], list[int], list[int]]:
        """Items go in 2 x 2 squares, since neighbours that read one address share the access."""
        side = math.isqrt(self.items)
        top, left, high, across, low, right = lang.unravel(member, (0, side // 8, 2, 4, 2, 2))
        ranks = (top * 2 + high) * 2 + low, (left * 4 + across) * 2 + right
        runs = [1 if self.k_adjacent else min(n // side, self.chunk, 4) for n in (self.rows, self.columns)]
        starts = [range(0, n, side * run) for n, run in zip((self.rows, self.columns), runs, strict=True)]
        return starts, runs, [rank * run for rank, run in zip(ranks, runs, strict=True)]

    def zeros(self) -> Totals:
        return (lang.splat(0.0),) * (self.rows * self.columns // self.items)

    def multiply(self, totals: Totals, stage: Pointer, member: int, memory: Pointer) -> Totals:
        (rows, columns), (tall, wide), (top, left) = self._lines(member)
        a, b, sums = stage + self.place(top, 0), stage + self.place(self.rows + left, 0), list(totals)
        deep = min(self.chunk, 4) if self.k_adjacent else 1  # a read runs along k, or else across it
        for k in range(0, self.depth, deep):
            factors = [lang.load(a + self.place(row, k), tall * deep) for row in rows]
            for j, column in enumerate(columns):
                weights = lang.load(b + self.place(column, k), wide * deep)
                for step, across, (i, factor), down in itertools.product(
                    range(deep), range(wide), enumerate(factors), range(tall)
                ):
                    at = ((j * len(rows) + i) * tall + down) * wide + across
                    sums[at] = lang.fma(factor[down + step], weights[across + step], sums[at])
        return tuple(sums)

    def spill(self, totals: Totals, result: Pointer, member: int) -> None:
        (rows, columns), (tall, wide), (top, left) = self._lines(member)
        first = result + (top * self.result_pitch + left)
        for i, (column, row, down) in enumerate(itertools.product(columns, rows, range(tall))):
            lang.store(
                first + ((row + down) * self.result_pitch + column),
                lang.join(totals[i * wide : (i + 1) * wide]),
            )


class MmaTile(Tile):
    """For halves on NVIDIA's tensor cores. Each warp takes a part of the tile, in blocks of 16 x 8."""

    @property
    def pitch(self) -> int:
        return self.depth if self.k_adjacent else super().pitch

    def place(self, row: int, k: int) -> int:
        """Swizzling a row's chunks makes for quicker copies than padding it, but takes more registers."""
        if not self.k_adjacent:
            return super().place(row, k)
        chunks = self.depth // self.chunk
        return (
            row * self.pitch
            + ((k // self.chunk) ^ (row * chunks // 8 % chunks)) * self.chunk
            + k % self.chunk
        )

    def warp_part(self, member: int) -> tuple[int, int, range, range]:
        """Its top and left, and the starts of its blocks from there."""
        height = min(self.rows // 2, 64)
        warps_across = self.items // _WARP // (self.rows // height)
        down, across, _ = lang.unravel(member, (0, warps_across, _WARP))
        width = self.columns // warps_across
        return down * height, across * width, range(0, height, 16), range(0, width, 8)

    def multiply(self, totals: Totals, stage: Pointer, member: int, memory: Pointer) -> Totals:
        top, left, rows, columns = self.warp_part(member)
        sums = list(totals)
        transposed = not self.k_adjacent
        _, second, first, line = lang.unravel(
            member, (0, 2, 2, 8)
        )  # an item points to a line of one of four 8 x 8 blocks
        across, along, step = (0, line, 1) if transposed else (line, 0, self.pitch)
        for k in range(0, self.depth, 16):
            a = stage + self.place(top + first * 8 + across, k + second * 8 + along)
            b = stage + self.place(self.rows + left + second * 8 + across, k + first * 8 + along)
            factors = [load_fragments(a + row * step, transposed) for row in rows]
            weights = [f for column in columns[::2] for f in load_fragments(b + column * step, transposed)]
            for at, (factor, j) in enumerate(itertools.product(factors, range(len(columns)))):
                sums[at] = mma(self.dtype, factor, weights[2 * j : 2 * j + 2], sums[at])
        return tuple(sums)

    def spill(self, totals: Totals, result: Pointer, member: int) -> None:
        (top, left, rows, columns), (_, line, pair) = self.warp_part(member), lang.unravel(member, (0, 8, 4))
        first = result + ((top + line) * self.result_pitch + left + pair * 2)
        for total, (row, column) in zip(totals, itertools.product(rows, columns), strict=True):
            for half in range(2):
                target = first + ((row + 8 * half) * self.result_pitch + column)
                lang.store(target, lang.shuffle(total, total, (2 * half, 2 * half + 1)))


class DoubleTile(MmaTile):
    """For float64 on Hopper's tensor cores, whose blocks are 8 deep. An item has two k of each of its lines.

    Which two does not matter while both operands agree, so they are those that spread reads over all banks.
    """

    pitch, place = Tile.pitch, Tile.place

    def multiply(self, totals: Totals, stage: Pointer, member: int, memory: Pointer) -> Totals:
        (top, left, rows, columns), (_, line, rank) = self.warp_part(member), lang.unravel(member, (0, 8, 4))
        rank_step, block_step = (4, 2) if self.k_adjacent else (2, 8)  # through the stage's 16 k
        a, b = (stage + self.place(first + line, rank * rank_step) for first in (top, self.rows + left))
        sums = list(totals)

        def pair(source: Pointer) -> Any:
            return lang.load(source, 2) if self.k_adjacent else (source[0], source[self.pitch])

        for k in 0, block_step:
            weights = [pair(b + self.place(column, k)) for column in columns]
            for i, row in enumerate(rows):
                upper, lower = (pair(a + self.place(row + down, k)) for down in (0, 8))
                for at, weight in enumerate(weights, i * len(columns)):
                    factor = upper[0], lower[0], upper[1], lower[1]
                    sums[at] = mma(self.dtype, factor, (weight[0], weight[1]), sums[at])
        return tuple(sums)


def choose_tile(plan: Plan, dtype: str, columns: int, depth: int, *, k_adjacent: bool) -> Tile:
    device, chunk = plan.device, CHUNK_BYTES // itemsize(dtype)
    if device.hopper and dtype == "float64":
        rows, resident = (64, 3) if k_adjacent else (128, 2)  # more work-groups hide each other's epilogue
        width = 32 if columns <= 32 else 64
        return DoubleTile(rows, width, 16, 3, 4 * _WARP, dtype, plan.real_bytes, k_adjacent, resident)
    tensor_cores = device.tensor_cores and device.sub_group_size == _WARP and dtype in HALF_TYPES
    items = 4 * _WARP if tensor_cores else plan.group_size
    rows = 128 if items > 64 and dtype != "float64" and device.local_bytes >= 96 << 10 else 64
    width = min(rows, 32 if columns <= 32 else 64 if columns <= 64 else 128)
    chunks = 8 if depth > 4 * chunk and device.local_bytes >= 224 << 10 and tensor_cores else 4
    kind, stages = MmaTile if tensor_cores else RegisterTile, 3 if device.tensor_cores else 2
    return kind(rows, width, chunks * chunk, stages, items, dtype, plan.real_bytes, k_adjacent)

"""Tiles that bring `wgmma` to the portable pipeline, whose items gather the pixels of outer products.

They serve float32, sequences of many lengths, and sizes that no box of `outer_products.py` divides.
"""

from __future__ import annotations

from typing import ClassVar

from ...... import language as lang
from ......dtypes import HALF_TYPES
from ......language import Pointer
from ......language._hardware import CHUNK_BYTES
from ......language._hopper import (
    WARP,
    WARPGROUP,
    WGMMA_BYTES,
    WGMMA_ROWS,
    Matrix,
    await_wgmmas,
    begin_wgmmas,
    commit_wgmmas,
    publish,
    swizzled,
    wgmma,
)
from ......planning.plan import Plan, round_up
from ..tiles import MmaTile, Tile, Totals
from .arithmetic import add_rounded_product, add_split_product, rounded, split_right

_ROW_BYTES = 128  # of swizzled matrices
_BLOCK = _ROW_BYTES // 2  # halves in such a row


class _WarpgroupTile(Tile):
    """Each warpgroup takes 64 rows."""

    def warp_part(self, member: int) -> tuple[int, int, range, range]:
        return member // WARP * 16, 0, range(1), range(0, self.columns, 8)

    spill = MmaTile.spill  # a warp holds its totals just as for `mma`


class HalfTile(_WarpgroupTile):
    """A stage is blocks of 64 rows or columns with a swizzled line for each k, which `wgmma` transposes."""

    stages_in_use = 2  # it multiplies in the background, until the next stage's turn

    @property
    def pitch(self) -> int:
        return self.rows + self.columns

    def place(self, row: int, k: int) -> int:
        return (
            row // _BLOCK * _BLOCK * self.depth + swizzled(k * _ROW_BYTES + row % _BLOCK * 2, _ROW_BYTES) // 2
        )

    def await_stage(self, pending: int) -> None:
        super().await_stage(pending)
        publish()

    def multiply(self, totals: Totals, stage: Pointer, member: int, memory: Pointer) -> Totals:
        sums, block_bytes = begin_wgmmas(totals), self.depth * _ROW_BYTES
        own = stage + lang.sub_group_shuffle(member // WARPGROUP, 0) * (_BLOCK * self.depth)
        for k in range(0, self.depth, 16):
            a = Matrix(own, k * _ROW_BYTES, _ROW_BYTES, transposed_pitch=block_bytes)
            b = Matrix(stage, 2 * self.place(self.rows, k), _ROW_BYTES, transposed_pitch=block_bytes)
            sums = wgmma(self.dtype, a, b, sums)
        commit_wgmmas()
        return await_wgmmas(sums, pending=1)

    def settled(self, totals: Totals) -> Totals:
        return await_wgmmas(totals)


class SingleTile(_WarpgroupTile):
    """For float32, which `wgmma` cannot transpose. The items do, as they round or split a stage's columns.

    Within each eight of k, the even ones go first, which spreads the reads of the rows over all banks.
    """

    split: ClassVar[bool] = False

    @property
    def stages_start(self) -> int:
        return (1 + self.split) * self.columns * _ROW_BYTES

    @property
    def longest_sum(self) -> int:
        return super().longest_sum * self.depth // 2  # each stage's sum counts as one term

    def multiply(self, totals: Totals, stage: Pointer, member: int, memory: Pointer) -> Totals:
        first, column = lang.div_mod(member, self.columns)
        for chunk in (first + i for i in range(0, _ROW_BYTES // CHUNK_BYTES, self.items // self.columns)):
            source = stage + self.place(self.rows + column, chunk // 2 * 8 + chunk % 2)
            target = memory + swizzled(column * _ROW_BYTES + chunk * CHUNK_BYTES, _ROW_BYTES) // 4
            values = [source[self.place(0, k)] for k in range(0, 8, 2)]
            for i, part in enumerate(split_right(values) if self.split else [rounded(values)]):
                lang.store(target + i * self.columns * self.depth, part)
        publish()
        lang.barrier()
        warp, line, word = lang.unravel(member, (0, 8, 4))
        source, steps = stage + self.place(warp * 16 + line, 2 * word), range(0, self.depth, WGMMA_BYTES // 4)
        fragments = [[source[self.place(down, k + odd)] for odd in (0, 1) for down in (0, 8)] for k in steps]
        return (add_split_product if self.split else add_rounded_product)(
            totals, fragments, memory, _ROW_BYTES
        )


class SplitTile(SingleTile):
    split = True


def choose_tile(plan: Plan, dtype: str, columns: int, precision: str) -> Tile | None:
    if not plan.device.hopper or plan.real != "float32" or (dtype == "float32" and precision == "direct"):
        return None
    common = {"rows": 2 * WGMMA_ROWS, "items": 2 * WARPGROUP, "real_bytes": 4}
    if dtype not in HALF_TYPES:
        kind, widest = (SingleTile, 128) if precision in ("tf32", "half") else (SplitTile, 64)
        return kind(
            **common,
            columns=32 if columns <= 32 else 64 if columns <= 64 else widest,
            depth=32,
            stages=3,
            dtype=dtype,
            k_adjacent=False,
        )
    width = 64 if columns <= 64 else 256 if round_up(columns, 128) % 256 == 0 else 128
    stages, resident = {64: (4, 2), 128: (3, 2), 256: (4, 1)}[width]
    return HalfTile(
        **common, columns=width, depth=64, stages=stages, dtype=dtype, k_adjacent=False, resident=resident
    )

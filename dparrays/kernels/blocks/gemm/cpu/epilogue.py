"""The GEMM's epilogue for a layer: add the bias, and take finished tiles from the registers to the result."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .....lang import Pointer, branch, load, minimum, repeat, store, unrolled, when
from ...epilogue import PLAIN, Epilogue, Output, finisher
from ...work import moved
from .kernel import Microkernel, Placement, Row, Tile, added, each_row, load_row, row_start, store_row


class Result(NamedTuple):
    """The GEMM's C. Its `rows` are as those of `A`."""

    bias: Pointer  # NR reals
    sums: Pointer  # reals, for what the K blocks have given so far
    sum_rows: Pointer | int
    out: Output
    out_rows: Pointer | int
    columns: int  # of the panel, that exist
    is_straight: bool  # if not, finished tiles stay in `sums`


@unrolled
def copy_bias(bias: Pointer, columns: int, target: Pointer, shape: Microkernel) -> None:
    for at in range(0, shape.nr, shape.lanes):
        store(target + at, load(bias + at, shape.lanes, columns - at))


def tile_finisher(
    epilogue: Epilogue | None, has_spare_columns: bool
) -> Callable[[Result, Tile, Placement], None]:
    """Without an `epilogue`, no tile goes straight to the result."""
    finish = finisher(epilogue or PLAIN)

    @unrolled
    def finish_tile(c: Result, tile: Tile, at: Placement) -> None:
        def sums(index: int) -> Pointer:
            return c.sums + row_start(c.sum_rows, index)

        def total(index: int, row: Row) -> Row:
            return branch(at.is_first, lambda: added(row, c.bias), lambda: added(row, sums(index)))

        def finish_row(index: int, row: Row) -> None:  # these stores overlap with the next tile's products
            out = moved(c.out, row_start(c.out_rows, index))
            for j, vector in enumerate(row):
                first = j * vector.lanes
                finish(vector, out, first, c.columns - first if has_spare_columns else None)

        def to_sums() -> None:
            each_row(tile, at, lambda index, row: store_row(sums(index), total(index, row)))

        def to_result() -> None:
            each_row(tile, at, lambda index, row: finish_row(index, total(index, row)))

        def finish_sums(index: int) -> None:
            finish_row(index, load_row(sums(index), len(tile[0]), tile[0][0].lanes))

        is_due = epilogue is not None and at.is_last & c.is_straight
        if epilogue and epilogue.activation.is_cheap:
            branch(is_due, to_result, to_sums)
        else:  # in a loop, since the code of a whole tile would be long and would spill
            to_sums()
            when(is_due, lambda: repeat(at.top, at.top + minimum(at.rows, len(tile)), finish_sums))

    return finish_tile

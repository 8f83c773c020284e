"""The GEMM's epilogue for a layer: add the bias, and take finished tiles from the registers to the result."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..... import language as lang
from .....language import Pointer
from .....language._hardware import prefetch
from ...epilogue import Epilogue, Output, finisher
from ...work import moved
from .kernel import Microkernel, Placement, Row, Tile, added, each_row, load_row, row_start, store_row


class Sums(NamedTuple):
    """What the K blocks have given so far, as reals."""

    start: Pointer
    rows: Pointer | int  # as in `A`
    bias: int  # where NR reals lie, from `start`


class Result(NamedTuple):
    """The GEMM's C."""

    sums: Sums
    out: Output
    out_rows: Pointer  # an index table, with MR entries to spare
    columns: int  # of the panel, that exist


@lang.unrolled
def copy_bias(bias: Pointer, columns: int, target: Pointer, shape: Microkernel) -> None:
    for at in range(0, shape.nr, shape.lanes):
        lang.store(target + at, lang.load(bias + at, shape.lanes, columns - at))


def _total(sums: Sums, index: int, row: Row, at: Placement) -> Row:
    return added(row, sums.start + lang.where(at.is_first, sums.bias, row_start(sums.rows, index)))


def add_to_sums(sums: Sums, tile: Tile, at: Placement) -> None:
    each_row(
        tile, at, lambda i, row: store_row(sums.start + row_start(sums.rows, i), _total(sums, i, row, at))
    )


def tile_finisher(epilogue: Epilogue, has_spare_columns: bool) -> Callable[[Result, Tile, Placement], None]:
    finish = finisher(epilogue)

    @lang.unrolled
    def finish_tile(c: Result, tile: Tile, at: Placement) -> None:
        def finish_row(index: int, row: Row) -> None:  # these stores overlap with the next tile's products
            out, later = (moved(c.out, c.out_rows[index + rows]) for rows in (0, len(tile)))
            for j, vector in enumerate(row):
                first = j * vector.lanes
                finish(vector, out, first, c.columns - first if has_spare_columns else None)
                for pointer in [later.y, *[later.residual] * epilogue.has_residual]:
                    prefetch(pointer + first)

        def from_registers() -> None:
            each_row(tile, at, lambda index, row: finish_row(index, _total(c.sums, index, row, at)))

        def from_sums(index: int) -> None:
            source = c.sums.start + row_start(c.sums.rows, index)
            finish_row(index, load_row(source, len(tile[0]), tile[0][0].lanes))

        if epilogue.activation.is_cheap:
            lang.branch(at.is_last, from_registers, lambda: add_to_sums(c.sums, tile, at))
        else:  # in a loop, since the code of a whole tile would be long and would spill
            add_to_sums(c.sums, tile, at)
            lang.when(
                at.is_last, lambda: lang.repeat(at.top, at.top + lang.minimum(at.rows, len(tile)), from_sums)
            )

    return finish_tile

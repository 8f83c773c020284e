"""The CPU's matrix tile: rows of vectors that stay in registers through a whole product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .....lang import Pointer, Vec, device_func, fma, load, splat, store, unrolled
from .....plan import Plan, ceil_div, round_up

Tile = tuple[tuple[Vec, ...], ...]


class TileShape(NamedTuple):
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def accumulators(plan: Plan) -> int:
    """Three quarters of the vector registers: AVX-512 has 32, and its forerunners 16."""
    return 24 if plan.device.vector_bytes == 64 else 12


def _read_columns(columns: Pointer, shape: TileShape) -> list[Vec]:
    return [load(columns + j * shape.lanes, shape.lanes) for j in range(shape.vectors)]


def _outer_product(tile: Tile, rows: Sequence[Pointer], at: int, vectors: Sequence[Vec]) -> Tile:
    return tuple(
        tuple(fma(factor, vector, total) for vector, total in zip(vectors, totals, strict=True))
        for factor, totals in zip((splat(row[at], vectors[0].lanes) for row in rows), tile, strict=True)
    )


def difference_multiplier(
    shape: TileShape,
) -> Callable[[Tile, Sequence[Pointer], Pointer, Pointer, int], Tile]:
    """`tile[i, j] += rows[i][k] * (columns[k * width + j] - others[k * width + j])`, for `k < depth`."""
    width = shape.width

    @unrolled
    def add_outer_product(
        tile: Tile, rows: Sequence[Pointer], at: int, columns: Pointer, others: Pointer
    ) -> Tile:
        pairs = zip(_read_columns(columns, shape), _read_columns(others, shape), strict=True)
        return _outer_product(tile, rows, at, [a - b for a, b in pairs])

    @device_func
    def multiply(tile: Tile, rows: Sequence[Pointer], columns: Pointer, others: Pointer, depth: int) -> Tile:
        for k in range(depth):
            tile = add_outer_product(tile, rows, k, columns + k * width, others + k * width)
        return tile

    return multiply


def multiplier(shape: TileShape) -> Callable[[Tile, Sequence[Pointer], int, Pointer, int, int], Tile]:
    """`tile[i, j] += rows[i][k * row_step] * columns[k * column_step + j]`, for `k < depth`."""

    @unrolled
    def add_outer_product(tile: Tile, rows: Sequence[Pointer], at: int, columns: Pointer) -> Tile:
        return _outer_product(tile, rows, at, _read_columns(columns, shape))

    @device_func
    def multiply(
        tile: Tile, rows: Sequence[Pointer], row_step: int, columns: Pointer, column_step: int, depth: int
    ) -> Tile:
        for k in range(depth):
            tile = add_outer_product(tile, rows, k * row_step, columns + k * column_step)
        return tile

    return multiply


@unrolled
def zero_tile(rows: int, vectors: int, lanes: int) -> Tile:
    return ((splat(0.0, lanes),) * vectors,) * rows


@unrolled
def rows_at(base: Pointer, offsets: Pointer, count: int) -> tuple[Pointer, ...]:
    return tuple(base + offsets[i] for i in range(count))


@unrolled
def store_tile(target: Pointer, pitch: int, tile: Tile) -> None:
    for i, row in enumerate(tile):
        store_row(target + i * pitch, row)


@unrolled
def store_row(target: Pointer, row: Sequence[Vec]) -> None:
    for j, vector in enumerate(row):
        store(target + j * vector.lanes, vector)


def fitting_tile(plan: Plan, outputs: int) -> TileShape:
    """The widest panel among those that pad the channels least."""
    widest, needed = accumulators(plan) // 6, ceil_div(outputs, plan.lanes)
    vectors = min(range(widest, 0, -1), key=lambda v: round_up(needed, v) * (1.25 if v == 1 else 1 + 0.1 / v))
    return TileShape(min(accumulators(plan) // vectors, 8), vectors, plan.lanes)

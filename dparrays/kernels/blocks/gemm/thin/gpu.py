"""A thin product on a GPU. A team of items in one sub-group takes a small tile of results, for a piece of k.

    each item, for every team-th vector of k (dots) or every team-th k (axpys), several at a time:
        tile += few[rows, k] x matrix[columns, k]
    the team adds up its tiles by shuffles, and its first item applies the epilogue

Neighbouring items read neighbouring vectors of the matrix: in dots they belong to one team, and in axpys to
neighbouring teams. It takes 2 * rows * columns * k operations. Device memory sees the
matrix once, and further tiles of rows find it in the caches.

Several rows of halves would wait for the arithmetic, so a warp takes them by 16 columns on NVIDIA's tensor
cores. Both operands go from memory straight into fragments, and each item ends up with a tile of its own.
A team then has an item in each of several warps, and adds up its tiles in local memory.
Int8 becomes halves on the way, which is exact, and each block's sums are then scaled.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..... import language as lang
from .....dtypes import HALF_TYPES
from .....language import Array, Divisor, Kernel, NdItem, Pointer, Vec
from .....language._hardware import CHUNK_BYTES, mma, prefetch
from .....language.typed import cast
from .....layout import Shape, Tensor
from .....planning.plan import DeviceInfo, Plan, ceil_div, round_up
from .....problems import INT8_BLOCK, has_blocks_of_inputs
from ...epilogue import Ending, Epilogue, Target
from ...loops import Values, iterate
from ..gpu.tiles import longest_sum
from ..gpu.widening import load_int8, load_words

_LOADS = 8  # of the matrix, that an item has under way. A round of them takes memory's latency.
_ROUNDS_OF_A_LAUNCH = 4  # which take as long as the launch that adds up the pieces
_BUSY, _PLENTY = 256, 4096  # items for each compute unit: that keep memory busy, and that end evenly
_QUICKLY_READ = 8 << 20  # bytes of a matrix, up to which latency counts for more than bandwidth
_WARP, _WARPS = 32, 8  # items, and warps of a work-group on tensor cores


class _Tile(NamedTuple):
    rows: int
    columns: int
    deep: int  # adjacent k of a load: 1 for axpys
    along_k: bool
    steps: int  # of a round
    stored: int = 1  # adjacent results of one access
    paired: bool = False
    halves: str = ""  # their type, if tensor cores multiply them
    prefetches: bool = False  # its first round of the matrix


class _Sizes(NamedTuple):
    grid: tuple[Divisor, ...]  # pieces, batches, and tiles of columns and rows; for axpys, the other way
    teams: int
    team: tuple[Divisor, ...]  # its size, and the distance between its items
    shuffles: int
    span: int  # of a piece


def _multiplied(
    tile: _Tile, few: Array, matrix: Array, scales: Any, at: Shape, rank: int, s: _Sizes
) -> Values:
    """An item's share of the tile, row by row."""
    (piece, batch, top, left), stride = at, s.team[0].value * tile.deep
    stop = lang.minimum((piece + 1) * s.span, few.shape[2])
    rows = [lang.minimum(top + i, few.shape[1] - 1) for i in range(tile.rows)]
    columns = [lang.minimum(left + j, matrix.shape[1] - 1) for j in range(tile.columns)]

    def weights(column: int, k: int, lanes: int) -> Vec:
        start = matrix.at(batch, column, k)
        if not isinstance(scales, Array):
            return lang.load(start, lanes)
        block = (column, k // INT8_BLOCK) if tile.along_k else (column // INT8_BLOCK, k)
        return load_int8(start, lanes) * cast(scales.at(batch, *block)[0], "float32")

    def load(k: int) -> tuple[list[Vec], list[Vec]]:
        factors = [lang.load(few.at(batch, row, k), tile.deep) for row in rows]
        if tile.along_k:
            return factors, [weights(column, k, tile.deep) for column in columns]
        vector = weights(left, k, tile.columns)
        return factors, [vector[j] for j in range(tile.columns)]

    def take_round(totals: Values, index: int) -> Values:
        first = piece * s.span + rank * tile.deep + index * tile.steps * stride
        ks = [first + step * stride for step in range(tile.steps)]
        for k, loaded in zip(ks, [load(lang.minimum(k, stop - tile.deep)) for k in ks], strict=True):
            sums = list(totals)
            for lane, (i, (a, b)) in itertools.product(
                range(tile.deep), enumerate(itertools.product(*loaded))
            ):
                sums[i] = lang.fma(a[lane], b[lane], sums[i])
            totals = tuple(lang.where(k < stop, *pair) for pair in zip(sums, totals, strict=True))
        return totals

    zeros = (lang.splat(0.0),) * (tile.rows * tile.columns)
    return iterate(0, lang.blocks_in(s.span, tile.steps * stride), zeros, take_round)


def _on_tensor_cores(
    tile: _Tile, few: Array, matrix: Array, scales: Any, at: Shape, rank: int, s: _Sizes
) -> Values:
    """Four items share their columns, and each loads a quarter of a step's k. Any order of k will do."""
    (piece, batch, _, left), (line, quarter) = at, lang.div_mod(lang.sub_group_rank(), 4)
    stop, stride = lang.minimum((piece + 1) * s.span, few.shape[2]), s.team[0].value * tile.deep
    rows = [line // 2 * tile.rows + line % 2 + i for i in range(0, tile.rows, 2)]  # for adjacent totals
    columns, run, zero = [left + j for j in range(tile.columns)], tile.deep // 4, lang.splat(0.0, 4)
    fragments = list(itertools.product(range(len(rows)), range(0, tile.columns, 2)))

    def starts(x: Array, lines: Sequence[int]) -> list[Pointer]:
        return [x.at(batch, lang.minimum(i, x.shape[1] - 1)) for i in lines]

    def load(start: Pointer, k: int) -> Vec:
        """An item's run of k, as words of two halves."""
        start += lang.minimum(k, stop - run)
        if start.dtype == "int8":
            lang.store(halves := lang.private_array(run, tile.halves), load_int8(start, run))
            return load_words(halves, run // 2)  # past the stop they meet zeros, and they are finite
        return lang.where(k < stop, load_words(start, run // 2), 0)  # type: ignore[no-any-return]

    def multiply(total: Vec, even: Vec, odd: Vec, x: Vec) -> Vec:
        for j in range(0, x.lanes, 2):
            total = mma(tile.halves, (even[j], odd[j], even[j + 1], odd[j + 1]), (x[j], x[j + 1]), total)
        return total

    def take_step(totals: Values, k: int, loaded: Sequence[Vec]) -> Values:
        operands = [(loaded[j], loaded[j + 1], loaded[tile.columns + i]) for i, j in fragments]
        if not isinstance(scales, Array):
            return tuple(multiply(total, *each) for total, each in zip(totals, operands, strict=True))
        factors = [start[lang.minimum(k, stop - 1) // INT8_BLOCK] for start in starts(scales, columns)]
        return tuple(
            lang.fma(multiply(zero, *each), lang.join([factors[j + lane // 2] for lane in range(4)]), total)
            for total, each, (_, j) in zip(totals, operands, fragments, strict=True)
        )

    lines = starts(matrix, columns) + starts(few, rows)

    def take_round(totals: Values, index: int) -> Values:
        first = piece * s.span + rank * tile.deep + index * tile.steps * stride + quarter * run
        ks = [first + step * stride for step in range(tile.steps)]
        for k, loaded in zip(ks, [[load(p, k) for p in lines] for k in ks], strict=True):
            totals = take_step(totals, k, loaded)
        return totals

    totals = iterate(0, lang.blocks_in(s.span, tile.steps * stride), (zero,) * len(fragments), take_round)
    cells = itertools.product(range(tile.rows), range(tile.columns))
    return tuple(totals[fragments.index((i // 2, j - j % 2))][2 * (j % 2) + i % 2] for i, j in cells)


def _added_across_warps(own: Values, index: int, rank: int, size: int) -> Values:
    """Only a team's first item gets the sums."""
    mine = lang.local_memory(4 * len(own) * _WARPS * _WARP) + index % (_WARPS * _WARP)
    for i, total in enumerate(own):
        mine[i * _WARPS * _WARP] = total
    lang.barrier()

    def add_other(totals: Values, other: int) -> Values:
        return tuple(total + mine[(i * _WARPS + other) * _WARP] for i, total in enumerate(totals))

    return iterate(1, lang.where(rank == 0, size, 1), own, add_other)


@functools.lru_cache(256)
def _kernel(tile: _Tile, epilogue: Epilogue) -> Kernel:
    together = 2 if tile.paired else tile.stored
    cells = tuple(itertools.product(range(tile.rows), range(0, tile.columns, together)))

    def fetch_terms(e: Ending, line: Shape, column: int) -> tuple[Vec, Vec | None]:
        """The bias and the residual."""
        bias = lang.join([e.bias.at(*line, column + i)[0] for i in range(together)])
        has_residual = epilogue.has_residual and not tile.paired
        return bias, lang.load(e.residual.at(*line, column), together) if has_residual else None

    def finish(value: Vec, residual: Vec | None, e: Ending, line: Shape, column: int) -> None:
        if tile.paired:
            value, residual, column = value[0], value[1], column // 2
        lang.store(e.y.at(*line, column), epilogue.apply(value, residual, e.scalars))

    @lang.unrolled
    def take_tile(index: int, few: Array, matrix: Array, scales: Any, e: Ending, s: _Sizes) -> None:
        (outer, rank, inner), spacing = lang.unravel(index, (0, *s.team)), s.team[1].value
        team, (_, rows, _), columns = outer * spacing + inner, few.shape, matrix.shape[1]
        piece, batch, *corner = lang.unravel(lang.minimum(team, s.teams - 1), s.grid)
        down, across = corner[::-1] if tile.along_k else corner
        top, left = down * tile.rows, across * tile.columns

        # NVIDIA's kernels start early, and wait for the one before only at their first load.
        for j, step in itertools.product(range(tile.columns), range(tile.steps * tile.prefetches)):
            k = lang.minimum(piece * s.span + (step * s.team[0].value + rank) * tile.deep, few.shape[2] - 1)
            prefetch(matrix.at(batch, lang.minimum(left + j, columns - 1), k))

        def exchange(totals: Values, level: int) -> Values:
            other = lang.sub_group_rank() ^ (spacing << level)
            return tuple(total + lang.sub_group_shuffle(total, other) for total in totals)

        places = [
            ((piece, batch, lang.minimum(top + i, rows - 1)), lang.minimum(left + j, columns - together))
            for i, j in cells
        ]
        early = [
            fetch_terms(e, *place) for place in places if tile.rows * tile.columns <= 8
        ]  # which hides their latency
        own = (_on_tensor_cores if tile.halves else _multiplied)(
            tile, few, matrix, scales, (piece, batch, top, left), rank, s
        )
        terms = early or [fetch_terms(e, *place) for place in places]
        if tile.halves:
            totals = _added_across_warps(own, index, rank, s.team[0].value)
        else:
            totals = iterate(0, s.shuffles, own, exchange)
        for (i, j), place, (bias, residual) in zip(cells, places, terms, strict=True):
            value = lang.join(totals[i * tile.columns + j :][:together]) + bias
            exists = (team < s.teams) & (top + i < rows) & (left + j < columns)
            lang.when(exists & (rank == 0), functools.partial(finish, value, residual, e, *place))

    @lang.kernel
    def thin_product(item: NdItem, few: Array, matrix: Array, scales: Any, e: Ending, s: _Sizes) -> None:
        take_tile(item.get_global_id(0), few, matrix, scales, e, s)

    return thin_product


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _lanes(axis: int, *tensors: Tensor) -> int:
    fitting = (n for n in (8, 4, 2) if n * tensors[0].itemsize <= CHUNK_BYTES)
    return next((n for n in fitting if all(t.has_vectors(axis, n) for t in tensors)), 1)


def suits_tensor_cores(few: Tensor, matrix: Tensor, device: DeviceInfo) -> bool:
    has_halves = few.dtype in HALF_TYPES and matrix.dtype in (few.dtype, "int8")
    has_chunks = matrix.has_vectors(2, CHUNK_BYTES // matrix.itemsize) and few.has_vectors(2, 8)
    most = 32 if matrix.dtype == "int8" else 16  # rows
    return (
        device.tensor_cores
        and has_halves
        and has_chunks
        and 2 < few.shape[1] <= most
        and matrix.shape[1] >= 16
    )


def _choose_tile(
    few: Tensor, matrix: Tensor, scales: Tensor | None, paired: bool, device: DeviceInfo
) -> _Tile:
    (_, rows, depth), columns = few.shape, matrix.shape[1]
    along_k = paired or columns == 1 or (depth > 1 and abs(matrix.strides[2]) < abs(matrix.strides[1]))
    along_k, height = has_blocks_of_inputs(matrix, scales) if scales else along_k, min(_power_of_two(rows), 4)
    if not along_k:
        return _Tile(height, _lanes(1, matrix), 1, False, _LOADS if depth > 4 and height == 1 else 4)
    if suits_tensor_cores(few, matrix, device):
        height, deep = max(_power_of_two(rows) // 4, 2), 4 * CHUNK_BYTES // matrix.itemsize
        width = 4 if rows > 8 and columns >= 2 * _WARP * device.compute_units // 3 else 2
        return _Tile(height, width, deep, True, 128 // deep, paired=paired, halves=few.dtype)
    width = 1 if columns == 1 else max(height, 2)
    if rows == 1 and scales and matrix.has_vectors(2, CHUNK_BYTES) and few.has_vectors(2, 8):
        return _Tile(1, width, CHUNK_BYTES, True, 2, paired=paired)
    return _Tile(height, width, _lanes(2, matrix, few), True, _LOADS // max(width, 2), paired=paired)


def plan_pieces(
    plan: Plan, few: Tensor, matrix: Tensor, target: Target, scales: Tensor | None
) -> Tensor | None:
    """The partial sums, unless there is one piece, which goes to the target.

    If the matrix has twice the columns of y, they are pairs of a value and its residual, and make one piece.
    """
    (batch, rows, depth), columns, device = few.shape, matrix.shape[1], plan.device
    tile = _choose_tile(few, matrix, scales, paired := columns > target.y.shape[2], device)
    tile = tile._replace(prefetches=tile.along_k and matrix.size * matrix.itemsize <= _QUICKLY_READ)
    across, down = ceil_div(columns, tile.columns), ceil_div(rows, tile.rows)
    across, down = (round_up(across, 8), 4) if tile.halves else (across, down)  # as in a warp
    tiles, rounds = batch * across * down, ceil_div(depth, tile.deep * tile.steps)

    filling = _power_of_two(ceil_div(_BUSY * device.compute_units, tiles))
    if tile.along_k:  # eight items of a team read a cache line, and otherwise eight teams do
        wanted = min(4 * filling, _WARPS) if tile.halves else max(4 * filling, 8 // tile.rows)
    else:
        wanted = min(filling, device.sub_group_size // min(_power_of_two(across), 8))
    size = min(_power_of_two(rounds), device.sub_group_size, wanted)
    rounds, pieces = (
        ceil_div(rounds, size),
        ceil_div(depth, size * longest_sum(tile.halves or plan.real) // 2),
    )
    if rounds > 2 * _ROUNDS_OF_A_LAUNCH and tiles * size < _BUSY * device.compute_units:
        plenty = _PLENTY * device.compute_units // (tiles * size)
        pieces = max(pieces, min(plenty, rounds // _ROUNDS_OF_A_LAUNCH))
    span = round_up(ceil_div(depth, 1 if paired else pieces), size * tile.deep * tile.steps)

    partials = plan.scratch((ceil_div(depth, span), *target.y.shape)) if span < depth else None
    target = Target(partials) if partials else target.pick([None, 0, 1, 2])
    if not tile.along_k and all(
        t.has_vectors(3, tile.columns) for t in (target.y, target.residual or target.y)
    ):
        tile = tile._replace(stored=tile.columns)
    grid = target.y.shape[0], batch, *((across, down) if tile.along_k else (down, across))
    spacing = _WARP if tile.halves else 1 if tile.along_k else device.sub_group_size // size
    sizes = _Sizes(
        grid=tuple(map(lang.divisor, grid)),
        teams=math.prod(grid),
        team=(lang.divisor(size), lang.divisor(spacing)),
        shuffles=size.bit_length() - 1,
        span=span,
    )
    items = sizes.teams * size  # small work-groups spread a small product over more compute units
    group_size = 64 if items < _PLENTY * device.compute_units else plan.group_size
    group_size = _WARPS * _WARP if tile.halves else group_size
    multiply = _kernel(tile, Epilogue(target.activation.function, paired or target.residual is not None))
    operands = few.array(), matrix.array(), scales.array() if scales else (), target.ending(plan)
    plan.launch_groups(multiply, ceil_div(items, group_size), *operands, sizes=sizes, size=group_size)
    return partials

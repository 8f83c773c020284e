"""A consumer's totals: how they begin, and how they are stored.

Four items share a row of a `wgmma`. The weights' columns are packed in an order that gives each item
runs of adjacent columns, so results go out in whole chunks straight from its registers. Staging them in local
memory for the TMA to store is no quicker.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

from ...... import language as lang
from ......dtypes import HALF_TYPES
from ......language import Divisor, Records, Vec
from ......language._hardware import prefetch
from ......language._hopper import WGMMA_ROWS, fresh
from ......layout import Shape
from ......scalars.formulas import Formula, operations
from ....epilogue import Epilogue, Output
from ....work import Address
from .folding import Column
from .tile import Tile

QUAD = 4  # items that share a row
_LINE = 32  # elements that fit a cache line
# The logarithm of the normal distribution's tail, from the seventh power to the first. Its error is below
# the rounding of float16 as far as that can hold the tail, and below that of bfloat16 beyond.
_LOG_TAIL = (
    -4.0098933e-07,
    1.9968375e-05,
    -0.00041450221,
    0.0047635199,
    -0.034630385,
    -0.32086024,
    -0.79684985,
)


class Place(NamedTuple):
    """Where a tile lies. Shapes have a number for each of the box's axes."""

    corner: Shape
    box: tuple[Divisor, ...]
    positions: Shape  # that its phase has
    first_result: int  # of its phase
    group: int
    column_tile: int


class Folded(NamedTuple):
    """See `folding.py`."""

    columns: Records[Column]
    first_phases: Shape
    last_phases: Shape


class Listed(NamedTuple):
    """Rows are steps of sequences, in the order of `ragged.list_rows`."""

    rows: Address
    present: Address  # their number
    is_row: Shape  # 1 for the box's axis that counts them
    steps: Divisor
    strides: Shape  # of y's sequences and steps


class Results(NamedTuple):
    out: Output
    bias: Address
    channels: int  # of the bias, for each group
    columns: int
    column_stride: int
    strides: Shape  # from position to position, along each of the box's axes
    residual_strides: Shape  # likewise
    folded: Folded | tuple[()]
    listed: Listed | tuple[()]


class Storing(NamedTuple):
    """What the kernel is compiled for, beside its tile."""

    epilogue: Epilogue
    lanes: int  # of one access
    lanes_are_phases: bool  # and not channels
    zeros: str  # that it multiplies beside the formula's terms: "", "padding" or "groups" (`fallback.py`)
    paired: bool = False  # see `Product`

    @property
    def run(self) -> int:
        """Of adjacent columns that an item holds. It has two at the least."""
        return max(self.lanes, 2)


class Row(NamedTuple):
    at: Shape
    start: int  # in y
    residual_start: int
    stored: bool
    phases: int  # the bits of those that lie inside y


class _Result(NamedTuple):
    value: Vec
    at: int  # in y
    residual_at: int
    stored: bool


@lang.unrolled
def column_of(quad_rank: int, index: int, run: int) -> int:
    """Which of a tile's columns is an item's `index`th total of a row."""
    return (index // run * QUAD + quad_rank) * run + index % run


@lang.unrolled
def is_present(at: Shape, r: Results) -> bool:
    return not r.listed or lang.offset(at, r.listed.is_row) < r.listed.present[0]


@lang.unrolled
def find_row(place: Place, index: int, member: int, r: Results) -> Row:
    """An item has two rows of each strip, eight apart: `index` counts those through all strips."""
    (strip, half), (warp, line, _) = lang.div_mod(index, 2), lang.unravel(member, (0, 8, QUAD))
    within = lang.unravel(strip * WGMMA_ROWS + warp * 16 + half * 8 + line, place.box)
    at, in_box = tuple(map(operator.add, place.corner, within)), within[0] < place.box[0].value
    stored = functools.reduce(operator.and_, map(operator.lt, at, place.positions), in_box)
    start, phases = place.first_result + lang.offset(at, r.strides), -1
    if r.listed:
        stored &= is_present(at, r)
        step = r.listed.rows[lang.where(stored, lang.offset(at, r.listed.is_row), 0)]
        start += lang.offset(lang.div_mod(lang.where(stored, step, 0), r.listed.steps), r.listed.strides)
    if r.folded:
        for axis, position in enumerate(at):
            phases &= lang.where(position == 0, r.folded.first_phases[axis], -1)
            phases &= lang.where(position == place.positions[axis] - 1, r.folded.last_phases[axis], -1)
    return Row(at, start, place.first_result + lang.offset(at, r.residual_strides), stored, phases)


def _normal_share(v: Vec) -> Vec:
    """In half the instructions of float32's, since the tensor cores wait for an epilogue."""
    size, logarithm = lang.fabs(v), lang.splat(_LOG_TAIL[0], v.lanes)
    for coefficient in (*_LOG_TAIL[1:], math.log(0.5)):
        logarithm = lang.fma(logarithm, size, coefficient)
    tail = lang.fast_exp(logarithm)
    return cast("Vec", lang.where(v < 0.0, tail, 1.0 - tail))


@lang.unrolled
def gelu_for_halves(v: Vec) -> Vec:
    return v * _normal_share(v)


@lang.unrolled
def gelu_slope_for_halves(v: Vec) -> Vec:
    return lang.fma(v, lang.fast_exp(lang.fma(v * v, -0.5, -0.5 * math.log(2 * math.pi))), _normal_share(v))


def _is_gelus_gradient(formula: Formula) -> bool:
    """Whether it is the value times GELU's slope at the residual."""
    terms = [
        (step.name, step.detail, {formula[at].detail for at in step.operands}) for step in operations(formula)
    ]
    return terms == [("slope", ("gelu", 0), {1}), ("mul", None, {0, ("gelu", 0)})]


def _applied(epilogue: Epilogue, value: Vec, residual: Vec | None, out: Output) -> Vec:
    if epilogue.activation.name == "gelu" and out.y.dtype in HALF_TYPES:
        return gelu_for_halves(value if residual is None else value + residual)
    if residual is not None and out.y.dtype in HALF_TYPES and _is_gelus_gradient(epilogue.activation.formula):
        return value * gelu_slope_for_halves(residual)
    return epilogue._replace(has_residual=residual is not None).apply(value, residual, out.scalars)


def result_functions(
    tile: Tile, storing: Storing
) -> tuple[Callable[..., tuple[Vec, ...]], Callable[..., None]]:
    epilogue, run, lanes, each = storing.epilogue, storing.run, storing.lanes, tile.columns // 8
    rows, firsts = range(2 * tile.strips), range(0, 2 * each, lanes)  # of an item's vectors in a row
    spare = tile.registers[1] - tile.strips * tile.columns // 2  # beside the totals
    most_loads = 2 if tile.registers[1] <= 128 else 4 if spare <= 64 else 6  # more would spill

    def find_column(first: int, place: Place, member: int, r: Results) -> tuple[Column, bool]:
        """The nearest that exists, and whether it is this one."""
        index = place.column_tile * tile.columns + column_of(member % QUAD, 0, run) + column_of(0, first, run)
        nearest = lang.minimum(index, r.columns - lanes)
        target = nearest // 2 if storing.paired else nearest if lanes > 1 else nearest * r.column_stride
        plain = Column(target, nearest, 1)
        return r.folded.columns[nearest] if r.folded else plain, index < r.columns

    @lang.unrolled
    def begin(place: Place, consumer: int, member: int, r: Results) -> tuple[Vec, ...]:
        """The totals start as the bias. The residual sets out for the L2 cache."""
        member, line = fresh(member), list[Vec]()
        for index in rows if epilogue.has_residual and lanes > 1 and not r.folded else ():
            row = find_row(place, len(rows) * consumer + index, member, r)
            for left in range(0, tile.columns, QUAD * _LINE):
                column = place.column_tile * tile.columns + left + member % QUAD * min(_LINE, 2 * each)
                wanted = row.stored & (column < r.columns)
                prefetch(r.out.residual + lang.where(wanted, row.residual_start + column, 0))
        for first in firsts:
            bias = r.bias + (place.group * r.channels + find_column(first, place, member, r)[0].channel)
            vector = lang.splat(bias[0], lanes) if storing.lanes_are_phases else lang.load(bias, lanes)
            line += [vector[lane] for lane in range(lanes)]
        return tuple(lang.join(line[i : i + 2] * 2) for i in range(0, 2 * each, 2)) * tile.strips

    def results(
        totals: Sequence[Vec], place: Place, consumer: int, member: int, r: Results
    ) -> Iterator[_Result]:
        """Row by row, or column by column if those come from a table."""
        row_at = functools.cache(lambda index: find_row(place, len(rows) * consumer + index, member, r))
        column_at = functools.cache(lambda first: find_column(first, place, member, r))
        for index, first in sorted(itertools.product(rows, firsts), key=lambda pair: pair[bool(r.folded)]):
            (strip, half), row, (column, exists) = divmod(index, 2), row_at(index), column_at(first)
            own = totals[strip * each : (strip + 1) * each]
            value = lang.join([own[i // 2][2 * half + i % 2] for i in range(first, first + lanes)])
            stored = row.stored & exists & ((row.phases & column.phase) != 0)
            yield _Result(value, row.start + column.target, row.residual_start + column.target, stored)

    @lang.unrolled
    def finish(totals: Sequence[Vec], place: Place, consumer: int, member: int, r: Results) -> None:
        """In batches, whose loads are under way together."""
        size = most_loads if epilogue.has_residual or r.folded else 1
        due = results(totals, place, consumer, fresh(member), r)
        for result in due if storing.paired else ():
            even, odd = (lang.shuffle(result.value, result.value, range(i, lanes, 2)) for i in (0, 1))
            value = _applied(epilogue, even, odd, r.out)
            lang.when(result.stored, functools.partial(lang.store, r.out.y + result.at, value))
        while batch := list(itertools.islice(due, size)):
            sources = (r.out.residual + lang.where(result.stored, result.residual_at, 0) for result in batch)
            residuals = [lang.load(source, lanes) if epilogue.has_residual else None for source in sources]
            for result, residual in zip(batch, residuals, strict=True):
                value = _applied(epilogue, result.value, residual, r.out)
                lang.when(result.stored, functools.partial(lang.store, r.out.y + result.at, value))

    return begin, finish

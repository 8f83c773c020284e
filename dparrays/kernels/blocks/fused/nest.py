"""A formula with its arrays, and the facts about them that a kernel is compiled for."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ....language.complaints import Complaint
from ....layout import Shape, Tensor, merge_axes
from ....scalars.formulas import INNER, ROW, Formula, Loops, is_costly, operations, tables_of

POSITIONS = "positions"
RANK = 4  # views are padded to this many axes, so that they share compiled code
_WIDEST_WEAVE = 8  # elements from lane to lane: beyond that, single loads cost less than the shuffles
_WIDEST_GAP = 4  # likewise, if the elements in between are not needed

Axis = str | int  # ROW, INNER, or a short axis counted from the end


@dataclass(frozen=True)
class Fused:
    """All tensors but tables have one shape, with a stride of zero along the axes that they lack.

    A table is an operand that the formula indexes, along one further axis.
    """

    formula: Formula
    parameters: tuple[Any, ...]
    operands: Sequence[Tensor]
    results: Sequence[Tensor]
    loops: Loops = Loops()  # noqa: RUF009
    depths: tuple[int, ...] = ()  # once the tables have lost their last axis, each operand's stride along it

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def grid(self) -> range:
        return range(len(self.shape) - sum(self.loops))

    @property
    def row(self) -> range:
        return range(self.grid.stop, self.grid.stop + self.loops.row)

    @property
    def short(self) -> Shape:
        return self.shape[len(self.shape) - self.loops.short :]

    @property
    def stored(self) -> list[Tensor]:
        """The tensors that lie in memory."""
        return [*self.results, *(x for x in self.operands if x.buffer != POSITIONS)]

    @property
    def work(self) -> int:
        """In elements moved. A costly step takes as long as moving one does."""
        return math.prod(self.shape) * (len(self.stored) + sum(map(is_costly, self.formula)))

    @property
    def steps(self) -> int:
        """At most, once the short axes are unrolled."""
        return len(operations(self.formula)) * math.prod(self.short)

    def viewing(self, views: Iterable[Tensor], **changes: Any) -> Fused:
        """With these in place of its results and then its operands."""
        tensors, count = list(views), len(self.results)
        return replace(self, results=tensors[:count], operands=tensors[count:], **changes)

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.results, *self.operands]


def padded(tensor: Tensor, rank: int = RANK) -> Tensor:
    return tensor.pick([*[None] * (rank - len(tensor.shape)), *range(len(tensor.shape))])


def unbroadcast(x: Tensor) -> Tensor:
    return x.view([n if stride else 1 for n, stride in zip(x.shape, x.strides, strict=True)], x.strides)


def merged(problem: Fused) -> Fused:
    """With the fewest axes in the grid and in the row, each in the memory order of its largest array."""
    if not problem.depths and (tables := tables_of(problem.formula)):
        pairs = list(enumerate(problem.operands))
        operands = [x.pick(range(len(x.shape) - 1)) if i in tables else x for i, x in pairs]
        depths = tuple(x.strides[-1] if i in tables else 0 for i, x in pairs)
        problem = replace(problem, operands=operands, depths=depths)
    tensors = problem.tensors
    if not any(problem.loops):
        return problem.viewing(map(padded, merge_axes(*tensors)))

    def part(axes: range, rank: int) -> list[Tensor]:
        guide = max(problem.stored, key=lambda x: (unbroadcast(x.pick(axes)).size, unbroadcast(x).size))
        return [padded(x, rank) for x in merge_axes(*(x.pick(axes) for x in (guide, *tensors)))[1:]]

    has_row, rest = bool(problem.row), problem.row.stop
    grids, rows = part(problem.grid, 2 if has_row else RANK), part(problem.row, has_row)
    views = (
        x.view(grid.shape + row.shape + x.shape[rest:], grid.strides + row.strides + x.strides[rest:])
        for x, grid, row in zip(tensors, grids, rows, strict=True)
    )
    return problem.viewing(views, loops=problem.loops._replace(row=len(rows[0].shape)))


class Access(NamedTuple):
    """How a kernel reaches one array.

    With pixels in the lanes, r0 g0 b0 r1 g1 b1 ... has pitch 3 and is woven: three whole vectors are loaded,
    and shuffled into one for each colour.
    """

    pitch: int | None  # from lane to lane, or None if only its stride says
    woven: int  # the short axis whose elements lie between those of two lanes, or zero
    axes: tuple[Axis, ...]  # those beyond the grid that it has


class Form(NamedTuple):
    """What a kernel is compiled for. Of the sizes, it has only those of the short axes."""

    formula: Formula
    lanes: int
    lane_axis: int  # counted from the end
    short: Shape
    operands: tuple[Access, ...]
    results: tuple[Access, ...]


def access_of(problem: Fused, x: Tensor, lane_axis: int, lanes: int) -> Access:
    loops, stride = problem.loops, x.strides[lane_axis]
    short = [axis for axis in range(-loops.short, 0) if x.strides[axis]]
    axes: list[Axis] = [ROW] * any(x.strides[axis] for axis in problem.row)
    axes += [INNER] * bool(loops.inner and x.strides[problem.row.stop]) + short
    if lanes == 1 or (x.buffer == POSITIONS and stride):
        return Access(None, 0, tuple(axes))
    if x.shape[lane_axis] == 1:
        stride = int(lane_axis in problem.grid or ROW in axes)
    woven = [axis for axis in short if (x.shape[axis], x.strides[axis]) == (stride, 1)]
    is_close = 0 <= stride <= (_WIDEST_WEAVE if woven else _WIDEST_GAP)
    return Access(stride if is_close else None, woven[0] if woven and is_close else 0, tuple(axes))


def form_of(problem: Fused, lane_axis: int, lanes: int) -> Form:
    operands, results = (
        tuple([access_of(problem, x, lane_axis, lanes) for x in tensors])
        for tensors in (problem.operands, problem.results)
    )
    return Form(problem.formula, lanes, lane_axis - len(problem.shape), problem.short, operands, results)


class Arguments(NamedTuple):
    """What a kernel is told at run time."""

    starts: tuple[Any, ...]  # of the operands and then the results: pointers, and integers for POSITIONS
    strides: tuple[Shape, ...]
    parameters: tuple[Any, ...]
    depths: tuple[int, ...]  # of the tables
    complaints: tuple[Complaint, ...]
    inner_length: int


def arguments_of(problem: Fused) -> Arguments:
    tensors = *problem.operands, *problem.results
    if any(problem.loops):  # whose shape may have far more elements than any array
        tensors = tuple(map(unbroadcast, tensors))
    return Arguments(
        tuple([x.offset if x.buffer == POSITIONS else x for x in tensors]),
        tuple([x.strides for x in tensors]),
        problem.parameters,
        tuple([problem.depths[i] for i in tables_of(problem.formula)]),
        tuple([Complaint(*step.detail) for step in problem.formula if step.name == "check"]),
        problem.shape[problem.row.stop] if problem.loops.inner else 0,
    )

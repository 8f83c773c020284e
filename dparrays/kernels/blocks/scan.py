"""Running sums, products and extremes along the middle axis of (outer, length, inner).

    for each piece of each line:                    a CPU's task, or a GPU's sub-group or item
        carry = the total of the earlier pieces
        if inner == 1:  for each vector:  scan it in log2(lanes) shifts, and add the carry
        else:           for each row:     add it to a row of carries

Many lines are one piece each: x is read once and y written once. A few long ones are cut up, and x is read
twice, since a first launch finds the pieces' totals, which are scanned in turn. Only the shape decides the
cuts, so no result depends on the number of cores. y may be x itself.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Divisor, Kernel, NdItem, Pointer, Vec
from ...language.typed import store_typed
from ...layout import Shape, Tensor
from ...planning.plan import Plan, ceil_div, round_up
from ...planning.selector import by_family
from .combining import Combiner
from .copy import packed, packed_result
from .loops import over_vectors
from .work import claiming, streaming_tasks

_AHEAD = 8  # loads that a GPU's item has under way
_WIDEST = 1024  # columns of a CPU's task, whose carries stay in the first cache
_SHORTEST_ROW = 16  # that is worth a sub-group


@dataclass(frozen=True)
class Scan:
    x: Tensor
    y: Tensor
    combiner: Combiner


class _Sizes(NamedTuple):
    tasks: int
    grid: tuple[Divisor, ...]  # outer, pieces, and blocks of columns
    shape: Shape
    piece: int
    block: int
    x: Shape  # strides
    y: Shape
    totals: Shape
    writes: int  # y, or else only the totals


class _Piece(NamedTuple):
    x: Pointer
    y: Pointer
    carry: Pointer
    rows: int
    columns: int


def _shifts(width: int) -> list[int]:
    return [1 << bit for bit in range(width.bit_length() - 1)]


def _along_vectors(by: Combiner, lanes: int, p: _Piece, s: _Sizes) -> None:
    """Spare lanes spoil the carry, but only at the end of a line."""

    def step(at: int, count: int | None) -> None:
        v, carry = by.load(p.x + at, lanes, count), by.load(p.carry)
        for shift in _shifts(lanes):
            v = by.combine(lang.shuffle(by.empty(lanes), v, range(lanes - shift, 2 * lanes - shift)), v)
        store_typed(p.carry, by.combine(carry, v[lanes - 1]))
        lang.when(s.writes != 0, lambda: store_typed(p.y + at, by.combine(carry, v), count))

    over_vectors(p.rows, lanes, step)


def _down_columns(by: Combiner, lanes: int, p: _Piece, s: _Sizes) -> None:
    def step(row: int, at: int, count: int | None) -> None:
        v = by.combine(by.load(p.carry + at, lanes), by.load(p.x + row * s.x[1] + at, lanes, count))
        store_typed(p.carry + at, v)
        lang.when(s.writes != 0, lambda: store_typed(p.y + row * s.y[1] + at, v, count))

    lang.repeat(0, p.rows, lambda row: over_vectors(p.columns, lanes, functools.partial(step, row)))


def _in_turn(by: Combiner, ahead: int, p: _Piece, s: _Sizes, team: int = 1) -> None:
    """One line, for one item or for a `team` that is a sub-group."""
    rank = lang.sub_group_rank() if team > 1 else 0

    def step(batch: int) -> None:
        places = [(batch * ahead + i) * team + rank for i in range(ahead)]
        values = [by.load(p.x + lang.minimum(at, p.rows - 1) * s.x[1]) for at in places]
        for at, v in zip(places, values, strict=True):
            for shift in _shifts(team):
                before = lang.sub_group_shuffle(v, (rank - shift) & (team - 1))
                v = lang.where(rank >= shift, by.combine(before, v), v)
            v = by.combine(by.load(p.carry), v)
            store_typed(p.carry, lang.sub_group_shuffle(v, team - 1) if team > 1 else v)
            lang.when((at < p.rows) & (s.writes != 0), functools.partial(store_typed, p.y + at * s.y[1], v))

    lang.repeat(0, lang.blocks_in(p.rows, ahead * team), step)


def _piece_scanner(by: Combiner, walk: Callable[..., None], lanes: int) -> Callable[..., None]:
    """With several `lanes` of carries, it takes a block of columns."""

    @lang.unrolled
    def scan_piece(task: int, _worker: int, x: Pointer, y: Pointer, totals: Pointer, s: _Sizes) -> None:
        outer, piece, block = lang.unravel(task, s.grid)
        corner = outer, piece * s.piece, block * s.block
        rows, columns = (lang.minimum(s.shape[a] - corner[a], n) for a, n in ((1, s.piece), (2, s.block)))
        carry = lang.private_array(_WIDEST if lanes > 1 else 1, by.dtype)
        total = totals + lang.offset((outer, piece, corner[2]), s.totals)

        def resume(at: int, count: int | None) -> None:
            def earlier() -> Vec:
                return by.load(total + (at - s.totals[1]), lanes, count)

            resumes = (piece > 0) & (s.writes != 0)
            store_typed(carry + at, lang.branch(resumes, earlier, lambda: by.empty(lanes)))

        def conclude(at: int, count: int | None) -> None:
            store_typed(total + at, by.load(carry + at, lanes), count)

        def across(step: Callable[[int, int | None], None]) -> None:
            return over_vectors(columns, lanes, step) if lanes > 1 else step(0, None)

        across(resume)
        walk(_Piece(x + lang.offset(corner, s.x), y + lang.offset(corner, s.y), carry, rows, columns), s)
        lang.when(s.writes == 0, lambda: across(conclude))

    return scan_piece


@functools.cache
def _cpu_kernel(by: Combiner, walk: Callable[..., None], lanes: int) -> Kernel:
    carries = lanes if walk is _down_columns else 1
    return claiming("scan", _piece_scanner(by, functools.partial(walk, by, lanes), carries))


@functools.cache
def _item_kernel(by: Combiner, ahead: int, team: int) -> Kernel:
    scan_piece = _piece_scanner(by, functools.partial(_in_turn, by, ahead, team=team), 1)

    @lang.kernel
    def scan(item: NdItem, x: Pointer, y: Pointer, totals: Pointer, s: _Sizes) -> None:
        task = item.get_global_id(0) // team
        if task < s.tasks:
            scan_piece(task, 0, x, y, totals, s)

    return scan


class _Way(NamedTuple):
    launch: Callable[[Any, _Sizes], None]
    piece: int  # its length, if lines are cut up
    enough: int  # lines, to need no cuts
    block: int = 1


def _on_cpu(plan: Plan, by: Combiner, shape: Shape, may_regroup: bool) -> _Way:
    outer, _, inner = shape
    walk = _down_columns if inner > 1 else _along_vectors if may_regroup else _in_turn
    lanes = plan.lanes if walk is _along_vectors else min(plan.lanes, 1 << (inner - 1).bit_length())
    kernel = _cpu_kernel(by, walk, lanes)

    def launch(tensors: Any, sizes: _Sizes) -> None:
        tasks = streaming_tasks(plan, sizes.tasks, 2 * math.prod(shape))
        plan.launch_workers(kernel, tasks, tasks, sizes=(*tensors, sizes))

    blocks = max(ceil_div(inner, _WIDEST), min(ceil_div(plan.device.compute_units, outer), inner // 64))
    block = round_up(ceil_div(inner, blocks), lanes)
    return _Way(launch, ceil_div(1 << 16, inner), 4 * min(inner, 64), block)


def _on_items(plan: Plan, by: Combiner, ahead: int, team: int) -> _Way:
    def launch(tensors: Any, sizes: _Sizes) -> None:
        # Teams take different paths, and PoCL's shuffles wait for the whole work-group. NVIDIA's do not.
        size = team if 1 < team < 32 else 64
        groups = ceil_div(sizes.tasks * team, size)
        plan.launch_groups(_item_kernel(by, ahead, team), groups, *tensors, sizes=sizes, size=size)

    return _Way(launch, 2048, 2048) if team > 1 else _Way(launch, 64, 1 << 15)


def plan_scan(family: str, problem: Scan, plan: Plan) -> None:
    x, y, by = problem.x, problem.y, problem.combiner
    _, length, inner = x.shape
    may_regroup = family != "reference" and by.may_regroup
    if not y.size:
        return
    if family != "cpu":
        team = plan.device.sub_group_size if may_regroup and inner == 1 and length >= _SHORTEST_ROW else 1
        _plan_pieces(family, problem, plan, _on_items(plan, by, _AHEAD, team), may_regroup)
        return
    x = x if x.strides[2 if inner > 1 else 1] == 1 else packed(plan, x)
    with packed_result(plan, y) as y:
        _plan_pieces(family, Scan(x, y, by), plan, _on_cpu(plan, by, x.shape, may_regroup), may_regroup)


def _plan_pieces(family: str, problem: Scan, plan: Plan, way: _Way, may_cut: bool) -> None:
    x, y, by = problem.x, problem.y, problem.combiner
    outer, length, inner = x.shape
    piece = way.piece if may_cut and outer * inner < way.enough and length > 4 * way.piece else length
    grid = outer, ceil_div(length, piece), ceil_div(inner, way.block)
    totals = plan.scratch((outer, grid[1], inner) if piece < length else (1, 1, 1), by.dtype)
    strides = x.strides, y.strides, totals.strides
    sizes = _Sizes(math.prod(grid), tuple(map(lang.divisor, grid)), x.shape, piece, way.block, *strides, 1)
    if piece < length:
        way.launch((x, y, totals), sizes._replace(writes=0))
        plan_scan(family, Scan(totals, totals, by), plan)
    way.launch((x, y, totals), sizes)


IMPLEMENTATIONS = by_family(plan_scan, cpu="cpu_scan", gpu="gpu_scan")

"""How the tuned kernels cut attention into tasks, and which keys a task sees.

A team is adjacent heads, its members, that share their keys. A row is one query of one member, and a tile is
the rows of some consecutive queries, so that a team reads its keys once. A task is a tile with all its keys,
or with one split of them, whose partial results a second launch merges.

Tiles count back from the last query, and blocks end at a sample's last key. So the causal diagonal meets
their corners, and no block reaches past the length: it is the first one that may start before key 0.

For the gradients of keys and values, the work is swapped: what it calls queries are keys, and vice versa.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Array, Divisor, NdItem, Pointer, Vec
from ...language.control import unravel_narrow
from ...language.typed import load_typed
from ...layout import Shape, Tensor
from ...planning.plan import Plan, ceil_div, round_up
from ...problems import Attention
from ..blocks.copy import packed
from ..blocks.loops import Values, iterate
from ..blocks.reduce import store_values
from .dropout import Dropout, plan_dropout
from .softmax import RunningSoftmax

HIDDEN, CLEAR, MIXED = 0, 1, 2  # what a mask does to a block: hides all of it, changes nothing, or neither
_MOST_SPLITS, _MERGE_LOADS = 32, 8  # so that a merging item waits for memory four times at most
_SECTION_BYTES = 12 << 20  # of keys and values that stay in a GPU's L2 cache while their tiles pass
_SURVEYORS, _SURVEY_LOADS = 64, 8  # items along a block's keys; the loads that each has under way


class Tiling(NamedTuple):
    members: int
    queries: int  # of a tile
    keys: int  # of a block
    tiles: int  # of all teams
    splits: int = 1

    def split(self, problem: Attention, wanted: int, fewest_blocks: int = 1) -> Tiling:
        """Into at most `wanted` tasks, each with enough blocks to pay for the merge."""
        keys = min(problem.k.shape[2], sum(problem.reach) + self.queries)
        most = min(wanted // self.tiles, ceil_div(keys, self.keys) // fewest_blocks, _MOST_SPLITS)
        return self._replace(splits=max(most, 1))


def tiling_for(problem: Attention, rows: int, keys: int) -> Tiling:
    """The teams that need the fewest tiles of at most so many rows, and of those the largest."""
    (batch, heads, queries, _), sharing = problem.q.shape, problem.sharing

    def with_teams_of(members: int) -> Tiling:
        each = min(rows // members, queries)
        return Tiling(members, each, keys, batch * heads // members * ceil_div(queries, each))

    sizes = (n for n in range(min(sharing, rows), 0, -1) if sharing % n == 0)
    return min(map(with_teams_of, sizes), key=lambda tiling: tiling.tiles)


class Work(NamedTuple):
    q: Any  # (batch, team, query, member, size)
    k: Any  # (batch, shared head, key, size), like the next
    v: Any
    y: Any  # (split, batch, team, query, member, size)
    stats: Any  # like y, with each row's top and total; empty unless the results are partial
    kept_stats: Any  # the same, of whole results; or empty
    mask: Any  # like q, with size 1 and stride 0 where it is broadcast; or empty
    states: Any  # (batch, team, tile, block): what the mask does to each, for GPUs; or empty
    dropout: Any  # its rows are like q; or empty
    lengths: Array
    row_lengths: Any  # how many queries each sample has; empty unless the work is swapped
    queries: int
    keys: int
    tile_queries: int
    behind: int  # how many keys a query sees before its own place, and after it
    ahead: int
    scale: float
    empty: float  # as in the problem, like the next two
    hidden: float
    skips: int
    tasks: int
    grid: tuple[Divisor, ...]  # sections of teams, tiles, teams in a section, splits
    teams: Divisor
    teams_of_a_head: Divisor
    members: Divisor


class Task(NamedTuple):
    batch: int
    team: int
    head: int  # of k and v
    tile: int
    split: int
    first: int  # query
    queries: int
    length: int
    rows: int  # all the queries of its sample


def _task(w: Work, batch: int, team: int, tile: int, split: int) -> Task:
    stop = w.queries - tile * w.tile_queries
    first, length = lang.maximum(stop - w.tile_queries, 0), lang.clamp(w.lengths.at(batch)[0], 0, w.keys)
    head = lang.div_mod(team, w.teams_of_a_head)[0]
    rows = lang.clamp(w.row_lengths.at(batch)[0], 0, w.queries) if w.row_lengths else w.queries
    return Task(batch, team, head, tile, split, first, stop - first, length, rows)


@lang.unrolled
def find_task(w: Work, index: int) -> Task:
    """In each section the last tiles come first, since causality leaves them the most to do."""
    section, tile, team, split = lang.unravel(index, w.grid)
    return _task(w, *lang.div_mod(section * w.grid[2].value + team, w.teams), tile, split)


def count_rows(w: Work, task: Task) -> int:
    return task.queries * w.members.value


def find_row(w: Work, task: Task, row: int) -> tuple[int, int]:
    """Its query and member. The last row stands in for those after it."""
    query, member = unravel_narrow(lang.minimum(row, count_rows(w, task) - 1), [w.members])
    return task.first + query, member


def seen_keys(w: Work, task: Task, first: int, last: int) -> tuple[int, int]:
    """The start and stop of the keys that the queries from `first` to `last` see, but for the mask.

    With the two swapped, it gives the keys that all of them see.
    """
    shift = task.length - task.rows
    start, stop = first + shift - w.behind, last + shift + w.ahead + 1
    return lang.clamp(start, 0, task.length), lang.clamp(stop, 0, task.length)


@lang.unrolled
def first_key(task: Task, block: int, keys: int) -> int:
    return task.length - (lang.blocks_in(task.length, keys) - block) * keys


@lang.unrolled
def seen_blocks(w: Work, task: Task, keys: int) -> tuple[int, int]:
    """The start and stop of the task's blocks."""
    start, stop = seen_keys(w, task, task.first, task.first + task.queries - 1)
    origin = first_key(task, 0, keys)
    first = (start - origin) // keys
    sees = (start < stop) & (task.first < task.rows) if w.row_lengths else start < stop
    count = lang.where(sees, lang.blocks_in(stop - origin, keys) - first, 0)
    start, stop = (first + lang.div_mod(count * (task.split + n), w.grid[3])[0] for n in (0, 1))
    return start, stop


def has_edge(w: Work, task: Task, first: int, last: int, start: int, stop: int) -> Any:
    """Whether the place of any of these queries hides any of these keys from it."""
    all_start, all_stop = seen_keys(w, task, last, first)
    return (start < all_start) | (stop > all_stop)


def mask_row(w: Work, task: Task, query: int, member: int) -> Pointer:
    row: Pointer = w.mask.at(task.batch % w.mask.shape[0], task.team, query, member)
    return row


def load_bias(source: Pointer, lanes: int, count: int | None = None) -> Vec:
    """Reals, of which a boolean's are zero and minus infinity."""
    entries = load_typed(source, lanes, count)
    return lang.where(entries, 0.0, -math.inf) if source.dtype == "bool" else entries


def biased(w: Work, scores: Vec, bias: Vec) -> Vec:
    """A boolean also hides a score that is NaN or infinite."""
    return lang.where(bias == 0.0, scores, w.hidden) if w.mask.data.dtype == "bool" else scores + bias


def nothing_noted(lanes: int) -> Values:
    """A summary of a mask's entries is their maximum, and the sum of their magnitudes."""
    return lang.splat(-math.inf, lanes), lang.splat(0.0, lanes)


def noted(summary: Values, bias: Vec, present: Any = True) -> Values:
    top = lang.maximum(summary[0], lang.where(present, bias, -math.inf))
    return top, summary[1] + lang.where(present, lang.fabs(bias), 0.0)


def state_of(w: Work, top: Vec, magnitude: Vec) -> int:
    hidden = (top == -math.inf) & (magnitude == magnitude) & (w.skips != 0)
    state: int = lang.where(hidden, HIDDEN, lang.where(magnitude == 0.0, CLEAR, MIXED))
    return state


@lang.unrolled
def block_state(w: Work, task: Task, block: int) -> int:
    if not w.mask:
        return CLEAR
    state: int = w.states.at(task.batch % w.states.shape[0], task.team, task.tile, block)[0]
    return state


def result(w: Work, softmax: RunningSoftmax, sums: Vec) -> Vec:
    """Partial sums are left for the merge to divide."""
    sums = sums * w.dropout.factor if w.dropout else sums
    return sums if w.stats else softmax.result(sums, w.empty)


def result_row(w: Work, task: Task, row: int) -> Pointer:
    target: Pointer = w.y.at(task.split, task.batch, task.team, *find_row(w, task, row))
    return target


def store_stats(w: Work, task: Task, row: int, softmax: RunningSoftmax) -> None:
    if stats := w.stats or w.kept_stats:
        target = stats.at(task.split, task.batch, task.team, *find_row(w, task, row))
        target[0], target[1] = softmax


def row_draw(w: Work, task: Task, row: int) -> Any:
    return w.dropout.rows.at(task.batch, task.team, *find_row(w, task, row))[0]


@lang.unrolled
def _survey_block(index: int, rank: int, items: int, w: Work, keys: int) -> None:
    batch, team, tile, block = lang.unravel(index, w.states.shape)
    task, (band, column) = _task(w, batch, team, tile, 0), lang.div_mod(rank, _SURVEYORS)
    start = first_key(task, block, keys)
    queries = lang.minimum(task.queries, w.mask.shape[2])
    bands = items // _SURVEYORS

    def note_column(summary: Values, at: int) -> Values:
        """An entry that is read twice changes nothing, so indices are only clamped."""
        part, member = lang.div_mod(at, w.mask.shape[3])
        key = lang.clamp(start + lang.minimum(part * _SURVEYORS + column, keys - 1), 0, w.keys - 1)
        source = mask_row(w, task, task.first, member) + key * w.mask.strides[4]

        def note_rows(summary: Values, turn: int) -> Values:
            for i in range(_SURVEY_LOADS):
                query = lang.minimum((turn * bands + band) * _SURVEY_LOADS + i, queries - 1)
                summary = noted(summary, load_bias(source + query * w.mask.strides[2], 1))
            return summary

        return iterate(0, lang.blocks_in(queries, bands * _SURVEY_LOADS), summary, note_rows)

    columns = lang.blocks_in(keys, _SURVEYORS) * w.mask.shape[3]
    top, magnitude = iterate(0, columns, nothing_noted(1), note_column)
    partials, width = lang.local_memory(1024), lang.sub_group_size()  # a pair for each sub-group
    pair = lang.join([lang.sub_group_max(top), lang.sub_group_sum(magnitude)])
    lang.when(rank % width == 0, lambda: lang.store(partials + 2 * (rank // width), pair))
    lang.barrier()

    def conclude() -> None:
        def include(summary: Values, i: int) -> Values:
            return lang.maximum(summary[0], partials[2 * i]), summary[1] + partials[2 * i + 1]

        summary = iterate(0, items // width, (top, magnitude), include)
        w.states.at(batch, team, tile, block)[0] = state_of(w, *summary)

    lang.when(rank == 0, conclude)


@lang.kernel
def survey_mask(item: NdItem, w: Work, keys: int) -> None:
    _survey_block(item.get_group().get_group_id(0), item.get_local_id(0), item.get_local_range(0), w, keys)


@lang.unrolled
def _merge(index: int, arrays: Any, grid: Shape, empty: float) -> None:
    partials, stats, y, *kept_stats = arrays
    *row, column = lang.unravel(index, grid)
    splits = stats.shape[0]

    def include(state: Values, turn: int) -> Values:
        """Several splits, whose loads are under way together. The last stands in for those after it."""
        numbers = [turn * _MERGE_LOADS + i for i in range(_MERGE_LOADS)]
        places = [(lang.minimum(n, splits - 1), *row) for n in numbers]
        tops, totals = (lang.join([stats.at(*at)[n] for at in places]) for n in (0, 1))
        sums, exist = (
            lang.join([partials.at(*at)[column] for at in places]),
            lang.lanes_between(0, splits - numbers[0], _MERGE_LOADS),
        )
        softmax, factor = RunningSoftmax(*state[:2]).raised(lang.lane_max(tops))
        weights = softmax.weight(tops)
        total, part = (lang.lane_sum(lang.where(exist, weights * x, 0.0)) for x in (totals, sums))
        return *softmax.added(total), lang.fma(state[2], factor, part)

    turns = lang.blocks_in(splits, _MERGE_LOADS)
    top, total, sums = iterate(0, turns, (*RunningSoftmax.empty(), lang.splat(0.0)), include)
    y.at(*row, column)[0] = RunningSoftmax(top, total).result(sums, empty)
    if kept_stats:
        lang.when(column == 0, lambda: store_values(kept_stats[0].at(*row), 1, (top, total)))


@lang.kernel
def merge_splits(item: NdItem, arrays: Any, grid: Shape, empty: float) -> None:
    if item.get_global_id(0) < arrays[2].size:
        _merge(item.get_global_id(0), arrays, grid, empty)


def by_team(x: Tensor, members: int) -> Tensor:
    """(..., head, query, last) as (..., team, query, member, last). A single head is broadcast."""
    *leading, heads = range(len(x.shape) - 2)
    parts = x.split(heads, max(x.shape[heads] // members, 1))
    return parts.pick([*leading, heads, heads + 2, heads + 1, heads + 3])


def _without_unit_strides(x: Tensor) -> Tensor:
    return x.view(x.shape, [stride * (size > 1) for size, stride in zip(x.shape, x.strides, strict=True)])


def _plan_survey(plan: Plan, w: Work, problem: Attention, tiling: Tiling) -> Work:
    """Unless a compute unit gets so few blocks that the launch would cost more than it can save."""
    mask, blocks = w.mask.data, ceil_div(w.keys, tiling.keys)
    if ceil_div(blocks, tiling.splits) * ceil_div(w.tasks, plan.device.compute_units) <= 2:
        return w._replace(states=plan.table([MIXED], "int32").pick([None] * 4).array())
    tiles = w.grid[1].value if mask.shape[2] > 1 else 1
    states = plan.scratch(((problem.lengths or mask).shape[0], mask.shape[1], tiles, blocks), "int32")
    w = w._replace(states=_without_unit_strides(states).array())
    bare = w._replace(q=(), k=(), v=(), y=(), dropout=())  # so that their types compile nothing
    plan.launch_groups(survey_mask, states.size, bare, sizes=tiling.keys)
    return w


def work_for(
    plan: Plan,
    problem: Attention,
    tiling: Tiling,
    y: Tensor,
    dropout: Dropout | None,
    on_gpu: bool,
    swapped: bool = False,
) -> Work:
    """If it is `swapped`, q, k and v are left for the caller to replace."""
    q, k, v, mask, members = problem.q, problem.k, problem.v, problem.collapsed_mask, tiling.members
    (batch, heads, queries, _), keys, reach = q.shape, k.shape[2], problem.reach
    lengths, row_lengths = problem.lengths or plan.full_lengths(batch, keys), None
    if swapped:
        lengths, row_lengths = plan.full_lengths(batch, queries), lengths
        queries, keys, reach, mask = keys, queries, reach[::-1], mask and mask.pick([0, 1, 3, 2])
    elif mask and mask.strides[3] not in (0, 1):
        mask = packed(plan, mask)
    if dropout:
        rows, columns = dropout[1::-1] if swapped else dropout[:2]
        rows = by_team(rows.pick([0, 1, 2, None]), members)
        dropout = dropout._replace(rows=rows.array(), columns=columns.array())
    teams = batch * heads // members
    cached = _SECTION_BYTES // (keys * (k.shape[3] + v.shape[3]) * k.itemsize) if on_gpu else 1
    section = next(n for n in range(min(max(cached, 1), teams), 0, -1) if teams % n == 0)
    grid = teams // section, ceil_div(queries, tiling.queries), section, tiling.splits
    w = Work(
        q=by_team(q, members).array(),
        k=k.array(),
        v=v.array(),
        y=by_team(y, members).array(),
        stats=(),
        kept_stats=(),
        mask=_without_unit_strides(by_team(mask, members)).array() if mask else (),
        states=(),
        dropout=dropout or (),
        lengths=lengths.array(),
        row_lengths=row_lengths.array() if row_lengths else (),
        queries=queries,
        keys=keys,
        tile_queries=tiling.queries,
        behind=reach[0],
        ahead=reach[1],
        scale=problem.scale,
        empty=problem.empty,
        hidden=problem.hidden,
        skips=int(problem.skips),
        tasks=math.prod(grid),
        grid=tuple(map(lang.divisor, grid)),
        teams=lang.divisor(heads // members),
        teams_of_a_head=lang.divisor(problem.sharing // members),
        members=lang.divisor(members),
    )
    return _plan_survey(plan, w, problem, tiling) if mask and on_gpu else w


@contextmanager
def planned_work(
    plan: Plan, problem: Attention, tiling: Tiling, on_gpu: bool, pairs: bool = False
) -> Iterator[Work]:
    """For the forward launch inside the block. With `pairs`, it may store two adjacent results at once."""
    y, kept, axes = problem.y, problem.stats, [None, 0, 1, 2, 3]
    dropout, columns = plan_dropout(plan, problem), y.shape[3]
    if tiling.splits == 1 and (not pairs or y.has_vectors(3, 2)):
        w = work_for(plan, problem, tiling, y.pick(axes), dropout, on_gpu)
        yield w._replace(kept_stats=by_team(kept.pick(axes), tiling.members).array()) if kept else w
        return
    partials = plan.scratch((tiling.splits, *y.shape[:3], round_up(columns, 2))).cut(4, 0, columns)
    stats = plan.scratch((tiling.splits, *y.shape[:3], 2))
    w = work_for(plan, problem, tiling, partials, dropout, on_gpu)
    yield w._replace(stats=by_team(stats, tiling.members).array())
    arrays, grid = (
        tuple(x.array() for x in (partials, stats, y, kept) if x),
        tuple(map(lang.divisor, y.shape)),
    )
    plan.launch_groups(merge_splits, ceil_div(y.size, plan.group_size), arrays, grid, sizes=problem.empty)

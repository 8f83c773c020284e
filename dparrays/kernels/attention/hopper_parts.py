"""What Hopper's forward and backward kernels share: their form, their rings, products and masks."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Pointer, Vec
from ...language import _hopper as hopper
from ...language._hopper import SWIZZLE_BYTES, WGMMA_BYTES, WGMMA_ROWS, Matrix
from ...language.typed import cast
from ...planning.plan import ceil_div, round_up
from ..blocks.gemm.gpu.hopper.ring import Ring, Stages
from ..blocks.gemm.gpu.hopper.tile import MOST_STAGES, Tile
from ..blocks.loops import Values
from ..blocks.work import Address
from . import work
from .dropout import power
from .work import HIDDEN, MIXED, Task, Work

ROW_BYTES, PANEL, DEPTH = 128, 64, 16  # of a swizzled row; the halves in it, and in one `wgmma`'s depth
QUAD = 4  # items that share a row
NOTE = 4  # words that tell consumers of a stage: its flags, task and first key
FIRST, LAST, EDGE, MASKED, END = 1, 2, 4, 8, 16  # of its task; what hides scores; of all stages


class Form(NamedTuple):
    """What the kernel is compiled for."""

    consumers: int
    keys: int
    depth: int  # the size of q and k, in whole `wgmma`s
    columns: int  # that of v, in eights
    dtype: str
    key_pieces: int = 1  # of q too
    value_pieces: int = 1  # of the weights too
    mask_lanes: int = 1  # zero if the mask is alike for all keys
    scales_first: bool = False  # for a mask of numbers; otherwise the exponent's own factor has the scale
    stretch: int = 0  # the most columns of a gradient that one launch gives; zero for the forward pass
    swapped: bool = False
    chunks: bool = False  # whether results are of its type, and made of aligned runs of eight

    @property
    def group(self) -> Tile:
        """A lone consumer shares its compute unit with another work-group."""
        return Tile(self.consumers, 1, self.keys, resident=2 if self.consumers == 1 else 1)

    def parts_of(self, values: bool) -> tuple[int, int, int]:
        """The pieces of a key or a value, and the panels and the depth of each."""
        depth = round_up(self.columns, DEPTH) if values else self.depth
        return self.value_pieces if values else self.key_pieces, ceil_div(depth, PANEL), depth

    def panel_start(self, values: bool, piece: int, panel: int = 0) -> int:
        """How many panels lie before it."""
        return values * math.prod(self.parts_of(False)[:2]) + piece * self.parts_of(values)[1] + panel

    @property
    def own_panels(self) -> int:
        return self.panel_start(True, self.value_pieces if self.stretch else 0)

    @property
    def notes_start(self) -> int:
        """Within a stage. If its rows are queries, four words for each follow."""
        return self.panel_start(True, self.value_pieces) * self.keys * ROW_BYTES

    @property
    def rings(self) -> tuple[Stages, Stages]:
        """Of keys and values, and of q, which has a second stage if that leaves three for the others."""
        size = round_up(self.notes_start + self.swapped * 16 * self.keys, SWIZZLE_BYTES)
        q_size = self.own_panels * self.group.rows * ROW_BYTES
        room = self.group.ring_bytes - 4 * NOTE * MOST_STAGES
        q_count = 2 if room >= 2 * q_size + 3 * size else 1
        count = min((room - q_count * q_size) // size, MOST_STAGES - 2)  # two pairs of mbarriers are q's
        return Stages(count, size), Stages(q_count, q_size)


class Schedule(NamedTuple):
    stages: Stages  # for `share_roles`, which readies this many pairs of mbarriers
    work_groups: int
    claims: int  # if set, tasks differ in length, and work-groups count them off
    claimed: Address
    q_bytes: int


class Rings(NamedTuple):
    blocks: Ring
    queries: Ring
    notes: Pointer


def rings_of(form: Form, ring: Ring) -> Rings:
    blocks, queries = form.rings
    memory = ring.memory + blocks.count * blocks.size
    second = Ring(memory, ring.filled + blocks.count, ring.vacant + blocks.count, queries, 0, 0)
    notes = lang.carve(memory, queries.count * queries.size, "int32")
    return Rings(ring._replace(stages=blocks), second, notes)


def _terms(pieces: int) -> list[tuple[int, int]]:
    """The pairs of pieces whose products count. The smallest come first, or truncation would lose them."""
    return [(a, order - a) for order in reversed(range(pieces)) for a in range(order + 1)]


def _skip_hidden(w: Work, task: Task, block: int, stop: int) -> int:
    while block < stop and work.block_state(w, task, block) == HIDDEN:
        block += 1
    return block


next_seen: Callable[..., int] = lang.device_func(_skip_hidden)


@lang.unrolled
def flags_of(w: Work, task: Task, block: int, keys: int) -> Any:
    """Those that say what hides some of its scores."""
    key, last = work.first_key(task, block, keys), task.first + task.queries - 1
    edge = lang.where(work.has_edge(w, task, task.first, last, key, key + keys), EDGE, 0)
    return edge | lang.where(work.block_state(w, task, block) == MIXED, MASKED, 0)


def start_copy(
    form: Form, target: Pointer, rows: int, x: Pointer, corner: Any, is_values: bool, filled: Pointer
) -> None:
    """Of so many rows like the keys, or like the values, which lie after those."""
    pieces, panels, depth = form.parts_of(is_values)
    for piece, panel in itertools.product(range(pieces), range(panels)):
        at = form.panel_start(is_values, piece, panel) * rows * ROW_BYTES
        hopper.start_box_copy(target + at, x, (*corner, piece * depth + panel * PANEL), filled)


def start_scores(form: Form, own: Pointer, consumer: int, stage: Pointer, of_values: bool) -> Values:
    """A batch: the consumer's own rows times the block's, transposed."""
    (pieces, _, depth), own = form.parts_of(of_values), own + consumer * WGMMA_ROWS * ROW_BYTES
    scores: Values = (lang.splat(0.0, 4),) * (form.keys // 8)
    for i, (term, step) in enumerate(itertools.product(_terms(pieces), range(depth // DEPTH))):
        panel, within = divmod(step * WGMMA_BYTES, ROW_BYTES)
        left, right = (
            Matrix(start, form.panel_start(of_values, piece, panel) * rows * ROW_BYTES + within, ROW_BYTES)
            for start, piece, rows in zip((own, stage), term, (form.group.rows, form.keys), strict=True)
        )
        scores = hopper.wgmma(form.dtype, left, right, scores, adds=i > 0)
    hopper.commit_wgmmas()
    return scores


def start_sums(form: Form, weights: Values, stage: Pointer, of_values: bool, sums: Values) -> Values:
    """A batch: adds the fragments times the block. With several pieces, it replaces the sums instead."""
    keys, steps = form.keys, form.keys // DEPTH
    for i, ((a, b), step) in enumerate(itertools.product(_terms(form.value_pieces), range(steps))):
        at = (form.panel_start(of_values, b, 0) * keys + step * DEPTH) * ROW_BYTES
        block, adds = Matrix(stage, at, ROW_BYTES, keys * ROW_BYTES), form.value_pieces == 1 or i > 0
        sums = hopper.wgmma(form.dtype, weights[a * steps + step], block, sums, adds)
    hopper.commit_wgmmas()
    return sums


def by_row(pair: Vec) -> Vec:
    """A number for each of an item's two rows, in the lanes of its totals."""
    return lang.shuffle(pair, pair, (0, 0, 1, 1))


def rows_of(consumer: int, member: int) -> tuple[list[int], int]:
    """An item's two rows of the tile, and its first column."""
    warp, line, place = lang.unravel(hopper.fresh(member), (0, 8, QUAD))
    return [consumer * WGMMA_ROWS + warp * 16 + line + below for below in (0, 8)], 2 * place


def fragments_of(form: Form, weights: Values) -> Values:
    """For each piece, the left operands of the second product."""
    pieces = [weights]
    if form.value_pieces > 1:  # adding 2**16 times a number, and taking that away, leaves it a bfloat16
        high = tuple(lang.fma(x, -(2.0**16), lang.fma(x, 2.0**16, x)) for x in weights)
        pieces = [high, tuple(map(operator.sub, weights, high))]
    words = [hopper.half_pair(form.dtype, x[i], x[i + 1]) for piece in pieces for x in piece for i in (0, 2)]
    return tuple(lang.join(words[i : i + 4]) for i in range(0, len(words), 4))


def _in_chunks(words: Sequence[Vec]) -> Vec:
    """Transposes four words among the items of a row, so that each has all of one vector's columns."""
    rank, found = lang.sub_group_rank(), list(words)
    for bit, low in ((1, 0), (1, 2), (2, 0), (2, 1)):
        a, b, is_high = found[low], found[low + bit], (rank & bit) != 0
        other = lang.sub_group_shuffle(lang.where(is_high, a, b), rank ^ bit)
        found[low], found[low + bit] = lang.where(is_high, other, a), lang.where(is_high, b, other)
    return lang.join(found)


def store_row(form: Form, target: Pointer, pairs: Sequence[Vec], columns: int) -> None:
    """From each item's two columns of every eight. All items call, with no columns for a row that is none."""
    place, run = lang.sub_group_rank() % QUAD, 8 if form.chunks else 2
    target, left = target + place * run, columns - place * run
    for first in range(0, len(pairs), run // 2):
        value, at = pairs[first], target + 8 * first
        if form.chunks:
            four = (pairs[min(first + i, len(pairs) - 1)] for i in range(QUAD))
            value = _in_chunks([hopper.half_pair(form.dtype, x[0], x[1]) for x in four])
            at = lang.carve(at, 0, "float32")
        lang.when(left > 8 * first, functools.partial(lang.store, at, value))


def has_chunks(form: Form, *results: Any) -> bool:
    return all(y.data.dtype == form.dtype and y.data.has_vectors(5, 8) for y in results if y)


def kept_by_key(w: Work, draws: Sequence[Any], key: int) -> Callable[[int], Vec]:
    """Which lanes of an item's nth vector dropout keeps, if the first has this key."""
    start = cast(w.dropout.columns.data[key], "uint32")
    pair = lang.join([cast(draw, "uint32") * start for draw in draws])

    def kept(n: int) -> Vec:
        lanes: list[Vec] = [w.dropout.keeps(pair[lane // 2], power(8 * n + lane % 2)) for lane in range(4)]
        return lang.join(lanes)

    return kept


def visible(
    form: Form, w: Work, scores: Values, flags: int, note: Pointer, consumer: int, member: int
) -> Values:
    def locate() -> tuple[Task, list[tuple[int, int]], int]:
        task, (rows, column) = work.find_task(w, note[1]), rows_of(consumer, member)
        return task, [work.find_row(w, task, row) for row in rows], note[2] + column

    def masked(clamps: bool) -> Values:
        (task, rows, key), lanes = locate(), form.mask_lanes
        sources, found = [work.mask_row(w, task, *row) for row in rows], []
        for i, vector in enumerate(scaled):
            places = [key + 8 * i + lane for lane in range(0, 2, lanes)]
            places = [lang.clamp(at, 0, w.mask.shape[4] - lanes) if clamps else at for at in places]
            places = [at * w.mask.strides[4] if form.swapped else at for at in places]
            parts = [work.load_bias(source + place, lanes) for source in sources for place in places]
            bias = lang.join([part[lane] for part in parts for lane in range(lanes)])
            found.append(work.biased(w, vector, bias))
        return tuple(found)

    def apply_mask() -> Values:
        if not form.mask_lanes:
            task, rows, _ = locate()
            bias = by_row(lang.join([work.load_bias(work.mask_row(w, task, *row), 1) for row in rows]))
            return tuple(work.biased(w, vector, bias) for vector in scaled)
        return lang.branch(note[2] >= 0, lambda: masked(clamps=False), lambda: masked(clamps=True))

    def within_edges() -> Values:
        task, rows, key = locate()
        limits = [[n - key for n in work.seen_keys(w, task, query, query)] for query, _ in rows]

        def shown_at(i: int, lane: int) -> Any:
            (start, stop), column = limits[lane // 2], 8 * i + lane % 2
            return lang.where((start <= column) & (stop > column), shown[i][lane], -math.inf)

        return tuple(lang.join([shown_at(i, lane) for lane in range(4)]) for i in range(len(shown)))

    scaled = tuple(x * w.scale for x in scores) if form.scales_first else scores
    shown = lang.branch((flags & MASKED) != 0, apply_mask, lambda: scaled) if w.mask else scaled
    return lang.branch((flags & EDGE) != 0, within_edges, lambda: shown)

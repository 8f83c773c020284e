"""Packs weights as panels of B: [group][panel][weight block][input][NR outputs].

A plain matrix has one weight block. A convolution has one for each tap, and Winograd one for each weighted
sum of taps. A task transposes a chunk of inputs to [input][tap][output] in its core's first-level cache,
and writes each block's rows from there. For 16-bit `pairs` a chunk is a K block, which is rounded on its way.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..... import language as lang
from .....language import Array, Kernel, NdItem, Pointer, Records, Vec
from .....language._hardware import prefetch
from .....layout import Shape, Tensor
from .....planning.plan import Plan, ceil_div
from ...copy import packed, plan_copy
from ...copy.movers import mover
from ...epilogue import plain
from ...work import Address, my_tasks
from . import pairs
from .kernel import Microkernel, Row, load_row, store_row
from .schedule import Span, spans

_LINE = 16  # float32 elements in a cache line
_CHUNK_ROWS = 128  # pairs of an input channel and a tap


class Term(NamedTuple):
    tap: int  # in C order
    coefficient: float = 1.0


class Terms(NamedTuple):
    """Weighted sums of rows."""

    sums: Records[Span]  # of terms
    offsets: Address
    coefficients: Address


class ListedTerms(NamedTuple):
    """On the host: all of `Terms` but where the rows lie."""

    sums: np.ndarray
    taps: np.ndarray
    coefficients: np.ndarray


def list_terms(sums: Sequence[Sequence[Term]]) -> ListedTerms:
    taps, coefficients = zip(*(term for each in sums for term in each), strict=True)
    return ListedTerms(np.array(spans(sums)), np.array(taps), np.array(coefficients))


def plan_terms(plan: Plan, listed: ListedTerms, offsets: np.ndarray) -> Terms:
    """`offsets` says where each tap's row lies."""
    sums, coefficients = plan.records(listed.sums, Span(0, 0)), plan.table(listed.coefficients, plan.real)
    return Terms(sums, plan.table(offsets[listed.taps]), coefficients)


def row_combiner(vectors: int, lanes: int) -> Callable[[Pointer, Terms, int], Row]:
    @lang.unrolled
    def zero_row() -> Row:
        return (lang.splat(0.0, lanes),) * vectors

    @lang.unrolled
    def add_term(row: Row, source: Pointer, coefficient: Vec) -> Row:
        taps = load_row(source, vectors, lanes)
        return tuple(lang.fma(tap, coefficient, total) for tap, total in zip(taps, row, strict=True))

    @lang.device_func
    def combine(rows: Pointer, terms: Terms, index: int) -> Row:
        row, span = zero_row(), terms.sums[index]
        for term in range(span.start, span.stop):
            row = add_term(row, rows + terms.offsets[term], terms.coefficients[term])
        return row

    return combine


@functools.cache
def _kernel(vectors: int, lanes: int, transposes: bool, has_pairs: bool) -> Kernel:
    """Without `transposes`, there is one tap and the output channels are adjacent already."""
    move, combine, nr = mover(lanes, transposed=transposes), row_combiner(vectors, lanes), vectors * lanes
    round_panel = pairs.panel_rounder(vectors, lanes)

    @lang.device_func
    def fetch_chunk(source: Pointer, weight: Array, inputs: int, outputs: int, chunk_rows: Pointer) -> None:
        taps, input_stride, output_stride = weight.shape[3], weight.strides[1], weight.strides[2]
        for at in range(0, inputs * taps * nr if outputs < nr else 0, lanes):
            lang.store(chunk_rows + at, lang.splat(0.0, lanes))
        if not transposes:
            move(source, input_stride, plain(chunk_rows), nr, inputs, outputs)
            return
        joined = inputs if input_stride == taps else 1
        for i in range(0, inputs, joined):
            move(
                source + i * input_stride,
                output_stride,
                plain(chunk_rows + i * taps * nr),
                nr,
                outputs,
                joined * taps,
            )

    @lang.device_func
    def prefetch_chunk(source: Pointer, weight: Array, inputs: int, part: int, parts: int) -> None:
        """Its runs of adjacent elements lie too far apart for the hardware's prefetcher."""
        (_, input_stride, output_stride, _), taps = weight.strides, weight.shape[3]
        runs, pitch, length = (
            (nr, output_stride, inputs) if input_stride == taps else (inputs, input_stride, nr)
        )
        for run in range(part, runs, parts):
            for at in range(0, length * taps, _LINE):
                prefetch(source + (run * pitch + at))

    @lang.kernel
    def pack_panels(
        item: NdItem, weight: Array, terms: Terms, work: Array, floats: Array, panels: Array
    ) -> None:
        chunk_rows, chunk_size, taps = work.at(item.get_global_id(0)), work.shape[1], weight.shape[3]
        grid = panels.shape[0], panels.shape[1], lang.blocks_in(weight.shape[1], chunk_size)
        start, stop = my_tasks(item, grid[0] * grid[1] * grid[2])
        for task in range(start, stop):
            group, panel, chunk = lang.unravel(task, grid)
            first = chunk * chunk_size
            inputs, outputs = min(chunk_size, weight.shape[1] - first), min(nr, weight.shape[2] - panel * nr)
            fetch_chunk(weight.at(group, first, panel * nr), weight, inputs, outputs, chunk_rows)
            following = weight.at(group, first + chunk_size, panel * nr)
            for block in range(panels.shape[2]):
                target = (
                    floats.at(item.get_global_id(0)) if has_pairs else panels.at(group, panel, block, first)
                )
                for i in range(inputs):
                    prefetch_chunk(
                        following, weight, chunk_size, block * inputs + i, panels.shape[2] * inputs
                    )
                    store_row(target + i * nr, combine(chunk_rows + i * taps * nr, terms, block))
                if has_pairs:
                    round_panel(
                        target, inputs, panels.at(group, panel, block, pairs.start_in_b(first, chunk_size))
                    )

    return pack_panels


def panel_packer(shape: Microkernel, transposes: bool) -> Callable[[Pointer, Shape, int, int, Pointer], None]:
    """`pack(source, strides, depth, columns, panel)`, for a task that makes a K block of B for itself.

    The columns are adjacent, or if it `transposes` k is, and the panel then has room for whole vectors of k.
    """
    lanes, nr = shape.lanes, shape.nr

    @lang.unrolled
    def copy_row(source: Pointer, columns: int, target: Pointer) -> None:
        store_row(target, [lang.load(source + at, lanes, columns - at) for at in range(0, nr, lanes)])

    @lang.unrolled
    def turn_square(
        source: Pointer, pitch: int, depth: int, left: int, columns: int, target: Pointer
    ) -> None:
        starts = (source + lang.minimum(left + i, columns - 1) * pitch for i in range(lanes))
        for k, line in enumerate(lang.transpose([lang.load_between(p, lanes, 0, depth) for p in starts])):
            lang.store(target + (k * nr + left), line)

    @lang.device_func
    def pack_straight(source: Pointer, strides: Shape, depth: int, columns: int, panel: Pointer) -> None:
        for k in range(depth):
            copy_row(source + k * strides[0], columns, panel + k * nr)

    @lang.device_func
    def pack_transposed(source: Pointer, strides: Shape, depth: int, columns: int, panel: Pointer) -> None:
        for left in range(0, nr, lanes):
            for k in range(0, depth, lanes):
                turn_square(source + k, strides[1], depth - k, left, columns, panel + k * nr)

    return pack_transposed if transposes else pack_straight


def _with_adjacent_taps(plan: Plan, weight: Tensor) -> tuple[Tensor, np.ndarray]:
    """As (group, input, output, tap in the order of memory), and where each tap then lies."""
    window = weight.pick([3, 4, 5])
    lowest, beyond = window.span()
    if beyond - lowest != window.size or window.overlaps_itself():
        return _with_adjacent_taps(plan, packed(plan, weight, (0, 2, 1, 3, 4, 5)))
    places = np.dot(window.strides, np.indices(window.shape).reshape(3, -1)) - lowest
    return weight.view((*weight.shape[:3], window.size), (*weight.strides[:3], 1), lowest), places


def _block_diagonal(plan: Plan, weight: Tensor, merged: int) -> Tensor:
    groups, inputs, outputs, *window = weight.shape
    whole = plan.scratch(
        (groups // merged, merged * inputs, merged * outputs, *window), order=(0, 2, 1, 3, 4, 5)
    )
    given, (group, row, column, *taps) = weight.split(0, groups // merged), whole.strides
    plan_copy(plan, plan.filled(whole.shape), whole)
    plan_copy(
        plan, given, whole.view(given.shape, (group, inputs * row + outputs * column, row, column, *taps))
    )
    return whole


def pack_panels(
    plan: Plan,
    weight: Tensor,
    blocks: Sequence[Sequence[Term]],
    vectors: int,
    merged: int = 1,
    has_pairs: bool = False,
) -> Array:
    """From (group, input, output, d, h, w). Each `merged` groups become one, with zeros between them."""
    groups, inputs, outputs = weight.shape[0] // merged, weight.shape[1] * merged, weight.shape[2] * merged
    taps, nr = math.prod(weight.shape[3:]), vectors * plan.lanes
    chunk_size = min(pairs.k_block(inputs) if has_pairs else ceil_div(_CHUNK_ROWS, taps), inputs)
    shape = groups, ceil_div(outputs, nr), len(blocks), pairs.panel_rows(inputs) if has_pairs else inputs, nr
    tasks = math.prod(shape[:2]) * ceil_div(inputs, chunk_size)
    with plan.packing(weight, math.prod(shape)) as memory:
        panels = memory.reshaped(shape).array()
        source, places = _with_adjacent_taps(
            plan, _block_diagonal(plan, weight, merged) if merged > 1 else weight
        )
        terms = plan_terms(plan, list_terms(blocks), places * nr)
        work = plan.scratch((plan.workers(tasks), chunk_size, taps, nr))
        floats = plan.scratch((plan.workers(tasks), (chunk_size + 1) * has_pairs, nr)).array()
        pack = _kernel(vectors, plan.lanes, taps > 1 or source.strides[2] != 1, has_pairs)
        plan.launch_workers(pack, tasks, source.array(), terms, work.array(), floats, sizes=panels)
    return panels


def pack_matrices(plan: Plan, matrices: Tensor, vectors: int, has_pairs: bool = False) -> Array:
    """From (group, k, column)."""
    return pack_panels(plan, matrices.pick([0, 1, 2, None, None, None]), [[Term(0)]], vectors, 1, has_pairs)

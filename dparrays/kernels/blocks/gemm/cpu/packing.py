"""Packs weights as panels of B: [group][panel][weight block][input][NR outputs].

A plain matrix has one weight block. A convolution has one for each tap, and Winograd one for each weighted
sum of taps. A task transposes a chunk of inputs to [input][tap][output] in its core's first-level cache,
and writes each block's rows from there.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .....lang import (
    Array,
    Kernel,
    NdItem,
    Pointer,
    Records,
    Vec,
    device_func,
    fma,
    kernel,
    lane_sum,
    splat,
    store,
    unravel,
    unrolled,
)
from .....layout import Tensor
from .....plan import Plan, ceil_div
from ...copy import packed
from ...copy.movers import mover
from ...epilogue import plain
from ...work import Address, my_tasks
from .kernel import Row, load_row, store_row
from .schedule import Span, spans

_CHUNK_ROWS = 128  # pairs of an input channel and a tap


class Term(NamedTuple):
    tap: int  # in C order
    coefficient: float = 1.0


class Panels(NamedTuple):
    weights: Array  # (group, panel, weight block, input channel, NR)
    checks: Array  # (group, panel, chunk): zero if the chunk's weights are finite, and otherwise NaN


class _Terms(NamedTuple):
    blocks: Records[Span]
    taps: Address  # in the order of memory
    coefficients: Address


@device_func
def is_finite(panels: Panels, group: int, panel: int) -> bool:
    total = 0.0
    for chunk in range(panels.checks.shape[2]):
        total += panels.checks.at(group, panel, chunk)[0]
    return total == 0.0


@functools.cache
def _kernel(vectors: int, lanes: int, transposes: bool) -> Kernel:
    """Without `transposes`, there is one tap and the output channels are adjacent already."""
    move, nr = mover(lanes, transposed=transposes), vectors * lanes

    @unrolled
    def zero_row() -> Row:
        return (splat(0.0, lanes),) * vectors

    @unrolled
    def add_term(row: Row, source: Pointer, coefficient: Vec) -> Row:
        return tuple(
            fma(tap, coefficient, total)
            for tap, total in zip(load_row(source, vectors, lanes), row, strict=True)
        )

    @unrolled
    def add_check(check: Vec, row: Row) -> Vec:
        return fma(sum(row[1:], row[0]), 0.0, check)

    @device_func
    def fetch_chunk(source: Pointer, weight: Array, inputs: int, outputs: int, chunk_rows: Pointer) -> None:
        taps, input_stride, output_stride = weight.shape[3], weight.strides[1], weight.strides[2]
        for at in range(0, inputs * taps * nr if outputs < nr else 0, lanes):
            store(chunk_rows + at, splat(0.0, lanes))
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

    @kernel
    def pack_panels(item: NdItem, weight: Array, terms: _Terms, work: Array, panels: Panels) -> None:
        chunk_rows, chunk_size, taps = work.at(item.get_global_id(0)), work.shape[1], weight.shape[3]
        start, stop = my_tasks(item, panels.checks.size)
        for task in range(start, stop):
            group, panel, chunk = unravel(task, panels.checks.shape)
            first = chunk * chunk_size
            inputs, outputs = min(chunk_size, weight.shape[1] - first), min(nr, weight.shape[2] - panel * nr)
            fetch_chunk(weight.at(group, first, panel * nr), weight, inputs, outputs, chunk_rows)
            check = splat(0.0, lanes)
            for block in range(panels.weights.shape[2]):
                target, span = panels.weights.at(group, panel, block, first), terms.blocks[block]
                for i in range(inputs):
                    row = zero_row()
                    for term in range(span.start, span.stop):
                        row = add_term(
                            row, chunk_rows + (i * taps + terms.taps[term]) * nr, terms.coefficients[term]
                        )
                    store_row(target + i * nr, row)
                    check = add_check(check, row)
            panels.checks.at(group, panel, chunk)[0] = lane_sum(check)

    return pack_panels


def _with_adjacent_taps(plan: Plan, weight: Tensor) -> tuple[Tensor, np.ndarray]:
    """As (group, input, output, tap in the order of memory), and where each tap then lies."""
    window = weight.pick([3, 4, 5])
    lowest, beyond = window.span()
    if beyond - lowest != window.size or window.overlaps_itself():
        return _with_adjacent_taps(plan, packed(plan, weight, (0, 2, 1, 3, 4, 5)))
    places = np.dot(window.strides, np.indices(window.shape).reshape(3, -1)) - lowest
    return weight.view((*weight.shape[:3], window.size), (*weight.strides[:3], 1), lowest), places


def pack_panels(plan: Plan, weight: Tensor, blocks: Sequence[Sequence[Term]], vectors: int) -> Panels:
    """`weight` is (group, input, output, d, h, w)."""
    (groups, inputs, outputs), taps, nr = weight.shape[:3], math.prod(weight.shape[3:]), vectors * plan.lanes
    chunk_size = min(ceil_div(_CHUNK_ROWS, taps), inputs)
    shape = groups, ceil_div(outputs, nr), len(blocks), inputs, nr
    tasks = *shape[:2], ceil_div(inputs, chunk_size)
    with plan.packing(weight, math.prod(shape) + math.prod(tasks)) as memory:
        checks = memory.cut(0, math.prod(shape), memory.size).reshaped(tasks)
        panels = Panels(weights=memory.reshaped(shape).array(), checks=checks.array())
        source, places = _with_adjacent_taps(plan, weight)
        terms = _Terms(
            blocks=plan.records(spans(blocks)),
            taps=plan.table(places[[term.tap for block in blocks for term in block]]),
            coefficients=plan.table([term.coefficient for block in blocks for term in block], plan.real),
        )
        work = plan.scratch((plan.workers(checks.size), chunk_size, taps, nr))
        pack = _kernel(vectors, plan.lanes, transposes=taps > 1 or source.strides[2] != 1)
        plan.launch_workers(pack, checks.size, source.array(), terms, work.array(), sizes=panels)
    return panels


def pack_matrices(plan: Plan, matrices: Tensor, vectors: int) -> Array:
    """From (group, k, column)."""
    return pack_panels(plan, matrices.pick([0, 1, 2, None, None, None]), [[Term(0)]], vectors).weights

"""The steps between group norm's passes on a GPU: a team for each group or channel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ...lang import (
    Divisor,
    Kernel,
    NdItem,
    Vec,
    divisor,
    kernel,
    load,
    local_memory,
    splat,
    unravel,
    unrolled,
)
from ...plan import Plan, ceil_div
from ..blocks.reduce.teams import Seat, add_up, team_reducer
from .formulas import Sizes, Tables
from .totals import Partial, centred_sums, join_partials, moment_recorder, store_drift


class _Sizes(NamedTuple):
    norm: Sizes
    totals: int
    entries: int  # of each total
    team: Divisor
    pieces: Divisor
    channels: Divisor
    per_group: Divisor


class Totalling(NamedTuple):
    """`entry(tables, total, index, sizes)` are combined, and go to `record(tables, total, values, sizes)`."""

    fields: int
    entry: Callable[..., Any]
    combine: Callable[[Any, Any], Any]
    record: Callable[..., None]


@functools.cache
def _kernel(totalling: Totalling, group_size: int, real_bytes: int) -> Kernel:
    fields, entry, combine, record = totalling
    reduce, shared_bytes = team_reducer(group_size, combine), fields * group_size * real_bytes

    @unrolled
    def nothing() -> tuple[Vec, ...]:
        return (splat(0.0),) * fields

    @kernel
    def total_up(item: NdItem, t: Tables, s: _Sizes) -> None:
        total, rank = unravel(item.get_global_id(0), (0, s.team))
        values, index = nothing(), rank
        while total < s.totals and index < s.entries:
            values = combine(values, entry(t, total, index, s))
            index += s.team.value
        values = reduce(values, local_memory(shared_bytes), Seat(item.get_local_id(0), rank, s.team.value, 1))
        if total < s.totals and rank == 0:
            record(t, total, values, s.norm)

    return total_up


def plan_totals(
    plan: Plan, totalling: Totalling, tables: Tables, norm: Sizes, totals: int, entries: int
) -> None:
    team = min(1 << (entries - 1).bit_length(), plan.group_size)
    sizes = _Sizes(norm, totals, entries, *map(divisor, (team, norm.pieces, norm.channels, norm.per_group)))
    total_up = _kernel(totalling, plan.group_size, plan.real_bytes)
    plan.launch_groups(total_up, ceil_div(totals * team, plan.group_size), tables, sizes=sizes)


@unrolled
def _partial(t: Tables, group: int, index: int, s: _Sizes) -> Partial:
    partial = load(t.partials + 4 * (group * s.norm.chunks + index), 4)
    return partial[0], partial[1], partial[2], partial[3]


@functools.cache
def moments(eps: float) -> Totalling:
    return Totalling(4, _partial, join_partials, moment_recorder(eps))


@unrolled
def _weighted_sums(t: Tables, group: int, index: int, s: _Sizes) -> tuple[Vec, ...]:
    piece = group * s.norm.chunks + index
    weight = t.weight[unravel(piece, (0, s.channels, s.pieces))[1]]
    return tuple(
        weight * part for part in centred_sums(t, group, t.sums[2 * piece], t.sums[2 * piece + 1], s.norm)
    )


@unrolled
def _sample_sums(t: Tables, channel: int, index: int, s: _Sizes) -> tuple[Vec, Vec]:
    sample, piece = unravel(index, (0, s.pieces))
    row = sample * s.norm.channels + channel
    sums = t.sums + 2 * (row * s.norm.pieces + piece)
    return centred_sums(t, unravel(row, (0, s.per_group))[0], sums[0], sums[1], s.norm)


@unrolled
def _store_parameter_gradients(t: Tables, channel: int, sums: tuple[Vec, Vec], _: Sizes) -> None:
    t.bias_grad[channel], t.weight_grad[channel] = sums


DRIFTS = Totalling(2, _weighted_sums, add_up, store_drift)
PARAMETER_GRADIENTS = Totalling(2, _sample_sums, add_up, _store_parameter_gradients)

"""The total of a group's or a channel's partials: by one work item, or on a GPU by several."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from .... import language as lang
from ....language import Divisor, Kernel, NdItem
from ....planning.plan import Plan, ceil_div
from ...blocks.reduce import Values, across_items, combined, load_values, shared_bytes_for
from ...blocks.work import claiming
from . import Context, Total
from .lines import Partials


def entry_of(total: Total, context: Context, partials: Partials, which: int, index: int) -> Values:
    """The `index`-th partial of a group or of a channel."""
    fields = len(total.reduction.identity)
    if total.by_channel:
        sample, piece = lang.div_mod(index, partials.pieces)
        at = (sample * partials.channels.value + which) * partials.pieces.value + piece
    else:
        at = which * partials.of_group + index
    state = load_values(partials.states + at * fields, 1, fields)
    if not total.weight:
        return state
    weight = total.weight(context, lang.div_mod(lang.div_mod(at, partials.pieces)[0], partials.channels)[1])
    return tuple(weight * field for field in state)


@lang.unrolled
def total_of(
    total: Total, context: Context, partials: Partials, which: int, entries: tuple[int, ...]
) -> Values:
    """Of a group or a channel. `entries` are the first of its partials to take, how many, and their step."""
    first, count, step = entries
    return combined(
        total.reduction, count, lambda i: entry_of(total, context, partials, which, first + i * step), 3
    )


def total_recorder(total: Total) -> Callable[[Context, Partials, int, int], None]:
    @lang.unrolled
    def record(context: Context, partials: Partials, which: int, entries: int) -> None:
        only = functools.partial(entry_of, total, context, partials, which, 0)
        state = lang.branch(
            entries == 1, only, lambda: total_of(total, context, partials, which, (0, entries, 1))
        )
        total.record(context, which, state)

    return record


class _Sizes(NamedTuple):
    totals: int
    entries: int  # of each
    width: Divisor  # on a GPU, the items for each total


@functools.lru_cache(256)
def _kernel(total: Total, group_size: int) -> Kernel:
    """For a CPU if the `group_size` is zero."""
    reduction, record = total.reduction, total_recorder(total)
    shared_bytes = shared_bytes_for(len(reduction.identity), group_size)

    @lang.unrolled
    def record_alone(which: int, _worker: int, context: Context, partials: Partials, s: _Sizes) -> None:
        record(context, partials, which, s.entries)

    @lang.unrolled
    def record_together(index: int, member: int, context: Context, partials: Partials, s: _Sizes) -> None:
        (which, rank), width = lang.div_mod(index, s.width), s.width.value
        count = lang.where(which < s.totals, lang.div_mod(s.entries - rank + width - 1, s.width)[0], 0)
        state = total_of(total, context, partials, which, (rank, count, width))
        state = across_items(reduction, state, member, width, lang.local_memory(shared_bytes))
        lang.when((which < s.totals) & (rank == 0), lambda: total.record(context, which, state))

    @lang.kernel
    def totals_by_items(item: NdItem, context: Context, partials: Partials, s: _Sizes) -> None:
        record_together(item.get_global_id(0), item.get_local_id(0), context, partials, s)

    return totals_by_items if group_size else claiming("totals_by_worker", record_alone)


def plan_total(plan: Plan, total: Total, context: Context, partials: Partials | None) -> None:
    """As a launch of its own. Statistics that are given have no partials."""
    lines, run = context.lines, _kernel(total, plan.group_size * plan.for_gpu)
    partials = partials or Partials.of(plan, lines, 1, None)
    totals, entries = lines.samples * lines.groups, partials.of_group
    if total.by_channel:
        totals, entries = lines.channels, lines.samples * partials.pieces.value
    width = min(1 << (max(entries, 1) - 1).bit_length(), plan.group_size)
    sizes = _Sizes(totals, entries, lang.divisor(width))
    if plan.for_gpu:
        plan.launch_groups(run, ceil_div(totals * width, plan.group_size), context, partials, sizes=sizes)
    else:
        tasks = plan.tasks(totals, parts=plan.device.compute_units)
        plan.launch_workers(run, tasks, tasks, sizes=(context, partials, sizes))

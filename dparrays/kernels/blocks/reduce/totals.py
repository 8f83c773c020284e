"""Combining many states into one: by one work item, or by several items of a work-group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ....lang import (
    Divisor,
    NdItem,
    Pointer,
    barrier,
    branch,
    device_func,
    div_mod,
    divisor,
    kernel,
    local_memory,
    private_array,
    sub_group_rank,
    sub_group_shuffle,
    sub_group_size,
    unrolled,
    when,
    where,
)
from ....plan import Plan, ceil_div
from ..work import my_tasks
from . import Context, Reduction, Total, Values, combine_stored, load_values, start, store_values
from .lines import Lines, Partials

_RUN, _LEVELS = 16, 40  # entries that are combined in a row, and levels of pairs above them


def folder(reduction: Reduction, entry: Callable[..., Values]) -> Callable[[Any, int, int, int], Values]:
    """`fold(arguments, first, stop, step)` combines `entry(*arguments, i)` over a range.

    It does so in pairs, as a binary counter carries, so that rounding errors grow with the logarithm.
    """
    fields = len(reduction.identity)
    stack_size = _LEVELS * fields

    @unrolled
    def include(state: Values, arguments: Any, index: int) -> Values:
        return reduction.combine(state, entry(*arguments, index))

    @device_func
    def fold(arguments: Any, first: int, stop: int, step: int) -> Values:
        stack, depth, runs, state = private_array(stack_size), 0, 0, start(reduction)
        while first < stop:
            if runs:
                store_values(stack + depth * fields, 1, state)
                state, depth = start(reduction), depth + 1
            end = min(first + _RUN * step, stop)
            while first < end:
                state, first = include(state, arguments, first), first + step
            runs += 1
            carries = runs
            while depth and (carries % 2 == 0 or first >= stop):
                depth, carries = depth - 1, carries // 2
                state = combine_stored(reduction, state, stack + depth * fields, 1)
        return state

    return fold


def entry_of(total: Total, context: Context, partials: Partials, which: int, index: int) -> Values:
    """The `index`-th partial of a group or of a channel."""
    fields = len(total.reduction.identity)
    if total.by_channel:
        sample, piece = div_mod(index, partials.pieces)
        at = (sample * partials.channels.value + which) * partials.pieces.value + piece
    else:
        at = which * partials.of_group + index
    state = load_values(partials.states + at * fields, 1, fields)
    if not total.weight:
        return state
    weight = total.weight(context, div_mod(div_mod(at, partials.pieces)[0], partials.channels)[1])
    return tuple(weight * field for field in state)


def total_folder(total: Total) -> Callable[[tuple[Context, Partials, int], int, int, int], Values]:
    return folder(total.reduction, lambda *arguments: entry_of(total, *arguments))


def shared_reals(reals: int, group_size: int) -> int:
    """How many `across_items` needs: a state of so many reals for each sub-group, of at least 16 items."""
    return reals * group_size // 16


@unrolled
def across_items(reduction: Reduction, state: Values, item: int, width: int, shared: Pointer) -> Values:
    """Every item gets the states of its aligned run of `width` items, a power of two, combined.

    Shuffles do it within a sub-group, and again over the sub-groups' results. The whole work-group must call.
    """
    size, fields, lanes = sub_group_size(), len(state), state[0].lanes

    def butterfly(state: Values, width: int) -> Values:
        for distance in (1 << bit for bit in range(size.bit_length() - 1)):
            combined = reduction.combine(state, sub_group_shuffle(state, sub_group_rank() ^ distance))
            state = tuple(where(distance < width, *pair) for pair in zip(combined, state, strict=True))
        return state

    def across_sub_groups() -> Values:
        when(
            sub_group_rank() == 0, lambda: store_values(shared + item // size * fields * lanes, lanes, within)
        )
        barrier()
        source = (item & -width) // size + (sub_group_rank() & (width // size - 1))
        return butterfly(load_values(shared + source * fields * lanes, lanes, fields, lanes), width // size)

    within = butterfly(state, width)
    return branch(width > size, across_sub_groups, lambda: within)


class _Sizes(NamedTuple):
    totals: int
    entries: int  # of each
    width: Divisor  # on a GPU, the items for each total


def plan_total(plan: Plan, total: Total, context: Context, lines: Lines, partials: Partials) -> None:
    """As a launch of its own."""
    reduction, fold, record = total.reduction, total_folder(total), total.record
    shared_bytes = shared_reals(len(reduction.identity), plan.group_size) * plan.real_bytes

    @kernel
    def totals_by_worker(item: NdItem, context: Context, partials: Partials, s: _Sizes) -> None:
        first, stop = my_tasks(item, s.totals)
        for which in range(first, stop):
            record(context, which, fold((context, partials, which), 0, s.entries, 1))

    @kernel
    def totals_by_items(item: NdItem, context: Context, partials: Partials, s: _Sizes) -> None:
        which, rank = div_mod(item.get_global_id(0), s.width)
        state = fold((context, partials, which), rank, s.entries if which < s.totals else 0, s.width.value)
        state = across_items(
            reduction, state, item.get_local_id(0), s.width.value, local_memory(shared_bytes)
        )
        if which < s.totals and rank == 0:
            record(context, which, state)

    totals, entries = lines.samples * lines.groups, partials.of_group
    if total.by_channel:
        totals, entries = lines.channels, lines.samples * partials.pieces.value
    width = min(1 << (max(entries, 1) - 1).bit_length(), plan.group_size)
    sizes = _Sizes(totals, entries, divisor(width))
    if plan.for_gpu:
        groups = ceil_div(totals * width, plan.group_size)
        plan.launch_groups(totals_by_items, groups, context, partials, sizes=sizes)
    else:
        plan.launch_workers(totals_by_worker, totals, context, partials, sizes=sizes)

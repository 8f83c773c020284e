"""Plans a task for a new size without its planner, by replaying the arithmetic that the planner did.

A planner is run once more on symbolic sizes, so its arithmetic and its decisions go on a tape. Wherever the
decisions come out the same, so does the plan, but for numbers that the tape gives in a fifth of the time. A
planner that needs a size as a plain integer is not replayed, unless it uses `planning/deferral.py` for that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..layout import Tensor, TensorMap
from .symbols import Size, Symbols, resolver, sizes_in

if TYPE_CHECKING:
    from .tasks import Planned

Planner = Callable[[Sequence[Any]], "Planned"]

_MOST_TAPES = 8
_FIRST_TRIES, _HITS_FOR_A_TRY = 3, 3  # a recording takes about as long as three plans


def _code(planned: Planned) -> object:
    """What a tape takes over from its model, as far as symbols could have changed it."""
    return planned.needs, [
        (each.kernel.fingerprint, each.index_bits, each.group_size, each.resident_groups, each.most_groups)
        for each, _ in planned.launches
    ]


def contents(planned: Planned) -> object:
    """All that a run depends on. Of a plain tensor, a kernel is given only its address."""
    launches = [
        (each.groups, each.tasks, list(spots), [x.dtype if type(x) is Tensor else x for x in each.leaves])
        for each, spots in planned.launches
    ]
    sizes = planned.elements, planned.scratch_bytes, planned.counter_bytes
    return planned.kernel, _code(planned), planned.tables, sizes, launches


class _Tape:
    def __init__(self, plan: Planner, sizes: Sequence[Any], model: Planned) -> None:
        """`model` is the plan for these sizes. It raises a `TypeError` if the planner cannot be followed."""
        self.symbols, self.model = Symbols(sizes, may_pin=False), model
        traced = plan(self.symbols.given)
        if any(type(x) is TensorMap for each, _ in traced.launches for x in each.tensors):
            raise TypeError("a tensor map holds its shape")
        totals = traced.elements, traced.scratch_bytes, traced.counter_bytes, traced.open_tables
        self.totals, self.fixed_tables = resolver(totals), traced.tables
        parts = [(each.groups, each.tasks, spots) for each, spots in traced.launches]
        leaves = [{i: x for i, x in enumerate(each.leaves) if type(x) is Size} for each, _ in traced.launches]
        self.launches = [
            (resolver(part), [(i, x.place) for i, x in own.items()])
            for part, own in zip(parts, leaves, strict=True)
        ]
        self.symbols.close(sizes_in([totals, parts, [[*own.values()] for own in leaves]]))
        again = _code(traced) == _code(model) and self.play(sizes)
        if not again or contents(again) != contents(model):
            raise TypeError("the planner tells symbols from integers")

    def play(self, sizes: Sequence[Any]) -> Planned | None:
        try:
            if (values := self.symbols.evaluate(sizes)) is None:
                return None
        except TypeError:  # at these sizes, a deferred function needs more than its operands
            return None
        planned = object.__new__(type(self.model))
        vars(planned).update(vars(self.model), launches=[])
        planned.elements, planned.scratch_bytes, planned.counter_bytes, open_tables = self.totals(values)
        if open_tables:
            planned.tables, planned.uploaded = self.fixed_tables.copy(), (None, 0)
        for start, data in reversed(open_tables):
            planned.tables[start:start] = data
        for (model, _), (resolve, changing) in zip(self.model.launches, self.launches, strict=True):
            (groups, tasks, spots), leaves = resolve(values), list(model.leaves)
            for i, place in changing:
                leaves[i] = values[place]
            planned.launches.append((model.with_numbers(groups, tasks, leaves), spots))
        return planned


class Replays:
    """The tapes of one task. Its first size records none, and decisions that keep changing soon end that."""

    def __init__(self) -> None:
        self.tapes: list[_Tape] = []
        self.credit, self.is_first = _FIRST_TRIES * _HITS_FOR_A_TRY, True

    def plan(self, plan: Planner, sizes: Sequence[Any]) -> Planned:
        for tape in self.tapes:
            if planned := tape.play(sizes):
                self.credit += 1
                return planned
        planned = plan(sizes)
        if self.credit >= _HITS_FOR_A_TRY and not self.is_first:
            self.credit -= _HITS_FOR_A_TRY
            try:
                self.tapes = [_Tape(plan, sizes, planned), *self.tapes[: _MOST_TAPES - 1]]
            except (AttributeError, TypeError, ValueError):  # it did what only an integer can
                self.credit = self.credit if self.tapes else 0
        self.is_first = False
        return planned

"""Evaluates a formula at one place of its loop nest, while a kernel compiles.

A cell is one position of the short axes. A step has one vector, in registers, for each cell of those that it
depends on. It is worked out in the outermost loop that can, and inner loops inherit it.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from .... import language as lang
from ....language import Pointer, Vec
from ....language.complaints import Complaint
from ....language.typed import as_index, cast, kind_of, lane_numbers
from ....layout import Shape
from ....scalars.formulas import INNER, ROW, TABLE, Fold, apply, tables_of, upstream, value_of
from ..loops import RUN, Values, iterate
from .access import Lanes
from .nest import Arguments, Axis, Form

Cells = dict[Shape, Any]


def axes_of_steps(form: Form) -> list[set[Axis]]:
    axes: list[set[Axis]] = []
    for name, _, operands, detail in form.formula:
        own = set(form.operands[detail].axes) if name == "input" else set()
        folded = {detail.loop, *detail.short} if name == "reduce" else set()
        axes.append(own.union(*(axes[at] for at in operands)) - folded)
    return axes


def _advanced(start: Any, position: Sequence[int], strides: Sequence[int]) -> Any:
    """Positions have 64 bits, however narrow a kernel's indices are."""
    pairs = zip(position, strides, strict=False)
    if isinstance(start, Pointer):
        return start + sum(i * stride for i, stride in pairs)
    return sum((cast(i, "int64") * cast(stride, "int64") for i, stride in pairs), start)


def _better(kind: str, first: Values, second: Values) -> Values:
    """Of two values with their positions. NaN beats all others, and a tie goes to the earlier position."""
    (a, at), (b, other) = first, second
    beats, loses = (b > a, b < a) if kind == "argmax" else (b < a, b > a)
    if a.kind == "real":
        beats, loses = beats | ((b != b) & (a == a)), loses | ((a != a) & (b == b))
    wins = beats | ((other < at) & (loses ^ True))
    return lang.where(wins, b, a), lang.where(wins, other, at)


def _combined(kind: str, first: Values, second: Values) -> Values:
    if kind == "exp_sum":  # a maximum, and the sum of exponentials relative to it
        (a, total), (b, other) = first, second
        ratio = lang.fast_exp(lang.where(a == b, 0.0, -lang.fabs(a - b)))
        return lang.maximum(a, b), lang.where(
            a < b, lang.fma(total, ratio, other), lang.fma(other, ratio, total)
        )
    if len(first) > 1:
        return _better(kind, first, second)
    return (apply(kind, first[0].kind, (*first, *second)),)


def _identity(kind: str, dtype: str, lanes: int) -> Values:
    low, high = (-math.inf, math.inf) if dtype == "real" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if kind == "exp_sum":
        return cast(low, dtype, lanes), cast(0, dtype, lanes)
    number = {"add": 0, "mul": 1, "minimum": high, "argmin": high}.get(kind, low)
    return cast(number, dtype, lanes), *([cast(2**63 - 1, "int64", lanes)] if kind.startswith("arg") else [])


def _check(complaint: Complaint, count: int | None, holds: Vec, value: Vec) -> None:
    """Lanes from `count` on hold no element."""
    lanes = max(holds.lanes, value.lanes)
    fails = cast(holds, "bool", lanes) ^ True
    flags = cast(fails if count is None else fails & lang.lanes_between(0, count, lanes), "int32")

    def complain() -> None:
        wrong = lang.where(flags != 0, cast(value, "int64", lanes), -(2**63))
        complaint.unless(False, as_index(lang.lane_reduce(wrong, lang.larger)))

    lang.when(lang.lane_reduce(flags, operator.or_) != 0, complain)


class Elements:
    """The arrays' addresses at one place, and the steps that are known there. Moving on gives a copy."""

    def __init__(self, form: Form, arguments: Arguments) -> None:
        starts = tuple(x if isinstance(x, Pointer) else cast(x, "int64") for x in arguments.starts)
        self.form, self.arguments, self.axes = form, arguments._replace(starts=starts), axes_of_steps(form)
        self.count: int | None = None  # of the lanes that hold an element, unless all do
        self.known: dict[int, Cells] = {}
        self.outside = {ROW, INNER}  # the loops that it has not entered

    def at(
        self, position: Sequence[int], axis: int = 0, count: int | None = None, loop: str = ""
    ) -> Elements:
        """Further on along the axes from this one on."""
        return self._moved(position, [strides[axis:] for strides in self.arguments.strides], count, loop)

    def along_lanes(self, skip: int, count: int | None) -> Elements:
        form = self.form
        pairs = zip((*form.operands, *form.results), self.arguments.strides, strict=True)
        return self._moved(
            [skip], [[s[form.lane_axis] if x.pitch is None else x.pitch] for x, s in pairs], count
        )

    def _moved(
        self, position: Sequence[int], strides: Sequence[Any], count: int | None, loop: str = ""
    ) -> Elements:
        moved, pairs = copy.copy(self), zip(self.arguments.starts, strides, strict=True)
        starts = tuple(_advanced(start, position, steps) for start, steps in pairs)
        moved.arguments, moved.known = self.arguments._replace(starts=starts), dict(self.known)
        moved.count, moved.outside = self.count if count is None else count, self.outside - {loop}
        return moved

    def cells(self, axes: Collection[Axis]) -> Iterable[Shape]:
        sizes = enumerate(self.form.short, -len(self.form.short))
        return itertools.product(*(range(n if axis in axes else 1) for axis, n in sizes))

    def value(self, step: int, cell: Shape) -> Any:
        return self.known[step][tuple(i * (a in self.axes[step]) for a, i in enumerate(cell, -len(cell)))]

    def evaluate(self, wanted: Iterable[int]) -> None:
        """These steps and their operands, as far as the loops that it is in allow."""
        formula = self.form.formula
        for at in upstream(formula, wanted, self.known):
            step = formula[at]
            if self.axes[at] & self.outside or step.name == "result":
                continue
            if step.name == "input":
                self.known[at] = self._load(step.detail, step.dtype)
            elif step.name == "reduce":
                self._reduce(at)
            else:
                self.known[at] = {cell: self._work_out(at, cell) for cell in self.cells(self.axes[at])}

    def load(self, wanted: Iterable[int]) -> None:
        """Only the inputs of these steps, so that a GPU has them all under way at once."""
        formula = self.form.formula
        self.evaluate(at for at in upstream(formula, wanted, self.known) if formula[at].name == "input")

    def _work_out(self, at: int, cell: Shape) -> Any:
        formula, a = self.form.formula, self.arguments
        step = formula[at]
        operands = [self.value(operand, cell) for operand in step.operands]
        if step.name == "check":
            _check(a.complaints[sum(s.name == "check" for s in formula[:at])], self.count, *operands)
        elif step.name == "read":
            depth = a.depths[tables_of(formula).index(formula[step.operands[0]].detail)]
            sources = (formula[i] for i in upstream(formula, step.operands[1:]))
            loads = any(s.name == "input" and isinstance(a.starts[s.detail], Pointer) for s in sources)
            return cast(operands[0].read(depth, operands[1], may_count_up=not loads), step.dtype)
        return value_of(step, operands, a.parameters)

    def _lanes(self, index: int, cell: Shape, dtype: str) -> Lanes:
        form, start, strides = self.form, self.arguments.starts[index], self.arguments.strides[index]
        first = _advanced(start, cell, strides[-len(cell) :]) if any(cell) else start
        pitch = (*form.operands, *form.results)[index].pitch
        return Lanes(first, strides[form.lane_axis], pitch, form.lanes, self.count, dtype == "real")

    def _weave(self, woven: int, cell: Shape) -> list[Shape]:
        """The cells whose elements lie side by side, from this one's on."""
        before, after = cell[:woven], cell[woven:][1:]
        return [(*before, i, *after) for i in range(self.form.short[woven])]

    def _load(self, index: int, dtype: str) -> Cells:
        (pitch, woven, axes), cells = self.form.operands[index], Cells()
        for cell in self.cells(set(axes) - {0 if dtype == TABLE else woven}):
            source = self._lanes(index, cell, dtype)
            if dtype == TABLE:
                cells[cell] = source
            elif not isinstance(source.first, Pointer):
                numbers = lane_numbers(1 if pitch == 0 else source.lanes)
                cells[cell] = source.first + numbers * cast(source.stride, "int64")
            elif woven:
                cells |= zip(self._weave(woven, cell), source.load_woven(pitch or 0), strict=True)
            else:
                cells[cell] = source.load()
        return cells

    def store(self, results: Sequence[int]) -> None:
        """Every load comes before the first store, since a result may lie on an operand."""
        formula, first = self.form.formula, len(self.form.formula) - len(self.form.results)
        self.evaluate(results)
        for at in results:
            (_, dtype, (source,), _), (_, woven, axes) = formula[at], self.form.results[at - first]
            for cell in self.cells(set(axes) - {woven}):
                target = self._lanes(len(self.form.operands) + at - first, cell, dtype)
                if woven:
                    target.store_woven([self.value(source, each) for each in self._weave(woven, cell)])
                else:
                    target.store(self.value(source, cell))

    def _reduce(self, at: int) -> None:
        """Over short axes, or the inner one. The row's reductions are for the kernel to make."""
        fold: Fold = self.form.formula[at].detail
        folds, length = Folds(self, [at]), self.arguments.inner_length
        if not fold.loop:
            folds.conclude(folds.entry(self))
            return
        axis, empty = -1 - len(self.form.short), folds.empty(self.form.lanes)

        def include_run(total: Values, run: int) -> Values:
            def include(state: Values, i: int) -> Values:
                return folds.combine(state, folds.entry(self.at((i,), axis, loop=INNER)))

            stop = lang.minimum((run + 1) * RUN, length)
            return folds.combine(total, iterate(run * RUN, stop, empty, include))

        folds.conclude(iterate(0, lang.blocks_in(length, RUN), empty, include_run))


class Folds:
    """Reductions that share a loop. Their state is one flat tuple, with a field or two for each cell."""

    def __init__(self, home: Elements, steps: Sequence[int]) -> None:
        self.home, self.formula = home, home.form.formula
        self.members = [(at, cell) for at in steps for cell in home.cells(home.axes[at])]
        self.operands = [operand for at in steps for operand in self.formula[at].operands]

    def _type(self, at: int) -> str:
        dtype = self.formula[self.formula[at].operands[0]].dtype
        return "uint8" if dtype == "bool" else kind_of(dtype)

    def _apart(self, state: Values) -> list[Values]:
        fields = iter(state)
        return [tuple(next(fields) for _ in self.formula[at].operands) for at, _ in self.members]

    def empty(self, lanes: int) -> Values:
        kinds = ((self.formula[at].detail.kind, self._type(at)) for at, _ in self.members)
        return tuple(field for kind, dtype in kinds for field in _identity(kind, dtype, lanes))

    def combine(self, first: Values, second: Values) -> Values:
        pairs = zip(self.members, self._apart(first), self._apart(second), strict=True)
        return tuple(x for (at, _), a, b in pairs for x in _combined(self.formula[at].detail.kind, a, b))

    def entry(self, elements: Elements) -> Values:
        """The state of these elements alone."""
        elements.evaluate(self.operands)
        state: list[Vec] = []
        for at, cell in self.members:
            _, _, operands, fold = self.formula[at]
            types = self._type(at), "int64" if fold.kind.startswith("arg") else "real"
            entries = [
                tuple(
                    cast(elements.value(x, place), dtype) for x, dtype in zip(operands, types, strict=False)
                )
                for place in (tuple(map(operator.add, cell, other)) for other in elements.cells(fold.short))
            ]
            combine: Callable[[Values, Values], Values] = functools.partial(_combined, fold.kind)
            state += functools.reduce(combine, entries)
        return tuple(state)

    def conclude(self, state: Values) -> None:
        for (at, cell), fields in zip(self.members, self._apart(state), strict=True):
            value = cast(fields[-1], self.formula[at].dtype)
            self.home.known[at] = self.home.known.get(at, {}) | {cell: value}

"""One axis of a resampling as a sparse matrix, and the sums along it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ....lang import (
    Pointer,
    Vec,
    blocks_in,
    fma,
    join,
    load,
    private_array,
    repeat,
    shuffle,
    splat,
    store,
    unrolled,
)
from ....layout import Space
from ....plan import Plan, round_up
from ..reduce.sums import Sum, add
from ..work import Address

if TYPE_CHECKING:
    from numpy.typing import NDArray

_UNROLLED = (1, 2, 4)  # numbers of taps
_REPEATS = (1, 2, 4, 8)
_WIDEST = 16  # lanes, to which tables are padded

Reader = Callable[[Pointer, Any, Any, Any], Vec]  # (x, the output's (d, h, w), lanes to read, sizes)


class Taps(NamedTuple):
    """Output `i` is the sum over `k` of `weights[i, k] * x[sources[i, k]]`."""

    sources: NDArray[np.int64]
    weights: NDArray[np.float64]

    @classmethod
    def picking(cls, sources: NDArray[Any]) -> Taps:
        return cls(sources.astype(np.int64)[:, None], np.ones((len(sources), 1)))

    def repeats(self, times: int) -> bool:
        """Whether it is a copy of each input in turn, so many times over."""
        picks = self.sources.shape[1] == 1 and times in _REPEATS and (self.weights == 1).all()
        return bool(picks and (self.sources[:, 0] == np.arange(len(self.sources)) // times).all())


class Form(NamedTuple):
    """What a kernel compiles in of an axis."""

    taps: int  # of every output, or 0 if the table says
    copies: bool = False  # whether there is one tap, of weight 1
    repeats: int = 0  # if set, output i copies input i // repeats


class Table(NamedTuple):
    """An output's taps are `pitch` apart, from its own index on, or from `starts` if their number varies."""

    starts: Address
    sources: Address
    weights: Address
    pitch: int


Forms = tuple[Form, ...]  # of d, h and w


class Reading(NamedTuple):
    tables: tuple[Table, ...]  # of d, h and w
    steps: Space  # x's strides


def tabulate(plan: Plan, taps: Taps, inputs: int, transposed: bool, unrolls: bool) -> tuple[Form, Table]:
    """With `transposed`, of the sums that lead from the outputs back to the `inputs`."""
    sources, weights = taps.sources.ravel(), taps.weights.ravel()
    counts = np.full(len(taps.sources), taps.sources.shape[1])
    if transposed:
        order, counts = np.argsort(sources, kind="stable"), np.bincount(sources, minlength=inputs)
        sources, weights = order // taps.sources.shape[1], weights[order]
    count, outputs = int(counts[0]), len(counts)
    if not (unrolls and count in _UNROLLED and (counts == count).all()):
        starts = plan.table(np.r_[0, counts.cumsum()])
        return Form(0), Table(starts, plan.table(sources), plan.table(weights, plan.real), pitch=1)
    copies = count == 1 and bool((weights == 1).all())
    repeats = next(filter(Taps.picking(sources).repeats, _REPEATS), 0) if copies else 0
    pitch = round_up(outputs, _WIDEST)

    def by_tap(values: NDArray[Any], dtype: str) -> Address:
        return plan.table(np.pad(values.reshape(outputs, count).T, [(0, 0), (0, pitch - outputs)]), dtype)

    places = by_tap(sources, "int32" if sources.max() < 2**31 else "int64")
    return Form(count, copies, repeats), Table(places, places, by_tap(weights, plan.real), pitch)


def loader(lanes: int) -> Reader:
    @unrolled
    def read(x: Pointer, _at: Any, count: int | None, _s: Any) -> Vec:
        return load(x, lanes, count)

    return read


def summed(axis: int, form: Form, lanes: int, inner: Reader) -> Reader:
    """The weighted sum of what `inner` reads at each tap along an axis. Sizes have `tables` and `steps`."""

    @unrolled
    def tap(x: Pointer, entry: int, at: Any, count: int | None, s: Any) -> tuple[Vec, Vec]:
        table = s.tables[axis]
        return table.weights[entry], inner(x + table.sources[entry] * s.steps[axis], at, count, s)

    @unrolled
    def fixed_sum(x: Pointer, at: Any, count: int | None, s: Any) -> Vec:
        if form.repeats:
            return inner(x + at[axis] // form.repeats * s.steps[axis], at, count, s)
        taps = [tap(x, at[axis] + k * s.tables[axis].pitch, at, count, s) for k in range(form.taps)]
        return _dot(form, taps)

    @unrolled
    def varying_sum(x: Pointer, at: Any, count: int | None, s: Any) -> Vec:
        starts, total, excess = s.tables[axis].starts, private_array(lanes), private_array(lanes)

        def keep(sum_so_far: Sum) -> None:
            store(total, sum_so_far[0])
            store(excess, sum_so_far[1])

        def add_tap(entry: int) -> None:
            weight, value = tap(x, entry, at, count, s)
            keep(add((load(total, lanes), load(excess, lanes)), weight * value))

        keep((splat(0.0, lanes), splat(0.0, lanes)))
        repeat(starts[at[axis]], starts[at[axis] + 1], add_tap)
        return load(total, lanes)

    return fixed_sum if form.taps else varying_sum


def along_row(form: Form, lanes: int) -> Reader:
    """Sums along w, for outputs in adjacent lanes. The inputs are adjacent too."""
    if lanes == 1:
        return summed(2, form, 1, loader(1))

    @unrolled
    def read(x: Pointer, at: Any, count: int | None, s: Any) -> Vec:
        table, column = s.tables[2], at[2]
        if 0 < form.repeats <= lanes:
            needed = None if count is None else blocks_in(count, form.repeats)
            inputs = load(x + column // form.repeats, lanes // form.repeats, needed)
            return shuffle(inputs, inputs, [lane // form.repeats for lane in range(lanes)])
        entries = [column + k * table.pitch for k in range(form.taps)]
        values = [join([x[table.sources[entry + lane]] for lane in range(lanes)]) for entry in entries]
        return _dot(form, [(load(table.weights + e, lanes), v) for e, v in zip(entries, values, strict=True)])

    return read


def _dot(form: Form, taps: list[tuple[Vec, Vec]]) -> Vec:
    (weight, value), *others = taps
    total = value if form.copies else weight * value
    for weight, value in others:
        total = fma(weight, value, total)
    return total

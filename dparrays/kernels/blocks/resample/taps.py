"""One axis of a resampling as a sparse matrix, and the sums along it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .... import language as lang
from ....language import Pointer, Vec
from ....layout import Space
from ....planning.plan import Plan, round_up
from ..loops import Values, iterate
from ..reduce.sums import add
from ..work import Address

if TYPE_CHECKING:
    from numpy.typing import NDArray

_UNROLLED = (1, 2, 4)  # numbers of taps
_REPEATS = (1, 2, 4, 8)
_WIDEST = 16  # lanes, to which tables are padded

Read = Callable[[Pointer, Any], Vec]  # from x, and the lanes to read or None for all
Reader = Callable[[Any, "Reading"], Read]  # looks up the taps of an output (d, h, w), which many reads share


class Taps(NamedTuple):
    """Output `i` is the sum over `k` of `weights[i, k] * x[sources[i, k]]`."""

    sources: NDArray[np.int64]
    weights: NDArray[np.float64]
    scale: float | None = None  # if it is the same at every size, a kernel may be compiled for it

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
    enlarges: int = 0  # if set, the sources are `enlarged_sources` for this factor


class Table(NamedTuple):
    """An output's taps are `pitch` apart, from its own index on, or from `starts` if their number varies."""

    starts: Address
    sources: Address
    weights: Address
    pitch: int
    cells: int  # up to the last source


Forms = tuple[Form, ...]  # of d, h and w


class Reading(NamedTuple):
    tables: tuple[Table, ...]  # of d, h and w
    steps: Space  # x's strides


def enlarged_sources(outputs: NDArray[np.int64], taps: int, factor: int) -> NDArray[np.int64]:
    """Of two or four taps around the centres of cells, before they are clipped at the far end."""
    cells = (outputs[:, None] - factor // 2) // factor
    return np.maximum(cells, 0) + np.arange(2) if taps == 2 else np.maximum(cells + np.arange(-1, 3), 0)


def _enlargement(taps: Taps) -> int:
    outputs, count = taps.sources.shape
    if taps.scale not in _REPEATS[1:] or count not in (2, 4):
        return 0
    factor = int(taps.scale)
    regular = np.minimum(enlarged_sources(np.arange(outputs), count, factor), outputs // factor - 1)
    return factor if (taps.sources == regular).all() else 0


def tabulate(plan: Plan, taps: Taps, inputs: int, transposed: bool, unrolls: bool) -> tuple[Form, Table]:
    """With `transposed`, of the sums that lead from the outputs back to the `inputs`."""
    sources, weights = taps.sources.ravel(), taps.weights.ravel()
    counts = np.full(len(taps.sources), taps.sources.shape[1])
    if transposed:
        order, counts = np.argsort(sources, kind="stable"), np.bincount(sources, minlength=inputs)
        sources, weights = order // taps.sources.shape[1], weights[order]
    count, outputs, cells = int(counts[0]), len(counts), int(sources.max()) + 1
    if not (unrolls and count in _UNROLLED and (counts == count).all()):
        starts = plan.table(np.r_[0, counts.cumsum()])
        return Form(0), Table(starts, plan.table(sources), plan.table(weights, plan.real), 1, cells)
    copies = count == 1 and bool((weights == 1).all())
    repeats = next(filter(Taps.picking(sources).repeats, _REPEATS), 0) if copies else 0
    pitch = round_up(outputs, _WIDEST)

    def by_tap(values: NDArray[Any], dtype: str) -> Address:
        padded = np.zeros((count, pitch), dtype)
        padded[:, :outputs] = values.reshape(outputs, count).T
        return plan.table(padded, dtype)

    places = by_tap(sources, "int32" if cells <= 2**31 else "int64")
    form = Form(count, copies, repeats, 0 if transposed else _enlargement(taps))
    return form, Table(places, places, by_tap(weights, plan.real), pitch, cells)


def loader(lanes: int) -> Reader:
    return lambda _at, _s: lambda x, count: lang.load(x, lanes, count)


def at_once(reader: Reader) -> Callable[[Pointer, Any, Reading], Vec]:
    """For a kernel's own body, which cannot hold a `Read`."""
    return lang.unrolled(lambda x, at, s: reader(at, s)(x, None))


def summed(axis: int, form: Form, lanes: int, inner: Reader) -> Reader:
    """The weighted sum of what `inner` reads at each tap along an axis."""

    def tap(entry: int, s: Reading) -> tuple[Vec, int]:
        return s.tables[axis].weights[entry], s.tables[axis].sources[entry] * s.steps[axis]

    def fixed_sum(at: Any, s: Reading) -> Read:
        read = inner(at, s)
        if form.repeats:
            return lambda x, count: read(x + at[axis] // form.repeats * s.steps[axis], count)
        taps = [tap(at[axis] + k * s.tables[axis].pitch, s) for k in range(form.taps)]
        return lambda x, count: dot(form, [(weight, read(x + place, count)) for weight, place in taps])

    def varying_sum(at: Any, s: Reading) -> Read:
        read, (first, stop) = inner(at, s), (s.tables[axis].starts[at[axis] + i] for i in (0, 1))

        def total(x: Pointer, count: int | None) -> Vec:
            def add_tap(so_far: Values, entry: int) -> Values:
                weight, place = tap(entry, s)
                return add((so_far[0], so_far[1]), weight * read(x + place, count))

            return iterate(first, stop, (lang.splat(0.0, lanes),) * 2, add_tap)[0]

        return total

    return fixed_sum if form.taps else varying_sum


def over_planes(forms: Forms, lanes: int, inner: Reader) -> Reader:
    """The sums along d and h."""
    return summed(0, forms[0], lanes, summed(1, forms[1], lanes, inner))


def along_row(form: Form, lanes: int) -> Reader:
    """Sums along w, for outputs in adjacent lanes. The inputs are adjacent too."""
    if lanes == 1:
        return summed(2, form, 1, loader(1))

    def repeated(column: int, x: Pointer, count: int | None) -> Vec:
        needed = None if count is None else lang.blocks_in(count, form.repeats)
        inputs = lang.load(x + column // form.repeats, lanes // form.repeats, needed)
        return lang.shuffle(inputs, inputs, [lane // form.repeats for lane in range(lanes)])

    def gathered(column: int, table: Table, x: Pointer, _count: int | None) -> Vec:
        entries = [column + k * table.pitch for k in range(form.taps)]
        values = [lang.join([x[table.sources[entry + lane]] for lane in range(lanes)]) for entry in entries]
        return dot(
            form, [(lang.load(table.weights + e, lanes), v) for e, v in zip(entries, values, strict=True)]
        )

    if 0 < form.repeats <= lanes:
        return lambda at, _s: functools.partial(repeated, at[2])
    return lambda at, s: functools.partial(gathered, at[2], s.tables[2])


def dot(form: Form, taps: list[tuple[Vec, Vec]]) -> Vec:
    (weight, value), *others = taps
    total = value if form.copies else weight * value
    for weight, value in others:
        total = lang.fma(weight, value, total)
    return total

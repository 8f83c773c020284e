"""A tile of a stencil's results, kept in registers. Each axis either loops over its taps or unrolls them.

    for each tap (d, h, w) of the axes that loop:
        for each input that the unrolled taps need:  load it, once
            for each unrolled tap that joins it to a result of the tile:  include it
    store the results

That is one operation for each tap and vector of results. With n results and k unrolled taps along an axis,
n * k of them share n + k - 1 loads. Memory sees each array once.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .... import language as lang
from ....language import Array, Pointer, Vec
from ....layout import Axes, Shape, Space, Tensor
from ....planning.plan import Plan, ceil_div
from ....problems import Window
from ..copy import plan_copy
from ..epilogue import Output, apart, finisher, output
from ..loops import RUN, Values, iterate
from ..padding import plain_writer, plan_plain_sum
from ..reduce.sums import is_finite
from ..windows import Reach, pair, phase_taps, reach
from . import Arithmetic, Combiner, Place, Stencil

_LONGEST_UNROLLED, _MOST_PHASES = 32, 16
Reader = Callable[[int, int], Values]  # the prepared input so many rows and columns from a corner
Step = Callable[[Values, Axes, Space, int], Values]  # of a state, the inputs' corner, the taps, their number


class Span(NamedTuple):
    """How a tile covers one axis. An `up_stride` splits the results into phases, each with its own taps."""

    window: Window
    positions: int = 1  # vectors of each phase
    phases: tuple[tuple[tuple[int, int], ...], ...] = ()  # their (tap, shift) pairs, if they are unrolled
    lanes: int = 1  # that run along this axis
    spacing: int = 1  # of the positions: if it is the dilation, they share their inputs

    @classmethod
    def of(
        cls, window: Window, padding: int, positions: int = 1, lanes: int = 1, unroll: bool = True
    ) -> Span:
        """Whole strides of padding only shift the input, so they stay out of the compiled code."""
        fits = window.size <= _LONGEST_UNROLLED and window.up_stride <= _MOST_PHASES
        if (unroll and fits) or (lanes > 1 and window.up_stride > 1):
            return cls(
                window, positions, tuple(map(tuple, phase_taps(window, padding % window.up_stride))), lanes
            )
        # Positions share one loop, which runs through all the cells between their windows.
        are_near = window.up_stride == 1 and window.down_stride <= _LONGEST_UNROLLED
        return cls(window, positions if are_near else 1, (), lanes)

    @property
    def taps(self) -> int:
        """How many are unrolled."""
        return self.window.size if self.phases else 1

    @property
    def phase_count(self) -> int:
        return len(self.phases) or 1

    @property
    def extent(self) -> int:
        return self.positions * self.lanes * self.phase_count

    @property
    def overhangs(self) -> bool:
        """Whether it may read outside the image. A loop for a single result skips such taps."""
        return bool(self.phases) or self.extent > 1

    @property
    def firsts(self) -> list[int]:
        """Where each vector of results starts."""
        pitch = self.lanes * self.spacing * self.phase_count
        return [m * pitch + phase for m in range(self.positions) for phase in range(self.phase_count)]

    @property
    def links(self) -> list[tuple[int, int, int]]:
        """Each (input, unrolled tap, vector of results) that belong together."""
        pitch, phases = self.lanes * self.spacing * self.window.down_stride, self.phases or (((0, 0),),)
        pairs = enumerate(itertools.product(range(self.positions), phases))
        return [(m * pitch + shift, tap, result) for result, (m, taps) in pairs for tap, shift in taps]

    def tiles(self, size: int) -> int:
        whole, rest = divmod(size, self.extent * self.spacing)
        return whole * self.spacing + min(rest, self.spacing)

    def first(self, tile: int) -> int:
        return tile // self.spacing * (self.extent * self.spacing) + tile % self.spacing

    def loop(self, first: int, origin: int, inputs: int) -> Reach:
        """The inputs and taps that `links` count from, for the tile that starts at `first`."""
        if self.phases:
            return Reach(1, first // self.phase_count * self.window.down_stride + origin, 0, 0, 0)
        behind = (self.extent - 1) * self.window.down_stride
        reached = reach(first, origin + behind, inputs + behind, self.window)
        return reached._replace(source=reached.source - behind)


class Source(NamedTuple):
    """What a tile reads."""

    images: Sequence[Array]
    corner: Axes
    combiner: Combiner
    context: Any
    zeros: tuple[Pointer, ...] = ()  # a line of them, if that may be read for one beyond the border


class Tile(NamedTuple):
    spans: tuple[Span, Span, Span]  # along d, which always loops, h and w
    lanes: int  # channels, unless they run along w
    order: Shape  # in which tiles are numbered
    reading: Callable[[Tile, Source, Callable[[Reader], Values]], Values]  # calls its last argument
    ragged: bool = False  # whether the last vector of channels may be partial

    @property
    def along_row(self) -> bool:
        return self.spans[2].lanes > 1

    @property
    def channels(self) -> int:
        return 1 if self.along_row else self.lanes

    @property
    def links(self) -> list[tuple[tuple[int, int], tuple[int, int], tuple[int, int]]]:
        """As a span's, with (h, w) for each number, in the order of the inputs."""
        _, high, wide = self.spans
        return sorted(((i, j), (kh, kw), (a, b)) for i, kh, a in high.links for j, kw, b in wide.links)

    def counts(self, shape: Shape) -> Axes:
        return Axes(shape[0], ceil_div(shape[1], self.channels), *map(Span.tiles, self.spans, shape[2:]))

    def grid(self, shape: Shape) -> Shape:
        return tuple(self.counts(shape)[axis] for axis in self.order)

    def locate(self, coordinates: Sequence[int]) -> Axes:
        n, c, *others = (coordinates[self.order.index(axis)] for axis in range(5))
        return Axes(n, c * self.channels, *map(Span.first, self.spans, others))

    def channels_left(self, channel: int, channels: int) -> int | None:
        return channels - channel if self.ragged else None

    def origin(self, padding: Space) -> Space:
        """On the host. Whole strides of padding only shift the input."""
        return Space(*(cells // span.phase_count for span, cells in zip(self.spans, padding, strict=True)))

    def over_taps(self, at: Axes, origin: Space, size: Axes, state: Values, step: Step) -> Values:
        """Loop over the taps that are not unrolled, for the tile at `at` and an input of this size."""
        loops = list(map(Span.loop, self.spans, at[2:], origin, size[2:]))

        def run(indices: Shape, state: Values) -> Values:
            if len(indices) == 3:
                corner, looped = zip(*map(pair, loops, indices), strict=True)
                number = (indices[0] * loops[1].count + indices[1]) * loops[2].count + indices[2]
                return step(state, Axes(at.n, at.c, *corner), Space(*looped), number)
            if self.spans[len(indices)].phases:
                return run((*indices, 0), state)
            return iterate(0, loops[len(indices)].count, state, lambda state, i: run((*indices, i), state))

        return run((), state)


class Operands(NamedTuple):
    images: tuple[Array, ...]
    weight: Any  # an array, like the bias, if there is one
    bias: Any
    out: Output
    shape: Axes  # of y
    y_strides: Shape
    residual_strides: Shape
    origin: Space
    context: Any
    zeros: tuple[Any, ...] = ()
    plain: Any = ()  # with a weight, the `PlainSum` for when that is not finite


def _arranged(plan: Plan, tile: Tile, weight: Tensor) -> Tensor:
    """With adjacent channels if those are the lanes. Along a row as dense reals: single halves are slow."""
    if tile.lanes == 1 or (
        tile.along_row and weight.dtype == plan.real and weight.pick([1, 2, 3]).is_dense()
    ):
        return weight
    order = [0, 1, 2, 3] if tile.along_row else [1, 2, 3, 0]
    with plan.packing(weight, weight.size) as packed:
        copy = packed.reshaped(weight.pick(order).shape)
        plan_copy(plan, weight.pick(order), copy)
    return copy.pick([order.index(axis) for axis in range(4)])


def operands_of(plan: Plan, tile: Tile, stencil: Stencil) -> Operands:
    y, weight = stencil.y, stencil.weight
    plain: Any = plan_plain_sum(plan, stencil.as_convolution()) if weight else ()
    return Operands(
        images=tuple(image.array(Axes) for image in stencil.inputs),
        weight=_arranged(plan, tile, weight).array() if weight else (),
        bias=plain and plain.bias,
        out=output(y, stencil.residual, stencil.scalars),
        shape=Axes(*y.shape),
        y_strides=y.strides,
        residual_strides=(stencil.residual or y).strides,
        origin=tile.origin(stencil.padding),
        context=stencil.context,
        plain=plain,
    )


def plain_function(arithmetic: Arithmetic) -> Callable[[Operands, Shape, Shape, int, int], None]:
    """`padding.plain_writer` for a stencil's operands. Without a weight there is nothing for it to do."""
    if not arithmetic.weighted:
        return lang.unrolled(lambda *_: None)
    write_plainly = plain_writer(arithmetic.epilogue)

    @lang.device_func
    def write(s: Operands, corner: Shape, box: Shape, first: int, step: int) -> None:
        write_plainly(s.plain, s.out, corner, box, first, step)

    return write


def tile_function(tile: Tile, arithmetic: Arithmetic) -> Callable[[Operands, Shape], Any]:
    """It computes and stores the tile with these coordinates in the grid.

    It returns whether the tile's weights look finite: one that is not shows in the first position's sums.
    """
    combiner, finish, weighted = arithmetic.combiner, finisher(arithmetic.epilogue), arithmetic.weighted
    (_, high, wide), lanes, along_row = tile.spans, tile.lanes, tile.along_row
    results = list(itertools.product(range(len(high.firsts)), range(len(wide.firsts))))
    settling = 1 << max(2 * RUN // (high.taps * wide.taps), 1).bit_length() - 1  # iterations between two

    def per_channel(source: Any, at: Axes, s: Operands) -> Vec:
        return (
            lang.load(source, 1)
            if along_row
            else lang.load(source, lanes, tile.channels_left(at.c, s.shape.c))
        )

    def place(at: Axes, a: int, b: int) -> Place:
        return Place(at.d, at.h + high.firsts[a], at.w + wide.firsts[b], lanes, wide.phase_count * along_row)

    def apart_states(flat: Values) -> dict[tuple[int, int], Values]:
        fields = len(flat) // len(results)
        return {result: flat[i * fields : (i + 1) * fields] for i, result in enumerate(results)}

    def include(flat: Values, at: Axes, looped: Space, s: Operands, read: Reader) -> Values:
        @functools.cache
        def weight(kh: int, kw: int) -> Vec | None:
            if not weighted:
                return None
            steps = (wide.window.size, 1) if along_row else s.weight.strides[2:]
            return per_channel(s.weight.at(at.c, *looped) + lang.offset((kh, kw), steps), at, s)

        states, read = apart_states(flat), functools.cache(read)
        for source, tap, result in tile.links:
            states[result] = combiner.include(states[result], read(*source), weight(*tap))
        return sum(states.values(), ())

    def gather(at: Axes, s: Operands, flat: Values, corner: Axes, looped: Space, number: int) -> Values:
        source = Source(s.images, corner, combiner, s.context, s.zeros)
        flat = tile.reading(tile, source, functools.partial(include, flat, at, looped, s))
        if not (settle := combiner.settle):
            return flat
        return lang.branch(
            number % settling == 0, lambda: sum(map(settle, apart_states(flat).values()), ()), lambda: flat
        )

    def store_row(values: Sequence[Vec], row: Axes, s: Operands) -> None:
        first = apart(s.out, lang.offset(row, s.y_strides), lang.offset(row, s.residual_strides))
        if along_row:
            phases = wide.phase_count
            vectors = (
                v
                for m in range(wide.positions)
                for v in lang.interleave(values[m * phases : (m + 1) * phases])
            )
            for j, value in enumerate(vectors):
                finish(value, first, j * lanes, s.shape.w - row.w - j * lanes)
            return
        for j, value in zip(wide.firsts, values, strict=True):
            target = apart(first, j * s.y_strides[4], j * s.residual_strides[4])
            count = tile.channels_left(row.c, s.shape.c)
            lang.when(j == 0 or row.w + j < s.shape.w, functools.partial(finish, value, target, 0, count))

    @lang.unrolled
    def compute(s: Operands, coordinates: Shape) -> Any:
        at = tile.locate(coordinates)
        bias = lang.splat(per_channel(s.bias + at.c, at, s) if weighted else 0.0, lanes)
        flat = sum((combiner.start(bias, place(at, *result), s.context) for result in results), ())
        flat, step = tuple(lang.splat(v, lanes) for v in flat), functools.partial(gather, at, s)
        states = apart_states(tile.over_taps(at, s.origin, s.images[0].shape, flat, step))
        swapped = s._replace(out=Output(s.out.residual, s.out.y), y_strides=s.residual_strides)
        targets = [(combiner.result, s), *([(combiner.second, swapped)] if combiner.second else [])]
        for (a, row), (result, target) in itertools.product(enumerate(high.firsts), targets):
            values = [result(states[a, b], place(at, a, b), s.context) for b in range(len(wide.firsts))]
            storing = functools.partial(store_row, values, at._replace(h=at.h + row), target)
            lang.when(a == 0 or at.h + row < s.shape.h, storing)
        firsts = (v for a in range(high.phase_count) for b in range(wide.phase_count) for v in states[a, b])
        return not weighted or is_finite(lang.lane_sum(functools.reduce(operator.add, firsts)))

    return compute

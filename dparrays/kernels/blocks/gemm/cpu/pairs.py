"""Operands as 16-bit integers, of which one instruction multiplies twice as many as of floats.

Two neighbours along k share a 32-bit word, which travels as a real. So the GEMM's loops stay as they are,
with half the depth. Each K block of a row of A, or of a column of B, has one scale, in the word after it:

    tile = sum over the block's words of (a.low * b.low + a.high * b.high)    # exact, in int32
    sums += float(tile) * b's scale * a's scale

The scales give a's block a Euclidean length of at most 32,700, and b's one of 65,500. Rounding adds up to
sqrt(depth) / 2 to each, and their product stays below 2**31: by Cauchy and Schwarz, no sum can overflow.
A typical element keeps 11 or 12 bits. Every step has a fixed order, so all vector widths give the same bits.

A block with NaN or infinity gets a scale that is not finite, and so do all the sums that it is part of.
The kernels work those out again, from the floats.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import cast

from ..... import language as lang
from .....language import Pointer, Vec, typed
from .....language._hardware import prefetch
from .....planning.plan import Plan, ceil_div, round_up
from .....problems import INT8_BLOCK
from ...loops import Values, iterate

_DEEPEST = 384  # of a K block. The error grows with its root, and each block costs what 10 more k would.
A_LENGTH, B_LENGTH = 32_700.0, 65_500.0  # with the first, no element of A can be too large either
_LARGEST = 32_767.0
SMALLEST_SCALE = 2.0**-126  # float32's least normal number, whose inverse is finite
_SUBNORMAL_STEP = 2.0**-149  # between the scales below that. Adding it makes up for their rounding down.
_LARGEST_SCALE = 2.0**96  # of b: beyond it, a tile times that might overflow before a's scale mends it
_SAFE_SQUARES, _GAIN = (2.0**-80, 2.0**100), 2.0**80  # a sum of squares outside is taken again, with a gain
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
# Rounding an element of A, or storing one of C, takes about as long as pairs save on so many multiply-adds.
_BREAK_EVEN = 32
_FEWEST_ROWS = 64  # to pay for rounding B in each call
_AHEAD = 1536  # elements of A to prefetch, which another core may have written
_LANES = 16  # for A, on every CPU


def pay(plan: Plan, rows: int, depth: int, columns: int, is_frozen: bool) -> bool:
    """Whether they are quicker than floats. With a frozen B, the number of rows has no say."""
    if plan.real != "float32" or not plan.device.has_quick_pairs:
        return False
    return depth * columns >= _BREAK_EVEN * (depth + columns) and (is_frozen or rows >= _FEWEST_ROWS)


def k_block(depth: int) -> int:
    """The depth of all K blocks but the last. None cuts through a block of int8 weights."""
    return round_up(ceil_div(depth, ceil_div(depth, _DEEPEST)), INT8_BLOCK)


@lang.unrolled
def words(depth: int) -> int:
    return (depth + 1) // 2


@lang.unrolled
def start_in_a(k: int, kc: int) -> int:
    """Of the K block that begins at k. A row's blocks are a vector apart."""
    return k // 2 + k // kc * _LANES


@lang.unrolled
def start_in_b(k: int, kc: int) -> int:
    """Likewise, in rows of a panel."""
    return k // 2 + k // kc


def row_words(depth: int) -> int:
    return round_up(words(depth), _LANES) + ceil_div(depth, k_block(depth)) * _LANES


def panel_rows(depth: int) -> int:
    return words(depth) + ceil_div(depth, k_block(depth))


def add_products(a: Vec, b: Vec, total: Vec) -> Vec:
    """Like `fma`. The driver makes this `vpdpwssd` where it can, and otherwise `vpmaddwd` and `vpaddd`."""
    piece, sums = min(total.lanes, 8), []  # SPIR-V has no vector of 32 lanes
    for first in range(0, total.lanes, piece):
        parts = (lang.shuffle(v, v, range(first, first + piece)) for v in (a, b))
        x, y = (typed.cast(typed.reinterpreted(part, "int16"), "int32") for part in parts)
        products = x * y
        low, high = (lang.shuffle(products, products, range(at, 2 * piece, 2)) for at in (0, 1))
        sums.append(low + high)
    joined = lang.shuffle(sums[0], sums[-1], range(total.lanes))
    return typed.reinterpreted(typed.reinterpreted(total, "int32") + joined, "float32")


def scaled(total: Vec, b_scale: Vec, a_scale: Vec) -> Vec:
    return typed.cast(typed.reinterpreted(total, "int32"), "float32") * b_scale * a_scale


def unless_huge(b_scale: Vec) -> Vec:
    return cast("Vec", lang.where(b_scale > _LARGEST_SCALE, math.nan, b_scale))


def rounded(value: Vec, factor: lang.Number, rounder: lang.Number = _ROUNDER) -> Vec:
    """The low 16 bits of these int32 hold the product."""
    return typed.reinterpreted(lang.fma(value, factor, rounder), "int32")


def _dividing_by(scale: Vec) -> tuple[Vec, Vec]:
    """A factor and a rounder. Where the inverse would overflow both shrink, which leaves the same bits."""
    gain: Vec = lang.where(scale < SMALLEST_SCALE, _GAIN, 1.0)
    return 1.0 / (scale * gain), _ROUNDER / gain


def _at_least(scale: Vec, size: Vec) -> Vec:
    """A block of zeros gets a normal scale, since subnormal factors are slow."""
    return cast("Vec", lang.where(size == 0.0, SMALLEST_SCALE, scale + _SUBNORMAL_STEP))


def neighbours_as_words(values: Vec) -> Vec:
    return typed.reinterpreted(typed.cast(values, "int16"), "float32")


def as_words(low: Vec, high: Vec) -> Vec:
    return typed.reinterpreted((low & 0xFFFF) | (high << 16), "float32")


@lang.unrolled
def all_finite(total: Vec) -> bool:
    """Of the values that add up to this. A total that overflows only causes needless work."""
    return cast("bool", lang.fabs(lang.lane_sum(total)) < math.inf)


def _over_block(source: Pointer, depth: int, state: Values, step: Callable[..., Values]) -> Values:
    """`state = step(state, vectors, word)` for each two vectors, with zeros past the last element."""
    whole, rest = depth // (2 * _LANES), depth % (2 * _LANES)

    def take(state: Values, turn: int, count: int | None = None) -> Values:
        start = source + turn * (2 * _LANES)
        vectors = [
            lang.load(start + at, _LANES)
            if count is None
            else lang.load_between(start + at, _LANES, 0, count - at)
            for at in (0, _LANES)
        ]
        return step(state, vectors, turn * _LANES)

    most = iterate(0, whole, state, take)
    return lang.branch(rest > 0, lambda: take(most, whole, rest), lambda: most)


def _sum_of_squares(source: Pointer, depth: int, gain: Vec | None = None) -> Vec:
    def step(totals: Values, vectors: Sequence[Vec], word: int) -> Values:
        for at in (0, _LANES):
            prefetch(source + (2 * word + at + _AHEAD))
        gained = [v if gain is None else v * gain for v in vectors]
        return tuple(map(lang.fma, gained, gained, totals))

    first, second = _over_block(source, depth, (lang.splat(0.0, _LANES),) * 2, step)
    return lang.lane_sum(first + second)


@lang.unrolled
def scale_of_block(source: Pointer, depth: int) -> Vec:
    """For a K block of a row of A."""
    squares = _sum_of_squares(source, depth)

    def with_gain() -> Vec:
        gain: Vec = lang.where(squares < 1.0, _GAIN, 1 / _GAIN)
        length = lang.sqrt(_sum_of_squares(source, depth, gain))
        return _at_least(length * (1 / A_LENGTH / gain), length)

    is_safe = (squares > _SAFE_SQUARES[0]) & (squares < _SAFE_SQUARES[1])
    return lang.branch(is_safe, lambda: lang.sqrt(squares) * (1 / A_LENGTH), with_gain)


@lang.unrolled
def round_block(source: Pointer, depth: int, scale: Vec, target: Pointer) -> None:
    dividing = _dividing_by(scale)

    def step(_state: Values, vectors: Sequence[Vec], word: int) -> Values:
        for i, vector in enumerate(vectors):
            lang.store(target + (word + i * _LANES // 2), neighbours_as_words(rounded(vector, *dividing)))
        return ()

    _over_block(source, depth, (), step)
    lang.store(target + words(depth), scale)


@lang.device_func
def round_row(source: Pointer, depth: int, kc: int, target: Pointer) -> Vec:
    """Fills a row of A, and gives the sum of its scales."""
    total, at = lang.splat(0.0), 0
    for k in range(0, depth, kc):
        scale = scale_of_block(source + k, min(kc, depth - k))
        round_block(source + k, min(kc, depth - k), scale, target + at)
        total, at = total + scale, at + start_in_a(kc, kc)
    return total


@functools.cache
def panel_rounder(vectors: int, lanes: int) -> Callable[[Pointer, int, Pointer], None]:
    """`round_panel(floats, depth, target)` for a K block of B, in place or not. It may write one more row."""
    nr = vectors * lanes

    @lang.unrolled
    def round_panel(floats: Pointer, depth: int, target: Pointer) -> None:
        def row(k: int) -> list[Vec]:
            return [lang.load(floats + (k * nr + at), lanes) for at in range(0, nr, lanes)]

        def store(k: int, row: Sequence[Vec]) -> None:
            for at, vector in zip(range(0, nr, lanes), row, strict=True):
                lang.store(target + (k * nr + at), vector)

        def include_largest(so_far: Values, k: int) -> Values:
            return tuple(map(lang.maximum, so_far, map(lang.fabs, row(k))))

        def add_squares(totals: Values, k: int) -> Values:
            relative = [v * inverse for v, inverse in zip(row(k), inverses, strict=True)]
            return tuple(map(lang.fma, relative, relative, totals))

        def scale(top: Vec, total: Vec) -> Vec:
            by_length = lang.maximum(top, SMALLEST_SCALE) * (lang.sqrt(total) * (1 / B_LENGTH))
            return unless_huge(_at_least(lang.maximum(by_length, top * (1 / _LARGEST)), top))

        def round_pair(word: int) -> None:
            low, high = (map(rounded, row(2 * word + i), factors, rounders) for i in (0, 1))
            store(word, list(map(as_words, low, high)))

        zeros = (lang.splat(0.0, lanes),) * vectors
        for at in range(0, nr, lanes):
            lang.store(floats + (depth * nr + at), zeros[0])
        largest = iterate(0, depth, zeros, include_largest)
        inverses = [1.0 / lang.maximum(top, SMALLEST_SCALE) for top in largest]
        scales = list(map(scale, largest, iterate(0, depth, zeros, add_squares)))
        factors, rounders = zip(*map(_dividing_by, scales), strict=True)
        lang.repeat(0, words(depth), round_pair)
        store(words(depth), scales)

    return round_panel

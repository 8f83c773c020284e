"""Products with `wgmma`, and float32 products that are split for it.

Tensor cores read 11 bits of a float32. With x = x_high + x_low, where x_high has those 11, and w likewise,

    x w = x_high w_high + (x_low w + x_high w_low).

The first product is exact in TF32. The bracket is 2**-11 of it, so bfloat16's 8 bits are enough there, and
both of its terms fit into one more instruction. That leaves an error of about 2**-20 in each product.
An infinity stays in the low part alone, so that it meets the other factor's sign and never a zero low part.
Tensor cores also truncate their sums, so these are kept short, and added up outside them.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...... import language as lang
from ......language import Pointer, Vec
from ......language._hopper import (
    WGMMA_BYTES,
    Matrix,
    await_wgmmas,
    begin_wgmmas,
    bfloat16_pair,
    commit_wgmmas,
    round_to_tf32,
    split_tf32,
    wgmma,
)


def split_left(words: Sequence[Vec]) -> tuple[Vec, Vec]:
    """Four float32s of x as a vector of x_high, and one of pairs (x_low, x_high)."""
    parts = [split_tf32(word) for word in words]
    return lang.join([p.high for p in parts]), lang.join([bfloat16_pair(p.low, p.high) for p in parts])


def split_right(values: Sequence[Vec]) -> tuple[Vec, Vec]:
    """Four float32s of w as a vector of w_high, and one of pairs (w, w_low)."""
    parts = [split_tf32(value) for value in values]
    return lang.join([p.high for p in parts]), lang.join([bfloat16_pair(p.capped, p.low) for p in parts])


def rounded(values: Sequence[Vec]) -> Vec:
    return lang.join([round_to_tf32(value) for value in values])


def add_rounded_product(
    totals: Sequence[Vec], fragments: Sequence[Sequence[Vec]], panel: Pointer, row_bytes: int
) -> tuple[Vec, ...]:
    """`fragments` of x span the rows of a `panel`, which is `rounded`."""
    held = begin_wgmmas(totals, [*map(rounded, fragments)])
    sums = held[: len(totals)]
    for k, words in enumerate(held[len(totals) :]):
        sums = wgmma("float32", words, Matrix(panel, k * WGMMA_BYTES, row_bytes), sums)
    commit_wgmmas()
    return await_wgmmas(sums)


def add_split_product(
    totals: Sequence[Vec], fragments: Sequence[Sequence[Vec]], panels: Pointer, row_bytes: int
) -> tuple[Vec, ...]:
    """`fragments` of x span the rows of two `panels`, which hold the two results of `split_right`."""
    parts = begin_wgmmas((), [part for words in fragments for part in split_left(words)])
    sums, pairs_start = tuple(totals), 8 * len(totals) * row_bytes
    for k, pairs in enumerate(parts[1::2]):  # the small terms first, which truncation would lose
        sums = wgmma(
            "bfloat16", pairs, Matrix(panels, pairs_start + k * WGMMA_BYTES, row_bytes), sums, adds=k > 0
        )
    for k, high in enumerate(parts[::2]):
        sums = wgmma("float32", high, Matrix(panels, k * WGMMA_BYTES, row_bytes), sums)
    commit_wgmmas()
    return tuple(total + part for total, part in zip(totals, await_wgmmas(sums), strict=True))

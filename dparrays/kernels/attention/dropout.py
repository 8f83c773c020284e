"""Which weights dropout keeps: those where `first[query] * MULTIPLIER ** key`, in 32 bits, is large enough.

So each query has a multiplicative congruential sequence, which starts at an odd number that the seed mixes.
A weight takes one product and one comparison, whether a kernel's rows are queries or keys.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Array, NdItem, Pointer, Vec
from ...language.typed import cast, load_typed, shifted_right, store_typed
from ...layout import Shape, Tensor
from ...planning.plan import Plan, ceil_div, round_up
from ...problems import Attention
from ...scalars.random import dropped_below, random_bits

MULTIPLIER = 0x93D765DD  # from Steele and Vigna's search by the spectral test
MARGIN = 128  # no block is longer


class Dropout(NamedTuple):
    rows: Any  # (batch, head, query): the first numbers. Where the rows are keys, the two change places.
    columns: Any  # (batch, head, key): the powers
    threshold: int
    factor: float  # of the weights that are kept

    def keeps(self, row: Vec, column: Any) -> Vec:
        return cast(row, "uint32") * cast(column, "uint32") >= cast(self.threshold, "uint32")


def power(exponent: int) -> int:
    return (pow(MULTIPLIER, exponent, 2**32) ^ 2**31) - 2**31


def with_margin(plan: Plan, shape: Shape, dtype: str | None = None) -> tuple[Tensor, Tensor]:
    """Scratch, and its part of this shape, whose rows end on 16 bytes and have room for a block before."""
    stop = round_up(shape[-1] + MARGIN, 4)
    whole = plan.scratch((*shape[:-1], stop), dtype)
    return whole, whole.cut(len(shape) - 1, stop - shape[-1], stop)


@lang.unrolled
def _draw(index: int, seed: Pointer, firsts: Array, powers: Array) -> None:
    def draw_first() -> None:
        bits = cast(load_typed(seed, 1), "int64")
        low, high = cast(bits, "uint32"), cast(shifted_right(bits, 32), "uint32")
        store_typed(firsts.data + index, random_bits(cast(index, "uint32"), low, high) | 1)

    def raise_to_index() -> None:
        factors = (
            lang.where((index & 1 << bit) != 0, cast(power(1 << bit), "uint32"), 1) for bit in range(30)
        )
        store_typed(powers.data + index, functools.reduce(operator.mul, factors))

    lang.when(index < firsts.size, draw_first)
    lang.when(index < powers.size, raise_to_index)


@lang.kernel
def draw_sequences(item: NdItem, seed: Pointer, firsts: Array, powers: Array) -> None:
    _draw(item.get_global_id(0), seed, firsts, powers)


def plan_dropout(plan: Plan, problem: Attention) -> Dropout | None:
    """With tensors for arrays."""
    if not problem.seed:
        return None
    (batch, heads, _, _), keys, share = problem.q.shape, problem.k.shape[2], problem.dropout
    whole, firsts = with_margin(plan, problem.q.shape[:3], "int32")
    powers = plan.scratch((MARGIN + keys,), "int32")
    groups = ceil_div(max(whole.size, powers.size), plan.group_size)
    plan.launch_groups(draw_sequences, groups, problem.seed, whole.array(), sizes=powers.array())
    of_keys = powers.view((batch, heads, keys), (0, 0, 1), MARGIN)
    return Dropout(firsts, of_keys, dropped_below(share), 1 / (1 - share) if share < 1 else 0.0)

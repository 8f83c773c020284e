"""Random numbers that are a function of a seed and a counter, so that any kernel can work any of them out.

It is SplitMix in 32 bits: the counter steps by the golden ratio, and two products mix it. One half of the
seed moves the sequence, and the other picks the mixing. That is 7 instructions, and no use for secrets.
"""

from __future__ import annotations

from typing import Any

from ..language.typed import cast, shifted_right

STREAM_STEP = 0x9E3779B97F4A7C15 - 2**64  # seed + n * STREAM_STEP, wrapped to 64 bits, is its nth stream
COUNTER_STEP, MIXERS = 0x9E3779B9 - 2**32, (0x21F0AAAD, 0x735A2D97)


def random_bits(counter: Any, low: Any, high: Any) -> Any:
    """For unrolled functions, on vectors of uint32: `low` and `high` are the halves of a seed.

    The upper bits are the best, so compare the result, and do not mask it.
    """
    x = counter * COUNTER_STEP + low
    x = (x ^ shifted_right(x, 16) ^ high) * MIXERS[0]
    return (x ^ shifted_right(x, 15)) * MIXERS[1]


def is_kept(position: Any, seed: Any, least: Any) -> Any:
    """Whether dropout keeps an element. The operands are int64, and `least` is from `dropped_below`."""
    words = (cast(x, "uint32") for x in (position, seed, shifted_right(seed, 32)))
    return random_bits(*words) >= cast(least, "uint32")


def dropped_below(share: float) -> int:
    """Dropout of this share keeps an element if its `random_bits` are at least so much."""
    return min(round(share * 2**32), 2**32 - 1)

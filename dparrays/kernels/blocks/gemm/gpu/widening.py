"""Loads int8 as reals, in unrolled functions. A GPU has few units that convert, so bits are moved instead."""

from __future__ import annotations

from ..... import language as lang
from .....language import Pointer, Vec
from .....language.typed import cast, load_typed, reinterpreted
from .....language.values import EMITTER


def load_words(start: Pointer, count: int) -> Vec:
    return load_typed(lang.carve(start, 0, "int32"), count)


def _byte(word: Vec, index: int) -> Vec:
    """Made unsigned, it becomes the low digits of a power of two, which is then subtracted."""
    if EMITTER.get().target.real != "float32":
        return cast((word << 24 - 8 * index) >> 24, "float64")
    word, shift = word >> 16 * (index // 2), 8 * (index % 2)
    exponent = 23 - shift  # at which the byte's lowest bit is worth one
    bits = (word & 0xFF << shift) ^ (127 + exponent << 23 | 0x80 << shift)
    return reinterpreted(bits, "float32") - (2.0**exponent + 128)


def load_int8(start: Pointer, lanes: int) -> Vec:
    """An aligned vector."""
    if lanes < 4:
        return lang.load(start, lanes)
    words = load_words(start, lanes // 4)
    return lang.join([_byte(words[lane // 4], lane % 4) for lane in range(lanes)])

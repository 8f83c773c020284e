"""Vector loads and stores, whole or partial, and memory of a kernel's own."""

from __future__ import annotations

from typing import cast

from .control import branch, clamp, maximum, repeat, when, where
from .functions import unrolled
from .lanes import checked_lanes, lanes_between, shuffle, splat
from .values import EMITTER, Pointer, Vec, check_writable


@unrolled
def load(source: Pointer, lanes: int, count: int | None = None) -> Vec:
    """`lanes` adjacent elements. Those from `count` on are not touched, and read as zero."""
    if count is None:
        return EMITTER.get().load(source, checked_lanes(lanes))
    return branch(count >= lanes, lambda: load(source, lanes), lambda: _load_first(source, lanes, count))


@unrolled
def load_between(source: Pointer, lanes: int, start: int, stop: int) -> Vec:
    """Only the lanes from `start` up to `stop` are touched. The others read as zero."""
    mask = lanes_between(start, stop, lanes)
    if _has_masks(lanes):
        return EMITTER.get().load_masked(source, mask)
    copy = private_array(lanes)
    repeat(clamp(start, 0, lanes), clamp(stop, 0, lanes), lambda lane: copy.__setitem__(lane, source[lane]))
    return cast("Vec", where(mask, load(copy, lanes), 0.0))


@unrolled
def store(target: Pointer, value: Vec, count: int | None = None) -> None:
    """Write the lanes of `value` side by side, leaving out those from `count` on."""
    check_writable(target)
    if count is None:
        EMITTER.get().store(target, value)
        return
    branch(count >= value.lanes, lambda: store(target, value), lambda: _store_first(target, value, count))


@unrolled
def atomic_add(counter: Pointer, value: int = 1) -> int:
    """Add to an int32, and return what it was. It is ordered with all else that the item does."""
    return cast("int", EMITTER.get().count("add", counter, value))


@unrolled
def atomic_max(counter: Pointer, value: int) -> int:
    """Make an int32 at least `value`, and return what it was."""
    return cast("int", EMITTER.get().count("max", counter, value))


@unrolled
def atomic_load(counter: Pointer) -> int:
    """An int32 that others count up. What they wrote before they did is then visible."""
    return cast("int", EMITTER.get().count("load", counter, 0))


@unrolled
def private_array(size: int, dtype: str | None = None) -> Pointer:
    """Room for `size` elements, reals by default, for this work item alone. It starts with any contents."""
    return EMITTER.get().private_array(size, dtype)


def _has_masks(lanes: int) -> bool:
    return lanes > 1 and EMITTER.get().has_masks


def _load_first(source: Pointer, lanes: int, count: int) -> Vec:
    if _has_masks(lanes):
        return load_between(source, lanes, 0, count)
    return _load_pieces(source, lanes, maximum(count, 0), lanes // 2)


def _store_first(target: Pointer, value: Vec, count: int) -> None:
    if _has_masks(value.lanes):
        when(
            count > 0, lambda: EMITTER.get().store_masked(target, value, lanes_between(0, count, value.lanes))
        )
    else:
        _store_pieces(target, value, maximum(count, 0), value.lanes // 2)


# Without masked access, a partial vector moves as one piece for each bit of its count.
def _load_pieces(source: Pointer, lanes: int, count: int, piece: int) -> Vec:
    if not piece:
        return splat(0.0, lanes)
    rest = _load_pieces(source + (count & piece), lanes, count, piece // 2)

    def prepend() -> Vec:
        head = load(source, piece)
        head = shuffle(head, head, [lane % piece for lane in range(lanes)])
        return shuffle(head, rest, [*range(piece), *range(lanes, 2 * lanes - piece)])

    return branch((count & piece) != 0, prepend, lambda: rest)


def _store_pieces(target: Pointer, value: Vec, count: int, piece: int) -> None:
    if not piece:
        return
    head = shuffle(value, value, range(piece))

    def store_head() -> Vec:
        store(target, head)
        return shuffle(value, value, range(piece, 2 * piece))

    rest = branch((count & piece) != 0, store_head, lambda: head)
    _store_pieces(target + (count & piece), rest, count, piece // 2)

"""Cuts a product's K dimension into blocks of segments, on the host."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence, Sized
from typing import NamedTuple

from .....language import Records
from .....planning.plan import Plan, ceil_div

KC = 576  # the deepest K block: a float32 sum of so many equal terms drifts by about 5e-6
DEEPEST = KC * KC  # the sum of the blocks must not drift either


class Segment(NamedTuple):
    a: int  # the offset of its first k in each row of A
    b: int  # likewise in B
    depth: int


class Span(NamedTuple):
    """Consecutive entries of a table."""

    start: int
    stop: int


class Schedule(NamedTuple):
    products: Records[Span]  # of blocks
    blocks: Records[Span]  # of segments
    segments: Records[Segment]


def spans(parts: Iterable[Sized]) -> list[Span]:
    """Where each part lies once they are joined."""
    return list(itertools.starmap(Span, itertools.pairwise([0, *itertools.accumulate(map(len, parts))])))


def refuse_depth(depth: int) -> str | None:
    return f"a plain sum of more than {DEEPEST} terms would drift" if depth > DEEPEST else None


def _k_blocks(segments: Sequence[Segment], a_step: int, b_step: int) -> list[list[Segment]]:
    """Of even depth. Even an empty product has one, so that its epilogue runs."""
    depth = sum(segment.depth for segment in segments)
    size = ceil_div(depth, ceil_div(depth, KC) or 1)
    blocks: list[list[Segment]] = [[]]
    room = size
    for a, b, left in segments:
        while left:
            if not room:
                blocks.append([])
                room = size
            block, taken = blocks[-1], min(left, room)
            last = block[-1] if block else None
            if last and (a, b) == (last.a + last.depth * a_step, last.b + last.depth * b_step):
                block[-1] = last._replace(depth=last.depth + taken)  # matters when segments are short
            else:
                block.append(Segment(a, b, taken))
            a, b, left, room = a + taken * a_step, b + taken * b_step, left - taken, room - taken
    return blocks


def plan_schedule(plan: Plan, products: Iterable[Sequence[Segment]], *, a_step: int, b_step: int) -> Schedule:
    return plan_blocks(plan, [_k_blocks(segments, a_step, b_step) for segments in products])


def plan_blocks(plan: Plan, by_product: Sequence[Sequence[Sequence[Segment]]]) -> Schedule:
    """From each product's K blocks, of which it must have one at least."""
    blocks = list(itertools.chain(*by_product))
    return Schedule(
        products=plan.records(spans(by_product)),
        blocks=plan.records(spans(blocks)),
        segments=plan.records([*itertools.chain(*blocks), Segment(0, 0, 0)]),  # an empty block looks at one
    )

"""The order of the dense CPU kernel's multiplications, and the trick that spares a quarter of them.

Two neighbouring positions and two neighbouring taps need three products, not four (Winograd's F(2, 2)):

    common = x1 * (w0 + w1)      even = common + (x0 - x1) * w0      odd = common - (x1 - x2) * w1

So when positions go in pairs, each phase has three passes, and differences are staged beside the inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...lang import Pointer
from ...layout import Space
from .phases import Phases, Slab, Tap

FROM_BIAS = -1
_FEWEST_CHANNELS = 32  # below this, taking the differences costs what it saves


class Term(NamedTuple):
    shift: Space
    of_differences: bool
    weights: Slab  # of the first output channel


def _neighbours(a: Tap, b: Tap) -> bool:
    return b.shift == a.shift._replace(w=a.shift.w + 1)


def pays_to_pair(phases: Phases, inputs: int, outputs: int) -> bool:
    if min(inputs, outputs) < _FEWEST_CHANNELS or phases.step.w > 1:
        return False
    paired = sum(map(len, passes(phases, True))) * -(-phases.positions.w // 2)
    return paired < 0.95 * sum(map(len, phases.taps)) * phases.positions.w


def passes(phases: Phases, paired: bool) -> list[list[Term]]:
    """The terms of each phase's passes, in the order of the staged pixels."""
    ordered = [sorted(taps, key=lambda tap: tap.shift) for taps in phases.taps]
    if paired:
        return [terms for taps in ordered for terms in _three_passes(taps)]
    return [[Term(tap.shift, False, Slab([tap.weight_offset])) for tap in taps] for taps in ordered]


def _three_passes(taps: Sequence[Tap]) -> list[list[Term]]:
    result: list[list[Term]] = [[], [], []]
    common, even, odd = result
    left = list(taps)
    while left:
        tap = left.pop(0)
        following, plain = tap.shift._replace(w=tap.shift.w + 1), Slab([tap.weight_offset])
        if left and _neighbours(tap, left[0]):
            other = left.pop(0).weight_offset
            common.append(Term(following, False, plain._replace(addend=other - tap.weight_offset)))
            even.append(Term(tap.shift, True, plain))
            odd.append(Term(following, True, Slab([other], sign=-1)))
        else:
            even.append(Term(tap.shift, False, plain))
            odd.append(Term(following, False, plain))
    return result


class Schedule(NamedTuple):
    """A sweep takes every tile of a box through some runs, from one slot of its sums to another."""

    firsts: Pointer  # each line phase's first sweep
    sweeps: Pointer  # source slot, target slot, first run, and the run after the last
    runs: Pointer  # start in the staged box, first row of weights, and depth


def schedule(
    terms: Sequence[Sequence[Term]],
    phases: Phases,
    start_of: Callable[[Term], int],
    inputs: int,
    deepest: int,
) -> tuple[list[Any], ...]:
    """The tables of a `Schedule`. A sweep has at most `deepest` rows of weights, which stay in cache."""
    each, stride = len(terms) // len(phases.taps), phases.stride.w
    sweeps: list[list[int]] = []
    runs: list[list[int]] = []
    firsts, row = [], 0
    for index, one_pass in enumerate(terms):
        if index % (each * stride) == 0:
            firsts.append(len(sweeps))
        even = index // each % stride
        odd = even + stride * (each > 1)  # it first holds what is common
        source, target = ((FROM_BIAS, odd), (odd, even), (odd, odd))[index % each]
        sweeps.append([source, target, len(runs), len(runs)])
        first_row = row
        for term in one_pass:
            for done in range(0, inputs, deepest):
                start, depth = start_of(term) + done, min(deepest, inputs - done)
                if row + depth - first_row > deepest:
                    sweeps.append([target, target, len(runs), len(runs)])
                    first_row = row
                if row > first_row and runs[-1][0] + runs[-1][2] == start:  # matters when channels are few
                    runs[-1][2] += depth
                else:
                    runs.append([start, row, depth])
                row, sweeps[-1][3] = row + depth, len(runs)
    return [*firsts, len(sweeps)], sweeps, runs

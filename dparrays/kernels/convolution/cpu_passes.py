"""The order of the dense CPU kernel's multiplications, and the trick that spares a quarter of them.

Two neighbouring positions and two taps one step apart need three products, not four (Winograd's F(2, 2)):

    common = x1 * (w0 + w1)      even = common + (x0 - x1) * w0      odd = common - (x1 - x2) * w1

So when positions go in pairs, each phase has three passes, and differences are staged beside the inputs.
The weights are packed as w0 and -w1, and the common pass subtracts them as it goes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...lang import Pointer
from ...layout import Space
from .phases import Phases, Slab, Tap

FROM_BIAS = NO_ROW = -1
_FEWEST_CHANNELS = 32  # below this, taking the differences costs what it saves


class Term(NamedTuple):
    shift: Space
    of_differences: bool
    slab: int
    subtracted_slab: int | None = None


def pays_to_pair(phases: Phases, inputs: int, outputs: int) -> bool:
    if min(inputs, outputs) < _FEWEST_CHANNELS:
        return False
    paired = sum(map(len, passes(phases, True)[0])) * -(-phases.positions.w // 2)
    return paired < 0.95 * sum(map(len, phases.taps)) * phases.positions.w


def passes(phases: Phases, paired: bool) -> tuple[list[list[Term]], list[Slab]]:
    """The terms of each phase's passes, in the order of the staged pixels, and the first output's slabs."""
    terms: list[list[Term]] = []
    slabs: list[Slab] = []
    for unordered in phases.taps:
        taps = sorted(unordered, key=lambda tap: tap.shift)
        if paired:
            terms += _three_passes(taps, phases.step.w, slabs)
        else:
            terms.append([Term(tap.shift, False, len(slabs) + i) for i, tap in enumerate(taps)])
            slabs += [Slab([tap.weight_offset]) for tap in taps]
    return terms, slabs


def _three_passes(taps: Sequence[Tap], step: int, slabs: list[Slab]) -> list[list[Term]]:
    """Adds a slab for each tap."""
    result: list[list[Term]] = [[], [], []]
    common, even, odd = result
    left = {tap.shift: tap.weight_offset for tap in taps}
    while left:
        shift, slab = next(iter(left)), len(slabs)
        following = shift._replace(w=shift.w + step)
        slabs.append(Slab([left.pop(shift)]))
        if following in left:
            slabs.append(Slab([left.pop(following)], sign=-1))
            common.append(Term(following, False, slab, slab + 1))
            even.append(Term(shift, True, slab))
            odd.append(Term(following, True, slab + 1))
        else:
            even.append(Term(shift, False, slab))
            odd.append(Term(following, False, slab))
    return result


class Schedule(NamedTuple):
    """A sweep takes every tile of a box through some runs, from one slot of its sums to another."""

    firsts: Pointer  # each line phase's first sweep
    sweeps: Pointer  # source slot, target slot, first run, the run after the last, and if it ends its sums
    runs: Pointer  # start in the staged box, first row of weights, first row to subtract from them, and depth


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
    firsts = []
    for index, one_pass in enumerate(terms):
        if index % (each * stride) == 0:
            firsts.append(len(sweeps))
        even = index // each % stride
        odd = even + stride * (each > 1)  # it first holds what is common
        source, target = ((FROM_BIAS, odd), (odd, even), (odd, odd))[index % each]
        sweeps.append([source, target, len(runs), len(runs), 0])
        held = 0
        for term in one_pass:
            each_row = 1 if term.subtracted_slab is None else 2
            for done in range(0, inputs, deepest // each_row):
                start, row = start_of(term) + done, term.slab * inputs + done
                depth = min(deepest // each_row, inputs - done)
                other = NO_ROW if term.subtracted_slab is None else term.subtracted_slab * inputs + done
                if held + depth * each_row > deepest:
                    sweeps.append([target, target, len(runs), len(runs), 0])
                    held = 0
                before = runs[-1][3] if held else 0
                if held and runs[-1][:3] == [start - before, row - before, NO_ROW] and other == NO_ROW:
                    runs[-1][3] += depth  # matters when channels are few
                else:
                    runs.append([start, row, other, depth])
                held, sweeps[-1][3] = held + depth * each_row, len(runs)
        sweeps[-1][4] = each == 1 or index % each > 0
    return [*firsts, len(sweeps)], sweeps, runs

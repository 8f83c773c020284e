"""Guard bytes around the memory that the library takes for itself: new results, and each piece of scratch.

All of it starts as bytes of 0xFF, which are NaN in every float type. So a cell that is never written shows.
"""

import math

import numpy as np

import dparrays as dpa
from dparrays.arrays import DESCRIBERS
from dparrays.planning.plan import Plan
from dparrays.runtime import operation
from tests.support import on_device

BLANK = 0xFF
GAP = 256  # bytes
LEAD = 1 << 19  # bytes before the first piece of scratch: so much that a call allocates it for itself


def _describe(array):
    return DESCRIBERS[type(array)](array)


class Fences:
    def __init__(self, monkeypatch):
        self.monkeypatch, self.results, self.scratches, self.pieces = monkeypatch, [], [], []
        place = type(_describe(on_device(np.zeros(1, "float32")))[1].place)
        scratch, allocate = Plan.scratch, place.allocate

        def fenced_scratch(plan, *args, **kwargs):
            scratch(plan, (GAP if plan.scratch_bytes else LEAD,), "uint8")
            piece = scratch(plan, *args, **kwargs)
            self.pieces.append((plan, piece))
            scratch(plan, (GAP,), "uint8")
            return piece

        def fenced_allocation(place, size):
            if size < LEAD:
                return allocate(place, size)
            self.scratches.append(on_device(np.full(size, BLANK, "uint8")))
            return self.scratches[-1], _describe(self.scratches[-1])[0]

        def fenced_result(_place, shape, strides, dtype):
            size = math.prod(shape) * np.dtype(dtype).itemsize
            memory = on_device(np.full(size + 2 * GAP, BLANK, "uint8").view(dtype))
            self.results.append(memory)
            order, skip = np.argsort([-s for s in strides], kind="stable"), GAP // np.dtype(dtype).itemsize
            dense = memory[skip:-skip].reshape([shape[axis] for axis in order])
            return dense.transpose(np.argsort(order).tolist()), _describe(memory)[0] + GAP

        monkeypatch.setattr(Plan, "scratch", fenced_scratch)
        # A part that is taken from an earlier plan would bring scratch that was not noted here.
        monkeypatch.setattr(Plan, "for_any_size", lambda plan, planner, *arguments: planner(plan, *arguments))
        monkeypatch.setattr(place, "allocate", fenced_allocation)
        monkeypatch.setattr(place, "empty", fenced_result)

    def run(self, op, *args, **kwargs):
        """The result of a call that is planned anew, and that writes no guard."""
        self.monkeypatch.setattr(operation, "_programs", {})
        self.results, self.scratches, self.pieces = [], [], []
        result = op(*args, **kwargs)
        for memory in self.results:
            after = dpa.asnumpy(memory).view("uint8")
            assert (after[:GAP] == BLANK).all(), "it wrote before a result"
            assert (after[-GAP:] == BLANK).all(), "it wrote after a result"
        for memory in self.scratches:
            after = dpa.asnumpy(memory).copy()
            for _, piece in self.pieces:
                after[piece.offset * piece.itemsize :][: piece.size * piece.itemsize] = BLANK
            assert after.min() == BLANK, self._stray(np.flatnonzero(after != BLANK))
        return result

    def _stray(self, written):
        plan, piece = max(
            self.pieces, key=lambda each: (start := each[1].offset * each[1].itemsize) * (start <= written[0])
        )
        kernels = [launch.kernel.origin.__name__ for launch in plan.launches]
        return f"one of {kernels} wrote scratch bytes {written[0]} to {written[-1]}, past {piece}"

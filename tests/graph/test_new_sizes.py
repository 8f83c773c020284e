"""Programs of one schedule, which share what no size changes."""

import numpy as np
import pytest
import torch

import dparrays as dpa
from dparrays.arrays import DESCRIBERS
from dparrays.graph.builder import Graph
from dparrays.graph.program import Program
from dparrays.graph.schedule import LONG_RUN, Schedule
from dparrays.graph.symbols import Symbols
from dparrays.ops.softmax import SOFTMAX
from dparrays.planning.plan import DeviceInfo
from dparrays.runtime import operation
from tests.backends.imagined import ImaginedPlace, run_on
from tests.support import assert_close, normal, on_device


def describe(array):
    return DESCRIBERS[type(array)](array)


def test_launches_of_fixed_sizes_take_their_turns_among_the_others():
    """The arena's bytes pass between the two kinds, so a launch out of turn gives a wrong result."""
    rng, symbols, place = np.random.default_rng(0), Symbols([5]), describe(on_device(np.ones(1)))[1].place
    graph = Graph(place.info)
    x, y = (graph.input("float32", (rows, 32), (32, 1)) for rows in (symbols.given[0], 1))
    for _ in range(LONG_RUN):
        y = graph.call(SOFTMAX, x=graph.map("mul", y, 9.0))
        x = graph.call(SOFTMAX, x=graph.map("add", graph.map("mul", x, 9.0), y))
    graph.output(x)
    schedule, programs = Schedule(graph, place), {}
    assert len(schedule.works) - len(schedule.varying) >= LONG_RUN
    for rows in 5, 6, 40, 5, 6, 39:
        given = normal(rng, (rows, 32), scale=0.1), normal(rng, (1, 32), scale=0.1)
        arrays = [*map(on_device, given)]
        addresses = [describe(array)[0] for array in arrays]
        if not (program := programs.get(rows)):
            program = programs[rows] = Program(schedule, place.empty, symbols.evaluate([rows]))
            program.load(addresses)
        (found,) = program.run(*([each[i] for i in program.read] for each in (arrays, addresses)))
        x, y = (torch.tensor(array).double() for array in given)
        for _ in range(LONG_RUN):
            y = (9 * y).softmax(1)
            x = (9 * x + y).softmax(1)
        assert_close(found, x)


@pytest.mark.parametrize(("channels", "stride"), [(256, 1), (512, 2)])
def test_large_frozen_weights_are_packed_once_for_nearby_sizes(channels, stride, monkeypatch):
    class PlannedError(Exception):
        pass

    def note(call, *_):
        forms.update(packing.key for packing in call.plan.packings)
        raise PlannedError

    run_on(ImaginedPlace(DeviceInfo("CPU", "cpu", 2, 64, 1 << 20, True, 8192, 256 << 10, 16)), monkeypatch)
    monkeypatch.setattr(operation, "Program", note)
    weight, forms = dpa.freeze(np.zeros((channels, channels, 3, 3), "float32")), set()
    for side in range(13, 17):
        with pytest.raises(PlannedError):
            dpa.conv(np.zeros((1, channels, side, side), "float32"), weight, stride=stride, padding=1)
    assert len(forms) == 1

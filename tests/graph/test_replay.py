"""A plan that is replayed from a tape equals the one that its planner makes. Nothing is compiled."""

import contextlib
import random

import pytest

import dparrays as dpa
from dparrays import backends
from dparrays.graph import replay
from dparrays.graph.attention import attend
from dparrays.graph.builder import Graph
from dparrays.graph.passes.regrouping import gather_rows
from dparrays.graph.products import matmul
from dparrays.graph.reductions import reduced
from dparrays.graph.schedule import Schedule
from dparrays.graph.symbols import Symbols
from dparrays.layout import dense_strides
from dparrays.ops.convolution import CONV
from dparrays.ops.layer_norm import LAYER_NORM
from dparrays.ops.softmax import SOFTMAX
from dparrays.planning.deferral import deferred
from dparrays.planning.plan import DeviceInfo
from tests.backends.imagined import ImaginedPlace
from tests.support import DEVICE


def layers(graph, batch, length):
    def given(*shape, constant=None):
        return graph.input("float32", shape, dense_strides(shape), constant)

    x = graph.call(LAYER_NORM, x=matmul(graph, given(batch, length, 48), given(48, 64, constant="replay 1")))
    heads = graph.permute(graph.reshape(x, [batch, length, 2, 32]), [0, 2, 1, 3])
    lines = graph.permute(x, [0, 2, 1])
    yield attend(graph, heads, heads, heads, None)
    yield graph.call(SOFTMAX, x=lines)
    yield graph.call(CONV, x=lines, weight=given(16, 64, 3, constant="replay 2"))
    yield reduced(graph, graph.map("mul", lines, length), "mean", (2,), keep=False)
    yield graph.pad(graph.cut(lines, 2, slice(1, None, 2)), [(0, 0), (0, 0), (length, 2)])


@pytest.fixture
def replayed(monkeypatch):
    """For each plan, whether a tape made it. Each is compared with the planner's."""
    replayed, plan_or_replay = [], replay.Replays.plan

    def checked(self, plan, sizes):
        replayed.append(any(tape.play(sizes) for tape in self.tapes))
        found = plan_or_replay(self, plan, sizes)
        assert replay.contents(found) == replay.contents(plan(sizes))
        return found

    monkeypatch.setattr(replay.Replays, "plan", checked)
    return replayed


@pytest.mark.parametrize("family", [None, "gpu", "reference"])
def test_a_replayed_plan_is_the_planners_own(family, replayed):
    place, symbols, rng = backends.find_place(DEVICE), Symbols([3, 50]), random.Random(0)
    graph = Graph(place.info)
    for y in layers(graph, *symbols.given):
        graph.output(y)
    with dpa.use_kernel(family) if family else contextlib.nullcontext():
        schedule = Schedule(graph, place)
        for _ in range(60):
            if values := symbols.evaluate([rng.randint(2, 5), rng.randint(5, 1 << rng.randint(4, 10))]):
                schedule.plan_steps(values)
    assert sum(replayed) > len(replayed) // 4 > 50


@pytest.mark.parametrize("cores", [2, 6, 16])
@pytest.mark.parametrize(
    ("weight", "options"),
    [
        ((64, 64, 7), {"padding": 9, "dilation": 3}),
        ((64, 64, 3, 3), {"padding": 1}),
        ((96, 64, 2), {"precision": "direct"}),
        ((1, 64, 7), {"padding": 3}),
        ((64, 1, 3), {"padding": 1, "groups": 64}),
        ((64, 384), None),
    ],
    ids=["winograd", "image", "dense", "narrow", "depthwise", "product"],
)
def test_the_cpus_convolutions_and_products_are_replayed(weight, options, cores, replayed):
    place = ImaginedPlace(DeviceInfo("CPU", "cpu", cores, 64, 1 << 20, True, 8192, 256 << 10, 16))
    symbols, graph, rng = Symbols([5000]), Graph(place.info), random.Random(0)
    (length,), w = symbols.given, graph.input("float32", weight, dense_strides(weight), f"replay {weight}")
    shape = (1, 64, *[6] * (len(weight) - 3), length) if options else (length, 64)
    x = graph.input("float32", shape, dense_strides(shape))
    graph.output(graph.call(CONV, x=x, weight=w, **options) if options else matmul(graph, x, w))
    schedule = Schedule(graph, place)
    for n in rng.sample(range(4500, 9000), 30):
        schedule.plan_steps(symbols.evaluate([n]))
    assert sum(replayed) >= 15


def test_a_deferred_function_may_not_hold_on_to_a_size():
    symbols = Symbols([3, 4], may_pin=False)
    a, b = symbols.given
    symbols.close([deferred(lambda n: n if b > 3 else 0, a)])
    with pytest.raises(TypeError, match="finished"):
        symbols.evaluate([5, 6])


def test_a_length_may_equal_the_count_of_channels():
    place, symbols = backends.find_place(DEVICE), Symbols([79])
    graph, shape = Graph(place.info), (*symbols.given, 96)
    x = graph.input("float32", shape, dense_strides(shape))
    graph.output(graph.map("mul", graph.permute(x, [1, 0]), 2.0))
    gather_rows(graph)
    assert symbols.evaluate([96])


@pytest.mark.parametrize("use", [int, float, hash, range])
def test_a_size_that_may_not_be_pinned(use):
    with pytest.raises(TypeError, match="symbolic"):
        use(Symbols([3], may_pin=False).given[0])

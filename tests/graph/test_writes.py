"""Writes to parts of arrays: NumPy's values, at no more than NumPy's traffic."""

import functools
import itertools
import random

import numpy as np
import pytest

import dparrays as dpa
from dparrays.graph.builder import Graph
from dparrays.graph.program import Program
from dparrays.graph.schedule import Schedule
from dparrays.ops.softmax import SOFTMAX
from tests.backends.imagined import ARC, ImaginedPlace, run_on
from tests.support import FULL, on_device


def check(function, *shapes):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-9, 9, shape).astype("float32") for shape in shapes]
    given = [on_device(a.copy()) for a in arrays]
    found, expected = dpa.jit(function)(*given) or (), function(*arrays) or ()
    for ours, theirs in zip([*found, *given], [*expected, *arrays], strict=True):
        np.testing.assert_array_equal(dpa.asnumpy(ours), theirs)


def explained(function, *shapes):
    return dpa.explain(dpa.jit(function), *(on_device(np.zeros(shape, "float32")) for shape in shapes))


def zero_edges(a):
    a[0] = a[-1] = 0
    a[:, 0] = a[:, -1] = 0


def swap_rows(a):
    kept = a[0].copy()
    a[0] = a[1]
    a[1] = kept
    return [a[2, 3] * 1]


def add_inside(a):
    a[1:-1, 1:-1] += 1


def fill_rows(x):
    out, h = np.zeros_like(x), x[0]
    for t in range(len(x)):
        out[t] = h = h + x[t]
    return [out]


@pytest.mark.parametrize(("function", "launches"), [(zero_edges, 4), (swap_rows, 4), (add_inside, 1)])
def test_a_write_copies_no_array(function, launches):
    check(function, (40, 50))
    explanation = explained(function, (400, 500))
    assert len(explanation.launches) == launches
    assert explanation.arena_bytes <= 2 * 2048


def test_rows_are_filled_where_they_lie():
    check(fill_rows, (30, 50))
    explanation = explained(fill_rows, (300, 500))
    assert len(explanation.launches) <= 2 * 300 + 1
    assert explanation.arena_bytes <= 3 * 2048


def test_views_of_views_are_one_view():
    def shrink(x):
        for _ in range(1600):
            x = x[1:]
        return [x + x]

    check(shrink, (1700,))


def random_writes(seed):
    def function(a, b):
        draw, arrays, kept = random.Random(seed), [a, b, a + b], []

        def region(rows, columns):
            x = draw.choice(arrays)
            x = x.T if draw.random() < 0.2 else x
            top, left = draw.randint(0, 9 - rows), draw.randint(0, 9 - columns)
            return x[top : top + rows, left : left + columns][:: draw.choice([1, 1, -1])]

        for _ in range(8):
            size = draw.choice([1, 2, 8, 9]), draw.choice([1, 5, 9])
            target, source, kind = region(*size), region(*size), draw.randrange(5)
            if kind == 0:
                target[...] = source
            elif kind == 1:
                target += source
            elif kind == 2:
                target[...] = source + region(*size)
            elif kind == 3:
                kept.append(source.copy())
            else:
                target[0] = source[-1, 0]
        return [arrays[2], *kept]

    return function


@pytest.mark.parametrize("seed", range(300 if FULL else 12))
def test_random_overlapping_writes_follow_numpy(seed):
    check(random_writes(seed), (9, 9), (9, 9))


def test_an_arena_is_cut_into_blocks_that_an_intel_gpu_can_allocate(monkeypatch):
    place, asked = run_on(ImaginedPlace(ARC), monkeypatch), []
    place.largest_array, place.allocate = 1 << 20, lambda size: asked.append(size) or (None, 0)

    graph = Graph(place.info)
    x = graph.input("float32", (100, 1000), (1000, 1))
    values = list(itertools.accumulate(range(4), lambda y, _: graph.call(SOFTMAX, x=y), initial=x))
    graph.output(functools.reduce(functools.partial(graph.map, "add"), values))
    program = Program(Schedule(graph, place), lambda *_: (None, 0))
    program.load([0])
    program.run([None], [0])
    assert max(asked) <= 1 << 20 < 3 * 400_000 <= sum(asked)
    place.largest_array = 300_000
    with pytest.raises(MemoryError, match="in one piece"):
        Program(Schedule(graph, place), lambda *_: (None, 0))


def test_a_long_chain_of_concatenations_needs_no_recursion():
    def grow(x):
        y = x
        for _ in range(1200):
            y = np.concatenate([y, x])
        return [y]

    check(grow, (3,))

"""Whole NumPy programs under `jit`: the benchmarks', and seeded random ones."""

import random

import numpy as np
import pytest

from benchmarks.programs import PROGRAMS
from tests.graph.agreement import assert_agrees
from tests.support import FULL, PLANNED_AS_GPU

LEFT = {"split_step": {"numpy.fft.fft2", "numpy.fft.ifft2"}}
LEFT["nearest_neighbours"] = set() if PLANNED_AS_GPU else {"numpy.argsort"}  # which only orders the ties


@pytest.mark.parametrize("scale", [0.002, *[0.2] * FULL])
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_ordinary_program_runs_unchanged(name, scale):
    function, make = PROGRAMS[name]
    arguments = make(np.random.default_rng(0), scale)
    if not FULL and name in ("lid_driven_cavity", "kmeans", "mandelbrot", "sigma_clip", "heat_periodic"):
        arguments = (*arguments[:-1], 2)  # rounds
    explanation = assert_agrees(function, arguments)
    assert {call.operation for call in explanation.left} == LEFT.get(name, set())


SIDE = 6


class Draw:
    """Picks among square arrays of floats and of integers. Both hold whole numbers, so ties are exact."""

    def __init__(self, seed, floats, integers):
        self.random, self.arrays = random.Random(seed), {"f": floats, "i": integers}
        self.choice, self.randint, self.randrange = (
            self.random.choice,
            self.random.randint,
            self.random.randrange,
        )

    def array(self, kind=None):
        a = self.choice(self.arrays[kind or self.choice("fi")][-4:])
        return self.choice([a, a, a, a.T, a[::-1]])

    def mask(self):
        mask = self.array() > self.randint(-2, 2)
        return self.choice([mask, ~mask, mask & (self.array() != 0)])

    def index(self):
        return self.array("i") % (2 * SIDE) - SIDE

    def line(self, a):
        return a[self.randrange(SIDE)] if self.axis() else a[:, self.randrange(SIDE)]

    def axis(self):
        return self.randrange(2)

    def keep(self, a):
        self.arrays[a.dtype.kind].append(a % 19 - 9)


def _masked_update(d):
    a, mask = d.array(), d.mask()
    a[mask] = a[mask] * 2 - d.array(a.dtype.kind)[mask]


def _masked_rows(d):
    a, mask = d.array(), d.line(d.mask())
    if d.axis():
        a[:, mask] += 1
    else:
        a[mask] = d.line(d.array())


def _assigned(d):
    a = d.array()
    a[d.index(), d.index()] = d.array().copy()


def _assigned_rows(d):
    a = d.array()
    a[(slice(None),) * d.axis() + (d.line(d.index()),)] = d.array() + 1


def _assigned_where(d):
    a, mask = d.array(), d.mask()
    a[d.index()[mask], d.randrange(SIDE)] = d.array()[mask]


def _combined(d):
    a = d.array()
    d.choice([np.add, np.subtract, np.maximum]).at(
        a, (d.index(), d.line(d.index())), d.array(a.dtype.kind) * 1
    )


def _shifted(d):
    a = d.array()
    a[1:, :-1] += d.array(a.dtype.kind)[:-1, 1:]


def _picked(d):
    row = d.array()[d.line(d.array()).argmax()]
    row -= 1


def _filled(d):
    a = np.zeros((SIDE, SIDE), d.choice([float, int]))
    a[d.randrange(SIDE)] = 3
    a[:, d.randrange(SIDE)] += d.line(d.array("i"))
    a[d.mask()] = -1
    d.keep(a)


def _written_where(d):
    a = d.array()
    np.subtract(d.array(a.dtype.kind), 1, out=a, where=d.mask())


STEPS = (
    *(_masked_update, _masked_rows, _assigned, _assigned_rows, _assigned_where, _combined, _shifted, _picked),
    *(_filled, _written_where),
    lambda d: d.keep(d.array() * d.array() + d.line(d.array())),
    lambda d: d.keep(d.array("i") << 2 ^ d.array("i") // 3),
    lambda d: d.keep(d.array()[d.index(), d.line(d.index())]),
    lambda d: d.keep(np.take(d.array(), d.line(d.index()), d.axis())),
    lambda d: d.keep(np.take_along_axis(d.array(), d.index(), d.axis())),
    lambda d: d.keep(np.cumsum(d.array(), d.axis())),
    lambda d: d.keep(np.roll(d.array(), d.randint(-7, 7), d.axis()) - np.tril(d.array())),
    lambda d: d.keep(d.array() + d.array()[d.mask()].sum() + d.array()[d.line(d.mask())].sum(0)),
    lambda d: d.keep(d.array() + d.array().max(d.axis(), where=d.mask(), initial=-3)),
    lambda d: d.keep(d.array() + d.array().argmin(d.axis()) + np.count_nonzero(d.mask())),
    lambda d: d.keep(d.array() + np.bincount((d.index() % SIDE).ravel(), d.array().ravel(), SIDE)),
    lambda d: d.keep(d.array() @ d.array()),
    lambda d: d.keep(np.sort(d.array(), d.axis())),
)


@pytest.mark.parametrize("seed", range(150 if FULL else 3))
def test_a_random_program_with_indices_masks_and_writes_matches_numpy(seed):
    def function(x, y, i, j):
        d = Draw(seed, [x, y], [i, j])
        for _ in range(6):
            d.choice(STEPS)(d)
        return d.arrays["f"][2:], d.arrays["i"][2:]

    integers = np.random.default_rng(seed).integers(-9, 10, (4, SIDE, SIDE))
    assert_agrees(function, (*integers[:2].astype(float), *integers[2:]))

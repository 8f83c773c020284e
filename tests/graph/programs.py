"""Seeded random functions of images, with values that are used twice, views and writes in place.

Each step is spelled for NumPy and for PyTorch, so that both front ends meet the same shapes of graph.
"""

import random
from typing import NamedTuple

import numpy as np

CHANNELS = 16


class Dialect(NamedTuple):
    """`xp` has NumPy's names for functions."""

    xp: object
    conv: object
    pad: object
    unknown: object


def _pair(pick):
    a = pick()
    return a, pick(a.shape)


def _joined(d, pick, draw):
    a, b = _pair(pick)
    return d.xp.concatenate([a, b], 1)[:, draw.choice([slice(None, None, 2), slice(8, 24)])]


def _added_in_place(d, pick, draw):
    a, b = _pair(pick)
    a += b * 0.5
    return a


def _written_through_a_view(d, pick, draw):
    a, b = _pair(pick)
    a[:, 2:9, 1:] = b[:, :7, :-1] * 0.5
    return a[:, :, :, :]


def _scaled_and_shifted(d, pick, draw):
    return d.conv(pick()) * d.xp.tanh(pick()[0, :, :1, :1]) + pick()[1, :, 1:2, :1]


def _residual(d, pick, draw):
    a, b = _pair(pick)
    return (d.conv(a) + b).clip(0, None)


def _product(d, pick, draw):
    a, b = _pair(pick)
    return d.xp.where(a > b, a, b) * 0.5


def _centred(d, pick, draw):
    a = pick()
    return a - a.mean(axis=draw.choice([1, (2, 3)]), keepdims=True)


def _reshaped(d, pick, draw):
    a = pick()
    return d.xp.tanh(a.reshape(2, CHANNELS, -1)).reshape(a.shape)


STEPS = (
    lambda d, pick, draw: d.conv(pick()),
    lambda d, pick, draw: d.conv(d.pad(pick()[:, :, 1:])),
    lambda d, pick, draw: d.xp.tanh(pick()),
    lambda d, pick, draw: pick().swapaxes(2, 3),
    lambda d, pick, draw: d.unknown(pick()),
    _joined,
    _added_in_place,
    _written_through_a_view,
    _scaled_and_shifted,
    _residual,
    _product,
    _centred,
    _reshaped,
)


def random_function(seed, dialect, length=10):
    def function(x, y):
        draw, values = random.Random(seed), [x, y]

        def pick(shape=None):
            return draw.choice([v for v in values if shape in (None, v.shape)][-4:])

        for _ in range(length):
            values.append(draw.choice(STEPS)(dialect, pick, draw))
        return values[-1], values[-2], draw.choice(values)

    return function


def inputs(seed):
    rng = np.random.default_rng(seed)
    shapes = [(2, CHANNELS, 5, 6), (2, CHANNELS, 5, 6), (CHANNELS, CHANNELS, 3, 3)]
    x, y, weight = (rng.standard_normal(shape).astype("float32") for shape in shapes)
    return x, y, weight / 12

"""Calls with small arrays and results, whose windows, strides, dilations and paddings are up to 2**32."""

import itertools
from typing import Any, NamedTuple

import numpy as np

import dparrays as dpa
from dparrays.backends.place import Spec
from dparrays.layout import dense_strides
from dparrays.ops.convolution import CONV, CONV_TRANSPOSE
from dparrays.ops.max_pool import MAX_POOL
from dparrays.ops.pooling import AVG_POOL, AVG_UNPOOL
from tests.support import normal

DECLARED = {each.name: each for each in (CONV, CONV_TRANSPOSE, AVG_POOL, AVG_UNPOOL, MAX_POOL)}
NUMBERS = (1, 1, 2, 3, 70, 3001, 2**16 + 1, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**32)
MOST_OUTPUTS = 24  # along an axis


class Case(NamedTuple):
    function: Any
    arrays: list
    options: dict

    def kernels(self, move=np.asarray):
        """Those that take it, of which the last is `reference`."""
        candidates = dpa.explain(self.function, *map(move, self.arrays), **self.options).candidates
        return [candidate.name for candidate in candidates if candidate.refusal is None]

    def __str__(self):
        return f"{self.function.__name__}{[(a.shape, a.strides[1]) for a in self.arrays]} {self.options}"


def _axis(rng, name, cells, taps):
    """Options that may suit an axis. Padding is chosen to leave a few outputs, some of which meet x."""
    window, stride, dilation = (int(rng.choice(NUMBERS)) for _ in range(3))
    window, dilation = (taps, dilation) if "conv" in name else (window, dilation if name == "max_pool" else 1)
    reach, outputs = (window - 1) * dilation + 1, int(rng.integers(1, 5))
    options = {"stride": stride} | ({} if "conv" in name else {"window": window})
    options |= {} if "avg" in name else {"dilation": dilation}
    if name in ("conv_transpose", "avg_unpool"):
        start = int(rng.integers(cells)) * stride + int(rng.integers(window)) * dilation
        return options | {"padding": (max(start - outputs, 0), 0), "output_size": outputs + cells}
    before = max(int(rng.integers(outputs)) * stride + int(rng.integers(window)) * dilation - cells // 2, 0)
    return options | {"padding": (before, max((outputs - 1) * stride + reach - cells - before, 0))}


def _result_shape(name, arrays, options):
    declared = DECLARED[name]
    specs = {
        key: Spec("float32", shape, dense_strides(shape), None, aligned=True)
        for key, shape in zip(("x", "weight"), arrays, strict=False)
    }
    defaults = {key: declared.signature.parameters[key].default for key in declared.options}
    return declared.shapes(specs, defaults | options)["out"].shape


def _draw(rng, name):
    rank, channels = int(rng.integers(1, 4)), int(rng.choice([1, 8, 32]))
    cells, taps = rng.integers(1, [20, 12, 5][rank - 1], rank).tolist(), rng.integers(1, 4, rank).tolist()
    groups = int(rng.choice([1, channels]))
    outputs = 1 if groups > 1 else int(rng.choice([2, 32]))
    weight = (channels, outputs) if name == "conv_transpose" else (groups * outputs, channels // groups)
    shapes = [(2, channels, *cells), (*weight, *taps)][: 1 + ("conv" in name)]
    axes = [_allowed_axis(rng, name, *axis) for axis in zip(cells, taps, strict=True)]
    options = {key: [axis[key] for axis in axes] for key in axes[0]}
    options |= {"groups": groups} if "conv" in name else {}
    options |= {"count_include_pad": bool(rng.integers(2))} if "avg" in name else {}
    if name == "conv" and rng.integers(3) == 0:
        options["padding_mode"] = str(rng.choice(["reflect", "symmetric", "edge", "wrap"]))
    return shapes, options


def _allowed_axis(rng, name, cells, taps):
    while True:
        axis = _axis(rng, name, cells, taps)
        shapes = [(1, 1, cells), (1, 1, taps)][: 1 + ("conv" in name)]
        try:
            if _result_shape(name, shapes, {key: [value] for key, value in axis.items()})[2] <= MOST_OUTPUTS:
                return axis
        except ValueError:  # past a limit
            pass


def _image(rng, shape, last):
    x = normal(rng, shape)
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if last else x


def cases(seed, count):
    """This many draws, each with its backward pass if that is public."""
    rng = np.random.default_rng(seed)
    for name in itertools.islice(itertools.cycle(DECLARED), count):
        (shapes, options), last = _draw(rng, name), rng.integers(2)
        arrays = [_image(rng, shapes[0], last), *(normal(rng, shape) for shape in shapes[1:])]
        yield Case(getattr(dpa, name), arrays, options)
        if backward := getattr(dpa, f"{name}_backward", None):
            yield Case(backward, [_image(rng, _result_shape(name, shapes, options), last), *arrays], options)

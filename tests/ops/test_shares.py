"""At batch 1, the layers between products still give every core of a large CPU its share."""

import math

import numpy as np
import pytest

import dparrays as dpa
from dparrays.planning.plan import DeviceInfo
from tests.backends.imagined import ImaginedPlace, run_on


def image(channels, size, last=True):
    x = np.empty((1, size, size, channels), "float32").transpose(0, 3, 1, 2)
    return x if last else np.empty(x.shape, "float32")


CALLS = {
    "layer norm": lambda: dpa.layer_norm(np.empty((1, 128, 768), "float32")),
    "layer norm of one image": lambda: dpa.layer_norm(image(256, 56, last=False), axis=(1, 2, 3)),
    "softmax": lambda: dpa.softmax(np.empty((1, 12, 128, 128), "float32")),
    "softmax of one row": lambda: dpa.softmax(np.empty(1 << 20, "float32")),
    "group norm": lambda: dpa.group_norm(image(128, 64), 32),
    "group norm, channels first": lambda: dpa.group_norm(image(128, 64, last=False), 8),
    "global pooling": lambda: dpa.avg_pool(image(2048, 7), 7),
    "global pooling, channels first": lambda: dpa.avg_pool(image(2048, 7, last=False), 7),
    "max pooling": lambda: dpa.max_pool(image(64, 112), 3, stride=2, padding=1),
    "depthwise": lambda: dpa.conv(image(576, 14), np.empty((576, 1, 3, 3), "float32"), padding=1, groups=576),
    "resize": lambda: dpa.resize(image(512, 16), scale=2),
    "resize, channels first": lambda: dpa.resize(image(3, 224, last=False), scale=2, mode="linear"),
}


@pytest.mark.parametrize(("cores", "least"), [(16, 0.85), (64, 0.65)])
@pytest.mark.parametrize("name", CALLS)
def test_the_tasks_fill_the_cores(name, cores, least, monkeypatch):
    place = run_on(
        ImaginedPlace(DeviceInfo("CPU", "cpu", cores, 64, 1 << 20, True, 8192, 32 << 10, 16)), monkeypatch
    )
    CALLS[name]()
    passes = [launch for launch in place.launches if max(tensor.size for tensor in launch.tensors) > 1 << 16]
    assert passes
    for launch in passes:
        assert launch.tasks / (cores * math.ceil(launch.tasks / launch.groups)) >= least

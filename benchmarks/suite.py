"""The asv suite: `asv run --python=same`. Times are of warm calls that allocate their results."""

import numpy as np

import dparrays as dpa

from . import array_libraries, layers, programs
from .cases import CASES, operands, orders
from .engines import dparrays_call, placed, torch_call
from .timing import Job

_TIMED = (
    CASES["cpu"]
    | CASES["training"]
    | CASES["convolutions"]
    | CASES["convolution training"]
    | CASES["depthwise"]
)


class _Timed:
    timeout = 300
    rounds = 1

    def time_call(self, *_):
        self.call()


class Operations(_Timed):
    param_names = ("case", "engine")
    params = (
        [f"{name} {order}" for name, case in _TIMED.items() for order in orders(case)],
        ["dparrays", "pytorch"],
    )

    def setup(self, title, engine):
        name, order = title.split()
        case = _TIMED[name]
        arrays = operands(case, order)
        if engine == "dparrays":
            self.call = dparrays_call(case, placed(arrays, frozen=False))
        else:
            import torch

            self.call = torch_call(case, {k: torch.from_numpy(a) for k, a in arrays.items()}, order)
        self.call()


class Layers(_Timed):
    param_names = ("case", "engine")
    params = (
        [f"{name} {order}" for name, layer in layers.LAYERS.items() for order in layer.orders],
        ["dparrays", "pytorch"],
    )

    def setup(self, title, engine):
        name, order = title.split()
        layer, make = layers.LAYERS[name], layers.dparrays_call if engine == "dparrays" else layers.torch_call
        self.call = make(layer, *layers.operands(layer, order))
        self.call()


class Programs(_Timed):
    param_names = ("case", "engine")
    params = (list(programs.PROGRAMS), ["dparrays", "NumPy", "dpnp", "JAX"])

    def setup(self, name, engine):
        self.call = array_libraries.calls_for(Job(engine, name, "cpu", "", 0, ""))["first"]
        self.call()


class AwkwardViews(_Timed):
    """A view should take at most twice the dense time, plus a copy of x and one of the result."""

    param_names = ("case", "view")
    params = (
        ["unet-up", "rgb-head", "depthwise", "diffusion-unet", "unpool-2x2"],
        ["dense", "copies", "yxfb", "padded", "out in another order"],
    )

    def setup(self, name, view):
        case = CASES["cpu"][name]
        arrays = placed(operands(case), frozen=False)
        x, dense = arrays["x"], dparrays_call(case, arrays)
        y, options = dense(), {}
        if view == "yxfb":
            arrays["x"] = dpa.reorder(x, "bfyx", "yxfb").transpose(3, 2, 0, 1)
        elif view == "padded":
            arrays["x"] = dpa.asarray(np.pad(dpa.asnumpy(x), 1), "cpu")[1:-1, 1:-1, 1:-1, 1:-1]
        elif view == "out in another order":
            options["out"] = dpa.reorder(y, "nchw", "nhwc").transpose(0, 3, 1, 2)
        call = dparrays_call(case, arrays)
        copies = view == "copies"
        self.call = lambda: (dpa.activate(x), dpa.activate(y)) if copies else call(**options)
        self.call()


class FewGroups(_Timed):
    """The same number of values, in many groups or in few."""

    param_names = ("shape", "groups")
    params = ([(32, 128, 64, 128), (1, 128, 512, 512)], [1, 32])

    def setup(self, shape, groups):
        x = dpa.asarray(np.random.default_rng(0).standard_normal(shape, "float32"), "cpu")
        self.call = lambda: dpa.group_norm(x, groups)
        self.call()


class LongWindow(_Timed):
    def setup(self):
        x, weight = np.ones((1, 514, 1000), "float32"), np.ones((514, 1, 512), "float32")
        self.call = lambda: dpa.conv_transpose(x, weight, stride=128)
        self.call()


class NewLengths:
    """Each call has a length that has not been planned yet."""

    number, repeat, warmup_time = 1, 1, 0

    def setup(self):
        self.x, self.weight = np.ones((1, 514, 260), "float32"), np.ones((514, 1, 512), "float32")
        dpa.conv_transpose(self.x, self.weight, stride=128)

    def time_sixty_calls(self):
        for length in range(200, 260):
            dpa.conv_transpose(self.x[..., :length], self.weight, stride=128)


class StartUp:
    """A new process, with its kernels in the cache."""

    timeout = 300
    FIRST_RESULT = """
import dparrays as dpa, dpnp
x = dpnp.asarray([[[[1.0] * 8] * 8] * 16], dtype="float32")
dpa.conv_transpose(x, dpnp.asarray([[[[1.0] * 2] * 2] * 32] * 16, dtype="float32"), stride=2)
"""

    def setup(self):
        exec(self.FIRST_RESULT)

    def timeraw_first_result(self):
        return self.FIRST_RESULT

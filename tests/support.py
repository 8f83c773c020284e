"""Random operands, awkward views, guarded outputs, and the comparison with an oracle."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import dparrays as dpa

ROOT = Path(__file__).parents[1]
TOLERANCES = {"float16": 3e-3, "float32": 2e-5, "float64": 1e-11}
FULL = bool(os.environ.get("DPARRAYS_TEST_FULL"))
DEVICE = os.environ.get("DPARRAYS_TEST_DEVICE")
PLANNED_AS_GPU = "cpu" not in (DEVICE or "cpu")  # so is PoCL, which is named by its number
DRAWS = 12 if FULL else 3  # random sizes for each set of options; new sizes compile nothing
VIEWS = ("first", "last", "padded", "stepped", "reversed", "yxfb")
FAMILY = ""  # tests of one family of kernels narrow this to "cpu" or "gpu"
GUARD = 12345.0


def usual(cases, but):
    """Without the cases at these places, which only compile tested kernels for further types or options.

    They do run with `--full`, and on another device.
    """
    return [case for at, case in enumerate(cases) if FULL or DEVICE or at not in but]


def on_device(a):
    return None if a is None else dpa.asarray(a, DEVICE)


def normal(rng, shape, dtype="float32", scale=1.0):
    return (rng.standard_normal(shape) * scale).astype(dtype)


def error(result, expected):
    """The largest error over the largest value."""
    result, expected = dpa.asnumpy(result).astype(float), np.asarray(expected, float)
    assert result.shape == expected.shape
    return np.abs(result - expected).max(initial=0) / (np.abs(expected).max(initial=0) or 1)


def assert_close(result, expected, dtype=None, context=""):
    found = error(result, expected)
    assert found <= TOLERANCES[np.dtype(dtype or result.dtype).name], f"error {found:.3g} {context}"


def _arrangement(shape, view):
    """A memory order, the shape of an allocation, and the index that cuts the view out of it."""
    axes = list(range(len(shape)))
    orders = {"last": [*axes[:1], *axes[2:], *axes[1:2]], "yxfb": [*axes[2:], *axes[1::-1]]}
    cuts = {
        "padded": [(n + 3, slice(1, n + 1)) for n in shape],
        "stepped": [(n, slice(None)) for n in shape[:-1]] + [(2 * n, slice(1, None, 2)) for n in shape[-1:]],
        "reversed": [(n, slice(None, None, -1)) for n in shape],
    }.get(view, [(n, slice(None)) for n in shape])
    return orders.get(view, axes), [n for n, _ in cuts], tuple(cut for _, cut in cuts)


class Guarded:
    """A view of `values` with guard cells all around it."""

    def __init__(self, values, view, guard=GUARD, move=on_device):
        self.order, self.outer, self.index = _arrangement(values.shape, view)
        self.before = np.full(int(np.prod(self.outer)) + 64, guard, values.dtype)
        self._cut(self.before)[...] = values
        self.memory = move(self.before.copy())
        self.array = self._cut(self.memory)

    def _cut(self, memory):
        ordered = memory[32:-32].reshape([self.outer[axis] for axis in self.order])
        return ordered.transpose(np.argsort(self.order).tolist())[self.index]

    def assert_guards_intact(self):
        after = dpa.asnumpy(self.memory).copy()
        self._cut(after)[...] = self._cut(self.before)
        np.testing.assert_array_equal(after, self.before)


def viewed(values, view="first"):
    """On the device, amid NaN, which shows in the result if a kernel uses what is not its own."""
    return None if values is None else Guarded(values, view, np.nan if values.dtype.kind == "f" else 99).array


def kernels_for(op, *args, **kwargs):
    """The names of the kernels that take the call."""
    names = [c.name for c in dpa.explain(op, *args, **kwargs).candidates if c.refusal is None]
    assert "reference" in names
    assert len(names) > 1
    return [name for name in names if name.startswith(FAMILY)]


def results_of(op, *args, **kwargs):
    """The result from each kernel that takes the call."""
    results = []
    for name in kernels_for(op, *args, **kwargs):
        with dpa.use_kernel(name):
            results.append(op(*args, **kwargs))
    return results


def check_into_guarded_out(op, args, options, expected, dtype, view):
    """Every kernel writes all of `out`, rightly, and nothing around it."""
    blank = np.full(expected.shape, np.nan, dtype)
    for name in kernels_for(op, *args, **options, out=Guarded(blank, view).array):
        out = Guarded(blank, view)
        with dpa.use_kernel(name):
            assert op(*args, **options, out=out.array) is out.array
        assert_close(out.array, expected, context=f"from {name} for {args[0].shape} -> {expected.shape}")
        out.assert_guards_intact()


def start_python(*arguments, cwd=ROOT, **variables):
    """As a user's shell would start it: without the driver that this process has registered."""
    environment = {k: v for k, v in os.environ.items() if k != "OCL_ICD_FILENAMES"} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=cwd, env=environment, **pipes)


def finish(process, status=0):
    """A process that hangs fails its test."""
    try:
        output = process.communicate(timeout=1800 if FULL else 300)  # only to end a hang
    finally:
        process.kill()
    assert process.returncode == status, output
    return subprocess.CompletedProcess(process.args, status, *output)


def python(*arguments, status=0, **options):
    return finish(start_python(*arguments, **options), status)

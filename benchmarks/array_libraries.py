"""Each engine's run of the NumPy programs. Every call waits for its results."""

import functools
import importlib
import inspect
import os
from pathlib import Path

import numpy as np

from . import programs
from .timing import OURS, Trial, milliseconds, on_cpu

SCALES = {"cpu": 1, "cuda": 16}  # which takes CuPy a few milliseconds
_TOLERANCES = {4: 1e-4, 8: 1e-9}  # by the bytes of a real
_SLOW = 250  # ms: such a call is timed in the first round only


class _Completed:
    """dpnp or CuPy, with what they lack: functions of plain numbers, and a running maximum."""

    def __init__(self, library):
        self.library, self.maximum = library, functools.partial(library.maximum)
        self.maximum.accumulate = self._running_maximum

    def __getattr__(self, name):
        found = getattr(self.library, name)
        if name not in ("exp", "sqrt"):
            return found
        return lambda x: getattr(np, name)(x).item() if np.isscalar(x) else found(x)

    def _running_maximum(self, x, axis):
        y = x.copy().swapaxes(0, axis)
        for shift in (1 << bit for bit in range((len(y) - 1).bit_length())):
            y[shift:] = self.maximum(y[shift:], y[:-shift])
        return y.swapaxes(0, axis)


def _moved(arguments, move):
    return [move(x) if isinstance(x, np.ndarray) else x for x in arguments]


def _with_library(job, arguments):
    name = {"cpu": "numpy", "cuda": "cupy"}[job.device] if job.engine == OURS else job.engine.lower()
    if name == "dpnp":
        importlib.import_module("dparrays")  # which shows it the CPU's driver
    library = importlib.import_module(name)
    move, wait = library.asarray, lambda: None
    if name == "cupy":
        library.get_default_memory_pool().free_all_blocks()
        wait = library.cuda.Device().synchronize
    elif name == "dpnp":
        queue = library.empty(0, device="cpu").sycl_queue
        move, wait = functools.partial(move, sycl_queue=queue), queue.wait
    if job.engine == OURS:
        function = importlib.import_module("dparrays").jit(getattr(programs, job.case))
    else:
        function = getattr(programs.using(library if name == "numpy" else _Completed(library)), job.case)
    arguments = _moved(arguments, move)

    def call():
        result = function(*arguments)
        wait()
        return result, [arguments[i] for i in programs.WRITES.get(job.case, ())]

    return {"first": call}


def _with_jax(job, arguments):
    """Numbers are constants, written arguments are donated, and loops count in the quicker of two forms."""
    os.environ.update(JAX_PLATFORMS=job.device, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    import jax

    from .jax_programs import PROGRAMS

    function, written = PROGRAMS[job.case], programs.WRITES.get(job.case, ())
    numbers = [i for i, x in enumerate(arguments) if not isinstance(x, np.ndarray)]

    def prepared(**options):
        compiled = jax.jit(
            functools.partial(function, **options), static_argnums=numbers, donate_argnums=written
        )
        given = _moved(arguments, jax.numpy.array)

        def call():
            result = jax.block_until_ready(compiled(*given))
            for i, new in zip(written, result if written else (), strict=False):
                given[i] = new
            return result[-1] if written else result, [given[i] for i in written]

        return call

    if "unroll" not in inspect.signature(function).parameters:
        return {"first": prepared()}
    return {"first": prepared(unroll=False), "unrolled": prepared(unroll=True)}


def calls_for(job):
    """By variant. Each gives the program's result, and the arguments that it wrote."""
    arguments = programs.PROGRAMS[job.case][1](np.random.default_rng(0), SCALES[job.device])
    return (_with_jax if job.engine == "JAX" else _with_library)(job, arguments)


def _samples(outcome):
    """Enough of each array to check it by, in its own type."""
    if isinstance(outcome, (tuple, list)) or outcome is None:
        return [sample for member in outcome or () for sample in _samples(member)]
    values = np.asarray(outcome) if np.isscalar(outcome) else outcome
    values = values.reshape(-1)[:: values.size // 100_003 | 1]
    to_host = getattr(values, "asnumpy", None) or getattr(values, "get", None)
    return [to_host() if to_host else np.array(values)]


def disagreement(found, expected):
    """The largest error, in tolerances of its array's largest value. Integers have to be exact."""

    def error(a, b):
        if a.shape != b.shape or a.dtype != b.dtype:
            return np.inf
        if b.dtype.kind not in "fc":
            return 0 if np.array_equal(a, b) else np.inf
        return np.abs(a - b).max() / np.abs(b).max() / _TOLERANCES[b.real.itemsize]

    return np.max([*map(error, found, expected)]) if len(found) == len(expected) else np.inf


def warm(job):
    calls, slow = calls_for(job), {}
    results = {variant: _samples(call()) for variant, call in calls.items()}

    def time_of(variant):
        time = slow.get(variant) or on_cpu(calls[variant])
        slow[variant] = time if time > _SLOW else None
        return time

    return Trial(lambda: {variant: time_of(variant) for variant in calls}, results)


def cold(job):
    """In a new process, with an empty cache. It includes starting the device and loading the compiler."""
    os.environ["DPARRAYS_CACHE_DIR"] = str(Path(job.folder, "cache"))
    call = calls_for(job)["first"]
    return Trial(lambda: {"the first call, s": milliseconds(call) / 1e3}, {})

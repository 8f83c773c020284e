"""An Adam step on dpnp arrays, fused and not, beside a copy of as many bytes: `python -m benchmarks.adam`."""

import functools

import numpy as np

import dparrays as dpa

from .limits import copy_call
from .timing import median_times

ARRAYS_MOVED = 7  # four are read and three written


def adam(parameter, gradient, mean, square, rate):
    mean += 0.1 * (gradient - mean)
    square += 0.001 * (gradient * gradient - square)
    parameter -= rate * mean / (square**0.5 + 1e-8)


def main():
    fused, rng = dpa.jit(adam), np.random.default_rng(0)
    print("| Parameters | `dpa.jit`, ms | dpnp, ms | Copy, ms | Over the copy | Launches |")
    print("|--:" * 6 + "|")
    for size in (1 << 20, 1 << 24):
        arrays = [dpa.asarray(rng.uniform(0.5, 1, size).astype("float32"), "cpu") for _ in range(4)]

        def unfused(arrays=arrays):
            adam(*arrays, 1e-3)
            arrays[0].sycl_queue.wait()

        calls = functools.partial(fused, *arrays, 1e-3), unfused, copy_call(ARRAYS_MOVED * 4 * size)
        ours, theirs, copy = median_times(calls, rounds=5)
        launches = len(dpa.explain(calls[0]).launches)
        print(f"| {size:,} | {ours:.3g} | {theirs:.3g} | {copy:.3g} | {ours / copy:.2f} | {launches} |")


if __name__ == "__main__":
    main()

"""Eight threads make a process's first calls at once, and then each uses the result of another."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import dparrays as dpa

THREADS = 8
together, made = threading.Barrier(THREADS, timeout=120), {}


def work(index):
    values = np.full((2, 8, 4096), index - 3.0, "float32")
    together.wait()
    x = dpa.asarray(values)
    made[index] = dpa.activate(x, "relu") if index % 2 else dpa.activate(x, "abs")
    together.wait()
    other = (index + 1) % THREADS
    expected = (max(other - 3, 0) if other % 2 else abs(other - 3)) + index - 3
    for _ in range(20):
        np.testing.assert_array_equal(dpa.asnumpy(dpa.activate(made[other], residual=x)), expected)
    return index


with ThreadPoolExecutor(THREADS) as pool:
    print(sum(pool.map(work, range(THREADS))))

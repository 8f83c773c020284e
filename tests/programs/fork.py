"""Prints what a forked child gets from each kind of call, after its parent has evaluated the argument."""

import multiprocessing
import sys

import dpnp
import numpy as np

import dparrays as dpa

x = np.ones(1 << 16, "float32")
made = eval(sys.argv[1], {"dpa": dpa, "dpnp": dpnp, "x": x})


def child():
    assert dpa.devices()
    if isinstance(made, dpnp.ndarray) and made.shape == x.shape:  # reading a finished result launches nothing
        np.testing.assert_array_equal(dpa.asnumpy(made), x)
    for call in lambda: dpa.activate(x, "relu"), lambda: dpa.activate(x[:5], "relu"), lambda: dpa.asarray(x):
        try:
            call()
            print("works", flush=True)
        except RuntimeError as error:
            print(error, flush=True)


process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
process.start()
process.join(120)
sys.exit(process.exitcode != 0)

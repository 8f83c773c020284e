"""Prints what a forked child gets from each kind of call, after its parent has run the given statement."""

import multiprocessing
import sys

import dpnp
import numpy as np

import dparrays as dpa

x = np.ones(1 << 16, "float32")
exec(sys.argv[1], {"dpa": dpa, "dpnp": dpnp, "x": x})


def child():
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

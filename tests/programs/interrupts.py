"""Presses Ctrl-C until each step gets through: loading the compiler, compiling, and a long run."""

import os
import signal
import threading

import numpy as np

import dparrays as dpa

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have switched it off


def interrupt(call, delay):
    """Calls again and again, so that the signal always meets a call."""
    try:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            call()
    except KeyboardInterrupt:
        return


x = np.arange(1 << 23, dtype="float32")
for slope, delay in enumerate((0.02, 0.3, 0.3, 0.1, 0.05)):
    interrupt(lambda m=slope: dpa.activate(dpa.asarray(x), ("linear", m, 1)), delay)
    np.testing.assert_array_equal(
        dpa.asnumpy(dpa.activate(dpa.asarray(x[:99]), ("linear", slope, 1))), slope * x[:99] + 1
    )
for delay in (0.01, 0.02, 0.03):
    interrupt(lambda: dpa.activate(x, ("linear", 1, 1)), delay)
    np.testing.assert_array_equal(dpa.activate(x, ("linear", 1, 1)), x + 1)
print("usable")

"""Daemon threads are in the middle of long calls when the main thread returns."""

import threading

import numpy as np

import dparrays as dpa

x, weight = np.ones((4, 64, 96, 96), "float32"), np.ones((64, 64, 3, 3), "float32")
busy = threading.Semaphore(0)


def work():
    while True:
        dpa.conv(x, weight)
        busy.release()


for _ in range(2):
    threading.Thread(target=work, daemon=True).start()
for _ in range(3):
    busy.acquire()

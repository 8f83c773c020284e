"""A model's first call and its memory: `python -m benchmarks.model_costs [MODEL ...]`.

Every figure comes from a new process. The first call includes tracing. A call's memory is how far the
process's peak rises during it, with no idle memory to draw on. Constants are the folded and packed weights.
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def _mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _settled():
    """The resident mebibytes, which become the peak."""
    from dparrays.backends import pool

    gc.collect()
    pool.release_idle()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _mebibytes("VmRSS")


def _costs(engine, name):
    """The first call's seconds, and the mebibytes of a later call and of the constants."""
    import dparrays as dpa

    from .model_engines import prepare

    call = prepare(engine, name, "cpu", "float32")["first"]
    start = time.perf_counter()
    call()
    seconds, before = time.perf_counter() - start, _settled()
    call()
    memory = _mebibytes("VmHWM") - before
    return seconds, memory, 0 if engine == "eager" else dpa.explain(call).constant_bytes / 2**20


def _in_new_process(engine, name):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_costs, engine, name).result()


def main():
    from .models import MODELS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    print("| Model | Empty cache, s | Warm cache, s | A call's memory, MiB | Eager's | Constants |")
    print("|---" + "|--:" * 5 + "|")
    for name in parser.parse_args().models or MODELS:
        with tempfile.TemporaryDirectory() as os.environ["DPARRAYS_CACHE_DIR"]:
            (cold, *_), (warm, memory, constants) = (
                _in_new_process("dparrays, frozen", name) for _ in range(2)
            )
        _, eager, _ = _in_new_process("eager", name)
        print(
            f"| {name} | {cold:.0f} | {warm:.1f} | {memory:.0f} | {eager:.0f} | {constants:.0f} |", flush=True
        )


if __name__ == "__main__":
    main()

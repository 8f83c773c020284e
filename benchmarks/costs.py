"""The cost of float16, unfrozen weights, large batches and small calls: `python -m benchmarks.costs`.

Times are over that of the case in float32 with frozen weights, for channels first and last. Memory is the
growth of the process's peak during a call at ten times the batch, without the result.
"""

import argparse
import ctypes
import re
from pathlib import Path

import numpy as np

import dparrays as dpa
from dparrays.backends import pool

from .cases import CASES, operands, orders
from .engines import dparrays_call, placed
from .limits import bare_submit_call
from .timing import median_times


def larger(case, factor):
    if "x" in case:
        return case | {"x": [factor * case["x"][0], *case["x"][1:]]}
    return case | {"batch": factor * case["batch"]}


def extra_mebibytes(call):
    def status(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    call()
    pool.release_idle()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    result = call()
    return max(status("VmHWM") - before - result.nbytes / 2**20, 0)


def measure(case, order, rounds):
    arrays, many = operands(case, order), larger(case, 10)
    calls = [
        dparrays_call(case, placed(arrays, frozen=True)),
        dparrays_call(case, placed(operands(case, order, "float16"), frozen=True)),
        dparrays_call(case, placed(arrays, frozen=False)),
        dparrays_call(many, placed(operands(many, order), frozen=True)),
    ]
    plain, *others = median_times(calls, rounds)
    return *(time / plain for time in others), extra_mebibytes(calls[-1])


def print_small_calls(rounds):
    x, out, scale = (
        dpa.asarray(np.ones(shape, "float32"), "cpu") for shape in ((1, 16, 4, 4), (1, 16, 8, 8), 16)
    )
    weight = dpa.freeze(np.ones((16, 16, 2, 2), "float32"))
    calls = {
        "a bare waited `submit`": bare_submit_call(x),
        "`activate`": lambda: dpa.activate(out, "relu", out=out),
        "`avg_unpool`": lambda: dpa.avg_unpool(x, 2, out=out),
        "`group_norm`": lambda: dpa.group_norm(out, 4, scale, scale, out=out),
        "`conv_transpose`": lambda: dpa.conv_transpose(x, weight, scale, stride=2, out=out),
    }
    times = median_times(list(calls.values()), 3 * rounds)
    print("\n| Small call with `out=` | µs | Over a bare `submit` |\n|---|--:|--:|")
    for name, time in zip(calls, times, strict=True):
        print(f"| {name} | {1e3 * time:.0f} | {time / times[0]:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES["cpu"]))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES["cpu"].keys():
        parser.error(f"unknown cases: {', '.join(unknown)}")
    print(
        "| Case | float16 | Not frozen | Ten times the batch | Its extra memory, MiB |\n|---"
        + "|--:" * 4
        + "|"
    )
    for name in options.cases or CASES["cpu"]:
        case = CASES["cpu"][name]
        columns = zip(*(measure(case, order, options.rounds) for order in orders(case)), strict=True)
        cells = [
            " / ".join(f"{value:.{digits}f}" for value in column)
            for column, digits in zip(columns, (2, 2, 1, 0), strict=True)
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print_small_calls(options.rounds)


if __name__ == "__main__":
    main()

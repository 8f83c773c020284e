"""dparrays beside PyTorch on the CPU: `python -m benchmarks.cpu_table [CASE ...]`."""

import argparse
import statistics
import time

import torch

import dparrays as dpa

from .cases import CASES, operands, orders
from .engines import disagreement, dparrays_call, torch_call

ROUND_SECONDS = 0.12
SETTLE_SECONDS = 0.03  # both libraries' threads spin for a while after their work


def median_times(calls, rounds):
    """The median milliseconds of each call, over alternating rounds."""
    samples = [[] for _ in calls]
    for _ in range(rounds):
        for call, times in zip(calls, samples, strict=True):
            time.sleep(SETTLE_SECONDS)
            call()
            deadline = time.perf_counter() + ROUND_SECONDS
            while (start := time.perf_counter()) < deadline:
                call()
                times.append(time.perf_counter() - start)
    return [1e3 * statistics.median(times) for times in samples]


def measure(case, order, rounds):
    arrays = operands(case, order)
    ours = dparrays_call(case, {name: dpa.asarray(a, "cpu") for name, a in arrays.items()})
    theirs = torch_call(case, {name: torch.from_numpy(a) for name, a in arrays.items()}, order)
    difference = disagreement(case, dpa.asnumpy(ours()), theirs().numpy(), arrays.get("lengths"))
    if not difference < 1e-3:
        raise SystemExit(f"{case['name']}: the results differ by {difference:.2g}")
    return median_times([ours, theirs], rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES["cpu"]))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES["cpu"].keys():
        parser.error(f"unknown cases: {', '.join(unknown)}")
    device = dpa.asarray([0], "cpu").sycl_device
    print(f"{device.name.strip()}, {device.max_compute_units} cores; PyTorch {torch.__version__}; float32\n")
    print("| Case | Channels | dparrays, ms | PyTorch, ms | Speed-up |\n|---|---|--:|--:|--:|")
    ratios = []
    for case in (CASES["cpu"][name] for name in options.cases or CASES["cpu"]):
        for order in orders(case):
            ours, theirs = measure(case, order, options.rounds)
            ratios.append(theirs / ours)
            shown = order if "x" in case else ""
            print(
                f"| {case['name']:19} | {shown:5} | {ours:7.2f} | {theirs:7.2f} | {ratios[-1]:5.2f} |",
                flush=True,
            )
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()

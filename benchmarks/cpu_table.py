"""dparrays beside PyTorch on the CPU: `python -m benchmarks.cpu_table [--training] [CASE ...]`."""

import argparse
import statistics

import torch

import dparrays as dpa

from .cases import CASES, operands, orders
from .engines import disagreement, dparrays_call, placed, torch_call
from .timing import median_times


def measure(case, order, rounds):
    arrays = operands(case, order)
    ours = dparrays_call(case, placed(arrays, frozen=False))
    theirs = torch_call(case, {name: torch.from_numpy(a) for name, a in arrays.items()}, order)
    difference = disagreement(case, dpa.asnumpy(ours()), theirs().numpy(), arrays.get("lengths"))
    if not difference < 1e-3:
        raise SystemExit(f"{case['name']}: the results differ by {difference:.2g}")
    return median_times([ours, theirs], rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES["cpu"]))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--training", action="store_true", help="conv, and forward with backward passes")
    parser.add_argument(
        "--convolutions", action="store_true", help="the plain convolutions of common networks"
    )
    options = parser.parse_args()
    forward, training = (
        ("convolutions", "convolution training") if options.convolutions else ("cpu", "training")
    )
    cases = CASES[training if options.training else forward]
    if unknown := set(options.cases) - cases.keys():
        parser.error(f"unknown cases: {', '.join(unknown)}")
    device = dpa.asarray([0], "cpu").sycl_device
    print(f"{device.name.strip()}, {device.max_compute_units} cores; PyTorch {torch.__version__}; float32\n")
    print("| Case | Channels | dparrays, ms | PyTorch, ms | Speed-up |\n|---|---|--:|--:|--:|")
    ratios = []
    for case in (cases[name] for name in options.cases or cases):
        for order in orders(case):
            ours, theirs = measure(case, order, options.rounds)
            ratios.append(theirs / ours)
            shown = order if "x" in case else ""
            print(
                f"| {case['name']:22} | {shown:5} | {ours:7.2f} | {theirs:7.2f} | {ratios[-1]:5.2f} |",
                flush=True,
            )
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()

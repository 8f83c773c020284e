"""dparrays beside PyTorch on an NVIDIA GPU: `python -m benchmarks.gpu_table [CASE ...]`.

PyTorch has its better memory order, `cudnn.benchmark` on and TF32 off. Times are medians between
device events, from a cold L2 cache and without host time; the LSTM's are by the clock, with it.
"""

import argparse
import statistics
import time

import torch

import dparrays as dpa

from .cases import CASES, operands, orders
from .engines import disagreement, dparrays_call, torch_call

REPEATS = 25


def goal(case, dtype):
    """The speed-up over eager PyTorch that the project aims for."""
    if case["name"] not in CASES["gpu"]:
        return 1
    if case["op"] in ("conv_transpose", "lstm_project"):
        return {"depthwise": 5, "rgb-head": 1.5}.get(case["name"], 1 if dtype == "float32" else 0.5)
    return {"group_norm": 2.5, "group_norm_backward": 1.2, "avg_unpool": 8, "lstm": 4}[case["op"]]


def device_microseconds(call):
    evictor = torch.ones(64 << 20, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPEATS)]
    for start, stop in events:
        torch.cuda._sleep(2_500_000)  # lets the host run ahead
        evictor.sum()  # only reads, so it leaves nothing to write back
        start.record()
        call()
        stop.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(start.elapsed_time(stop) for start, stop in events)


def clock_microseconds(call):
    times = []
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def host_microseconds(call, calls=200):
    """Of one among many queued calls."""
    return clock_microseconds(lambda: [call() for _ in range(calls)]) / calls


def measure(case, dtype):
    """Our time in each order, and PyTorch's best, eager and (for group norm) compiled."""
    timer = clock_microseconds if case["op"] == "lstm" else device_microseconds
    ours, eager, compiled = [], [], []
    for order in orders(case):
        arrays = operands(case, order, dtype)
        tensors = {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}
        mine = dparrays_call(case, tensors)
        theirs = torch_call(case, {name: tensor.detach() for name, tensor in tensors.items()}, order)
        difference = disagreement(case, dpa.asnumpy(mine()), dpa.asnumpy(theirs()), arrays.get("lengths"))
        if not difference < (1e-3 if dtype == "float32" else 2e-2):
            raise SystemExit(f"{case['name']} {dtype} {order}: the results differ by {difference:.2g}")
        ours.append(timer(mine))
        eager.append(timer(theirs))
        if case["op"] == "group_norm" and not case.get("pair"):
            torch.compiler.reset()
            fused = torch.compile(theirs, dynamic=False)
            fused()
            compiled.append(timer(fused))
    return ours, min(eager), min(compiled, default=None)


def print_row(title, ours, theirs, target):
    ratios = [theirs / mine for mine in ours]
    times, speeds = " / ".join(f"{t:.0f}" for t in ours), " / ".join(f"{r:.2f}" for r in ratios)
    verdict = "" if min(ratios) >= target else " (short)"
    print(f"| {title} | {times} | {theirs:.0f} | {speeds} | {target}{verdict} |", flush=True)
    return ratios


def print_host_times():
    x, weight = torch.randn(1, 32, 8, 8, device="cuda"), torch.randn(32, 32, 2, 2, device="cuda")
    last, frozen = x.contiguous(memory_format=torch.channels_last), dpa.freeze(weight)
    calls = {
        "avg_unpool": lambda: dpa.avg_unpool(x, 2),
        "group_norm": lambda: dpa.group_norm(x, 8),
        "conv_transpose": lambda: dpa.conv_transpose(x, weight, stride=2),
        "conv_transpose, frozen and channels last": lambda: dpa.conv_transpose(last, frozen, stride=2),
    }
    for name, call in calls.items():
        call()
        print(f"Host time of a small {name}: {host_microseconds(call):.1f} µs")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES["gpu"]))
    parser.add_argument("--training", action="store_true", help="conv, and forward with backward passes")
    options = parser.parse_args()
    cases = CASES["gpu training" if options.training else "gpu"]
    names = options.cases or cases
    if unknown := set(names) - cases.keys():
        parser.error(f"unknown cases: {', '.join(unknown)}")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    print(f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}\n")
    print("| Case | dparrays, µs (channels first / last) | PyTorch, µs | Speed-up | Goal |")
    print("|---|--:|--:|--:|---|")
    ratios = []
    for name in names:
        for dtype in ("float32", "float16"):
            ours, eager, compiled = measure(cases[name], dtype)
            ratios += print_row(f"{name}, {dtype}", ours, eager, goal(cases[name], dtype))
            if compiled:
                print_row(f"{name}, {dtype}, against `torch.compile`", ours, compiled, 1.1)
    print(f"\nGeometric mean against eager PyTorch: {statistics.geometric_mean(ratios):.2f}")
    print_host_times()


if __name__ == "__main__":
    main()

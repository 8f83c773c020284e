"""dparrays beside PyTorch on an NVIDIA GPU: `python -m benchmarks.gpu_table [TABLE] [CASE ...]`.

PyTorch has its better memory order and `cudnn.benchmark` on. TF32 is off, but for the column of that name.
Times are medians between device events, from a cold L2 cache and without host time; the LSTM's are by the
clock, with it.
"""

import argparse
import statistics
import time
from typing import NamedTuple

import numpy as np
import torch

import dparrays as dpa

from .cases import CASES, axes_in_memory, operands, orders
from .engines import dparrays_call, torch_call

REPEATS = 15
TOLERANCES = {"float16": 2e-2, "float32": 1e-3, "tf32": 5e-3}  # between the two libraries


class Table(NamedTuple):
    cases: dict
    kinds: tuple = ("float16", "float32")
    plain: bool = False  # channels last and no bias, which PyTorch would add in a pass of its own


def _batched(group):
    return {
        name: case | {"x": [case["x"][0] * case.get("gpu_batch", 32), *case["x"][1:]]}
        for name, case in CASES[group].items()
    }


TABLES = {
    "layers": Table(CASES["gpu"]),
    "training": Table(CASES["gpu training"]),
    "convolutions": Table(_batched("convolutions"), ("float16", "float32", "tf32"), plain=True),
    "convolution-training": Table(_batched("convolution training"), plain=True),
    "other-convolutions": Table(_batched("other convolutions"), plain=True),
}


def device_microseconds(call):
    evictor = torch.ones(32 << 20, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPEATS)]
    for start, stop in events:
        torch.cuda._sleep(2_000_000)  # lets the host run ahead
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


def device_operands(case, order, dtype):
    """Images are drawn on the device, since the host would take longer than the whole measurement."""
    one_sample = case | {"x": [1, *case["x"][1:]]} if "x" in case else case
    tensors = {name: torch.from_numpy(a).cuda() for name, a in operands(one_sample, order, dtype).items()}
    for name in tensors.keys() & {"x", "grad"} if "x" in case else ():
        axes = axes_in_memory(len(case["x"]), order)
        image = tensors[name].new_empty([case["x"][axis] for axis in axes]).normal_()
        tensors[name] = image.permute(np.argsort(axes).tolist())
    return tensors


def disagreement(case, ours, theirs, lengths):
    """The largest difference over the largest value."""
    theirs = theirs.detach().float().reshape(ours.shape)
    if case["op"] == "lstm_project":
        theirs[torch.arange(case["steps"], device="cuda") >= lengths[:, None]] = 0
    return float((ours - theirs).abs().max() / theirs.abs().max())


def measure(table, case, kind):
    """Our time in each order that the table shows, and PyTorch's best."""
    timer, ours, theirs = clock_microseconds if case["op"] == "lstm" else device_microseconds, [], []
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = kind == "tf32"
    for order in orders(case):
        tensors = device_operands(case, order, "float32" if kind == "tf32" else kind)
        if table.plain:
            del tensors["bias"]
        rival = torch_call(case, {name: tensor.detach() for name, tensor in tensors.items()}, order)
        expected = rival()
        theirs.append(timer(rival))
        if table.plain and order == "first":
            continue
        if table.plain and not case.get("pair"):
            tensors["weight"] = dpa.freeze(tensors["weight"])
        call = dparrays_call(case | ({"precision": "tf32"} if kind == "tf32" else {}), tensors)
        if (
            not (difference := disagreement(case, call(), expected, tensors.get("lengths")))
            < TOLERANCES[kind]
        ):
            raise SystemExit(f"{case['name']} {kind} {order}: the results differ by {difference:.2g}")
        ours.append(timer(call))
    return ours, min(theirs)


def print_table(table, names):
    print("| Case |", *(f"{kind}: dparrays, µs | PyTorch | Speed-up |" for kind in table.kinds))
    print("|---|" + "--:|" * 3 * len(table.kinds))
    ratios = {kind: [] for kind in table.kinds}
    for name in names:
        cells = [name]
        for kind in table.kinds:
            ours, theirs = measure(table, table.cases[name], kind)
            ratios[kind] += (found := [theirs / mine for mine in ours])
            times, speeds = " / ".join(f"{t:.0f}" for t in ours), " / ".join(f"{r:.2f}" for r in found)
            cells += times, f"{theirs:.0f}", speeds
        print("|", " | ".join(cells), "|", flush=True)
    print()
    ratios["all"] = [ratio for kind in table.kinds for ratio in ratios[kind]]
    for kind, found in ratios.items():
        print(f"{kind}: geometric mean {statistics.geometric_mean(found):.2f}, lowest {min(found):.2f}")


def print_host_times(calls=200):
    """Of one among many queued calls."""
    x, weight = torch.randn(1, 32, 8, 8, device="cuda"), torch.randn(32, 32, 2, 2, device="cuda")
    last, frozen = x.contiguous(memory_format=torch.channels_last), dpa.freeze(weight)
    small = {
        "avg_unpool": lambda: dpa.avg_unpool(x, 2),
        "group_norm": lambda: dpa.group_norm(x, 8),
        "conv_transpose": lambda: dpa.conv_transpose(x, weight, stride=2),
        "conv_transpose, frozen and channels last": lambda: dpa.conv_transpose(last, frozen, stride=2),
    }
    for name, call in small.items():
        call()
        each = clock_microseconds(lambda call=call: [call() for _ in range(calls)]) / calls
        print(f"Host time of a small {name}: {each:.1f} µs")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", default="layers", choices=[*TABLES, "host"])
    parser.add_argument("cases", nargs="*", metavar="CASE")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}\n")
    if options.table == "host":
        print_host_times()
        return
    table = TABLES[options.table]
    if unknown := set(options.cases) - table.cases.keys():
        parser.error(f"unknown cases: {', '.join(unknown)}; this table has {', '.join(table.cases)}")
    print_table(table, options.cases or table.cases)


if __name__ == "__main__":
    main()

"""Whole models beside the peers: `python -m benchmarks.model_table [MODEL ...] [--device cuda]`.

Each engine has a process of its own, and they take turns. dparrays gets the model as it is, with channels
first; eager PyTorch counts with its better memory order. A result that differs from eager's ends the run.
"""

import argparse
import contextlib
import math
import multiprocessing
import statistics
import sys
import time
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from .timing import one_round


class Comparison(NamedTuple):
    ours: str
    peers: tuple[str, ...]  # eager PyTorch is the first
    dtype: str = "float32"
    tolerance: float = 2e-4  # of the largest value


COMPARISONS = {
    "cpu": {
        "frozen": Comparison("dparrays, frozen", ("eager", "ONNX Runtime", "OpenVINO")),
        "unfrozen": Comparison("dparrays", ("eager",)),
        "training": Comparison("dparrays, training", ("eager, training",), tolerance=1e-2),
    },
    "cuda": {
        "float16": Comparison("dparrays, frozen", ("eager", "Inductor"), "float16", 5e-2),
        "float32": Comparison("dparrays, frozen", ("eager",)),
    },
}
_GPU_ROUND_SECONDS = 0.04


def _gpu_round(call):
    """The mean of calls that are queued without a wait between them."""
    import torch

    def mean(count):
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    return [mean(math.ceil(_GPU_ROUND_SECONDS / mean(1)))]


def _serve(engine, device, dtype, pipe):
    """Prepares each model whose name it is sent, and times a round when it is sent None."""
    import torch

    from .model_engines import prepare

    calls, timer = {}, one_round if device == "cpu" else _gpu_round
    with contextlib.suppress(EOFError):
        while True:
            if name := pipe.recv():
                calls.clear()
                calls = prepare(engine, name, device, dtype)
                results = [torch.as_tensor(call()).float().cpu().numpy().copy() for call in calls.values()]
                torch.cuda.empty_cache()
                pipe.send(results[0])
            else:
                pipe.send({order: timer(call) for order, call in calls.items()})


def _start(engine, device, dtype):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(engine, device, dtype, theirs), daemon=True)
    process.start()
    theirs.close()
    return SimpleNamespace(process=process, send=ours.send, poll=ours.poll, recv=ours.recv)


def _engines(comparisons):
    return list(dict.fromkeys((e, c.dtype) for c in comparisons.values() for e in (c.ours, *c.peers)))


def _results(name, comparisons, pipes, deadline):
    """Of the engines that have been sent the name. A peer that fails or is late is left out."""
    results = {}
    for engine in filter(pipes.get, _engines(comparisons)):
        with contextlib.suppress(EOFError):
            if pipes[engine].poll(max(deadline - time.monotonic(), 0)):
                results[engine] = pipes[engine].recv()
        if engine not in results:
            print(f"{name}: {engine[0]} gave no result", file=sys.stderr)
            pipes.pop(engine).process.kill()
    return results


def measure(name, comparisons, pipes, results, rounds):
    """By engine: the median milliseconds, and the difference from eager's result."""
    differences = {}
    for ours, peers, dtype, tolerance in comparisons.values():
        expected = results[peers[0], dtype]
        for engine in (e for e in (ours, *peers) if (e, dtype) in results):
            difference = np.abs(results[engine, dtype] - expected).max() / np.abs(expected).max()
            if not difference < tolerance:
                raise SystemExit(f"{name}: the result of {engine} differs from eager's by {difference:.2g}")
            differences[engine, dtype] = difference
    samples = {engine: {} for engine in results}
    for _ in range(rounds):
        for engine, orders in samples.items():
            pipes[engine].send(None)
            for order, times in pipes[engine].recv().items():
                orders.setdefault(order, []).extend(times)
    return {
        e: 1e3 * min(map(statistics.median, orders.values())) for e, orders in samples.items()
    }, differences


def speed_up(comparison, times):
    ours, peers, dtype, _ = comparison
    return min(times.get((peer, dtype), math.inf) for peer in peers) / times[ours, dtype]


def print_table(comparison, measured):
    ours, peers, dtype, _ = comparison
    print(f"\n| Model, {dtype} | {ours}, ms | {' | '.join(peers)} | Speed-up | Difference |")
    print("|---" + "|--:" * (3 + len(peers)) + "|")
    for name, (times, differences) in measured.items():
        cells = " | ".join(f"{times[e, dtype]:.3g}" if (e, dtype) in times else "" for e in (ours, *peers))
        print(f"| {name} | {cells} | {speed_up(comparison, times):.2f} | {differences[ours, dtype]:.0e} |")
    ratios = [speed_up(comparison, times) for times, _ in measured.values()]
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


def draw_chart(comparison, measured, path):
    from matplotlib.figure import Figure

    ours, peers, dtype, _ = comparison
    figure, engines = Figure(figsize=(9, 3.6), layout="constrained"), (*peers, ours)
    axes, width = figure.subplots(), 0.8 / len(engines)
    for i, (engine, colour) in enumerate(
        zip(engines[::-1], ("tab:blue", "0.35", "0.55", "0.75"), strict=False)
    ):
        speeds = [
            times[peers[0], dtype] / times.get((engine, dtype), math.inf) for times, _ in measured.values()
        ]
        bars = axes.bar(np.arange(len(speeds)) + i * width, speeds, width, color=colour, label=engine)
        if engine == ours:
            axes.bar_label(bars, fmt="%.1f")
    axes.set_xticks(np.arange(len(measured)) + 0.4 - width / 2, list(measured), fontsize="small")
    axes.set_ylabel("speed, with eager PyTorch as 1")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, ncols=len(engines), loc="outside upper center")
    figure.savefig(path, dpi=100)


def main():
    from .models import MODELS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--device", choices=COMPARISONS, default="cpu")
    parser.add_argument("--only", nargs="+", choices=[name for each in COMPARISONS.values() for name in each])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=1, help="models to prepare at once, given the cores")
    parser.add_argument("--patience", type=float, default=1800, help="seconds that preparing may take")
    parser.add_argument("--chart", metavar="FILE", help="also draw the first table")
    options = parser.parse_args()
    chosen = {n: c for n, c in COMPARISONS[options.device].items() if n in (options.only or [n])}
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"unknown models: {', '.join(unknown)}")
    names, tables = options.models or list(MODELS), {title: {} for title in chosen}
    teams = [{} for _ in range(options.jobs)]
    for first in range(0, len(names), options.jobs):
        jobs = []
        for name, pipes in zip(names[first:], teams, strict=False):
            comparisons = {
                title: c for title, c in chosen.items() if title != "training" or MODELS[name].trained
            }
            for engine in _engines(comparisons):
                pipes[engine] = pipes.get(engine) or _start(engine[0], options.device, engine[1])
                pipes[engine].send(name)
            jobs.append((name, comparisons, pipes))
        deadline = time.monotonic() + options.patience
        for job, results in [(job, _results(*job, deadline)) for job in jobs]:
            (name, comparisons, _), measured = job, measure(*job, results, options.rounds)
            for title in comparisons:
                tables[title][name] = measured
                print(f"{name}, {title}: {speed_up(chosen[title], measured[0]):.2f}", file=sys.stderr)
    for i, title in enumerate(filter(tables.get, tables)):
        print_table(chosen[title], tables[title])
        if options.chart and not i:
            draw_chart(chosen[title], tables[title], options.chart)


if __name__ == "__main__":
    main()

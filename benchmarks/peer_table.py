"""dparrays beside PyTorch, ONNX Runtime, OpenVINO and ncnn: `python -m benchmarks.peer_table [CASE ...]`.

Each engine has a process of its own, its better memory order, and weights that it has prepared once
if it can. They take turns, and so does the machine's limit: an FMA loop for products, else a copy.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import statistics

import numpy as np

from .cases import CASES, operands, orders
from .engines import disagreement, dparrays_call, placed, torch_call
from .timing import one_round

PEERS = ("PyTorch", "ONNX Runtime", "OpenVINO", "ncnn")


def _dparrays_calls(case):
    import dparrays as dpa

    from . import limits

    calls = {}
    for order in orders(case):
        arrays = operands(case, order)
        calls[order] = dparrays_call(case, placed(arrays, frozen=True))
    result = dpa.asnumpy(calls["first"]())
    if work := limits.multiplications(case, arrays, result):
        calls["limit"], loop_work = limits.fma_call()
        return calls, result, work / loop_work
    calls["limit"] = limits.copy_call(result.nbytes + sum(array.nbytes for array in arrays.values()))
    return calls, result, 1


def _prepare(engine, case):
    """The engine's calls by name, a result, and the factor from the limit's time to the case's."""
    if engine == "dparrays":
        return _dparrays_calls(case)
    if engine == "PyTorch":
        import torch

        tensors = {
            order: {n: torch.from_numpy(a) for n, a in operands(case, order).items()}
            for order in orders(case)
        }
        calls = {order: torch_call(case, tensors[order], order) for order in tensors}
        return calls, calls["first"]().numpy(), 1
    from .peers import peer_call

    call, in_our_axes = peer_call(engine, case, operands(case), len(os.sched_getaffinity(0))) or (None, None)
    return ({"first": call}, np.array(in_our_axes(call())), 1) if call else ({}, None, 1)


def _serve(engine, pipe):
    """Prepares each case that it is sent, and times a round when it is sent None."""
    calls = {}
    with contextlib.suppress(EOFError):
        while True:
            if case := pipe.recv():
                calls, *answer = _prepare(engine, case)
                pipe.send(answer)
            else:
                pipe.send({name: one_round(call) for name, call in calls.items()})


def _start(engine):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=_serve, args=(engine, theirs), daemon=True).start()
    theirs.close()

    def ask(message):
        ours.send(message)
        return ours.recv()

    return ask


def measure(case, engines, rounds):
    """Median milliseconds by engine and name."""
    (expected, factor), lengths = engines["dparrays"](case), operands(case).get("lengths")
    for peer in PEERS:
        result, _ = engines[peer](case)
        if result is not None and not (difference := disagreement(case, expected, result, lengths)) < 1e-3:
            raise SystemExit(f"{case['name']}: {peer}'s result differs by {difference:.2g}")
    samples = {engine: {} for engine in engines}
    for _ in range(rounds):
        for engine, ask in engines.items():
            for name, times in ask(None).items():
                samples[engine].setdefault(name, []).extend(times)
    medians = {
        e: {name: 1e3 * statistics.median(t) for name, t in found.items()} for e, found in samples.items()
    }
    return medians, medians["dparrays"].pop("limit") * factor


def draw_chart(ratios, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5), layout="constrained")
    axes, values = figure.subplots(), np.array(list(ratios.values()))
    bars = axes.barh(list(ratios), values - 1, left=1, color=np.where(values < 1, "tab:red", "tab:blue"))
    axes.bar_label(bars, [f"{value:.2f}" for value in values], padding=3)
    axes.set_xscale("log", base=2)
    axes.set(
        xlabel="speed-up over the fastest of PyTorch, ONNX Runtime, OpenVINO and ncnn",
        xlim=(0.5, 1.4 * values.max()),
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES["cpu"]))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", metavar="FILE", help="also draw the speed-ups")
    choice = functools.partial(parser.add_argument, dest="cases_name", action="store_const", default="cpu")
    choice("--other", const="other", help="less regular shapes")
    choice("--convolutions", const="convolutions", help="the plain convolutions of common networks")
    choice("--other-convolutions", const="other convolutions", help="less regular plain convolutions")
    choice("--depthwise", const="depthwise", help="depthwise layers of many windows and sizes")
    options, ratios = parser.parse_args(), {}
    cases = CASES[options.cases_name]
    if unknown := set(options.cases) - cases.keys():
        parser.error(f"unknown cases: {', '.join(unknown)}")
    engines = {engine: _start(engine) for engine in ("dparrays", *PEERS)}
    print(f"| Case | dparrays, ms (first / last) | {' | '.join(PEERS)} | Speed-up | Share of the limit |")
    print("|---" + "|--:" * (3 + len(PEERS)) + "|")
    for name in options.cases or cases:
        medians, limit = measure(cases[name], engines, options.rounds)
        ours, theirs = medians["dparrays"].values(), [min(medians[p].values(), default=np.inf) for p in PEERS]
        ratios[name] = min(theirs) / min(ours)
        cells = [
            name,
            " / ".join(f"{t:.3g}" for t in ours),
            *(f"{t:.3g}" if t < np.inf else "" for t in theirs),
        ]
        cells += [f"{ratios[name]:.2f}", " / ".join(f"{limit / t:.0%}" for t in ours)]
        print(f"| {' | '.join(cells)} |", flush=True)
    mean, lowest = statistics.geometric_mean(ratios.values()), min(ratios.values())
    print(f"\nGeometric mean {mean:.2f}, lowest {lowest:.2f}")
    if options.chart:
        draw_chart(ratios, options.chart)


if __name__ == "__main__":
    main()

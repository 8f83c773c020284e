"""Measures dparrays beside its peers. A whole run writes the tables of README.md and docs/performance.md."""

import argparse
import contextlib
import json
import os
import re
import signal
import sys
import time
from importlib import metadata
from pathlib import Path

import torch

from . import report
from .tables import tables
from .timing import OURS
from .workers import Contest, Schedule

_PACKAGES = {"PyTorch": "torch", "ONNX Runtime": "onnxruntime", "OpenVINO": "openvino", "ncnn": "ncnn"}
_PACKAGES |= {"NumPy": "numpy", "dpnp": "dpnp", "CuPy": "cupy", "JAX": "jax"}


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, names = parser.add_argument, dict.fromkeys(t.name for d in ("cpu", "cuda") for t in tables(d))
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--only", nargs="+", metavar="NAME", help=f"TABLE, CASE or TABLE/CASE. Tables: {', '.join(names)}")
    add("--save", type=Path, metavar="FILE", help="keep the raw results as JSON, after every case")
    add("--load", type=Path, nargs="+", metavar="FILE", help="measure nothing, and write out saved results")
    add("--against", type=Path, metavar="CHECKOUT", help="also time that dparrays, and print the ratios")
    add("--inductor", action="store_true", help="make it a peer on the CPU too, where it compiles for long")
    add("--rounds", type=int, default=5, help="turns that each engine gets")
    add("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 10), help="cases to prepare at once")
    add("--patience", type=float, default=600, metavar="SECONDS", help="for an engine to prepare a case")
    return parser


def _machine(options):
    if options.device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        fields = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
        kind = f"family {fields['cpu family']}, {'AVX-512' if 'avx512f' in fields['flags'] else 'no AVX-512'}"
        hardware = f"{options.threads} cores of {fields['model name']} ({kind})"
    versions = {}
    providers = metadata.packages_distributions()
    for name, package in _PACKAGES.items():
        versions[name] = (
            metadata.version(providers[package][0]) if package in providers else "(not installed)"
        )
    return {"hardware": hardware, "versions": versions}


def _chosen(options, parser):
    contests, unknown = [], set(options.only or ())
    for table in tables(options.device, options.inductor):
        for case in table.inputs:
            names = {table.name, case, f"{table.name}/{case}"}
            unknown -= names
            if names & set(options.only) if options.only else not table.on_request:
                contests.append(Contest(table, case))
    if unknown:
        parser.error(f"no table or case on {options.device} is called {', '.join(sorted(unknown))}")
    return contests


def measure(contests, options):
    """The results by table, and whether the run came to its end."""
    found, machine, start = {}, _machine(options), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are ended too
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(Schedule(options).run(contests)) as run:
        for contest in run:
            facts = {name: value for name, value in contest.table._asdict().items() if not callable(value)}
            table = found.setdefault(contest.table.name, facts | machine | {"cases": {}})
            table["cases"][contest.case] = contest.records
            if options.save:
                (draft := options.save.with_suffix(".part")).write_text(json.dumps({options.device: found}))
                draft.replace(options.save)
            notes = [f"{e} {fault}" for e, r in contest.records.items() if (fault := report.fault(table, r))]
            notes += [f"{r:.2f}" for r in report.speed_ups(table, contest.records) if table["is_race"]]
            print(
                f"{time.monotonic() - start:4.0f} s  {table['name']}/{contest.case}", *notes, file=sys.stderr
            )
        return found, True
    return found, False


def main():
    options = (parser := _parser()).parse_args()
    if options.against and not (options.against / "dparrays/__init__.py").exists():
        parser.error(f"{options.against} is no checkout of dparrays")
    if options.rounds < 1 or options.jobs < 1:
        parser.error("--rounds and --jobs must be at least 1")
    if options.save and not options.save.parent.is_dir():
        parser.error(f"there is no folder {options.save.parent}")
    runs, is_whole = {}, True
    for path in options.load or ():  # a later file's case replaces an earlier one's
        for device, found in json.loads(path.read_text()).items():
            for name, table in found.items():
                runs.setdefault(device, {}).setdefault(name, table)["cases"].update(table["cases"])
    if not options.load:
        if options.device == "cuda" and not torch.cuda.is_available():
            parser.error("PyTorch finds no NVIDIA GPU")
        options.threads = (
            torch.get_num_threads() if options.device == "cpu" else 4
        )  # there, they only compile
        runs[options.device], is_whole = measure(_chosen(options, parser), options)
    for device, found in runs.items():
        print(
            *map(report.block, found.values()), report.comparison(found), report.troubles(found), sep="\n\n"
        )
        if options.load or (is_whole and not options.only):
            report.write_pages(device, found)
    everything = [table for found in runs.values() for table in found.values()]
    return not is_whole or any(
        report.fault(table, records[OURS]) for table in everything for records in table["cases"].values()
    )


if __name__ == "__main__":
    sys.exit(main())

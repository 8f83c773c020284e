"""The `dparrays` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from . import __version__, backends
from .backends import cache, diagnosis, setup
from .demo import run_demo


def _show_devices(_: argparse.Namespace) -> int:
    found = backends.list_devices()
    for device in found:
        place = backends.find_place(device)
        info, name = place.info, getattr(device, "filter_string", device)
        facts = [f"{info.compute_units} compute units"]
        facts += [f"{8 * info.vector_bytes}-bit vectors"] * (info.kind == "cpu")
        facts += [f"{place.capacity / 2**30:.0f} GiB"]
        facts += ["float64" if info.has_float64 else "no float64"]
        facts += ["the default"] * (place.device == backends.find_place(None).device)
        print(f"{name}  {info.name}: {', '.join(facts)}")
    print(*["No usable device was found."] * (not found), *diagnosis.advice(found), sep="\n")
    return 0 if found else 1


def _set_up(_: argparse.Namespace) -> int:
    if setup.has_compiler():
        print("Nothing is missing.")
    else:
        setup.install_compiler()
        print(f"Installed {setup.COMPILER}, the kernel compiler.")
    return 0


def _show_cache(options: argparse.Namespace) -> int:
    entries = cache.entries()
    summary = f"{cache.count_kernels(entries)} kernels, {sum(p.stat().st_size for p in entries) / 1e6:.1f} MB"
    if options.clear:
        for path in entries:
            path.unlink(missing_ok=True)
    print(f"{cache.folder()}: {'removed ' * options.clear}{summary}")
    return 0


def _bench(options: argparse.Namespace) -> int:
    from .onnx.bench import run_bench  # it needs the `onnx` extra

    settings = {name: getattr(options, name) for name in ("device", "precision", "weights")}
    return run_bench(options.model, options.shape, **settings)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="dparrays", description="Neural-network operations on device arrays."
    )
    parser.add_argument("--version", action="version", version=f"dparrays {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("setup", help="add the kernel compiler, where pip left it out").set_defaults(
        run=_set_up
    )
    demo = commands.add_parser("demo", help="run, time and check each operation")
    demo.add_argument("--device", help="a name from `dparrays devices`")
    demo.set_defaults(run=lambda options: run_demo(options.device))
    commands.add_parser("devices", help="list the devices, and say what others would need").set_defaults(
        run=_show_devices
    )
    bench = commands.add_parser("bench", help="time an ONNX model, beside ONNX Runtime if that is installed")
    bench.add_argument("model", metavar="MODEL.onnx")
    bench.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="x=1,3,224,224",
        help="of an input; sizes that the model leaves open are otherwise 1",
    )
    bench.add_argument("--device", help="a name from `dparrays devices`")
    bench.add_argument("--precision", default="float32", help="of products, as in `dparrays.linear`")
    bench.add_argument("--weights", choices=["int8"], help="narrow the weights of products")
    bench.set_defaults(run=_bench)
    stored = commands.add_parser("cache", help="show the cache of compiled kernels")
    stored.add_argument("--clear", action="store_true", help="remove the compiled kernels")
    stored.set_defaults(run=_show_cache)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except (ImportError, IndexError, MemoryError, OSError, RuntimeError, ValueError) as error:
        print(f"dparrays: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130

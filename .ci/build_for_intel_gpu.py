"""Builds every cached portable kernel with Intel's offline GPU compiler, `ocloc`.

Arc has no float64, so one that strayed into a float32 kernel fails here. Kernels that were asked
for float64 are built for Data Center GPU Max, which has it. No GPU runs a `cpu` kernel.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dparrays.backends import cache


def build(entry):
    """None, or what went wrong."""
    device = "pvc" if "float64" in entry.signature else "dg2"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.spv").write_bytes(entry.binary.code)
        command = ["ocloc", "compile", "-spirv_input", "-file", "kernel.spv", "-device", device]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        return f"{device}: {entry.signature}\n{done.stdout}{done.stderr}"
    return None


def main():
    entries = [e for e in map(cache.read, cache.entries()) if e and e.toolchain.startswith("spirv")]
    entries = [entry for entry in entries if "cpu_only" not in entry.signature]
    if not entries:
        sys.exit(f"no kernels in {cache.folder()}: run the tests first")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = list(filter(None, pool.map(build, entries)))
    print(*failures, f"{len(entries) - len(failures)} of {len(entries)} kernels build", sep="\n")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()

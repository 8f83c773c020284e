"""A user's kernels beside Numba's: `python -m benchmarks.own_kernels [cuda]`.

The kernels are those of docs/kernels.md, read from that page.
"""

import argparse
import functools
import re
import time
from pathlib import Path

import numba
import numpy as np

import dparrays as dpa
import dparrays.lang as dl

PAGE = Path(__file__).parents[1] / "docs/kernels.md"


def tutorial():
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)), scope)
    return scope


def relax_point(u, new, rate, i, j):
    """The tutorial's stencil, for Numba. `rate` is a float32, so it computes in the same type."""
    new[i, j] = u[i, j] + rate * (
        u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - np.float32(4) * u[i, j]
    )


def numba_on_cpu(u, new):
    point, u, new = numba.njit(inline="always")(relax_point), dpa.asnumpy(u).copy(), dpa.asnumpy(new).copy()

    @numba.njit(parallel=True)
    def relax(u, new, rate):
        for i in numba.prange(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                point(u, new, rate, i, j)

    return lambda: relax(u, new, np.float32(0.2))


def numba_on_cuda(u, new, block):
    from dparrays.backends.cuda.patches import load

    cuda = load()
    point = cuda.jit(device=True)(relax_point)

    @cuda.jit
    def relax(u, new, rate):
        j, i = cuda.grid(2)
        if i < u.shape[0] - 2 and j < u.shape[1] - 2:
            point(u, new, rate, i + 1, j + 1)

    grid = tuple(-(-(size - 2) // part) for size, part in zip(u.shape[::-1], block, strict=True))
    arrays = [cuda.as_cuda_array(a, sync=False) for a in (u, new)]
    return functools.partial(relax[grid, block], *arrays, np.float32(0.2))


def race(calls, wait, repeats):
    """Each call's best mean over `repeats` in a row, in microseconds. They take turns."""
    best = dict.fromkeys(calls, np.inf)
    for _ in range(7):
        for name, call in calls.items():
            time.sleep(0.02)  # for the last one's threads to stop spinning
            call()
            wait()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            wait()
            best[name] = min(best[name], (time.perf_counter() - start) / repeats * 1e6)
    for name, microseconds in best.items():
        print(f"{name:52}{microseconds:10.1f} us", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cpu")
    device, page, rng = parser.parse_args().device, tutorial(), np.random.default_rng(0)
    on_gpu = device.startswith("cuda")
    u, new = (dpa.asarray(rng.random((4096, 4096), "float32"), device) for _ in range(2))
    pixels, counts = (
        dpa.asarray(a, device) for a in (rng.integers(0, 256, 2**24, "uint8"), np.zeros(256, "int32"))
    )
    wait, repeats = lambda: dpa.asnumpy(counts), 100 if on_gpu else 5
    launch = functools.partial(functools.partial, dl.call_kernel)
    calls = {"stencil": launch(page["relax"], dl.Range(4094, 4094), u, new, 0.2)}
    if on_gpu:
        calls |= {f"stencil, numba.cuda.jit {b}": numba_on_cuda(u, new, b) for b in ((32, 8), (256, 1))}
    else:
        calls["stencil, numba.njit(parallel=True)"] = numba_on_cpu(u, new)
    groups, size = (1024, 256) if on_gpu else (16, 1)
    bins = dl.LocalAccessor(256, "int32")
    calls |= {
        "histogram, global atomics": launch(page["count"], dl.Range(pixels.size), pixels, counts),
        "histogram, local atomics": launch(
            page["count_locally"], dl.NdRange([groups * size], [size]), pixels, counts, bins
        ),
        "row norm, scalar": launch(page["rms_scalar"], dl.Range(4096), u, new, 1e-6),
        "row norm, vectors": launch(page["rms_vectors"], dl.Range(4096), u, new, 1e-6),
        "row norm, sub-groups": launch(page["rms_together"], dl.NdRange([4096, 32], [4, 32]), u, new, 1e-6),
        "copy": lambda: dpa.activate(u, out=new),
    }
    race(calls, wait, repeats)
    a, b = u[:8, :8], new[:8, :8]
    race({"a small launch": lambda: dl.call_kernel(page["relax"], dl.Range(6, 6), a, b, 0.2)}, wait, 2000)


if __name__ == "__main__":
    main()

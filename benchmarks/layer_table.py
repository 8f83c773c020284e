"""Pooling, norms, softmax and resizing beside PyTorch: `python -m benchmarks.layer_table [--gpu] [CASE ...]`.

The speed-up sets each of our memory orders against PyTorch's better one. A GPU is timed as in `gpu_table`.
"""

import argparse
import statistics

import numpy as np
import torch

import dparrays as dpa

from .gpu_table import device_microseconds
from .layers import LAYERS, dparrays_call, operands, torch_call
from .timing import median_times


def rivals(layer, order, dtype, gpu):
    """Our call and PyTorch's, once their results agree."""
    arguments = layer, *operands(layer, order, dtype, "cuda" if gpu else "cpu")
    ours, theirs = dparrays_call(*arguments), torch_call(*arguments)
    found, expected = ours() if gpu else torch.from_numpy(dpa.asnumpy(ours())), theirs()
    difference = float((found - expected).abs().max() / expected.abs().max())
    if not difference < (1e-3 if dtype == "float32" else 2e-2):
        raise SystemExit(f"{layer}, {order}: the results differ by {difference:.2g}")
    return ours, theirs


def measure(layer, dtype, gpu, rounds):
    """Microseconds in each memory order: ours, and PyTorch's."""
    calls = [call for order in layer.orders for call in rivals(layer, order, dtype, gpu)]
    times = list(map(device_microseconds, calls)) if gpu else [1e3 * t for t in median_times(calls, rounds)]
    return times[::2], times[1::2]


def print_blurs(rounds):
    from scipy import ndimage

    image = np.random.default_rng(0).random((2048, 2048), "float32")
    for sigma in (2, 10):
        taps = np.exp(-0.5 * (np.arange(-4 * sigma, 4 * sigma + 1) / sigma) ** 2).astype("float32")
        taps, options = taps / taps.sum(), {"padding": "same", "padding_mode": "symmetric", "layout": "hw"}

        def ours(taps=taps, options=options):
            return dpa.conv(dpa.conv(image, taps[None], **options), taps[:, None], **options)

        def theirs(sigma=sigma):
            return ndimage.gaussian_filter(image, sigma)

        np.testing.assert_allclose(ours(), theirs(), atol=1e-5)
        mine, scipy = median_times([ours, theirs], rounds)
        print(f"A 2048 x 2048 Gaussian blur, sigma {sigma}: {mine:.1f} ms, SciPy {scipy:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(LAYERS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gpu", action="store_true", help="on an NVIDIA GPU, in float32 and float16")
    options, ratios = parser.parse_args(), {False: [], True: []}
    if unknown := set(options.cases) - LAYERS.keys():
        parser.error(f"unknown cases: {', '.join(unknown)}")
    dtypes = ["float32", "float16"] if options.gpu else ["float32"]
    print("| Case |" + "".join(f" {name}: dparrays, µs | PyTorch, µs | Speed-up |" for name in dtypes))
    print("|---|" + "--:|" * 3 * len(dtypes))
    for name in options.cases or LAYERS:
        layer, cells = LAYERS[name], [name]
        for dtype in dtypes:
            ours, theirs = measure(layer, dtype, options.gpu, options.rounds)
            speeds = [min(theirs) / mine for mine in ours]
            ratios[layer.backward] += speeds
            columns = (ours, ".0f"), (theirs, ".0f"), (speeds, ".2f")
            cells += [" / ".join(f"{value:{form}}" for value in values) for values, form in columns]
        print(f"| {' | '.join(cells)} |", flush=True)
    for title, found in zip(("\nForward", "Backward"), ratios.values(), strict=True):
        if found:
            print(f"{title}: geometric mean {statistics.geometric_mean(found):.2f}, lowest {min(found):.2f}")
    if not (options.cases or options.gpu):
        print_blurs(options.rounds)


if __name__ == "__main__":
    main()

"""dparrays on a Dask cluster: `python examples/with_dask.py [SCHEDULER_ADDRESS]`.

Without an address it starts two local worker processes. Each result is compared with that of one device.
"""

import argparse
import functools
import sys

import dask
import dask.array as da
import numpy as np
from distributed import Client

import dparrays as dpa


def upsample(images, weight):
    """Doubles the height and width of images that are chunked along the batch alone."""
    layer = functools.partial(dpa.conv_transpose, weight=weight, stride=2, padding=1, activation="relu")
    chunks = images.chunks[0], weight.shape[1], *(2 * size for size in images.shape[2:])
    # With `meta`, Dask does not try the layer on an empty block.
    return images.map_blocks(layer, chunks=chunks, meta=np.empty((0,) * 4, images.dtype))


def group_norm(images, groups, weight=None, bias=None):
    """For images that are chunked in space alone: one pass for the statistics, and one to apply them."""
    merge = dask.delayed(dpa.GroupStats.merge)
    parts = [dask.delayed(dpa.group_stats)(tile, groups) for tile in images.to_delayed().ravel()]
    while len(parts) > 1:  # a tree, in a fixed order, so that the result repeats
        parts = [*parts[2:], merge(*parts[:2])]
    return images.map_blocks(
        dpa.group_norm, groups, weight, bias, stats=parts[0], meta=np.empty((0,) * 4, images.dtype)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scheduler", nargs="?", help="the address of a running cluster")
    address, rng = parser.parse_args().scheduler, np.random.default_rng(0)
    x = rng.standard_normal((6, 32, 50, 40), "float32") + np.linspace(0, 5, 40, dtype="float32")
    weight, scale = dpa.freeze(rng.standard_normal((32, 16, 4, 4), "float32")), rng.random(32, "float32")
    # A call uses all of its machine's cores, so a worker needs only one thread.
    local = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with Client(address) if address else Client(**local):
        by_batch = upsample(da.from_array(x, (2, -1, -1, -1)), weight).compute()
        by_tile = group_norm(da.from_array(x, (-1, -1, 20, 15)), 8, scale).compute()
    errors = {
        "conv_transpose": (by_batch, dpa.conv_transpose(x, weight, stride=2, padding=1, activation="relu")),
        "group_norm": (by_tile, dpa.group_norm(x, 8, scale)),
    }
    for name, (found, expected) in errors.items():
        error = np.abs(found - expected).max() / np.abs(expected).max()
        print(f"{name}: {error:.1e} from the result of one device")
        if not error < 2e-5:
            sys.exit(f"{name} is wrong")


if __name__ == "__main__":  # workers are spawned, and import this file again
    main()

"""Makes the given number of calls over changing shapes, and prints the resident MiB after each tenth."""

import sys
from pathlib import Path

import numpy as np

import dparrays as dpa

rng, values = np.random.default_rng(0), np.ones(1 << 18, "float32")
sources, weight = (values, dpa.asarray(values)), dpa.freeze(np.ones((16, 16, 2, 2), "float32"))
calls = (
    lambda x: dpa.group_norm(x, 4, return_stats=True),
    lambda x: dpa.conv_transpose(x, weight, stride=2),
    lambda x: dpa.avg_unpool(x, 2),
)
for _ in range(10):
    for i in range(int(sys.argv[1]) // 10):
        shape = (int(rng.integers(1, 5)), 16, *rng.integers(2, 50, 2).tolist())
        calls[i % 3](sources[i % 2][: np.prod(shape)].reshape(shape))
    print(int(Path("/proc/self/statm").read_text().split()[1]) / 256)

import numpy as np
import pytest
import torch

import dparrays as dpa
from dparrays.graph import passes
from tests.graph.programs import Dialect, inputs, random_function
from tests.support import FULL, assert_close, on_device


def dialect(conv):
    return Dialect(np, conv, lambda a: np.pad(a, [(0, 0), (0, 0), (1, 0), (0, 0)]), lambda a: a[:, ::-1])


@pytest.mark.parametrize("seed", range(60) if FULL else [1, 2])
def test_a_random_function_matches_numpy(seed):
    x, y, weight = inputs(seed)
    ours = dpa.freeze(weight) if seed % 2 else on_device(weight)
    given = on_device(x.copy()), on_device(y.copy())
    results = dpa.jit(random_function(seed, dialect(lambda a: dpa.conv(a, ours, padding=1))))(*given)

    def conv(a):
        return torch.conv2d(torch.tensor(a.copy()), torch.tensor(weight), padding=1).numpy()

    expected = random_function(seed, dialect(conv))(x, y)
    for result, wanted in zip([*results, *given], [*expected, x, y], strict=True):
        assert_close(result, wanted)


# No kernel runs the nodes that these replace.
NEEDED = passes.expand_padding, passes.expand_reductions, passes.fuse_nests


@pytest.mark.parametrize("left_out", [p for p in passes.PASSES if p not in NEEDED][:: 1 if FULL else 11])
@pytest.mark.parametrize("seed", range(1, 8, 2) if FULL else [1])
def test_so_it_does_with_any_pass_left_out(seed, left_out, monkeypatch):
    monkeypatch.setattr(passes, "PASSES", [p for p in passes.PASSES if p is not left_out])
    test_a_random_function_matches_numpy(seed)

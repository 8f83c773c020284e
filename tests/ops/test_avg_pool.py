import numpy as np
import pytest
import torch

import dparrays as dpa
from tests.support import DRAWS, check_into_guarded_out, normal, on_device, viewed


@pytest.mark.parametrize(
    ("window", "stride", "padding", "ceil_mode", "count_include_pad", "channels", "dtype", "view"),
    [
        ((2, 2), (2, 2), (0, 0), False, True, 5, "float32", "first"),
        ((3, 3), (2, 3), (1, 1), True, False, 83, "float32", "last"),
        ((2, 3, 4), (3, 1, 2), (1, 0, 2), True, True, 3, "float16", "padded"),
        ((11,), (9,), (4,), True, False, 4, "float64", "reversed"),
    ],
)
def test_every_kernel_matches_pytorch(
    window, stride, padding, ceil_mode, count_include_pad, channels, dtype, view
):
    rng, rank = np.random.default_rng(1), len(window)
    options = {
        "stride": stride,
        "padding": padding,
        "ceil_mode": ceil_mode,
        "count_include_pad": count_include_pad,
    }
    for _ in range(2 * DRAWS):
        x = normal(rng, (2, channels, *(rng.integers(0, [3000, 70, 12][rank - 1], rank) + window)), dtype)
        expected = getattr(torch.nn.functional, f"avg_pool{rank}d")(
            torch.tensor(x).double(), window, **options
        )
        check_into_guarded_out(
            dpa.avg_pool, (viewed(x, view), window), options, expected.numpy(), dtype, view
        )


@pytest.mark.parametrize("padding", [[(2, 0), (1, 2)], "same", "same_lower"])
@pytest.mark.parametrize("count_include_pad", [True, False])
def test_unpooling_is_its_adjoint(padding, count_include_pad):
    rng = np.random.default_rng(2)
    options = {"stride": (2, 3), "padding": padding, "count_include_pad": count_include_pad}
    for size in rng.integers(3, 20, (5, 2)).tolist():
        x = 1 + normal(rng, (2, 3, *size)) ** 2
        y = dpa.asnumpy(dpa.avg_pool(on_device(x), 3, **options))
        back = dpa.asnumpy(dpa.avg_unpool(on_device(y), 3, output_size=size, **options))
        assert np.vdot(x.astype(float), back) == pytest.approx(np.vdot(y.astype(float), y), rel=1e-5)

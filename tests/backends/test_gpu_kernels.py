"""The `gpu` kernels without a GPU.

The operations' own tests already run them on the CPU device with work-groups of 256.
"""

import re

import numpy as np
import pytest
import torch

import dparrays as dpa
from benchmarks.cases import CASES, operands, orders
from benchmarks.engines import dparrays_call
from dparrays.backends import loaded
from dparrays.backends.cuda.binaries import fetch_ptx
from tests import oracles, support
from tests.backends.imagined import ARC, H100, ImaginedPlace, run_on
from tests.ops import test_avg_unpool, test_conv, test_conv_transpose, test_group_norm, test_lstm

CHECKS = [
    *(
        (test_conv_transpose.test_every_kernel_matches_the_oracle, test_conv_transpose.CASES[i])
        for i in (2, 5, 9)
    ),
    (test_avg_unpool.test_every_kernel_matches_the_oracle, test_avg_unpool.CASES[0]),
    *((test_group_norm.test_every_kernel_matches_the_oracle, test_group_norm.CASES[i]) for i in (0, 1)),
    *(
        (test_group_norm.test_every_backward_kernel_matches_autograd, test_group_norm.CASES[i])
        for i in (0, 1)
    ),
    (test_lstm.test_every_kernel_matches_the_oracle, test_lstm.CASES[0]),
]


@pytest.mark.parametrize(("check", "case"), CHECKS)
def test_small_work_groups_and_wide_indices(check, case, pretend, monkeypatch):
    pretend(max_group_size=64, local_bytes=64 << 10, compute_units=5)
    monkeypatch.setattr("dparrays.planning.plan.NARROW_INDEX_LIMIT", 0)
    monkeypatch.setattr(support, "FAMILY", "gpu")
    check(case)


@pytest.mark.parametrize(
    ("check", "arguments"),
    [
        (test_conv.test_every_backward_kernel_matches_autograd, (test_conv.CASES[0], dpa.conv_backward)),
        (test_lstm.test_every_kernel_matches_the_oracle, (test_lstm.CASES[0],)),
    ],
)
def test_the_tiles_of_an_arc_card(check, arguments, pretend, monkeypatch):
    """That leaves them in the cache, from which CI builds them for the card."""
    pretend(max_group_size=ARC.max_group_size, local_bytes=ARC.local_bytes)
    monkeypatch.setattr(support, "FAMILY", "gpu")
    check(*arguments)


def test_group_norm_in_a_single_launch(pretend, monkeypatch):
    """Groups of one piece, since only NVIDIA's work-groups may wait for each other."""
    pretend(max_group_size=64)
    monkeypatch.setattr("dparrays.kernels.norm.passes.gpu_resident._CACHED_BYTES", 0)
    monkeypatch.setattr(loaded, "kernels", {})
    rng = np.random.default_rng(0)
    x, grad = support.normal(rng, (2, 2, 3, 8000)) + 3
    with dpa.use_kernel("gpu_teams"):
        support.assert_close(dpa.group_norm(x, 3), oracles.group_norm(x, 3))
        found = dpa.group_norm_backward(grad[..., :4000], x[..., :4000], 3).x
    leaf = torch.tensor(x[..., :4000], dtype=torch.float64, requires_grad=True)
    torch.group_norm(leaf, 3).backward(torch.tensor(grad[..., :4000]).double())
    support.assert_close(found, leaf.grad)
    assert sum("reduce_and_write" in key[-1] for key in loaded.kernels) == 2


def shrunk(name):
    """A benchmark case with one sample, which needs the same kernels and less memory."""
    case = (CASES["gpu"] | CASES["gpu training"])[name]
    return case | ({"x": [1, *case["x"][1:]]} if "x" in case else {"batch": 1})


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "name",
    [
        "unet-up-pair",
        "rgb-head",
        "depthwise",
        "diffusion-unet",
        "diffusion-vae-grad",
        "unpool-3x3",
        "tagger-pair",
    ],
)
def test_ptx_has_no_float64_and_tensor_cores_only_for_halves(name, dtype, monkeypatch):
    place, case = run_on(ImaginedPlace(H100), monkeypatch), shrunk(name)
    for order in orders(case):
        dparrays_call(case, operands(case, order, dtype))()
    ptx = "".join(fetch_ptx(launch).code.decode() for launch in place.launches)
    assert ptx.count(".entry") == len(place.launches) > 0
    assert not re.search(r"\.f64|tf32", ptx)
    assert ("mma.sync" in ptx) == (dtype == "float16" and name in ("unet-up-pair", "tagger-pair"))


def test_ptx_of_the_small_group_norm(monkeypatch):
    place = run_on(ImaginedPlace(H100), monkeypatch)
    dpa.group_norm(np.ones((2, 8, 5), "float32"), 2, activation="gelu")
    (launch,) = place.launches
    assert b".f64" not in fetch_ptx(launch).code


@pytest.mark.parametrize("name", [name for name in CASES["gpu"] if name != "diffusion-vae"])
def test_an_intel_gpu_gets_portable_gpu_kernels(name, monkeypatch, capsys):
    place, case = run_on(ImaginedPlace(ARC), monkeypatch), shrunk(name)
    monkeypatch.setenv("DPARRAYS_VERBOSE", "1")
    dparrays_call(case, operands(case, dtype="float16"))()
    assert {kernel[:3] for kernel in re.findall(r"kernel=(\w+)", capsys.readouterr().err)} == {"gpu"}
    assert not any(launch.cooperative for launch in place.launches)


def test_an_intel_gpu_without_float64_refuses_it(monkeypatch):
    place = run_on(ImaginedPlace(ARC), monkeypatch)
    with pytest.raises(TypeError, match="x is float64, which Arc A770 lacks"):
        dpa.group_norm(np.ones((2, 8)), 2)
    dpa.group_norm(np.ones((2, 8), "float32"), 2, weight=[0.5] * 8)
    assert not any("float64" in launch.signature for launch in place.launches)

"""Attention's GPU kernels, assembled without a GPU."""

import re

import numpy as np
import pytest

import dparrays as dpa
from dparrays.backends.cuda import binaries
from dparrays.kernels.attention import hopper_plan
from dparrays.ops.attention import GRAPH_ATTENTION_BACKWARD
from tests.backends.imagined import H100, HOPPER, ImaginedPlace, run_on
from tests.support import FULL

KINDS = [("float16", 64, None, 3), ("float32", 128, "bool", 2), ("float16", 256, None, 1)] + FULL * [
    (dtype, size, mask, consumers)
    for dtype, sizes in (("float16", (40, 128, 256)), ("float32", (64, 96)))
    for size in sizes
    for mask in (None, "bool", "float32")
    for consumers in (1, 2, 3, 4)
]


@pytest.mark.parametrize(("dtype", "size", "mask", "consumers"), KINDS)
def test_hoppers_products_stay_under_way(dtype, size, mask, consumers, monkeypatch):
    def nearest(problem, forms_for=hopper_plan.forms_for):
        return [min(forms_for(problem), key=lambda form: abs(form.consumers - consumers))]

    monkeypatch.setattr(hopper_plan, "forms_for", nearest)
    place, q = run_on(ImaginedPlace(HOPPER), monkeypatch), np.zeros((2, 70, 512, size), dtype)
    dpa.attention(q, q, q, mask=mask and np.zeros((512, 512), mask))
    *helpers, attention = map(binaries.fetch_ptx, place.launches)
    report = binaries.link(attention.code, "sm_90a").report
    assert attention.entry == "hopper_attention"
    assert attention.local_bytes <= HOPPER.local_bytes
    launch = place.launches[
        -1
    ]  # with fewer registers, a consumer would wait for ever for those that it claims
    assert (
        int(re.search(r"Used (\d+) reg", report)[1])
        == 8192 // (launch.group_size * launch.resident_groups) * 8
    )
    assert "Performance Loss" not in report, report
    # The producer spills a few words, and a consumer some for a mask's block that starts before key 0.
    assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= (256 if mask else 32), report
    assert not any(b".f64" in ptx.code for ptx in (*helpers, attention))


@pytest.mark.parametrize(
    ("dtype", "size", "mask"),
    [
        ("float16", 64, "bool"),
        *FULL * [("float16", 128, "float16"), ("float16", 256, None), ("float32", 64, None)],
    ],
)
def test_so_do_those_of_the_backward_pass_with_dropout(dtype, size, mask, monkeypatch):
    place, q = run_on(ImaginedPlace(HOPPER), monkeypatch), np.zeros((2, 70, 512, size), dtype)
    options = {"mask": mask and np.zeros(512, mask), "dropout": 0.1, "seed": np.zeros(1, "int64")}
    GRAPH_ATTENTION_BACKWARD.call_with(q, q, q, q, y=q, stats=np.zeros((2, 70, 512, 2), "float32"), **options)
    kernels = [*map(binaries.fetch_ptx, place.launches)]
    assert not any(b".f64" in ptx.code for ptx in kernels)
    passes = [ptx for ptx in kernels if ptx.entry == "hopper_attention_backward"]
    assert len(passes) >= 2
    for report in (binaries.link(ptx.code, "sm_90a").report for ptx in passes):
        assert "Performance Loss" not in report, report
        assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= 256, report


@pytest.mark.parametrize("kernel", ["gpu_tiles", "reference"])
def test_the_portable_kernels_build_without_float64(kernel, monkeypatch):
    place, k = run_on(ImaginedPlace(H100), monkeypatch), np.zeros((1, 2, 4096, 64), "float16")
    with dpa.use_kernel(kernel):
        dpa.attention_backward(k[:, :, :100], k[:, :, :100], k, k, mask=np.ones(4096, bool))
    assert place.launches
    assert not any(b".f64" in binaries.fetch_ptx(launch).code for launch in place.launches)

"""Which calls a converted layer takes. Fake tensors stand for large ones, and for NVIDIA cards."""

import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils import parametrize

import dparrays as dpa
from dparrays import backends
from dparrays.torch import convert, serving
from tests.pytorch.support import TORCH_DEVICE, ops_run_by


@pytest.fixture
def machine(monkeypatch):
    """Two threads on a CPU with its driver, and an H100. Tests change what it says."""
    described = SimpleNamespace(capability=(9, 0), kind="cpu", threads=2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: described.capability)
    monkeypatch.setattr(torch, "get_num_threads", lambda: described.threads)
    monkeypatch.setattr(backends, "default_place", lambda: SimpleNamespace(info=described))
    monkeypatch.setattr(serving, "_probe", functools.cache(serving._probe.__wrapped__))
    return described


def takes(make, shape, device, dtype=torch.float32, training=False):
    layer = make(device="meta").requires_grad_(training)
    with FakeTensorMode():
        x = torch.empty(shape, device=device, dtype=dtype)
    if isinstance(layer, nn.GroupNorm):
        return serving.takes_group_norm(layer, x)
    return (serving.takes_lstm if isinstance(layer, nn.LSTM) else serving.takes_conv_transpose)(layer, x)


NORM = functools.partial(nn.GroupNorm, 32, 128)
DENSE = functools.partial(nn.ConvTranspose2d, 512, 256, 4, 2, 1)
DEPTHWISE = functools.partial(nn.ConvTranspose2d, 64, 64, 4, 2, 1, groups=64)
LSTM = functools.partial(nn.LSTM, 256, 256)
LARGE = [(NORM, (4, 128, 512, 512)), (DEPTHWISE, (16, 64, 128, 128)), (LSTM, (500, 8, 256))]
SMALL = [(NORM, (4, 128, 8, 8)), (DENSE, (1, 512, 4, 4)), (DEPTHWISE, (1, 64, 8, 8)), (LSTM, (1, 8, 256))]


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_large_calls_are_taken_and_small_ones_left(device):
    assert all(takes(*call, device) for call in LARGE)
    assert not any(takes(*call, device) for call in SMALL)


@pytest.mark.usefixtures("machine")
def test_what_a_card_does_quicker_in_pytorch_is_left():
    many_groups, few_groups = (128, 128, 32, 32), (1, 128, 256, 256)
    assert not takes(NORM, many_groups, "cuda:0")
    assert takes(NORM, few_groups, "cuda:0")
    assert not takes(NORM, few_groups, "cuda:0", training=True)
    assert takes(NORM, (4, 128, 512, 512), "cuda:0", training=True)

    assert not takes(LSTM, (500, 256, 256), "cuda:0")
    assert not takes(LSTM, (500, 8, 256), "cuda:0", training=True)
    assert not takes(LSTM, (500, 8, 256), "cuda:0", torch.float16)
    assert takes(functools.partial(nn.LSTM, 512, 512, 2), (750, 16, 512), "cuda:0", torch.float16)


@pytest.mark.usefixtures("machine")
def test_products_in_narrow_types_are_left(monkeypatch):
    call = DENSE, (64, 512, 8, 8)
    assert takes(*call, "cpu")
    assert not takes(*call, "cpu", torch.bfloat16)
    assert not takes(*call, "cuda:0")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert takes(*call, "cuda:0")
    assert not takes(*call, "cuda:0", torch.float16)


@pytest.mark.parametrize(
    ("device", "change"),
    [("cuda:0", {"capability": (7, 5)}), ("cpu", {"kind": "gpu"})],
    ids=["old card", "no driver"],
)
def test_a_device_without_kernels_is_left_to_pytorch(machine, device, change):
    vars(machine).update(change)
    with dpa.use_kernel("reference"):
        assert not any(takes(*call, device) for call in LARGE)


def test_use_kernel_has_small_calls_taken():
    layer, x = convert(nn.GroupNorm(2, 4, device=TORCH_DEVICE)), torch.randn(2, 4, 5, device=TORCH_DEVICE)
    assert ops_run_by(layer, x) == []
    with dpa.use_kernel("reference"):
        assert ops_run_by(layer, x) == ["group_norm"]


def test_a_call_that_is_left_reads_the_weight_once():
    """Spectral norm takes a step each time."""
    layer, reads = nn.ConvTranspose1d(4, 4, 4, 2), []
    parametrize.register_parametrization(layer, "weight", nn.Identity())
    layer.parametrizations.weight[0].register_forward_hook(lambda *_: reads.append(1))
    convert(layer)(torch.randn(2, 4, 5))
    assert reads == [1]

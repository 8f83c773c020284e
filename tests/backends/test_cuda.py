"""CuPy's and PyTorch's arrays, allocators and streams. Collected only with `--device cuda:N`."""

import gc
import re
import threading

import cupy
import numpy as np
import pytest
import torch

import dparrays as dpa
from dparrays import cli
from dparrays.backends.cuda import arrays
from dparrays.runtime import operation
from tests import oracles
from tests.ops.test_conventions import EXPECTED, IMAGE_CALLS, WEIGHT, X
from tests.support import DEVICE, assert_close, normal, on_device, results_of


def tensor(array):
    return torch.tensor(array, device=DEVICE)


@pytest.mark.parametrize("op", IMAGE_CALLS)
def test_the_same_kind_comes_out_of_its_own_allocator(op):
    x = tensor(X).contiguous(memory_format=torch.channels_last)
    IMAGE_CALLS[op](x)
    before = torch.cuda.memory_allocated()
    y = IMAGE_CALLS[op](x)
    assert torch.cuda.memory_allocated() > before
    assert y.device == x.device
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_close(y, EXPECTED[op], "float32")
    y = IMAGE_CALLS[op](on_device(X))
    assert type(y) is cupy.ndarray
    assert isinstance(y.data.mem, cupy.cuda.memory.PooledMemory)


def test_work_goes_to_pytorchs_current_stream():
    x, frozen = tensor(np.zeros_like(X)), dpa.freeze(tensor(WEIGHT))
    values, _ = tensor(X), dpa.conv_transpose(x, frozen, stride=2, padding=(1, 0))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()) as _:
        torch.cuda._sleep(200_000_000)
        y = dpa.conv_transpose(x.copy_(values), frozen, stride=2, padding=(1, 0))
        assert not torch.cuda.current_stream().query()  # the call did not wait
        assert_close(y, EXPECTED["conv_transpose"], "float32")


@pytest.mark.parametrize("op", ["group_norm", "avg_unpool"])
def test_calls_can_be_captured_on_cupys_current_stream(op):
    x = on_device(np.zeros_like(X))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        out = IMAGE_CALLS[op](x, out=IMAGE_CALLS[op](x))  # the first such call uploads its tables
        stream.begin_capture()
        IMAGE_CALLS[op](x, out=out)
        graph = stream.end_capture()
        x.set(X)
        graph.launch()
        assert_close(out, EXPECTED[op])


def test_lengths_on_the_device_are_clamped_without_a_wait():
    rng = np.random.default_rng(0)
    x, (weight_ih, weight_hh) = tensor(normal(rng, (3, 5, 8))), tensor(normal(rng, (2, 2, 32, 8)))
    expected, lengths = dpa.lstm(x, weight_ih, weight_hh, lengths=[0, 5, 2])[0], tensor([-3, 9, 2])
    for y, _ in results_of(dpa.lstm, x, weight_ih, weight_hh, lengths=lengths):
        assert_close(y, dpa.asnumpy(expected), "float32")
    dpa.lstm(x, weight_ih, weight_hh, lengths=lengths)
    torch.cuda._sleep(200_000_000)
    dpa.lstm(x, weight_ih, weight_hh, lengths=lengths)
    assert not torch.cuda.current_stream().query()


def test_a_new_thread_needs_no_context_of_its_own():
    x, out = tensor(X), tensor(np.zeros_like(EXPECTED["avg_unpool"], "float32"))
    thread = threading.Thread(target=lambda: IMAGE_CALLS["avg_unpool"](x, out=out))
    thread.start()
    thread.join()
    assert_close(out, EXPECTED["avg_unpool"], "float32")


def test_a_tensor_that_requires_a_gradient_is_not_silently_detached():
    x = tensor(X).requires_grad_()
    with pytest.raises(ValueError, match="requires a gradient"):
        dpa.group_norm(x, 4)
    with torch.no_grad():
        assert_close(dpa.group_norm(x, 4), EXPECTED["group_norm"], "float32")


def test_no_room():
    with pytest.raises(MemoryError):
        dpa.avg_unpool(tensor(X), 2, output_size=2**17)


@pytest.mark.parametrize("channels", [1, 16])
def test_a_result_of_more_than_two_billion_elements(channels):
    x = normal(np.random.default_rng(1), (1, 8, 1024), "float16")
    weight = normal(np.random.default_rng(2), (8, channels, 8), "float16")
    y = dpa.conv_transpose(tensor(x).expand(2**18 // channels + 1, -1, -1), weight, stride=8)
    assert y.numel() > 2**31
    expected = oracles.conv_transpose(
        x, weight, None, stride=[8], before=[0], size=[8192], dilation=[1], groups=1
    )
    assert_close(y[-1:], expected, "float16")
    assert_close(dpa.group_norm(y, 1)[-1:], oracles.group_norm(dpa.asnumpy(y[-1:]), 1), "float16")


def test_the_commands(capsys):
    assert cli.main(["devices"]) == cli.main(["demo", "--device", DEVICE]) == 0
    assert re.search("gpu_hopper|gpu_dense", capsys.readouterr().out)
    assert DEVICE in dpa.devices()


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("size", [(150, 136), (250, 244)])  # the second is held in registers
def test_group_norm_of_arrays_larger_than_the_cache(size, dtype, channels_last):
    torch.manual_seed(0)
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    x, grad = (
        t.contiguous(memory_format=memory_format)
        for t in torch.randn(2, 5, 160, *size, device=DEVICE, dtype=dtype)
    )
    weight, bias = torch.randn(2, 160, device=DEVICE, dtype=dtype)
    leaves = [t.double().requires_grad_() for t in (x, weight, bias)]
    y = torch.nn.functional.silu(torch.group_norm(leaves[0], 32, *leaves[1:]))
    expected = y.detach(), *torch.autograd.grad(y, leaves, grad.double())
    gradients = dpa.group_norm_backward(grad, x, 32, weight, bias, activation="silu")
    found = (
        dpa.group_norm(x, 32, weight, bias, activation="silu"),
        gradients.x,
        gradients.weight,
        gradients.bias,
    )
    for array, values in zip(found, expected, strict=True):
        assert_close(array, values.cpu(), str(dtype).removeprefix("torch."))


def test_a_captured_graph_outlives_its_plan(monkeypatch):
    x, weight = tensor(np.zeros_like(X)), tensor(WEIGHT)
    monkeypatch.setattr(operation, "_programs", {})
    dpa.conv_transpose(x, weight, stride=2, padding=(1, 0))
    operation._programs.clear()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # even the plan is made during the capture
        y = dpa.conv_transpose(x, weight, stride=2, padding=(1, 0))
    monkeypatch.setattr(operation, "PROGRAM_LIMIT", 1)
    for size in range(1, 200):
        dpa.conv_transpose(x.new_ones(1, X.shape[1], 2, size), weight, stride=2, padding=(1, 0))
    x.copy_(tensor(X))
    graph.replay()
    assert_close(y, EXPECTED["conv_transpose"], "float32")


def test_tables_outlive_their_plan_on_a_second_stream(monkeypatch):
    x, weight = tensor(X), tensor(WEIGHT)
    monkeypatch.setattr(operation, "_programs", {})
    dpa.conv_transpose(x, weight, stride=2, padding=(1, 0))
    others = [x.new_ones(1, X.shape[1], 2, size) for size in range(2, 100)]
    dpa.conv_transpose(others[0], weight, stride=2, padding=(0, 1))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000_000)
        y = dpa.conv_transpose(x, weight, stride=2, padding=(1, 0))
    for other in others:
        operation._programs.clear()
        dpa.conv_transpose(other, weight, stride=2, padding=(0, 1))
    torch.cuda.synchronize()
    assert_close(y, EXPECTED["conv_transpose"], "float32")


def test_a_launch_that_starts_early_sees_all_of_the_one_before():
    x = tensor(np.zeros(1 << 22, "float32"))
    ones, y = torch.ones_like(x), torch.empty_like(x)
    for _ in range(200):
        dpa.activate(x, residual=ones, out=y)
        dpa.activate(y[-1:].expand_as(x), out=x)
    assert x.min() == x.max() == 200


def test_nothing_that_lasts_comes_from_pytorchs_allocator(monkeypatch):
    monkeypatch.setattr(operation, "_programs", {})
    x, frozen = tensor(X), dpa.freeze(WEIGHT)
    gc.collect()
    before = torch.cuda.memory_allocated()
    dpa.conv_transpose(x, frozen, stride=2, padding=(1, 0))
    assert torch.cuda.memory_allocated() == before


def test_operands_of_both_libraries_wait_for_both_streams():
    x, weight, values = on_device(X), tensor(np.zeros_like(WEIGHT)), tensor(WEIGHT)
    dpa.conv_transpose(x, weight, stride=2, padding=(1, 0))
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        y = dpa.conv_transpose(x, weight.copy_(values), stride=2, padding=(1, 0))
        weight.zero_()
        assert_close(y, EXPECTED["conv_transpose"])


def test_cuda_means_the_current_card(monkeypatch):
    monkeypatch.setattr(arrays, "_cupy_place", lambda index: f"CuPy's {index}")
    monkeypatch.setattr(arrays, "_torch_place", lambda index: f"PyTorch's {index}")
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    found = [arrays.find_place(name, is_tensor) for name in ("cuda", "cuda:0") for is_tensor in (False, True)]
    assert found == ["CuPy's 2", "PyTorch's 3", "CuPy's 0", "PyTorch's 0"]

"""CuPy's and PyTorch's arrays, allocators and streams. Collected only with `--device cuda:N`."""

import gc
import re
import threading
import weakref

import cupy
import numpy as np
import pytest
import torch

import dparrays as dpa
from dparrays import backends, cli
from dparrays.backends.cuda import arrays, captures, graphs
from dparrays.runtime import operation
from tests import oracles
from tests.backends.test_complaints import checking
from tests.ops.test_conventions import EXPECTED, IMAGE_CALLS, WEIGHT, X
from tests.support import DEVICE, assert_close, normal, on_device, python, results_of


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


def test_lengths_on_the_device_need_no_wait():
    rng = np.random.default_rng(0)
    x, (weight_ih, weight_hh) = tensor(normal(rng, (3, 5, 8))), tensor(normal(rng, (2, 2, 32, 8)))
    expected, lengths = dpa.lstm(x, weight_ih, weight_hh, lengths=[0, 5, 2])[0], tensor([0, 5, 2])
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


@pytest.mark.parametrize("size", [1 << 14, 1 << 22])
def test_a_launch_that_starts_early_sees_all_of_the_one_before(size):
    x = tensor(np.zeros(size, "float32"))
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


BAD_VALUES = {
    "values must be digits": "place.bind([(checking(place.info), [(0, 0)])])([bad.data_ptr()])",
    "indices must": "dpa.max_unpool(ones(1, 1, 300), bad[None, None], 2)",
    "lengths must": "dpa.lstm(ones(300, 9, 8), ones(32, 8), ones(32, 8), lengths=bad)",
}


@pytest.mark.parametrize("wait", ["torch.cuda.synchronize", "place.synchronize"])
@pytest.mark.parametrize("rule", BAD_VALUES)
def test_a_bad_value_is_an_error_at_the_next_wait(rule, wait):
    script = f"""
import torch, dparrays as dpa
from tests.backends.test_complaints import backends, checking
place, bad = backends.find_place({DEVICE!r}, tensor=True), torch.arange(300, device={DEVICE!r}) % 10
bad[1] = 2**32
ones = lambda *shape: torch.ones(shape, device={DEVICE!r})
{BAD_VALUES[rule]}
{wait}()
"""
    said = python("-c", script, status=1).stderr
    assert rule in (said.splitlines()[-1] if wait == "place.synchronize" else said)


@pytest.fixture
def layers(monkeypatch):
    """A program with tensor maps and a cooperative launch, its oracle, and the graphs built for it."""
    built, build = [], graphs.Graph.__init__
    monkeypatch.setattr(graphs.Graph, "__init__", lambda *given: built.append(1) or build(*given))
    rng = np.random.default_rng(0)
    weight, gates = tensor(normal(rng, (128, 128), scale=0.1)), tensor(normal(rng, (512, 128), scale=0.1))

    def plain(x):
        for _ in range(3):
            x = dpa.layer_norm(dpa.linear(x, weight))
        return dpa.lstm(x, gates, gates)[0]

    inputs = [tensor(normal(rng, (8, 16, 128))) for _ in range(40)]
    return dpa.jit(plain), [(x, dpa.asnumpy(plain(x))) for x in inputs], built


@pytest.mark.parametrize("sets", [1, 9, 40])
def test_addresses_that_take_turns_build_only_a_few_graphs(sets, layers):
    program, cases, built = layers
    for _ in range(12):
        torch.cuda._sleep(2_000_000)  # so that updates meet queued runs
        results = [program(x) for x, _ in cases[:sets]]
        for y, (_, expected) in zip(results, cases, strict=False):
            assert_close(y, expected, "float32")
    assert 1 <= len(built) <= 8


def test_a_small_arena_keeps_its_address_among_other_small_tensors(layers, monkeypatch):
    program, ((x, expected), *_), _ = layers
    for _ in range(4):
        program(x)
    updated, update, kept = [], graphs.Graph.update, []
    monkeypatch.setattr(
        graphs.Graph, "update", lambda g, steps: updated.append(len(steps)) or update(g, steps)
    )
    for size in range(1, 30):
        kept += [program(x), torch.empty(size << 12, device="cuda")]
    assert_close(kept[-2], expected, "float32")
    assert 1 <= max(updated) <= 2  # the launches that write the result


def test_another_thread_may_wait_for_the_device_while_graphs_are_built(layers):
    (program, cases, built), done, waits = layers, threading.Event(), []

    def wait():
        while not done.is_set():
            torch.cuda.synchronize()
        waits.append("none failed")

    (thread := threading.Thread(target=wait)).start()
    try:
        for x, expected in cases * 3:
            for _ in range(3):
                assert_close(program(x), expected, "float32")
    finally:
        done.set()
        thread.join()
    assert built
    assert waits


def test_a_callers_graph_keeps_a_program_until_it_is_gone(layers):
    program, ((x, _), (other, expected), *_), _ = layers
    for _ in range(4):
        program(x)
    before = set(captures._kept)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = program(x)
    (capture,) = captures._kept.keys() - before
    ended, launchers = captures._kept[capture][0], weakref.WeakSet(captures._kept[capture][1])
    x.copy_(other)
    graph.replay()
    assert_close(y, expected, "float32")
    captures.forget_ended()
    assert capture in captures._kept
    assert launchers
    del graph
    torch.cuda.synchronize()
    captures._libc.sem_wait(ended)  # the driver tells of it a little later
    captures._libc.sem_post(ended)
    captures.forget_ended()
    assert capture not in captures._kept


def test_a_complaint_that_is_waited_for_leaves_the_card_usable():
    place = backends.find_place("cuda:0")
    run = place.bind_checked([(checking(place.info), [(0, 0)])] * 5)
    good, bad = (place.upload(np.array([3] * 299 + [last])) for last in (9, -7))
    for _ in range(3):  # the later ones replay a graph
        with pytest.raises(ValueError, match="values must be digits, but one is -7"):
            run([bad[1]])
        run([good[1]])

"""Where a compiled graph meets PyTorch: memory, aliases, strides, saved tensors, effects and conventions."""

import sys

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import dparrays as dpa
from dparrays.torch.backend import compile_graph, runner
from tests.pytorch.compiling import Block, Lambda, assert_same, compiled, randn, train_both
from tests.pytorch.support import TORCH_DEVICE, with_gradients

pytestmark = [pytest.mark.usefixtures("fresh_start"), pytest.mark.filterwarnings("error:dparrays leaves")]

KIND = torch.device(TORCH_DEVICE).type
seen = []


def custom_op(name, body, fake=torch.empty_like):
    op = torch.library.custom_op(f"boundaries::{name}", body, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(fake)
    return op


spy = custom_op("spy", lambda x: seen.append(x) or x.contiguous().clone(), lambda x: x.new_empty(x.shape))
MISTRACED = {
    "type": custom_op("narrow", lambda x: x.half()),
    "strides": custom_op("transposed", lambda x: x.t().contiguous().t()),
    "device": custom_op("host", lambda x: x.cpu().clone()),
    "alignment": custom_op("shifted", lambda x: torch.cat([x[0, :1], x.ravel()])[1:].view(x.shape)),
    "negation": custom_op("negated", lambda x: torch._neg_view(-x)),
}
short = custom_op("short", lambda x: x[:1].clone())


@torch.library.custom_op("boundaries::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def channels_last(*shape):
    return randn(*shape).contiguous(memory_format=torch.channels_last)


def assert_same_gradients(model, x, after=lambda x, y: y, **options):
    """`after` may write to the input or the result, between the passes."""
    found = []
    for run in compiled(model, **options), model:
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        y = after(given := leaf * 1, run(given))
        parameters = model.parameters() if isinstance(model, nn.Module) else ()
        found.append([y, *torch.autograd.grad(y.sin().sum(), [leaf, *parameters])])
    for ours, theirs in zip(*found, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4 * float(theirs.detach().abs().max()))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * x).sgn(),
        lambda x: (x * x).sgn() + x,
        lambda x: x * 2 + torch._efficientzerotensor(x.shape, device=x.device),
        lambda x: torch.view_as_real(torch.view_as_complex(x * 2).conj() * 2j),
        lambda x: (x * 2).cpu().logcumsumexp(0).to(x.device) + torch.tensor(2.0),
    ],
)
def test_intermediates_without_memory_of_ours(function):
    assert_same_gradients(function, randn(4, 2))


@pytest.mark.parametrize(
    "make", [torch._neg_view, lambda x: torch._efficientzerotensor(x.shape, device=x.device)]
)
def test_inputs_and_gradients_without_memory_of_ours(make):
    x, fast = randn(4, 2).requires_grad_(), compiled(lambda x: x * 2)
    for grad in randn(4, 2), make(randn(4, 2)):
        assert (torch.autograd.grad(fast(x), x, grad)[0] + x).tolist() == (grad * 2 + x).tolist()
    assert (fast(grad) + x).tolist() == (grad * 2 + x).tolist()


@torch.no_grad()
def test_tensors_of_other_devices_pass_through_and_constants_are_new_each_time():
    def function(x, meta, host):
        constants = torch.arange(3, device="meta"), torch.arange(3.0), torch.tensor([1.0, 2.0])
        return x * 2, meta + 1, meta.t().clone(), (x * 2).to("meta"), host.t().clone(), host + 1, *constants

    given, fast = (randn(4, 2), torch.empty(2, 3, device="meta"), torch.randn(2, 3)), compiled(function)
    for _ in range(2):
        results = fast(*given)
        torch.testing.assert_close(results, function(*given), check_stride=True)
        for result in results:
            result.zero_()
    assert dpa.explain(fast, *given).launches


@torch.no_grad()
@pytest.mark.parametrize("name", MISTRACED)
def test_a_foreign_result_that_is_not_as_traced_is_converted(name):
    op, x = MISTRACED[name], torch.arange(8.0, device=TORCH_DEVICE).view(4, 2)
    assert_same(compiled(lambda x: op(x) * 2)(x), x * 2)


def test_a_foreign_result_of_another_shape_is_an_error():
    with pytest.raises(RuntimeError, match=r"short.* shape \(4, 2\), but gave \(1, 2\)"):
        compiled(lambda x: short(x) * 2)(randn(4, 2))


def test_a_backward_pass_ignores_the_autocast_around_it():
    a, b = randn(2, 5, 5).requires_grad_(), randn(2, 5, 5)
    y = compiled(lambda a, b: torch.bmm(a * 2, b))(a, b)
    with torch.autocast(KIND, torch.bfloat16):
        y.sum().backward()
    assert_same(a.grad, torch.ones_like(b) @ b.mT * 2)


@torch.no_grad()
def test_a_custom_op_may_keep_its_operand_or_write_to_part_of_it():
    def function(x):
        y, z = spy(x * 2) * 3, x * 5
        double_(z[1:3])
        return spy(y).logcumsumexp(0) * 2, z * 2

    x, fast = randn(4, 2), compiled(function)
    seen.clear()
    assert_same(fast(x), function(x))
    fast(x + 1)
    assert_same(seen[:2], seen[2:4])


def test_a_linear_layer_with_one_output_trains_on_one_sample():
    layer = nn.Linear(4, 1, device=TORCH_DEVICE)
    nn.init.constant_(layer.bias, 5)  # far from the target, so that the loss does not cancel
    train_both(layer, torch.linspace(-1, 1, 4, device=TORCH_DEVICE)[None])


ALIASING = {
    "unfold": lambda x: [x.unfold(0, 2, 2).clone()],
    "diagonal": lambda x: [x.diagonal().clone(), x.diagonal()],
    "times one": lambda x: [x.unfold(0, 2, 2) * 1, x * 1, x.clone(), x.detach()],
    "bits": lambda x: [x.view(torch.int32).clone(), torch.view_as_complex(x).clone()],
    "ours": lambda x: [y := x * 2, y.clone(), y.clone(), y.t(), y.unfold(0, 2, 2), y.unfold(0, 2, 2).clone()],
    "theirs": lambda x: [
        y := x.logcumsumexp(0),
        y.clone(),
        y[1:],
        y.unfold(0, 2, 2).clone(),
        y.view(-1).clone(),
    ],
    "integers": lambda x: [y := x.long(), y.view(-1), y.view(-1).clone(), y.t().clone()],
    "constants": lambda x: [y := torch.ones_like(x), torch.ones_like(x), y[1]],
    "gaps": lambda x: [x.new_empty_strided((4, 2), (5, 2)).copy_(x * 2)],
}


@torch.no_grad()
@pytest.mark.parametrize("name", ALIASING)
def test_results_share_memory_exactly_as_eagers_do(name):
    def sharing(tensors):
        storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        return list(map(storages.index, storages))

    function, x = ALIASING[name], randn(4, 2)
    results, expected = compiled(function)(x), function(x)
    torch.testing.assert_close(results, expected, check_stride=True)
    assert sharing([x, *results]) == sharing([x, *expected])


@torch.no_grad()
def test_foreign_calls_get_padded_and_broadcast_strides():
    def function(x, layer):
        mask = functional.pad(layer.weight * 2, (0, 3))[:, :5].expand(2, 3, 5)
        return (
            spy(mask) + x,
            spy((x * 2).unfold(2, 3, 1)),
            torch.view_as_complex(x.ravel()[1:5].clone().view(2, 2)),
        )

    model, x = Lambda(function, nn.Linear(5, 3, device=TORCH_DEVICE)), randn(2, 3, 5)
    seen.clear()
    torch.testing.assert_close(compiled(model, freeze=True)(x), model(x))
    assert [operand.stride() for operand in seen] == [(0, 8, 1), (15, 5, 1, 1)] * 2


@pytest.mark.parametrize(
    "look",
    [
        lambda y: y.as_strided((5, 7), (3, 11), 2),
        lambda y: y[1].as_strided((5, 7), (3, 11)),
        lambda y: checkpoint(lambda z: z.as_strided((5, 7), (3, 11), 2).square(), y, use_reentrant=False),
    ],
)
def test_as_strided_sees_eagers_storage_in_both_passes(look):
    layers = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.GroupNorm(4, 16)
    model = Lambda(lambda x, net: look(net(x)).square(), nn.Sequential(*layers))
    assert_same_gradients(model.to(TORCH_DEVICE), randn(2, 16, 8, 8))


def test_a_backward_pass_that_is_left_says_so_and_gets_eagers_strides(monkeypatch):
    def specialized(module, *rest, make=runner.Translated):
        if any("tangents" in node.name for node in module.graph.nodes):
            raise runner.Unsupported("of the test")
        return make(module, *rest)

    monkeypatch.setattr(runner, "Translated", specialized)
    layers = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.GroupNorm(4, 16)
    with pytest.warns(UserWarning, match="leaves a whole backward pass to PyTorch: of the test"):
        assert_same_gradients(nn.Sequential(*layers).to(TORCH_DEVICE), randn(2, 16, 8, 8))


def test_global_pooling_with_channels_last_leaves_nothing_of_the_backward_pass():
    x = channels_last(2, 16, 8, 8).requires_grad_()
    fast = compiled(lambda x: functional.adaptive_avg_pool2d(x, 1).flatten(1))
    assert_same_gradients(lambda x: functional.adaptive_avg_pool2d(x, 1).flatten(1), x.detach())
    if KIND == "cpu":  # a card's backward pass runs in another thread
        assert not dpa.explain(lambda: fast(x).sum().backward()).left


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: nn.Upsample(scale_factor=2), lambda: randn(2, 16, 8, 6)),
        (lambda: nn.InstanceNorm2d(16, affine=True), lambda: channels_last(2, 16, 8, 6)),
        (
            lambda: Lambda(lambda x, f: f(x) + x.mul_(2).mean(), nn.Upsample(scale_factor=2)),
            lambda: randn(2, 16, 8, 6),
        ),
        pytest.param(
            lambda: Lambda(lambda x, f: f(x)[0], nn.LSTM(16, 8, batch_first=True)),
            lambda: randn(2, 9, 16),
            marks=pytest.mark.skipif(KIND == "cuda", reason="cuDNN saves the input itself"),
        ),
    ],
)
def test_an_input_that_eager_does_not_save_may_be_written_to(make, x):
    assert_same_gradients(make().to(TORCH_DEVICE), x(), lambda x, y: (x.zero_(), y)[1])


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: functional.leaky_relu(x * 2, 0.1), (4, 2)),
        (lambda x: functional.leaky_relu(x * 2, 0.1).t(), (4, 2)),
        (lambda x: functional.leaky_relu(x * 2, 0.1).view(-1), (4, 2)),
        (lambda x: functional.max_pool2d(x, 2), (2, 16, 8, 6)),
        (lambda x: functional.interpolate(x, scale_factor=2), (2, 16, 8, 6)),
        (lambda x: functional.layer_norm(x, [16]), (4, 16)),
    ],
)
def test_a_result_that_eager_does_not_save_may_be_written_to(function, shape):
    assert_same_gradients(function, randn(*shape), lambda x, y: y.neg_())


def test_substitutes_serve_symbolic_sizes():
    def function(x, norm):
        y = norm(functional.interpolate(x, scale_factor=2).roll(1, 2).movedim(1, 3)).movedim(3, 1)
        return functional.adaptive_avg_pool2d(y * y, 1).flatten(1) + y[:, :, 1:].logcumsumexp(2).sum((2, 3))

    model = Lambda(function, nn.LayerNorm(16, device=TORCH_DEVICE))
    fast = torch.compile(model, backend=compile_graph, dynamic=True)
    for size in 5, 7:
        x = channels_last(2, 16, size, 6).requires_grad_()
        torch.testing.assert_close(
            *(with_gradients(run(x) / 100, [x, *model.parameters()]) for run in (fast, model)),
            rtol=2e-4,
            atol=2e-4,
        )
    assert {left.operation for left in dpa.explain(fast, x).left} == {"aten.logcumsumexp.default"}
    launched = {launch.operation.split()[0] for launch in dpa.explain(fast, x).launches}
    assert ("layer_norm" in launched) == (KIND == "cpu")  # on a GPU it is part of a reduction


def error_of(function, *arguments):
    try:
        function(*arguments)
    except RuntimeError as error:
        return type(error)
    return None


def test_effects_take_place():
    def function(x):
        return torch.linalg.inv(x * 2) * 2

    x = torch.eye(3, device=TORCH_DEVICE) + randn(3, 3) / 8
    assert_same_gradients(function, x)
    model = Lambda(lambda x, layer: function(x) + layer.weight, nn.Linear(3, 3, device=TORCH_DEVICE))
    fast = compiled(model, freeze=True)
    with torch.no_grad():
        assert_same(fast(x), model(x))
        assert dpa.explain(fast, x).launches
        # Older versions of PyTorch's tracer drop the check before any backend sees it.
        errors = [error_of(run, x * 0) for run in (fast, torch.compile(model, backend="aot_eager"))]
        assert errors[0] is errors[1]
        assert errors[0] is torch.linalg.LinAlgError or torch.__version__ < "2.13"


def test_a_checkpoint_repeats_its_random_numbers():
    assert_same_gradients(
        lambda x: checkpoint(lambda y: (y * y * torch.rand_like(y)).square(), x, use_reentrant=False),
        randn(50),
    )


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_pytorchs_modes_are_taken(mode):
    x = randn(4, 2)
    assert_same(torch.compile(lambda x: x * 2, backend=compile_graph, mode=mode)(x), x * 2)
    with pytest.raises(Exception, match=r"mode must be one of .* not 'fast'"):
        torch.compile(lambda x: x * 2, backend=compile_graph, mode="fast")(x)


@torch.no_grad()
def test_roll_has_eagers_strides():
    def function(x):
        return torch.roll(x, 1, 2), x.roll((1, -11), (2, 3)) * 2, x.roll(shifts=16, dims=1), x.roll(3)

    x = channels_last(2, 16, 8, 6)
    assert_same(compiled(function)(x), function(x))


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this PyTorch has no DTensor")
def test_a_dtensor_is_pooled():
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        x = randn(2, 16, 8, 6)
        spread = DTensor.from_local(x, init_device_mesh(KIND, (1,)), [Replicate()])
        if error_of(functional.max_pool2d, spread, 2) is NotImplementedError:
            pytest.skip("this PyTorch cannot pool a DTensor")
        pooled = compiled(lambda x: functional.max_pool2d(x, 2))(spread)
        assert_same(pooled.to_local(), functional.max_pool2d(x, 2))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.skipif(KIND != "cpu", reason="PyTorch's quantized layers run on a CPU")
@pytest.mark.filterwarnings("ignore:.*quantiz")
@torch.no_grad()
def test_a_quantized_model_runs_and_is_explained():
    layers = nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)
    quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(*layers))
    dynamic = Lambda(lambda x, net: net(x * 2) * 2, quantized)
    static = Lambda(lambda x: torch.quantize_per_tensor(x * 2, 0.1, 0, torch.qint8).relu().dequantize() * 2)
    for model in dynamic, static, quantized:
        fast, x = compiled(model), randn(3, 4)
        assert_same(fast(x), model(x))
        assert dpa.explain(fast, x).steps


@torch.no_grad()
def test_frozen_tensors_may_move_or_get_other_memory():
    model, x = Block(), randn(2, 16, 8, 8)
    fast, weight = compiled(model, freeze=True), model.first.weight
    assert_same(fast(x), model(x))
    packed = dpa.explain(fast, x).constant_bytes
    model.share_memory()
    assert_same(fast(x), model(x))
    assert dpa.explain(fast, x).constant_bytes == packed
    kept = weight.data
    changes = [
        lambda: setattr(weight, "data", weight.flip(0)),
        lambda: setattr(weight, "data", kept),
        lambda: model.to(torch.bfloat16).to(torch.float32),
    ]
    for change in changes:
        change()
        assert_same(fast(x), model(x))


def test_a_frozen_model_that_trains_on_thaws():
    model, x = Block(), randn(2, 16, 8, 8)
    fast, optimizer = compiled(model, freeze=True), torch.optim.Adam(model.parameters(), 0.01, fused=True)
    for _ in range(2):
        with torch.no_grad():
            assert_same(fast(x), model(x))
        model.train()(x).sum().backward()
        optimizer.step()
        model.eval().zero_grad()


@torch.inference_mode()
def test_a_cache_that_is_no_buffer_is_not_frozen():
    model, x = Lambda(lambda x, layer: x + layer.cache * 2, nn.Identity()), randn(4, 2)
    model.layers[0].cache = cache = randn(4, 2)
    torch._dynamo.mark_static_address(cache)
    fast = compiled(model, freeze=True)
    for _ in range(2):
        assert_same(fast(x), model(x))
        cache.add_(1)


class Counting(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls += 1
        return op(*args, **kwargs or {})


def run_frozen(function, *given):
    """With all inputs frozen but the first. The tracer would take far longer than we do."""
    module = make_fx(function, tracing_mode="fake")(*given)
    run = runner.Runner(module, None, frozen=range(1, len(given)))
    with Counting() as counting:
        return run(list(given)), counting.calls


@torch.no_grad()
def test_a_shared_constant_is_worked_out_once():
    def function(x, i):
        for _ in range(40):
            i = (i + i // 2) % 1000
        return [x * 2, i.cummax(0).values]

    given = randn(4, 2), torch.arange(4, device=TORCH_DEVICE)
    results, calls = run_frozen(function, *given)
    assert_same(results, function(*given))
    assert calls < 1000


@torch.no_grad()
def test_long_chains_of_constants_and_views_need_no_recursion():
    def function(x, weight, square):
        for _ in range(sys.getrecursionlimit()):
            x, weight = x[1:], torch.mm(weight, square).relu()
        return [x, weight * 2, weight.logcumsumexp(0)]

    given = randn(sys.getrecursionlimit() + 3), randn(4, 4), torch.eye(4, device=TORCH_DEVICE)
    assert_same(run_frozen(function, *given)[0], function(*given))

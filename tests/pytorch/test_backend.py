"""`torch.compile` with our backend, against eager PyTorch."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import EntryPoint

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import dparrays as dpa
from dparrays.backends import cache
from dparrays.torch.backend import compile_graph
from tests.graph.programs import Dialect, inputs, random_function
from tests.pytorch.compiling import Block, Lambda, assert_same, compiled, randn, train_both
from tests.pytorch.support import TORCH_DEVICE
from tests.support import FULL, ROOT

pytestmark = pytest.mark.usefixtures("fresh_start")


def test_the_entry_point_names_the_backend():
    text = (
        (ROOT / "pyproject.toml").read_text().partition("[project.entry-points.torch_dynamo_backends]\n")[2]
    )
    name, value = text.splitlines()[0].split(" = ")
    assert name == "dparrays"
    assert EntryPoint(name, value.strip('"'), "").load() is compile_graph


@torch.no_grad()
def test_a_frozen_model_is_only_its_convolutions_and_new_sizes_compile_nothing():
    model = Block().to(memory_format=torch.channels_last)
    fast = compiled(model, freeze=True)
    for turn, size in enumerate((8, 9, 10)):
        x, before = randn(2, size, 8, 16).permute(0, 3, 1, 2), cache.activity.compiled
        assert_same(fast(x), model(x))
        assert not turn or cache.activity.compiled == before
    explanation = dpa.explain(fast, x)
    assert {launch.operation.split()[0] for launch in explanation.launches} == {"conv"}
    assert not explanation.left


@torch.no_grad()
def test_frozen_models_of_one_class_keep_their_own_weights_and_can_be_freed():
    x = randn(2, 16, 8, 8)
    for _ in range(3):
        model = Block()
        assert_same(compiled(model, freeze=True)(x), model(x))
    weight = weakref.ref(model.first.weight)
    del model
    gc.collect()
    assert weight() is None


@torch.no_grad()
def test_a_frozen_tensor_that_is_seen_to_change_thaws():
    model, x = Block(), randn(2, 16, 8, 8)
    fast = compiled(model, freeze=True)
    for _ in range(2):
        assert_same(fast(x), model(x))
        model.norm.running_mean.add_(1)
        assert_same(fast(x), model(x))
        model.norm.bias = nn.Parameter(randn(16))
    assert dpa.explain(fast, x).constant_bytes >= model.second.weight.nbytes


@torch.no_grad()
def test_without_freeze_every_change_takes_effect():
    model, x = Block(), randn(2, 16, 8, 8)
    fast = compiled(model)
    changes = [
        lambda: None,
        lambda: model.first.weight.data.mul_(-2),
        lambda: model.norm.running_mean.data.add_(1),
        lambda: setattr(model.second.weight, "data", randn(16 * 16 * 9 + 1)[1:].view(16, 16, 3, 3)),
        lambda: model.load_state_dict(Block().state_dict(), assign=True),
    ]
    for change in changes:
        change()
        assert_same(fast(x), model(x))


def test_threads_share_a_model_and_no_result_is_overwritten():
    model = Block().requires_grad_(False)
    fast = compiled(lambda x: model(model(x).logcumsumexp(2)), freeze=True)
    given = [randn(2, 16, 8, 8) for _ in range(12)]
    fast(given[0])
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(fast, given)), [model(model(x).logcumsumexp(2)) for x in given])
    assert dpa.explain(fast, given[0]).left == [("aten.logcumsumexp.default", "dparrays lacks it")]


def test_training_follows_eager_and_keeps_running_statistics():
    train_both(Block().train(), randn(2, 16, 8, 8))


def test_two_forward_passes_may_wait_for_their_backward_ones():
    model, a, b = Block().train(), randn(2, 16, 8, 8), randn(2, 16, 8, 8)
    ours, theirs = (
        torch.autograd.grad((net(a) * net(b)).sum(), model.first.weight) for net in (compiled(model), model)
    )
    assert_same(ours, theirs)


@torch.no_grad()
def test_views_stay_views_and_inputs_are_written():
    def function(x, y):
        z = x.add_(1) * 2
        return z, z[1:, ::2], x.t(), y[2], y.clone(), y.unfold(1, 2, 1) + 1

    x, y = randn(4, 6), randn(5, 4)[1:]
    twin = x.clone()
    results = compiled(function)(twin, y)
    assert_same([*results, twin], [*function(x, y), x])
    assert results[1].data_ptr() == results[0][1].data_ptr()
    assert [results[i].data_ptr() for i in (2, 3)] == [twin.data_ptr(), y[2].data_ptr()]
    assert results[4].data_ptr() != y.data_ptr()


@torch.no_grad()
def test_random_numbers_are_pytorchs_own():
    def function(x):
        return torch.randn_like(x * 2) + torch.rand_like(x)

    x, fast = randn(50), compiled(function)
    fast(x)
    assert_same(*((torch.manual_seed(1), f(x))[1] for f in (fast, function)))


class Padded(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("width", torch.tensor(1, device=TORCH_DEVICE))
        self.step = step

    def forward(self, x):
        if self.step:
            self.width += self.step
        return functional.pad(x, (self.width, 0)) if self.width < 3 else x


@torch.no_grad()
def test_integer_buffers_break_no_graph_and_their_changes_take_effect():
    model, x = Padded(0), randn(4)
    assert_same(torch.compile(model, backend=compile_graph, fullgraph=True)(x), model(x))
    torch._dynamo.reset()
    for step in (0, 1):
        model, twin = Padded(step), Padded(step)
        for _ in range(3):
            assert_same(compiled(model)(x), twin(x))
            for each in (model, twin):
                each.width.add_(1 - step)


@torch.no_grad()
def test_integer_buffers_may_change_through_data():
    model, x = nn.Sequential(Padded(0), Padded(0)), randn(4)
    fast = torch.compile(model, backend=compile_graph, fullgraph=True)
    for layer in (*model, model[1]):
        assert_same(fast(x), model(x))
        layer.width.data.add_(1)
        assert_same(fast(x), model(x))


@torch.no_grad()
@pytest.mark.parametrize("options", [{}, {"proj_size": 4}])
def test_an_lstms_last_states_are_eagers_whoever_runs_it(options):
    def last(x, layer):
        _, (h, c) = layer(x)
        return h.reshape(h.shape[1], -1), c

    model, x = Lambda(last, nn.LSTM(16, 8, **options)).to(TORCH_DEVICE), randn(5, 2, 16)
    assert_same(compiled(model)(x), model(x))


def test_a_comparison_rounds_its_number_to_the_tensors_type():
    def compare(x, wide):
        return x == 0.1, x >= 0.1, x.float() == wide

    x, wide = torch.tensor([0.1, 0.2], device=TORCH_DEVICE).half(), torch.tensor(0.1, dtype=torch.float64)
    wide = (wide.half().double() + 1e-12).to(TORCH_DEVICE)
    assert [y.tolist() for y in compiled(compare)(x, wide)] == [y.tolist() for y in compare(x, wide)]


def test_a_divisor_that_wraps_to_zero_is_an_error_as_in_eager():
    fast = compiled(lambda x, count: (x * 2, count // 256))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(torch.ones(3), torch.ones(3, dtype=torch.uint8))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_may_be_retained_after_one_that_was_not(dynamic):
    def function(x):
        return (x * 2).sin() * 3

    fast, x = torch.compile(function, backend=compile_graph, dynamic=dynamic), randn(4, 16).requires_grad_()
    expected = torch.autograd.grad(function(x).sum(), x)
    assert_same(torch.autograd.grad(fast(x).sum(), x), expected)
    loss = fast(x).sum()
    for retain in True, True, False:
        assert_same(torch.autograd.grad(loss, x, retain_graph=retain), expected)


def test_a_mask_becomes_floats_by_way_of_integers():
    def function(x, labels):
        return functional.one_hot(labels, 16) * x, x + -(x > 0).int(), (x > 0).byte() * x.double()

    x, labels = randn(16, 16), torch.arange(16, device=TORCH_DEVICE).flip(0)
    assert_same(compiled(function)(x, labels), function(x, labels), 0)


def test_an_integers_lowest_bit_becomes_a_mask():
    def function(x, i, mask):
        return (i & mask).bool() * x, ((mask // 3 & mask) <= 1) * x

    given = randn(5, 37), (randn(5, 37) * 9).long(), randn(5, 37) > 0
    assert_same(compiled(function)(*given), function(*given), 0)


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="no option 'frozen': its options are freeze, precision, weights"):
        compiled(torch.relu, frozen=True)(randn(3))


@pytest.mark.parametrize("seed", range(100, 160 if FULL else 102))
@torch.no_grad()
def test_a_random_function_matches_eager(seed):
    x, y, weight = (torch.tensor(a, device=TORCH_DEVICE) for a in inputs(seed))
    layer = nn.Conv2d(16, 16, 3, padding=1, device=TORCH_DEVICE)
    dialect = Dialect(
        torch,
        lambda a: functional.conv2d(a, layer.weight, layer.bias, padding=1),
        lambda a: functional.pad(a, (0, 0, 1, 0)),
        lambda a: a.cummax(2).values,
    )
    layer.weight.copy_(weight)
    module = make_fx(random_function(seed, dialect))(
        x.clone(), y.clone()
    )  # the tracer cannot follow the draws
    given = x.clone(), y.clone()
    assert_same([*compiled(module, freeze=seed % 2)(*given), *given], [*module(x, y), x, y])

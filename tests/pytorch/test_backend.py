"""`torch.compile` with our backend, against eager PyTorch."""

import copy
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
from tests.support import DEVICE, FULL, ROOT

TORCH_DEVICE = DEVICE if (DEVICE or "").startswith("cuda") else "cpu"
only_full = pytest.mark.skipif(not FULL, reason="long")


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch._dynamo.reset()
    torch.manual_seed(0)


def compiled(model, **options):
    return torch.compile(model, backend=compile_graph, options=options)


def randn(*shape):
    return torch.randn(shape, device=TORCH_DEVICE)


def assert_same(result, expected, tolerance=2e-4):
    if isinstance(expected, (tuple, list)):
        for pair in zip(result, expected, strict=True):
            assert_same(*pair, tolerance)
        return
    assert (result.dtype, result.shape, result.stride()) == (
        expected.dtype,
        expected.shape,
        expected.stride(),
    )
    torch.testing.assert_close(
        result, expected, rtol=0, atol=tolerance * float(expected.detach().abs().max())
    )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Conv2d(16, 16, 3, padding=1, bias=False) for _ in range(2))
        self.norm = nn.BatchNorm2d(16)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)
        self.to(TORCH_DEVICE).eval()

    def forward(self, x):
        return (self.second(self.norm(self.first(x)).relu_()) + x).relu()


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
    fast = compiled(lambda x: model(model(x).cumsum(2)), freeze=True)
    given = [randn(2, 16, 8, 8) for _ in range(12)]
    fast(given[0])
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(fast, given)), [model(model(x).cumsum(2)) for x in given])
    assert dpa.explain(fast, given[0]).left == [("aten.cumsum.default", "dparrays lacks it")]


def train_both(model, x, steps=3):
    twin = copy.deepcopy(model)
    losses = []
    for net, run in ((model, model), (twin, compiled(twin))):
        optimizer = torch.optim.SGD(net.parameters(), 0.05)
        for _ in range(steps):
            optimizer.zero_grad()
            losses.append((run(x) - 0.5).square().mean())
            losses[-1].backward()
            optimizer.step()
    assert_same(losses[steps:], losses[:steps])
    for (name, ours), theirs in zip(twin.state_dict().items(), model.state_dict().values(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4, msg=name)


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
        return functional.dropout(x * 2, 0.5) + torch.rand_like(x)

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
@pytest.mark.parametrize("options", [{}, {"proj_size": 4}])
def test_an_lstms_last_states_are_eagers_whoever_runs_it(options):
    def last(x, layer):
        _, (h, c) = layer(x)
        return h.reshape(h.shape[1], -1), c

    model, x = Lambda(last, nn.LSTM(16, 8, **options)).to(TORCH_DEVICE), randn(5, 2, 16)
    assert_same(compiled(model)(x), model(x))


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="no option 'frozen': its options are freeze and precision"):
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
        lambda a: a.cumsum(2) / 2,
    )
    layer.weight.copy_(weight)
    module = make_fx(random_function(seed, dialect))(
        x.clone(), y.clone()
    )  # the tracer cannot follow the draws
    given = x.clone(), y.clone()
    assert_same([*compiled(module, freeze=seed % 2)(*given), *given], [*module(x, y), x, y])


class Lambda(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def conv(inputs=16, outputs=16, size=3, kind=nn.Conv2d, **options):
    return kind(inputs, outputs, size, **{"padding": size // 2} | options)


def snake(x, first, second, alpha):
    y, a = first(x), alpha.weight[:, None] + 1
    return second(y + torch.sin(a * y) ** 2 / a)


def attend(x, norm, project, back):
    q, k, v = project(norm(x.flatten(2).mT)).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    mixed = functional.scaled_dot_product_attention(q, k, v) + (q @ k.mT).softmax(-1) @ v
    return x + functional.gelu(back(mixed.transpose(1, 2).flatten(2))).mT.reshape(x.shape)


IMAGE = (2, 16, 8, 6)
NETWORKS = {
    "upsampling": lambda: (
        nn.Sequential(conv(), nn.Upsample(scale_factor=2), conv(), nn.MaxPool2d(2)),
        IMAGE,
    ),
    "recurrent": lambda: (
        Lambda(
            lambda x, c, r: r(c(x).mT)[0],
            conv(kind=nn.Conv1d),
            nn.LSTM(16, 8, 2, batch_first=True, bidirectional=True),
        ),
        (2, 16, 9),
    ),
    "leaky residuals": lambda: (
        Lambda(
            lambda x, a, b: (y := a(x)) + b(functional.leaky_relu(y, 0.1)),
            conv(kind=nn.Conv1d),
            conv(kind=nn.Conv1d),
        ),
        (2, 16, 9),
    ),
    "dense block": lambda: (
        Lambda(
            lambda x, a, b, n: torch.cat([x, y := a(x), b(n(torch.cat([x, y], 1)).relu())], 1),
            conv(),
            conv(32),
            nn.BatchNorm2d(32),
        ),
        IMAGE,
    ),
    "style": lambda: (
        nn.Sequential(
            nn.ReflectionPad2d(1),
            conv(padding=0),
            nn.InstanceNorm2d(16, affine=True),
            nn.ELU(),
            conv(kind=nn.ConvTranspose2d, stride=2, groups=2),
            nn.BatchNorm2d(16),
            nn.Tanh(),
        ),
        IMAGE,
    ),
    "volume": lambda: (
        nn.Sequential(
            conv(kind=nn.Conv3d),
            nn.GroupNorm(4, 16),
            nn.SiLU(),
            nn.AvgPool3d(2),
            conv(kind=nn.Conv3d),
            nn.LeakyReLU(0.2),
            nn.Upsample(scale_factor=1.5, mode="trilinear"),
        ),
        (*IMAGE, 4),
    ),
    "excitation": lambda: (
        Lambda(
            lambda x, a, b, d: (
                (y := functional.hardswish(d(a(x))))
                * functional.hardsigmoid(b(functional.adaptive_avg_pool2d(y, 1)))
            ),
            conv(),
            conv(size=1),
            conv(groups=16, stride=2),
        ),
        IMAGE,
    ),
    "snake": lambda: (
        Lambda(
            snake,
            *(nn.utils.parametrizations.weight_norm(conv(kind=nn.Conv1d)) for _ in range(2)),
            nn.PReLU(16),
        ),
        (2, 16, 30),
    ),
    "attention": lambda: (Lambda(attend, nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)), IMAGE),
    "shuffle": lambda: (
        nn.Sequential(
            conv(outputs=32),
            nn.GLU(1),
            nn.PReLU(16),
            nn.PixelShuffle(2),
            nn.Softplus(2),
            nn.AdaptiveAvgPool2d(2),
            nn.LogSoftmax(1),
        ),
        IMAGE,
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[only_full] * (i > 2)) for i, n in enumerate(NETWORKS)]
)
@torch.no_grad()
def test_networks_match_eager(name):
    model, shape = NETWORKS[name]()
    model, x = model.to(TORCH_DEVICE).eval(), randn(*shape)
    fast = compiled(model, freeze=True)
    assert_same(fast(x), model(x))
    assert {
        left.operation.split(".")[1]
        for left in dpa.explain(fast, x).left
        if "attention" not in left.operation
    } <= {"bmm"}


@only_full
@pytest.mark.parametrize("name", NETWORKS)
def test_networks_train_as_eager_does(name):
    model, shape = NETWORKS[name]()
    train_both(model.to(TORCH_DEVICE), randn(*shape))


@only_full
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@torch.no_grad()
def test_other_types_and_autocast(dtype):
    model, x = Block(), randn(2, 16, 8, 8)
    with torch.autocast(TORCH_DEVICE.split(":")[0], dtype, enabled=dtype != torch.float64):
        assert_same(compiled(model)(x), model(x), 2e-2)
    model, x = model.to(dtype), x.to(dtype)
    assert_same(compiled(model, freeze=True)(x), model(x), 4 * torch.finfo(dtype).eps + 1e-12)


@pytest.mark.skipif(not FULL or TORCH_DEVICE != "cpu", reason="downloads 480 MB: run `make test-full`")
@pytest.mark.parametrize(
    ("kind", "name", "shape"),
    [
        ("ResNetForImageClassification", "microsoft/resnet-50", (2, 3, 224, 224)),
        ("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h", (1, 32000)),
    ],
)
@torch.no_grad()
def test_pretrained_models_give_the_same_answers(kind, name, shape):
    import transformers

    model, x = getattr(transformers, kind).from_pretrained(name).eval(), randn(*shape)
    fast, expected = compiled(model, freeze=True), model(x).logits
    logits = fast(x).logits
    print("largest difference", float((logits - expected).abs().max() / expected.abs().max()))
    assert_same(logits, expected)
    assert torch.equal(logits.argmax(-1), expected.argmax(-1))
    assert len(dpa.explain(fast, x).launches) > 50

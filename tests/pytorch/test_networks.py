"""Small networks of many kinds, and pretrained ones, through the `torch.compile` backend."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import dparrays as dpa
from tests.pytorch.compiling import Block, Lambda, assert_same, compiled, randn, train_both
from tests.pytorch.support import TORCH_DEVICE
from tests.support import FULL

pytestmark = pytest.mark.usefixtures("fresh_start")

only_full = pytest.mark.skipif(not FULL, reason="long")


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

"""Small networks of many kinds, and pretrained ones, through the `torch.compile` backend."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

import dparrays as dpa
from tests.pytorch.compiling import Block, Lambda, assert_same, compiled, randn, train_both
from tests.pytorch.support import TORCH_DEVICE
from tests.support import FULL

pytestmark = [pytest.mark.usefixtures("fresh_start"), pytest.mark.filterwarnings("error:dparrays leaves")]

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


def mobile(x, depthwise, norm, excite, project):
    y = functional.hardswish(norm(depthwise(x)))
    return x + project(y * functional.hardsigmoid(excite(functional.adaptive_avg_pool2d(y, 1))))


def convnext(x, depthwise, norm, widen, narrow, scale):
    y = narrow(functional.gelu(widen(norm(depthwise(x).permute(0, 2, 3, 1)))))
    return x + (y * scale.weight).permute(0, 3, 1, 2)


def unet(x, first, inner, last):
    top = first(x).relu()
    bottom = inner(functional.max_pool2d(top, 2)).relu()
    return last(torch.cat([top, functional.interpolate(bottom, scale_factor=2)], 1))


def attention(x, project, back, causal=False):
    q, k, v = project(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    return back(functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2))


def diffusion(x, norm, first, time, *projections):
    y = first(functional.silu(norm(x))) + time(x.mean((2, 3)))[..., None, None]
    return x + attention(norm(y).flatten(2).mT, *projections).mT.reshape(x.shape)


def transformer(x, norm, widen, narrow, *projections):
    x = x + attention(norm(x), *projections, causal=True)
    return x + narrow(functional.gelu(widen(norm(x))))


def vocoder(x, up, first, second):
    y = up(functional.leaky_relu(x, 0.1))
    return (y + second(functional.leaky_relu(first(functional.leaky_relu(y, 0.1)), 0.1))).tanh()


def linears(*outputs):
    return [nn.Linear(*pair) for pair in itertools.pairwise((16, *outputs))]


IMAGE = (2, 16, 8, 6)
# One of each family, with the same widths, so that they share most of their kernels.
FAMILIES = {
    "residual": lambda: (nn.Sequential(Block(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), *linears(16)), IMAGE),
    "mobile": lambda: (
        Lambda(mobile, conv(groups=16, bias=False), nn.BatchNorm2d(16), conv(size=1), conv(size=1)),
        IMAGE,
    ),
    "convnext": lambda: (
        Lambda(convnext, conv(groups=16), nn.LayerNorm(16), *linears(48, 16), nn.PReLU(16)),
        IMAGE,
    ),
    "unet": lambda: (Lambda(unet, conv(), conv(), conv(32)), IMAGE),
    "diffusion": lambda: (
        Lambda(diffusion, nn.GroupNorm(4, 16), conv(), *linears(16, 48), *linears(16)),
        IMAGE,
    ),
    "vocoder": lambda: (
        Lambda(vocoder, nn.ConvTranspose1d(16, 16, 4, 2, 1), conv(kind=nn.Conv1d), conv(kind=nn.Conv1d)),
        (2, 16, 9),
    ),
    "lstm": lambda: (
        Lambda(
            lambda x, r, head: head(r(x)[0]),
            nn.LSTM(16, 8, 2, batch_first=True, bidirectional=True),
            *linears(16),
        ),
        (2, 9, 16),
    ),
    "transformer": lambda: (
        Lambda(transformer, nn.LayerNorm(16), *linears(48, 16, 48), *linears(16)),
        (2, 48, 16),
    ),
}
NETWORKS = FAMILIES | {
    "recurrent": lambda: (
        Lambda(
            lambda x, c, r: r(c(x).mT)[0],
            conv(kind=nn.Conv1d),
            nn.LSTM(16, 8, 2, batch_first=True, bidirectional=True),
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


NAMES = [pytest.param(name, marks=[only_full] * (name not in FAMILIES)) for name in NETWORKS]


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_networks_match_eager(name):
    model, shape = NETWORKS[name]()
    model, x = model.to(TORCH_DEVICE).eval(), randn(*shape)
    fast = compiled(model, freeze=True)
    assert_same(fast(x), model(x))
    assert not dpa.explain(fast, x).left


@pytest.mark.parametrize("name", NAMES)
def test_networks_train_as_eager_does(name):
    model, shape = NETWORKS[name]()
    train_both(model.to(TORCH_DEVICE).train(), randn(*shape))


@pytest.mark.parametrize("name", NAMES)
def test_networks_under_autocast_are_as_exact_as_eagers(name):
    """Their roundings differ, so both are held against float32."""

    def results(run, lowered):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=lowered):
            y = run(x)
        gradients = torch.autograd.grad((y.float() - 0.5).square().mean(), list(model.parameters()))
        return y.detach(), torch.cat([gradient.ravel() for gradient in gradients])

    model, shape = NETWORKS[name]()
    model, x = model.to(TORCH_DEVICE).train(), randn(*shape)
    found = results(compiled(model), True), results(model, True), results(model, False)
    for ours, eager, exact in zip(*found, strict=True):
        assert (ours.dtype, ours.stride()) == (eager.dtype, eager.stride())
        assert (ours - exact).norm() <= 2 * (eager - exact).norm()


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

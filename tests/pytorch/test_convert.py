"""`convert`, against the models that it was given."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, rnn

from dparrays.torch import convert, layers
from tests.pytorch.support import TORCH_DEVICE, leaves, with_gradients
from tests.support import FULL

pytestmark = pytest.mark.usefixtures("exact_and_seeded", "served")


@pytest.fixture
def exact_and_seeded(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def both(model):
    """The model and a converted copy."""
    model.to(TORCH_DEVICE)
    return model, convert(copy.deepcopy(model))


def assert_alike(models, run, *shapes):
    inputs = leaves(*shapes, dtype=torch.float32)
    expected, found = (with_gradients(run(m, *inputs), [*inputs, *m.parameters()]) for m in models)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def is_ours(module):
    return isinstance(module, layers._Converted)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.bottom, self.out = self.block(1, 16), self.block(16, 32), self.block(32, 16)
        self.up, self.head = nn.ConvTranspose2d(32, 16, 2, 2), nn.Conv2d(16, 1, 1)

    @staticmethod
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU())

    def forward(self, x):
        top = self.top(x)
        return self.head(
            self.out(torch.cat([top, self.up(self.bottom(nn.functional.avg_pool2d(top, 2)))], 1))
        )


def test_a_unet_follows_the_originals_loss():
    model, images = UNet().to(TORCH_DEVICE), torch.rand(20, 4, 1, 16, 16, device=TORCH_DEVICE)

    def losses(model, prepare):
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)  # made before the layers are swapped
        prepare(model)
        for batch in images:
            loss = (model(batch) - batch).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    expected, found = list(losses(copy.deepcopy(model), id)), list(losses(model, convert))
    assert sum(map(is_ours, model.modules())) == 4
    assert expected[-1] < expected[0] / 4
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("backend", ["aot_eager"] + ["inductor"] * FULL)  # whose C++ takes 40 s
def test_a_converted_model_compiles_with_pytorchs_backends(backend):
    model, converted = both(UNet().to(memory_format=torch.channels_last))
    fast = torch.compile(converted, backend=backend, fullgraph=True)
    assert_alike([model, fast], lambda m, x: m(x), (2, 1, 8, 8))


def test_parameters_and_keys_are_kept():
    model = nn.ModuleList([UNet(), nn.LSTM(2, 3, 2, bidirectional=True)]).eval()
    parameters, state = dict(model.named_parameters()), copy.deepcopy(model.state_dict())
    assert convert(convert(model)) is model
    assert not any(module.training for module in model.modules())
    assert [(name, id(p)) for name, p in model.named_parameters()] == [
        (n, id(p)) for n, p in parameters.items()
    ]
    restored = pickle.loads(pickle.dumps(model))
    torch.testing.assert_close(restored.state_dict(), state)
    assert repr(restored) == repr(model)


@pytest.mark.parametrize("options", [{}, {"fuse": False}])
def test_an_activation_stays_where_it_is(options):
    model = nn.Sequential(nn.ConvTranspose1d(4, 4, 4, 2), nn.Sigmoid(), nn.GroupNorm(2, 4), nn.Sigmoid())
    models = model.to(TORCH_DEVICE), convert(copy.deepcopy(model), **options)
    assert [is_ours(layer) for layer in models[1]] == [True, False, True, False]
    assert_alike(models, lambda m, x: [m[:-1](x), m[0](x)], (2, 4, 5))
    for each in models:
        each[1], each[3] = nn.Identity(), nn.Tanh()
    assert_alike(models, lambda m, x: m(x), (2, 4, 5))


def test_a_transposed_convolution_takes_output_size_and_no_batch():
    models = both(nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=(0, 1), groups=2))
    assert is_ours(models[1])
    assert_alike(models, lambda m, x: [m(x), m(x[0]), m(x, output_size=(2, 6, 10, 9))], (2, 4, 5, 5))


def test_one_value_in_a_tuple_serves_every_axis():
    assert_alike(both(nn.ConvTranspose2d(4, 6, 3, (2,), (1,), groups=2)), lambda m, x: m(x), (2, 4, 5, 5))


def test_weight_norm_is_kept():
    models = both(nn.Sequential(parametrizations.weight_norm(nn.ConvTranspose1d(4, 4, 4, 2)), nn.ReLU()))
    assert is_ours(models[1][0])
    assert_alike(models, lambda m, x: m(x), (2, 4, 5))
    for model in models:
        parametrize.remove_parametrizations(model[0], "weight")
    assert type(models[1][0]) is layers.ConvTranspose1d
    assert_alike(models, lambda m, x: m(x), (2, 4, 5))


def test_results_may_be_changed_in_place():
    models = both(nn.ModuleList([nn.ConvTranspose1d(4, 4, 4, 2), nn.GroupNorm(2, 4)]))
    assert_alike(models, lambda m, x: m[1](m[0](x).mul_(2)).relu_(), (2, 4, 5))


@pytest.mark.skipif(TORCH_DEVICE != "cpu", reason="cuDNN saves the input itself")
def test_an_input_that_an_lstm_would_copy_may_be_changed_in_place():
    def run(model, x):
        y, _ = model(given := x * 1)
        given.zero_()
        return y

    assert_alike(both(nn.LSTM(5, 7, batch_first=True)), run, (4, 4, 5))


def test_a_convolution_in_inference_mode():
    models = both(nn.Sequential(nn.ConvTranspose1d(4, 4, 4, 2), nn.ReLU(inplace=True)))
    with torch.inference_mode():
        x = torch.randn(2, 4, 5, device=TORCH_DEVICE)
        torch.testing.assert_close(models[1](x), models[0](x))


def test_what_cannot_be_served_is_left():
    class Doubled(nn.GroupNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    left = [Doubled(1, 2), nn.ReLU(), nn.LSTM(2, 3, proj_size=1), nn.Conv1d(1, 1, 1), nn.ReLU()]
    assert not any(map(is_ours, convert(nn.Sequential(*left))))


def test_inputs_that_cannot_be_served_go_to_pytorch():
    assert_alike(both(nn.Sequential(nn.GroupNorm(2, 4), nn.ReLU())), lambda m, x: m(x), (2, 4, 1, 2, 2, 2))
    y, _ = convert(nn.LSTM(2, 3, device="meta"))(torch.empty(5, 4, 2, device="meta"))
    assert y.shape == (5, 4, 3)


def test_autocast_gives_the_originals_type():
    models, x = both(nn.ConvTranspose1d(4, 4, 4, 2)), torch.randn(2, 4, 5, device=TORCH_DEVICE)
    with torch.autocast(x.device.type, torch.bfloat16):
        torch.testing.assert_close(models[1](x), models[0](x), atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_layers": 3, "bidirectional": True, "batch_first": True}, {"num_layers": 2, "bias": False}],
)
def test_lstms(options):
    models = both(nn.LSTM(5, 7, **options))
    assert is_ours(models[1])

    def run(model, x, h, c):
        packed = rnn.pack_padded_sequence(x, [2, 4, 1, 3], model.batch_first, enforce_sorted=False)
        in_order = rnn.pack_sequence([x[0], x[1, :2]])
        return [
            model(x),
            model(x, (h, c)),
            model(x[0], (h[:, 0].contiguous(), c[:, 0].contiguous())),
            model(packed, (h, c)),
            model(in_order),
        ]

    state = (len(models[0].all_weights), 4, 7)
    assert_alike(models, run, (4, 4, 5), state, state)
    compiled = torch.compile(models[1], fullgraph=True, backend="aot_eager")
    assert_alike([models[0], compiled], lambda m, x, h, c: m(x, (h, c)), (4, 4, 5), state, state)
    with pytest.raises(RuntimeError, match="Expected hidden"):
        models[1](*leaves((4, 4, 5), dtype=torch.float32), leaves(*[(9, 4, 7)] * 2, dtype=torch.float32))


@pytest.mark.parametrize("bidirectional", [False, True])
def test_an_lstms_gradients_accumulate_and_clip(bidirectional):
    models, x = both(nn.LSTM(5, 7, bidirectional=bidirectional)), torch.randn(4, 4, 5, device=TORCH_DEVICE)
    for model in models:
        for _ in range(2):
            model(x)[0].sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in models))


def test_a_transposed_input_gives_a_result_that_can_be_viewed():
    for layer in nn.ConvTranspose1d(4, 4, 4, 2), nn.GroupNorm(2, 4):
        assert_alike(both(layer), lambda m, x: m(x.mT).view(2, -1), (2, 5, 4))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_transforms_and_tracers_go_to_pytorch():
    models = both(nn.Sequential(nn.ConvTranspose1d(4, 4, 4, 2), nn.GroupNorm(2, 4), nn.SiLU()))
    x = torch.randn(2, 4, 5, device=TORCH_DEVICE)

    def results(model):
        with torch.autograd.forward_ad.dual_level():
            tangent = torch.autograd.forward_ad.unpack_dual(
                model(torch.autograd.forward_ad.make_dual(x, x.cos()))
            ).tangent
        return (
            tangent,
            torch.func.grad(lambda z: model(z).sum())(x),
            torch.jit.trace(model, x, check_trace=False)(x),
        )

    torch.testing.assert_close(*map(results, models))


def test_pytorchs_errors_remain():
    layer, x = convert(nn.ConvTranspose1d(4, 4, 4, 2)), torch.randn(2, 4, 5)
    with pytest.raises(ValueError, match="valid sizes range"):
        layer(x, output_size=[20])
    with pytest.raises(RuntimeError, match=r"(?i)double"):
        layer(x.double())


def test_dropout_acts_between_layers_in_training_only():
    models, (x,) = both(nn.LSTM(5, 7, 2, dropout=1.0)), leaves((4, 4, 5), dtype=torch.float32)
    outputs = [[model.train(mode)(x)[0] for mode in (True, False)] for model in models]
    torch.testing.assert_close(*outputs)
    assert not torch.allclose(*outputs[1])


@pytest.mark.skipif(not FULL or TORCH_DEVICE != "cpu", reason="downloads 380 MB: run `make test-full`")
def test_wav2vec2_gives_the_same_logits():
    from transformers import Wav2Vec2ForCTC

    model, sound = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h").eval(), torch.randn(2, 48000)
    with torch.no_grad():
        expected, found = model(sound).logits, convert(model)(sound).logits
    assert any(map(is_ours, model.modules()))
    print("largest difference", (found - expected).abs().max())
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)

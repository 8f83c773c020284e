"""Objects that users saved with earlier releases load, and give the results that were saved with them."""

import pickle

import numpy as np
import pytest
import torch

import dparrays as dpa
from dparrays.torch import convert
from tests.pytorch.support import TORCH_DEVICE, ops_run_by
from tests.support import ROOT, assert_close, on_device

STORED = ROOT / "tests" / "stored"


@pytest.fixture(params=["51097d4", "97bd4e0"])
def release(request):
    return request.param


@pytest.fixture
def objects(release):
    return pickle.loads((STORED / f"{release}-objects.pickle").read_bytes())


@pytest.fixture
def models(release, monkeypatch):
    """Their decoders have activations that were fused into the layers before them."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return torch.load(STORED / f"{release}-models.pt", TORCH_DEVICE, weights_only=False)


def test_a_frozen_weight(objects):
    assert_close(dpa.conv(on_device(objects["x"]), objects["weight"]), objects["convolved"])


def test_statistics(objects):
    stats = objects["stats"]
    assert_close(dpa.group_norm(on_device(objects["x"]), 2, stats=stats), objects["normalized"])
    assert dpa.asnumpy(stats.merge(stats).count).tolist() == [[36, 36]]


def test_a_stream_goes_on_where_it_stopped(objects):
    stream = objects["stream"]
    parts = [objects["pushed"], stream.push(objects["x"][..., 4:]), stream.flush()]
    assert_close(np.concatenate(parts, -1), objects["convolved"])


@pytest.mark.usefixtures("served")
@pytest.mark.parametrize(
    "prepare",
    [lambda model: model, torch.fx.symbolic_trace, convert, lambda model: pickle.loads(pickle.dumps(model))],
    ids=["plain", "traced", "converted again", "stored again"],
)
def test_converted_layers(models, prepare):
    decoder = prepare(models["decoder"])
    assert ops_run_by(decoder, models["image"]) == ["conv_transpose", "group_norm", "conv_transpose"]
    torch.testing.assert_close(decoder(models["image"]), models["decoded"])


@pytest.mark.usefixtures("served")
def test_a_converted_lstm(models):
    assert isinstance(models["lstm"], torch.nn.LSTM)
    assert ops_run_by(models["lstm"], models["steps"]) == ["lstm"] * models["lstm"].num_layers
    torch.testing.assert_close(models["lstm"](models["steps"])[0], models["states"])


def test_converted_layers_that_leave_their_calls_to_pytorch(models):
    torch.testing.assert_close(models["decoder"](models["image"]), models["decoded"])
    torch.testing.assert_close(models["lstm"](models["steps"])[0], models["states"])

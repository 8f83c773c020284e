"""Whole ONNX models: small exports by both of PyTorch's exporters, and published files."""

import warnings

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import dparrays as dpa
from benchmarks.onnx_models import PUBLISHED
from dparrays.onnx import InferenceSession
from tests.support import DEVICE, FULL, error


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.project = nn.Embedding(50, 32), nn.Linear(32, 96)
        self.last = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU())

    def forward(self, ids):
        x = self.table(ids)
        q, k, v = self.project(x).reshape(*ids.shape, 3, 2, 16).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(q, k, v, (ids != 0)[:, None, None])
        return self.last(x + heads.transpose(1, 2).flatten(2))


def _image():
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 32))


EXPORTED = {  # with an input of a batch and a length, the axis of that, and what it has to become
    "text": (Text, lambda b, n: torch.arange(b * n).reshape(b, n) % 7, 1, {"attention", "layer_norm"}),
    "image": (_image, lambda b, n: torch.randn(b, 3, n, 12), 2, {"conv", "max_pool"}),
}


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", EXPORTED)
def test_an_export_with_open_sizes(name, dynamo, tmp_path):
    if dynamo:
        pytest.importorskip("onnxscript")
    make, make_input, axis, operations = EXPORTED[name]
    torch.manual_seed(0)
    model, axes = make().eval(), {0: "batch", axis: "length"}
    sizes = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"x": axes}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path, example = tmp_path / "model.onnx", (make_input(2, 20),)
        torch.onnx.export(model, example, path, input_names=["x"], dynamo=dynamo, **sizes)
    session = InferenceSession(path, device=DEVICE)
    for x in (make_input(3, 22), make_input(4, 26)):
        assert error(session.run(None, {"x": x.numpy()})[0], model(x).detach()) < 2e-5
    found = dpa.explain(session, {"x": x.numpy()})
    assert not found.left
    assert operations <= {launch.operation.split()[0] for launch in found.launches}


@pytest.mark.skipif(not FULL, reason="it downloads models")
@pytest.mark.parametrize("name", sorted(PUBLISHED.keys() - {"kokoro"}))
def test_a_published_model_agrees_with_onnx_runtime(name):
    model = PUBLISHED[name]
    ours, theirs = InferenceSession(model.path(), device=DEVICE), onnxruntime.InferenceSession(model.path())
    for feed in map(model.feed, (model.lengths[0], model.lengths[-1])):
        assert error(ours.run(None, feed)[0], theirs.run(None, feed)[0]) < model.tolerance
    assert {step.operation for step in dpa.explain(ours, feed).left} <= {"NonZero"}


@pytest.mark.skipif(not FULL, reason="it downloads models")
def test_kokoro_agrees_with_onnx_runtime_given_the_same_source():
    """Its source has the phases of bins that hold only rounding errors.

    So ONNX Runtime's own samples change by half their size with its optimization level.
    """
    model, feed = onnx.load(PUBLISHED["kokoro"].path()), PUBLISHED["kokoro"].feed(20)
    (phases,) = (node.output[0] for node in model.graph.node if node.name.endswith("generator/Where_1"))
    (source,) = (node for node in model.graph.node if phases in node.input)
    name = source.output[0]
    model.graph.output.add(name=name)
    expected, feed[name] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    source.output[0] = model.graph.output[1].name = "own source"
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    ours = InferenceSession(model.SerializeToString(), device=DEVICE)
    samples, own = ours.run(None, feed)
    assert error(samples, expected) < PUBLISHED["kokoro"].tolerance
    assert error(own[:, :11], feed[name][:, :11]) < 0.05  # magnitudes, of a sine after hundreds of turns
    assert {step.operation for step in dpa.explain(ours, feed).left} <= {"NonZero"}

import json
import re
import runpy
import sys
import wave

import numpy as np
import onnx
import pytest
from PIL import Image

import dparrays as dpa
from examples import classify, plasma, speak
from tests.support import FULL, ROOT, python


@pytest.fixture
def upscale(monkeypatch):
    def run(*paths):
        monkeypatch.setattr(sys, "argv", ["upscale.py", *map(str, paths)])
        runpy.run_path(str(ROOT / "examples/upscale.py"), run_name="__main__")

    return run


def picture(mode):
    pixels = np.random.default_rng(0).integers(90, 170, (19, 27, 4), np.uint8)
    pixels[..., 3] += 60
    return Image.fromarray(pixels).convert(mode)


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_upscale_matches_pillows_lanczos(upscale, tmp_path, mode):
    picture(mode).save(tmp_path / "small.png")
    upscale(tmp_path / "small.png", tmp_path / "large.png")
    large, expected = (Image.open(tmp_path / "large.png"), picture(mode).resize((108, 76), Image.LANCZOS))
    assert (large.mode, large.size) == (mode, expected.size)
    inner = np.s_[12:-12, 12:-12]  # Pillow shortens the window at the border
    assert np.abs(np.asarray(large, int) - np.asarray(expected))[inner].max() <= 3


def test_upscale_turns_a_photo_upright(upscale, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture("RGB").save(tmp_path / "small.jpg", exif=exif)
    upscale(tmp_path / "small.jpg", tmp_path / "large.jpg")
    assert Image.open(tmp_path / "large.jpg").size == (76, 108)


@pytest.mark.parametrize(
    ("photo", "out"), [("a.png", "a.png"), ("a.png", "old.jpg"), ("old.jpg", "a.png"), ("a.png", "b")]
)
def test_a_failed_upscale_changes_no_file(upscale, tmp_path, photo, out):
    picture("RGBA").save(tmp_path / "a.png")
    (tmp_path / "old.jpg").write_text("not a picture")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(SystemExit) as stop:
        upscale(tmp_path / photo, tmp_path / out)
    assert stop.value.code
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_autoencoder_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_autoencoder.py", str(tmp_path / "digits.png"), "--epochs", "3"])
    runpy.run_path(str(ROOT / "examples/train_autoencoder.py"), run_name="__main__")
    *_, last = map(float, re.findall(r"error ([\d.]+)", capsys.readouterr().out))
    assert last < 0.035  # the mean digit has 0.073
    assert Image.open(tmp_path / "digits.png").size == (640, 320)


@pytest.mark.parametrize("files", [{}, {"config.json": "{}", "model.safetensors": "no weights"}])
def test_classify_names_what_is_wrong_with_a_model(tmp_path, monkeypatch, capsys, files):
    picture("RGBA").save(tmp_path / "a.png")
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(sys, "argv", ["classify.py", str(tmp_path / "a.png"), "--model", str(tmp_path)])
    with pytest.raises(SystemExit, match="1"):
        classify.main()
    assert ("header" if files else "config.json") in capsys.readouterr().err


@pytest.mark.skipif(not FULL, reason="downloads 100 MB: run `make test-full`")
def test_classify_gives_transformers_probabilities(tmp_path):
    import torch
    from sklearn.datasets import load_sample_image
    from transformers import ResNetForImageClassification

    Image.fromarray(load_sample_image("flower.jpg")).save(tmp_path / "flower.png")
    pixels = classify.load_photo(tmp_path / "flower.png")
    x = (pixels / 255 - np.asarray(classify.MEAN)) / np.asarray(classify.DEVIATION)
    theirs = ResNetForImageClassification.from_pretrained(classify.DEFAULT_MODEL)
    expected = theirs(torch.tensor(x).float().permute(0, 3, 1, 2)).logits.softmax(1).detach()
    found = classify.load_model(classify.DEFAULT_MODEL)(dpa.asarray(pixels))
    np.testing.assert_allclose(dpa.asnumpy(found), expected, atol=2e-4, rtol=0)
    best = theirs.config.id2label[int(expected.argmax())]
    assert python("examples/classify.py", tmp_path / "flower.png").stdout.splitlines()[0].endswith(best)


def test_a_voice_is_fed_what_it_asks_for_and_its_samples_are_written(tmp_path, monkeypatch):
    text = """<opset_import: ["": 15]>
        voice (int64[1, n] input, int64[1] input_lengths, float[3] scales) => (float[1, 1, n] output) {
            ids = Cast<to=1>(input)
            first = Constant<value_ints=[0]>()
            noise = Gather(scales, first)
            samples = Mul(ids, noise)
            output = Unsqueeze(samples, first)
        }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "voice.onnx")
    settings = {
        "inference": {"noise_scale": 0.25, "length_scale": 1, "noise_w": 0},
        "audio": {"sample_rate": 8000},
    }
    (tmp_path / "voice.onnx.json").write_text(json.dumps(settings))
    monkeypatch.setattr(speak, "sentences", lambda *_: [[1, 2], [4, 0, 3]])
    monkeypatch.setattr(
        sys, "argv", ["", "a. b.", str(tmp_path / "a.wav"), "--voice", str(tmp_path / "voice.onnx")]
    )
    speak.main()
    with wave.open(str(tmp_path / "a.wav")) as file:
        assert np.frombuffer(file.readframes(9), "<i2").tolist() == [8192, 16384, 32767, 0, 24575]


def test_a_dask_cluster_equals_one_device():
    errors = re.findall(r"(\w+): (\S+) from", python("examples/with_dask.py").stdout)
    assert [name for name, _ in errors] == ["conv_transpose", "group_norm"]
    assert all(float(error) < 1e-6 for _, error in errors)


def test_the_plasmas_wave_grows_as_theory_says(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["plasma.py", str(tmp_path / "beams.png"), "--electrons", "20000"])
    plasma.main()
    rate = float(re.search(r"rate of (\d\.\d+)", capsys.readouterr().out)[1])
    assert rate == pytest.approx(8**-0.5, rel=0.05)
    first = np.asarray(Image.open(tmp_path / "beams.png"), float)[2:302, 2:602]
    red, _, blue = first[:150].sum((0, 1))
    assert red > 3 * blue  # the beams have not mixed yet

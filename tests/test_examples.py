import doctest
import importlib
import pkgutil
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dparrays.ops

ROOT = Path(__file__).parents[1]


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


def test_docstring_examples():
    names = [module.name for module in pkgutil.iter_modules(dparrays.ops.__path__, "dparrays.ops.")]
    outcomes = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(outcome.attempted for outcome in outcomes) > 10
    assert not any(outcome.failed for outcome in outcomes)


def test_the_readmes_example():
    scope = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1], scope)
    assert scope["y"].shape == (1, 64, 64, 32)

"""Say what a photo shows, with a pretrained ResNet on dpnp arrays and no PyTorch.

Needs `pip install ".[vision]"`. The first run downloads 100 MB and compiles the kernels.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from safetensors import SafetensorError
from safetensors.numpy import load_file

import dparrays as dpa

DEFAULT_MODEL = "microsoft/resnet-50"
FILES = ("config.json", "model.safetensors")
MEAN, DEVIATION = (dpa.freeze(np.float32(rgb)) for rgb in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


class ResNet:
    """Written layer by layer. `dpa.jit` folds the batch norms, and fuses the sums and activations."""

    def __init__(self, config, weights):
        if config.get("model_type") != "resnet" or "classifier.1.weight" not in weights:
            raise ValueError("the model is not a ResNet classifier in transformers' format")
        self.config = config
        self.weights = {name: dpa.freeze(array) for name, array in weights.items() if array.ndim}

    def layer(self, name, x, stride=1):
        weight = self.weights[f"{name}.convolution.weight"]
        scale, shift, *stats = (
            self.weights[f"{name}.normalization.{part}"]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        y = dpa.conv(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        return dpa.batch_norm(y, scale, shift, stats=stats)

    def block(self, name, x, stride):
        count = 3 if self.config["layer_type"] == "bottleneck" else 2
        strided = int(count == 3 and not self.config.get("downsample_in_bottleneck"))
        y = x
        for i in range(count):
            y = self.layer(f"{name}.layer.{i}", np.maximum(y, 0) if i else y, stride if i == strided else 1)
        if f"{name}.shortcut.convolution.weight" in self.weights:
            x = self.layer(f"{name}.shortcut", x, stride)
        return np.maximum(x + y, 0)

    @dpa.jit
    def __call__(self, pixels):
        """From bytes that are (batch, height, width, RGB) to the probability of each class."""
        x = ((pixels.astype(np.float32) / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2)
        x = np.maximum(self.layer("resnet.embedder.embedder", x, stride=2), 0)
        x = dpa.max_pool(x, 3, stride=2, padding=1)
        for stage, depth in enumerate(self.config["depths"]):
            halves = stage > 0 or self.config.get("downsample_in_first_stage")
            for i in range(depth):
                x = self.block(f"resnet.encoder.stages.{stage}.layers.{i}", x, 2 if halves and not i else 1)
        weight, bias = self.weights["classifier.1.weight"], self.weights["classifier.1.bias"]
        return dpa.softmax(dpa.linear(x.mean(axis=(2, 3)), weight, bias))


def load_model(name):
    """From a folder, or else by name from the model hub."""
    if Path(name).is_dir():
        config, weights = (Path(name, file) for file in FILES)
    else:
        from huggingface_hub import hf_hub_download

        config, weights = (Path(hf_hub_download(name, file)) for file in FILES)
    return ResNet(json.loads(config.read_text(encoding="utf-8")), load_file(weights))


def load_photo(path):
    """The middle 224 of 256 pixels, as the model saw them in testing."""
    with Image.open(path) as photo:
        upright = ImageOps.exif_transpose(photo).convert("RGB")
    return np.array(ImageOps.fit(upright, (256, 256), Image.BICUBIC))[None, 16:-16, 16:-16]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path, metavar="PHOTO")
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a name, or a folder with " + " and ".join(FILES)
    )
    parser.add_argument("--explain", action="store_true", help="also list the program's launches")
    options = parser.parse_args()
    try:
        pixels, model = dpa.asarray(load_photo(options.photo)), load_model(options.model)
    except (ImportError, OSError, SafetensorError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    if options.explain:
        print(dpa.explain(model, pixels))
    (probabilities,) = dpa.asnumpy(model(pixels))
    for best in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[best]:6.1%}  {model.config['id2label'][str(best)]}")


if __name__ == "__main__":
    main()

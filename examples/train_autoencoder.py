"""Train a small autoencoder on scikit-learn's digits, with dpnp and dparrays alone."""

import argparse
from functools import partial
from pathlib import Path

import dparrays as dpa  # before dpnp's first array, so that it finds the CPU driver

# isort: split
import dpnp
import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

BATCH, HELD_OUT = 64, 16
DOWN, UP = (partial(op, stride=2, padding=1) for op in (dpa.conv, dpa.conv_transpose))
NORM = partial(dpa.group_norm, groups=4, activation="silu")
LAYERS = [
    DOWN,
    NORM,
    DOWN,
    UP,
    NORM,
    partial(UP, activation="sigmoid"),
]  # 8 x 8 pixels to 2 x 2 x 4, and back


def first_parameters(rng):
    """A weight and a bias for each layer."""

    def convolution(shape, outputs):
        return rng.standard_normal((*shape, 4, 4)) * (np.prod(shape) / outputs * 16) ** -0.5, np.zeros(
            outputs
        )

    norm = np.ones(32), np.zeros(32)
    encoder = *convolution((32, 1), 32), *norm, *convolution((4, 32), 4)
    decoder = *convolution((4, 32), 32), *norm, *convolution((32, 1), 1)
    return [dpnp.asarray(parameter, "float32") for parameter in (*encoder, *decoder)]


def forward(parameters, x):
    for layer, weight, bias in zip(LAYERS, parameters[::2], parameters[1::2], strict=True):
        x = layer(x, weight=weight, bias=bias)
    return x


@dpa.jit
def step(parameters, moments, batch, rate):
    """Both passes and Adam's update, as one program. It changes the parameters in place."""
    loss, gradients = dpa.value_and_grad(lambda p: np.mean((forward(p, batch) - batch) ** 2))(parameters)
    for parameter, (mean, square), gradient in zip(parameters, moments, gradients, strict=True):
        mean += 0.1 * (gradient - mean)
        square += 0.01 * (gradient * gradient - square)
        parameter -= rate * mean / (np.sqrt(square) + 1e-8)
    return loss


def train(parameters, digits, epochs, rng):
    moments = [(dpnp.zeros_like(p), dpnp.zeros_like(p)) for p in parameters]
    for epoch in range(1, epochs + 1):
        rate, shuffled = 0.01 * (1 - (epoch - 1) / epochs), dpnp.asarray(rng.permutation(digits))
        starts = range(0, len(digits) - BATCH + 1, BATCH)
        losses = [float(step(parameters, moments, shuffled[at : at + BATCH], rate)) for at in starts]
        print(f"epoch {epoch}: mean squared error {np.mean(losses):.4f}", flush=True)


def side_by_side(inputs, outputs):
    """Four columns of pairs: each input with its reconstruction on the right."""
    pairs = np.pad(np.concatenate([inputs, outputs], 3)[:, 0], ((0, 0), (1, 1), (2, 2)), constant_values=0.3)
    sheet = pairs.reshape(-1, 4, *pairs.shape[1:]).swapaxes(1, 2).reshape(-1, 4 * pairs.shape[2])
    return Image.fromarray(np.rint(255 * sheet).astype(np.uint8).repeat(8, 0).repeat(8, 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, default=Path("reconstructions.png"), metavar="OUT.png")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    if options.out.suffix.lower() != ".png" or not options.out.parent.is_dir():
        parser.error(f"{options.out} must end in .png, in a folder that exists")
    rng, digits = np.random.default_rng(0), (load_digits().images[:, None] / 16).astype(np.float32)
    parameters, unseen = first_parameters(rng), digits[:HELD_OUT]
    print("The first step compiles the kernels, unless they are in the cache.", flush=True)
    train(parameters, digits[HELD_OUT:], options.epochs, rng)
    side_by_side(unseen, dpa.asnumpy(forward(parameters, dpnp.asarray(unseen)))).save(options.out)
    print(f"{options.out}: digits that training never saw, each beside its reconstruction")


if __name__ == "__main__":
    main()

"""Train a small autoencoder on scikit-learn's digits, with dpnp and dparrays alone."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import dparrays as dpa  # before dpnp's first array, so that it finds the CPU driver

# isort: split
import dpnp
import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

BATCH, HELD_OUT = 64, 16


class Layer(NamedTuple):
    """An operation and its gradient, with their options, and each parameter with its two Adam moments."""

    op: Callable
    backward: Callable
    state: dict

    @classmethod
    def of(cls, op, backward, weight, bias, **options):
        arrays = {"weight": dpnp.asarray(weight, "float32"), "bias": dpnp.asarray(bias, "float32")}
        state = {name: (p, dpnp.zeros_like(p), dpnp.zeros_like(p)) for name, p in arrays.items()}
        return cls(partial(op, **options), partial(backward, **options), state)

    @property
    def parameters(self):
        return {name: parameter for name, (parameter, _, _) in self.state.items()}


def adam(parameter, mean, square, gradient, rate):
    mean += 0.1 * (gradient - mean)
    square += 0.01 * (gradient * gradient - square)
    parameter -= rate * mean / (np.sqrt(square) + 1e-8)


def build_network(rng):
    """8 x 8 pixels down to 2 x 2 x 4 numbers, and back."""

    def convolution(op, backward, shape, outputs, **options):
        weight = rng.standard_normal((*shape, 4, 4)) * (np.prod(shape) / outputs * 16) ** -0.5
        return Layer.of(op, backward, weight, np.zeros(outputs), stride=2, padding=1, **options)

    def norm():
        return Layer.of(
            dpa.group_norm, dpa.group_norm_backward, np.ones(32), np.zeros(32), groups=4, activation="silu"
        )

    down, up = (dpa.conv, dpa.conv_backward), (dpa.conv_transpose, dpa.conv_transpose_backward)
    encoder = [convolution(*down, (32, 1), 32), norm(), convolution(*down, (4, 32), 4)]
    return [
        *encoder,
        convolution(*up, (4, 32), 32),
        norm(),
        convolution(*up, (32, 1), 1, activation="sigmoid"),
    ]


def forward(network, x):
    """The input of each layer, and the result."""
    values = [x]
    for layer in network:
        values.append(layer.op(values[-1], **layer.parameters))
    return values


@dpa.jit
def step(network, batch, rate):
    """Both passes and the update, as one program. It changes the network in place, and returns the loss."""
    *inputs, result = forward(network, batch)
    difference = result - batch
    grad = difference * (2 / difference.size)
    for layer, x in zip(network[::-1], inputs[::-1], strict=True):
        gradients = layer.backward(grad, x, **layer.parameters)
        for name, arrays in layer.state.items():
            adam(*arrays, getattr(gradients, name), rate)
        grad = gradients.x
    return np.mean(difference * difference)


def train(network, digits, epochs, rng):
    for epoch in range(1, epochs + 1):
        rate, shuffled = 0.01 * (1 - (epoch - 1) / epochs), dpnp.asarray(rng.permutation(digits))
        starts = range(0, len(digits) - BATCH + 1, BATCH)
        losses = [float(step(network, shuffled[start : start + BATCH], rate)) for start in starts]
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
    network, unseen = build_network(rng), digits[:HELD_OUT]
    print("The first step compiles the kernels, unless they are in the cache.", flush=True)
    train(network, digits[HELD_OUT:], options.epochs, rng)
    side_by_side(unseen, dpa.asnumpy(forward(network, dpnp.asarray(unseen))[-1])).save(options.out)
    print(f"{options.out}: digits that training never saw, each beside its reconstruction")


if __name__ == "__main__":
    main()

"""The demo's layers, each with its result worked out in float64 NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from .. import avg_unpool, conv_transpose, group_norm, group_norm_backward, lstm, lstm_project


class Layer(NamedTuple):
    title: str
    op: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    formula: Callable[[], Any]
    work: float  # floating-point operations, or bytes that must move
    unit: str
    pick: Callable[[Any], Any] = lambda result: result


def _normal(rng: Generator, *shape: int, scale: float = 1.0) -> Any:
    return rng.standard_normal(shape, np.float32) * np.float32(scale)


def _sigmoid(v: Any) -> Any:
    return 1 / (1 + np.exp(-v))


def _standardized(x: Any) -> tuple[Any, Any]:
    grouped = x.reshape(len(x), 32, -1).astype(float)
    spread = np.sqrt(grouped.var(2, keepdims=True) + 1e-5)
    return (grouped - grouped.mean(2, keepdims=True)) / spread, spread


def upsampling(rng: Generator) -> Layer:
    x, weight = _normal(rng, 2, 256, 64, 64), _normal(rng, 256, 128, 2, 2, scale=1 / 16)

    def formula() -> Any:
        blocks = np.einsum("ncij,copq->noipjq", x.astype(float), weight.astype(float), optimize=True)
        return blocks.reshape(2, 128, 128, 128)

    work = 2 * x.size * weight[0].size
    return Layer("U-Net, 2x256x64x64", conv_transpose, (x, weight), {"stride": 2}, formula, work, "GFLOP/s")


def normalization(rng: Generator) -> Layer:
    x, weight, bias = _normal(rng, 2, 320, 96, 96), _normal(rng, 320), _normal(rng, 320)

    def formula() -> Any:
        y = _standardized(x)[0].reshape(x.shape) * weight[:, None, None] + bias[:, None, None]
        return y * _sigmoid(y)

    arguments, options = (x, 32, weight, bias), {"activation": "silu"}
    return Layer("with SiLU, 2x320x96x96", group_norm, arguments, options, formula, 2 * x.nbytes, "GB/s")


def normalization_gradient(rng: Generator) -> Layer:
    grad, x = _normal(rng, 2, 2, 320, 96, 96)

    def formula() -> Any:
        y, spread = _standardized(x)
        g = grad.reshape(y.shape).astype(float)
        centred = g - g.mean(2, keepdims=True) - y * (g * y).mean(2, keepdims=True)
        return (centred / spread).reshape(x.shape)

    return Layer(
        "2x320x96x96", group_norm_backward, (grad, x, 32), {}, formula, 3 * x.nbytes, "GB/s", lambda r: r.x
    )


def unpooling(rng: Generator) -> Layer:
    x = _normal(rng, 8, 64, 56, 56)

    def formula() -> Any:
        return x.astype(float).repeat(2, 2).repeat(2, 3) / 4

    return Layer("2x2, 8x64x56x56", avg_unpool, (x, 2), {}, formula, 5 * x.nbytes, "GB/s")


def _sequences(rng: Generator) -> tuple[Any, Any, Any, Callable[[], Any]]:
    x, weight = _normal(rng, 32, 100, 256), _normal(rng, 2, 1024, 256, scale=1 / 16)
    lengths = rng.integers(10, 101, 32)

    def projected() -> Any:
        gates = np.tensordot(x.astype(float), weight.astype(float), (2, 2))
        return gates * (np.arange(100) < lengths[:, None])[..., None, None]

    return x, weight, lengths, projected


def projection(rng: Generator) -> Layer:
    x, weight, lengths, formula = _sequences(rng)
    options, work = {"lengths": lengths}, 2 * lengths.sum() * weight.size
    return Layer("32 sentences, 256 to 2048", lstm_project, (x, weight), options, formula, work, "GFLOP/s")


def tagger(rng: Generator) -> Layer:
    x, weight, lengths, projected = _sequences(rng)
    recurrent = _normal(rng, 2, 1024, 256, scale=1 / 16)

    def formula() -> Any:
        gates, y = projected(), np.zeros((32, 100, 2, 256))
        for direction, times in enumerate((range(100), range(99, -1, -1))):
            h, c = np.zeros((2, 32, 256))
            for time in times:
                i, f, g, o = np.split(gates[:, time, direction] + h @ recurrent[direction].T, 4, 1)
                c = (_sigmoid(f) * c + _sigmoid(i) * np.tanh(g)) * (time < lengths[:, None])
                y[:, time, direction] = h = _sigmoid(o) * np.tanh(c)
        return y

    arguments, work = (x, weight, recurrent), 2 * lengths.sum() * (weight.size + recurrent.size)
    return Layer(
        "32 sentences, two ways",
        lstm,
        arguments,
        {"lengths": lengths},
        formula,
        work,
        "GFLOP/s",
        lambda r: r[0],
    )


LAYERS = (upsampling, normalization, normalization_gradient, unpooling, projection, tagger)

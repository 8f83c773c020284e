"""Whole training steps (both passes and the optimizer) with `dpa.grad`, against `jax.jit` of the same step.

Each model is written once, over `xp`, which is NumPy or JAX's, and the `layers` of the same library.
"""

import functools
import itertools
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from .timing import OURS, on_cpu, timed


def _cross_entropy(xp, layers, logits, labels):
    return -layers.log_softmax(logits)[xp.arange(len(labels)), labels].mean()


def mlp(xp, layers, parameters, x, labels):
    for weight, bias in parameters[:-1]:
        x = xp.maximum(x @ weight + bias, 0)
    weight, bias = parameters[-1]
    return _cross_entropy(xp, layers, x @ weight + bias, labels)


def convolutional(xp, layers, parameters, x, labels):
    """Its images have their channels last, which JAX prefers too."""
    for weight, bias in parameters[:-2]:
        x = layers.max_pool(layers.relu(layers.conv(x, weight, bias)))
    return mlp(xp, layers, parameters[-2:], x.reshape(len(x), -1), labels)


def transformer(xp, layers, parameters, tokens, labels):
    (embedding, positions), *blocks = parameters
    x = embedding[tokens] + positions
    for first_norm, mixing, merging, second_norm, up, down in blocks:
        heads = (layers.norm(x, first_norm) @ mixing).reshape(*tokens.shape, 3, -1, 32)
        x = x + layers.attention(*(heads[:, :, i] for i in range(3))).reshape(x.shape) @ merging
        x = x + layers.gelu(layers.norm(x, second_norm) @ up) @ down
    return _cross_entropy(xp, layers, x.reshape(tokens.size, -1) @ embedding.T, labels.reshape(-1))


def recurrent(xp, layers, parameters, x, labels):
    (of_input, of_state, bias), (readout,) = parameters
    state, driven = xp.zeros((x.shape[1], len(bias)), x.dtype), x @ of_input + bias
    for drive in driven:
        state = xp.tanh(state @ of_state + drive)
    return _cross_entropy(xp, layers, state @ readout, labels)


def adam(xp, gradient, mean, square):
    """The change of a parameter, and its new moments."""
    mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient * gradient
    return 3e-4 * mean / (xp.sqrt(square) + 1e-5), mean, square


def momentum(_xp, gradient, velocity):
    velocity = 0.9 * velocity + gradient
    return 1e-3 * velocity, velocity


class Case(NamedTuple):
    description: str
    loss: Callable
    optimizer: Callable
    parameters: list  # the shapes of each layer's
    x: tuple[int, ...]
    labels: tuple[int, ...]


def _dense(*widths):
    return [[pair, pair[1:]] for pair in itertools.pairwise(widths)]


def _filters(*channels):
    return [[(outputs, inputs, 3, 3), (outputs,)] for inputs, outputs in itertools.pairwise(channels)]


_BLOCK = [(128,), (128, 384), (128, 128), (128,), (128, 512), (512, 128)]
CASES = {
    "mlp": Case("784-512-256-10, batch 256, Adam", mlp, adam, _dense(784, 512, 256, 10), (256, 784), (256,)),
    "mlp-small": Case("64-128-10, batch 32, momentum", mlp, momentum, _dense(64, 128, 10), (32, 64), (32,)),
    "convnet": Case(
        "32² pixels, 32, 64 and 128 channels, batch 32, Adam",
        convolutional,
        adam,
        _filters(3, 32, 64, 128) + _dense(2048, 128, 10),
        (32, 32, 32, 3),
        (32,),
    ),
    "convnet-small": Case(
        "28² pixels, 16 and 32 channels, batch 64, momentum",
        convolutional,
        momentum,
        _filters(1, 16, 32) + _dense(1568, 64, 10),
        (64, 28, 28, 1),
        (64,),
    ),
    "transformer": Case(
        "2 layers of width 128, 8 times 128 tokens, Adam",
        transformer,
        adam,
        [[(256, 128), (128, 128)], _BLOCK, _BLOCK],
        (8, 128),
        (8, 128),
    ),
    "recurrent": Case(
        "28 steps of width 128, batch 64, Adam",
        recurrent,
        adam,
        [[(28, 128), (128, 128), (128,)], [(128, 10)]],
        (28, 64, 28),
        (64,),
    ),
}


def _arrays(case, move):
    """The parameters, the optimizer's state of each, and a batch."""
    rng = np.random.default_rng(0)

    def normal(shape, inputs):
        return move(rng.standard_normal(shape, np.float32) / np.float32(inputs**0.5))

    parameters = [
        [normal(s, np.prod(s[1:]) if len(s) == 4 else s[0]) for s in shapes] for shapes in case.parameters
    ]
    moments = range(2 if case.optimizer is adam else 1)
    states = [[move(np.zeros(s, np.float32)) for _ in moments] for shapes in case.parameters for s in shapes]
    x = move(rng.integers(0, 256, case.x, np.int32)) if case.loss is transformer else normal(case.x, 1)
    return parameters, states, x, move(rng.integers(0, 10, case.labels, np.int32))


def _ours(case):
    import dparrays as dpa

    def attention(*heads):
        return dpa.attention(*(x.swapaxes(1, 2) for x in heads), causal=True).swapaxes(1, 2)

    layers = SimpleNamespace(
        conv=functools.partial(dpa.conv, padding=1, layout="nhwc"),
        max_pool=functools.partial(dpa.max_pool, window=2, layout="nhwc"),
        relu=functools.partial(dpa.activate, activation="relu"),
        gelu=functools.partial(dpa.activate, activation="gelu_tanh"),
        norm=dpa.rms_norm,
        log_softmax=dpa.log_softmax,
        attention=attention,
    )
    loss, optimizer = functools.partial(case.loss, np, layers), case.optimizer

    @dpa.jit
    def step(parameters, states, x, labels):
        value, gradients = dpa.value_and_grad(loss)(parameters, x, labels)
        for parameter, gradient, state in zip(
            itertools.chain(*parameters), itertools.chain(*gradients), states, strict=True
        ):
            change, *moments = optimizer(np, gradient, *state)
            parameter -= change
            for old, new in zip(state, moments, strict=True):
                old[...] = new
        return value

    return functools.partial(step, *_arrays(case, np.asarray))


def _jaxs(case):
    """The parameters and the optimizer's state are donated."""
    os.environ.update(JAX_PLATFORMS="cpu")
    import jax
    from jax import lax, nn
    from jax import numpy as jnp

    def conv(x, weight, bias):
        return (
            lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=("NHWC", "OIHW", "NHWC"))
            + bias
        )

    layers = SimpleNamespace(
        conv=conv,
        max_pool=lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
        relu=nn.relu,
        gelu=nn.gelu,
        norm=lambda x, weight: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight,
        log_softmax=nn.log_softmax,
        attention=functools.partial(nn.dot_product_attention, is_causal=True),
    )

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(parameters, states, x, labels):
        value, gradients = jax.value_and_grad(functools.partial(case.loss, jnp, layers))(
            parameters, x, labels
        )
        updates = [
            case.optimizer(jnp, g, *state)
            for g, state in zip(jax.tree.leaves(gradients), states, strict=True)
        ]
        changes = jax.tree.unflatten(jax.tree.structure(parameters), [change for change, *_ in updates])
        return jax.tree.map(jnp.subtract, parameters, changes), [moments for _, *moments in updates], value

    arrays = [*_arrays(case, jnp.array)]

    def call():
        *arrays[:2], value = step(*arrays)
        return value.block_until_ready()

    return call


def prepare(job):
    """The engines have to agree on the loss after five steps."""
    call = (_ours if job.engine == OURS else _jaxs)(CASES[job.case])
    for _ in range(5):
        call()
    return timed({"first": call}, on_cpu, float)

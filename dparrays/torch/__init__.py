"""The operations with PyTorch's autograd, and `convert`, which puts them into an existing model."""

from importlib.util import find_spec

if not find_spec("torch"):
    raise ImportError("dparrays.torch needs PyTorch: install dparrays with its `torch` extra")

from .attention import attention
from .conversion import convert
from .functions import (
    avg_pool,
    avg_unpool,
    batch_norm,
    conv,
    conv_transpose,
    group_norm,
    layer_norm,
    linear,
    log_softmax,
    lstm,
    matmul,
    max_pool,
    max_unpool,
    resize,
    rms_norm,
    softmax,
)

__all__ = [
    "attention",
    "avg_pool",
    "avg_unpool",
    "batch_norm",
    "conv",
    "conv_transpose",
    "convert",
    "group_norm",
    "layer_norm",
    "linear",
    "log_softmax",
    "lstm",
    "matmul",
    "max_pool",
    "max_unpool",
    "resize",
    "rms_norm",
    "softmax",
]

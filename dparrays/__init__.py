"""Neural-network operations on device arrays, as kernels written in Python."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from .arrays import asarray, asnumpy, devices, freeze
from .numpy import grad, jit, value_and_grad
from .ops.attention import attention, attention_backward
from .ops.batch_norm import batch_norm, batch_norm_backward
from .ops.convolution import conv, conv_backward, conv_transpose, conv_transpose_backward
from .ops.elementwise import activate, reorder
from .ops.group_norm import group_norm, group_norm_backward, group_stats
from .ops.layer_norm import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from .ops.linear import linear, linear_backward
from .ops.lstm import lstm, lstm_backward, lstm_project
from .ops.matmul import matmul
from .ops.max_pool import max_pool, max_pool_backward
from .ops.max_unpool import max_unpool, max_unpool_backward
from .ops.pooling import avg_pool, avg_unpool
from .ops.resize import resize, resize_backward
from .ops.results import Gradients
from .ops.softmax import log_softmax, log_softmax_backward, softmax, softmax_backward
from .ops.statistics import GroupStats
from .ops.streams import ConvStream, ConvTransposeStream
from .planning.selector import explain, use_kernel
from .planning.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "ConvStream",
    "ConvTransposeStream",
    "Gradients",
    "GroupStats",
    "activate",
    "asarray",
    "asnumpy",
    "attention",
    "attention_backward",
    "avg_pool",
    "avg_unpool",
    "batch_norm",
    "batch_norm_backward",
    "conv",
    "conv_backward",
    "conv_transpose",
    "conv_transpose_backward",
    "devices",
    "explain",
    "freeze",
    "get_num_threads",
    "grad",
    "group_norm",
    "group_norm_backward",
    "group_stats",
    "jit",
    "layer_norm",
    "layer_norm_backward",
    "linear",
    "linear_backward",
    "log_softmax",
    "log_softmax_backward",
    "lstm",
    "lstm_backward",
    "lstm_project",
    "matmul",
    "max_pool",
    "max_pool_backward",
    "max_unpool",
    "max_unpool_backward",
    "reorder",
    "resize",
    "resize_backward",
    "rms_norm",
    "rms_norm_backward",
    "set_num_threads",
    "softmax",
    "softmax_backward",
    "use_kernel",
    "value_and_grad",
]


if not TYPE_CHECKING:  # type checkers would take it to allow any name

    def __getattr__(name: str) -> ModuleType:
        """`dparrays.torch` needs PyTorch, so it is imported on first use."""
        if name != "torch":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(".torch", __name__)

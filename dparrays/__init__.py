"""Neural-network operations on device arrays, as kernels written in Python."""

from .arrays import asarray, asnumpy, devices, freeze
from .ops.avg_unpool import avg_unpool
from .ops.conv_transpose import conv_transpose
from .ops.elementwise import activate, reorder
from .ops.group_norm import group_norm, group_norm_backward, group_stats
from .ops.lstm import lstm, lstm_project
from .ops.results import Gradients, GroupStats
from .selector import explain, use_kernel

__version__ = "0.1.0"

__all__ = [
    "Gradients",
    "GroupStats",
    "activate",
    "asarray",
    "asnumpy",
    "avg_unpool",
    "conv_transpose",
    "devices",
    "explain",
    "freeze",
    "group_norm",
    "group_norm_backward",
    "group_stats",
    "lstm",
    "lstm_project",
    "reorder",
    "use_kernel",
]

"""Which calls a converted layer takes: those that dparrays can run, and would run faster than PyTorch.

Each call costs a fixed time that its kernels have to win back: our Python on an NVIDIA card, and on a CPU
also the change from PyTorch's threads to the driver's and back. `benchmarks/converted.py` measures both.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .. import backends
from ..selector import thread_state
from .running import is_transformed

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# The least work that pays on a CPU, for each thread.
_CPU_NORM_ELEMENTS = 1 << 21
_CPU_PRODUCTS = 1 << 29
_CPU_STEPS = 32
_PRODUCTS_PER_OUTPUT = 512  # PyTorch's passes over a transposed convolution's result, counted as products

# The least work that pays on an NVIDIA card.
_GPU_NORM_ELEMENTS = 1 << 23
_GPU_DEPTHWISE_OUTPUTS = 1 << 22
_GPU_PRODUCTS = 1 << 32
_GPU_STEPS = 64


def takes_group_norm(x: Any) -> bool:
    if not _is_plain(x) or not 2 <= x.ndim <= 5:
        return False
    least = _GPU_NORM_ELEMENTS if x.is_cuda else _CPU_NORM_ELEMENTS
    return _pays(x, x.numel(), least)


def takes_conv_transpose(layer: Any, x: Any) -> bool:
    if not _is_plain(x) or x.ndim - len(layer.kernel_size) not in (1, 2):
        return False
    outputs = x.numel() // max(layer.in_channels, 1) * layer.out_channels * math.prod(layer.stride)
    products = x.numel() * (layer.out_channels // layer.groups) * math.prod(layer.kernel_size)
    if not x.is_cuda:
        return _suits_products(x) and _pays(x, products + outputs * _PRODUCTS_PER_OUTPUT, _CPU_PRODUCTS)
    if layer.groups == layer.in_channels > 1:
        return _pays(x, outputs, _GPU_DEPTHWISE_OUTPUTS)
    return _suits_products(x) and _pays(x, products, _GPU_PRODUCTS)


def takes_lstm(layer: Any, given: Any) -> bool:
    packed = isinstance(given, PackedSequence)
    x = given.data if packed else given
    if not _is_plain(x) or x.ndim not in (2, 3):
        return False
    steps = given.batch_sizes.shape[0] if packed else x.shape[int(layer.batch_first and x.ndim == 3)]
    if x.is_cuda:
        return _pays(x, steps, _GPU_STEPS)
    return _suits_products(x) and _pays(x, steps, _CPU_STEPS)


def _is_plain(x: Any) -> bool:
    """Not so are other devices, tracers, `torch.func`, and mistakes that PyTorch reports."""
    if not isinstance(x, Tensor) or is_transformed() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return False
    return (x.is_cpu or x.is_cuda) and x.dtype in _TYPES and x.layout == torch.strided and not x.is_nested


def _suits_products(x: Tensor) -> bool:
    """False where PyTorch may multiply in narrow types, on hardware that is several times faster at them."""
    kind = "cuda" if x.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    suits = dtype == torch.float32 and not _allows_tf32() if x.is_cuda else dtype != torch.bfloat16
    return suits or _is_forced()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _allows_tf32() -> bool:
    cudnn: Any = torch.backends.cudnn  # the older flag raises once the newer one has been set
    return bool(cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32)


def _pays(x: Tensor, work: int, least: int) -> bool:
    # A test of symbolic sizes would split a compiled graph's range of sizes in two.
    always = torch.compiler.is_compiling() or _is_forced()
    enough = always or work >= (least if x.is_cuda else least * torch.get_num_threads())
    return bool(enough and _has_kernels(x.get_device()))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_forced() -> bool:
    """Whether `use_kernel` asks for ours."""
    return thread_state.forced is not None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_kernels(index: int) -> bool:
    """Whether dparrays runs on this NVIDIA card, or for -1 on the CPU."""
    return _probe(index)


@functools.cache
def _probe(index: int) -> bool:
    if index >= 0:
        return (
            backends.has_cuda()
            and not torch.version.hip
            and torch.cuda.get_device_capability(index) >= (8, 0)
        )
    try:
        return backends.default_place().info.kind == "cpu"
    except RuntimeError:  # there is no driver
        return False

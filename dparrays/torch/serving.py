"""Which calls a converted layer takes: those that dparrays can run, and would run faster than PyTorch.

Each call costs a fixed time that its kernels have to win back: our Python on an NVIDIA card, and on a CPU
also the change from PyTorch's threads to the driver's and back. `python -m benchmarks --only convert`
measures both.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .. import backends
from ..planning.selector import thread_state
from .running import is_transformed

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# The least work that pays on a CPU, for each thread.
_CPU_NORM_ELEMENTS = 1 << 21
_CPU_PRODUCTS = 1 << 29
_CPU_STEPS = 32
_PRODUCTS_PER_OUTPUT = 512  # PyTorch's passes over a transposed convolution's result, counted as products

# The least work that pays on an NVIDIA card. A model that waits for its host gains nothing from a quicker
# kernel, so these are twice the break-even points.
_GPU_NORM_ELEMENTS = 1 << 25
_GPU_GROUP_ELEMENTS = 1 << 18  # PyTorch gives each group one block, however few groups there are
_GPU_DEPTHWISE_OUTPUTS = 1 << 23
_GPU_PRODUCTS = 1 << 32
_GPU_STEPS = 64
_GPU_TRAINING_COST = 4  # of our Python for both passes, against the forward one

# Where an LSTM beats cuDNN's. That is quick for small layers, and has tensor cores for large batches.
_GPU_HIDDEN = range(256, 1025)
_GPU_STEP_PRODUCTS = 1 << 23  # at most: sequences * directions * hidden size ** 2


def takes_group_norm(layer: Any, x: Any) -> bool:
    if not _is_plain(x) or not 2 <= x.ndim <= 5:
        return False
    if not x.is_cuda or torch.compiler.is_compiling():
        return _pays(layer, x, x.numel(), _CPU_NORM_ELEMENTS)
    groups = max(x.shape[0] * layer.num_groups, 1)
    return _pays(layer, x, x.numel(), min(groups * _GPU_GROUP_ELEMENTS, _GPU_NORM_ELEMENTS))


def takes_conv_transpose(layer: Any, x: Any) -> bool:
    if not _is_plain(x) or x.ndim - len(layer.kernel_size) not in (1, 2):
        return False
    outputs = x.numel() // max(layer.in_channels, 1) * layer.out_channels * math.prod(layer.stride)
    products = x.numel() * (layer.out_channels // layer.groups) * math.prod(layer.kernel_size)
    if not x.is_cuda:
        return _suits_products(x) and _pays(
            layer, x, products + outputs * _PRODUCTS_PER_OUTPUT, _CPU_PRODUCTS
        )
    if layer.groups == layer.in_channels > 1:
        return _pays(layer, x, outputs, _GPU_DEPTHWISE_OUTPUTS)
    return _suits_products(x) and _pays(layer, x, products, _GPU_PRODUCTS)


def takes_lstm(layer: Any, given: Any) -> bool:
    packed = isinstance(given, PackedSequence)
    x = given.data if packed else given
    if not _is_plain(x) or x.ndim not in (2, 3):
        return False
    steps = given.batch_sizes.shape[0] if packed else x.shape[int(layer.batch_first and x.ndim == 3)]
    if x.is_cuda:
        return (_takes_all() or _beats_cudnn(layer, given, x, steps)) and _has_kernels(x.get_device())
    return _suits_products(x) and _pays(layer, x, steps, _CPU_STEPS)


def _beats_cudnn(layer: Any, given: Any, x: Tensor, steps: int) -> bool:
    hidden, packed = layer.hidden_size, given is not x
    if steps < _GPU_STEPS or hidden not in _GPU_HIDDEN:
        return False
    sequences = int(given.batch_sizes[0]) if packed else x.numel() // max(steps * x.shape[-1], 1)
    if sequences * (1 + layer.bidirectional) * hidden**2 > _GPU_STEP_PRODUCTS:
        return False
    if _is_training(layer, x):  # our backward pass launches each step, as cuDNN's does for packed input
        return packed and hidden == _GPU_HIDDEN.start
    halves = x.dtype == torch.float16 or torch.is_autocast_enabled("cuda")
    has_persistent_kernel = (
        halves and layer.num_layers == 1 and not layer.bidirectional and sequences % 8 == 0
    )
    return packed or not has_persistent_kernel


def _is_training(layer: Any, x: Tensor) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or any(p.requires_grad for p in layer.parameters()))


def _is_plain(x: Any) -> bool:
    """Not so are other devices, tracers, `torch.func`, wrappers such as DTensor, and mistakes."""
    if not isinstance(x, Tensor) or is_transformed() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return False
    is_strided = x.layout == torch.strided and not x.is_nested and not is_traceable_wrapper_subclass(x)
    return (x.is_cpu or x.is_cuda) and x.dtype in _TYPES and is_strided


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


def _takes_all() -> bool:
    """A test of symbolic sizes would split a compiled graph's range of sizes in two."""
    return bool(torch.compiler.is_compiling() or _is_forced())


def _pays(layer: Any, x: Tensor, work: int, least: int) -> bool:
    if _takes_all():
        enough = True
    elif x.is_cuda:
        enough = work >= least and (work >= least * _GPU_TRAINING_COST or not _is_training(layer, x))
    else:
        enough = work >= least * torch.get_num_threads()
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

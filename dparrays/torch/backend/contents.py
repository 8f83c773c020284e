"""Names for what frozen tensors hold, by which all the graphs of a model find the same packed weights."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from ...arrays import serial_numbers, unchanging

_serials: Any = WeakIdKeyDictionary()


def _checksum(tensor: torch.Tensor) -> int:
    """PyTorch does not count a write through `.data`, which may have come since an earlier graph was made."""
    if tensor.is_complex() or tensor.is_quantized or not tensor.numel() or tensor.is_meta:
        return 0
    words = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return int(
        tensor.detach().resolve_neg().view(words).sum(dtype=words if words.itemsize > 2 else torch.int32)
    )


def name_contents(tensor: torch.Tensor) -> str:
    serial = _serials.setdefault(tensor, next(serial_numbers))
    version = 0 if tensor.is_inference() else tensor._version
    name = f"tensor {serial} {version} {tensor.data_ptr()} {_checksum(tensor)}"
    unchanging[name] = tensor
    return name


@functools.cache
def watch_optimizers() -> None:
    """Counts their writes to frozen tensors, as PyTorch does not if they are fused or go through `.data`."""

    def count_writes(optimizer: torch.optim.Optimizer, *_arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            stepped = (p for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
            torch.autograd.graph.increment_version([p for p in stepped if p in _serials])

    register_optimizer_step_post_hook(count_writes)

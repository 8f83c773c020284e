"""Runs an operation on real tensors, as a good neighbour of PyTorch's own threads."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..ops.declaration import Declaration, Named
from ..planning import threads

# After each of PyTorch's operations its OpenMP threads spin for milliseconds, on the cores that our driver
# needs. Stopping them costs a fraction of a millisecond, which calls on this many elements win back.
_PAUSE_ELEMENTS = 1 << 18
_OMP_PAUSE_SOFT = 1
_pause_openmp = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


def pause_openmp(elements: int) -> None:
    """Before our kernels work on so many elements."""
    if elements >= _PAUSE_ELEMENTS and _pause_openmp and torch.get_num_threads() > 1:
        _pause_openmp(_OMP_PAUSE_SOFT)


def run(declaration: Declaration[..., Any], operands: Named, options: Named) -> Named:
    if not operands[declaration.lead].is_cpu:
        return declaration.run(operands, options)
    pause_openmp(sum([t.numel() for t in operands.values() if t is not None]))
    before, threads.limits.own = threads.limits.own, torch.get_num_threads()
    try:
        return declaration.run(operands, options)
    finally:
        threads.limits.own = before


def is_transformed() -> bool:
    """Whether forward-mode differentiation or a `torch.func` transform is under way."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_plain_eager(tensors: Iterable[Tensor | None]) -> bool:
    """Whether PyTorch's dispatcher would only pass the call on: nothing watches it, and memory is real."""
    given = [tensor for tensor in tensors if tensor is not None]
    if (
        torch._C._has_torch_function(given)
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    ):
        return False
    for tensor in given:  # the first test also sees dispatch modes
        if torch._C._dispatch_isTensorSubclassLike(tensor) or tensor.is_neg() or tensor._is_zerotensor():
            return False
    return True

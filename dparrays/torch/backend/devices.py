"""Which tensors dparrays runs on, and how exactly PyTorch's flags ask it to multiply them."""

from __future__ import annotations

from typing import Any

import torch

from .. import serving


def is_served(x: torch.Tensor) -> bool:
    return serving._is_plain(x) and serving._probe(x.get_device())


def default_precisions(precision: str | None, on_gpu: bool) -> dict[str, str]:
    """Of "conv" and "linear"."""
    if precision or not on_gpu:
        return dict.fromkeys(("conv", "linear"), precision or "float32")
    matmul: Any = torch.backends.cuda.matmul  # the older flag raises once the newer one has been set
    linear = matmul.fp32_precision == "tf32" if hasattr(torch.backends.cudnn, "conv") else matmul.allow_tf32
    return {
        "conv": "tf32" if serving._allows_tf32() else "float32",
        "linear": "tf32" if linear else "float32",
    }

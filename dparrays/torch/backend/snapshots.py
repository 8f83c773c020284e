"""Copies that eager saves for the backward pass. We make one only if the caller may write to the original."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from .operators import aten


def snapshot(x: Any) -> Any:
    return x.clone(memory_format=torch.preserve_format) if x is not None and torch.is_grad_enabled() else x


def is_snapshot(node: Node) -> bool:
    return node.target is aten.clone.default and node.kwargs.get("memory_format") == torch.preserve_format

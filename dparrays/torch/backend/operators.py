"""What the backend asks of a node of PyTorch's graph."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg

aten = torch.ops.aten

_READ_STORAGE = (aten.as_strided, aten.as_strided_scatter, aten.as_strided_copy, aten.set, aten.resize)
_CLONE_STORAGE = (aten.copy, aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter)


def run_node(node: Node, values: Callable[[Node], Any], target: Any = None) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values)
    return (target or node.target)(*args, **kwargs)  # type: ignore[operator]


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return bool(getattr(node.target, "is_view", False))


def base_of(node: Node) -> Node:
    """The node whose storage this one has in eager PyTorch."""
    while is_view(node) or node.target is aten._unsafe_view.default:
        node = node.all_input_nodes[0]
    return node


def bytes_of(node: Node) -> int:
    """At the sizes that were traced. One that depends on the data counts as 1."""
    if not isinstance(x := node.meta.get("val"), torch.Tensor) or x.is_nested:
        return 0
    sizes: Any = x.shape
    return x.element_size() * math.prod(int(n if isinstance(n, int) else n.node.hint or 1) for n in sizes)


def reads_storage(node: Node) -> bool:
    """Whether its result depends on where its first operand lies in its storage, and on what lies around."""
    return getattr(node.target, "overloadpacket", None) in _READ_STORAGE


def _is_known(node: Node) -> bool:
    """Others' custom ops may read the world and keep their operands, whatever their schemas say."""
    return getattr(node.target, "namespace", None) in ("aten", "prims", "dparrays")


def needs_own_storage(node: Node) -> bool:
    """Whether its operands must not be part of a larger block, or of memory that is used again."""
    clones = getattr(node.target, "overloadpacket", None) in _CLONE_STORAGE
    return clones or reads_storage(node) or not _is_known(node)


def is_pure(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return (node.target is operator.getitem or _is_known(node)) and not is_random and not node.is_impure()

"""Parts the joint graph into a forward and a backward pass, after making the backward one need less."""

from __future__ import annotations

from typing import Any

import torch
from torch._functorch.partitioners import default_partition
from torch.fx import GraphModule, Node

aten = torch.ops.aten


def _from_result(backward: Node) -> None:
    """A leaky ReLU keeps its input's sign, so its input need not be stored, and it can be an epilogue."""
    grad, x, slope, is_result = backward.args
    if is_result or not isinstance(x, Node) or not isinstance(slope, float) or slope <= 0:
        return
    for user in x.users:
        if user.target is aten.leaky_relu.default and (*user.args, 0.01)[1] == slope and user < backward:
            backward.args = grad, user, slope, True
            return


def partition(joint: GraphModule, inputs: Any, **options: Any) -> Any:
    for node in joint.graph.find_nodes(op="call_function", target=aten.leaky_relu_backward.default):
        _from_result(node)
    return default_partition(joint, inputs, **options)

"""What several passes ask of a node."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...layout import Layout, Shape
from ...scalars.activations import parse_activation
from ..builder import Graph
from ..nodes import Node, Operation, Value

CONVOLUTIONS = ("conv", "conv_transpose")
PRODUCTS = (*CONVOLUTIONS, "linear")


def is_call(node: Node | None, *names: str) -> Operation | None:
    return node if isinstance(node, Operation) and node.name in names else None


def is_plain(node: Operation) -> bool:
    """Whether nothing follows its sum and bias."""
    activation = parse_activation(node.options.get("activation"))
    return activation.is_identity and not node.epilogue and "residual" not in node.names


def image_axes(node: Operation) -> Shape | None:
    """Where x has its batch, channels and spatial axes, unless it or the weight leaves some out."""
    operands = node.operands
    rank = len(operands["x"].shape)
    axes = Layout.parse(node.options["layout"], rank).axes
    whole = (
        len(axes) == rank and None not in axes and len(operands.get("weight", operands["x"]).shape) == rank
    )
    return axes if whole else None


def changed(
    graph: Graph, node: Operation, note: str | None, arguments: dict[str, Any], **fields: Any
) -> list[Value]:
    """Adds a copy of an operation, with other operands or options."""
    operands = node.operands | {name: x for name, x in arguments.items() if isinstance(x, Value)}
    options = node.options | {name: x for name, x in arguments.items() if name not in operands}
    folded = tuple(dict.fromkeys((*node.folded, note))) if note else node.folded
    return graph.add(
        replace(
            node,
            inputs=list(operands.values()),
            names=list(operands),
            options=options,
            folded=folded,
            **fields,
        )
    )

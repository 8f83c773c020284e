"""An ATen graph, at the sizes of one call, as one of our graphs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves

from ...dtypes import FLOAT_TYPES
from ...graph.builder import Graph
from ...graph.nodes import Foreign, Value, dense
from ...layout import Tensor, memory_order
from .contents import name_contents
from .sizes import SYMBOLS, Sizes, Unsupported

aten = torch.ops.aten

Rule = Callable[..., Any]  # takes the translation and the operator's arguments, with values for tensors
RULES: dict[Any, Rule] = {}  # by operator, or by all the overloads of one
ANY_TYPE: set[Rule] = set()  # those that also take integers
_OWN_TYPES = (*FLOAT_TYPES, "bool")
_READS_STORAGE = (aten.as_strided, aten.as_strided_scatter, aten.as_strided_copy, aten.set, aten.resize)


def rule(*operators: Any, any_type: bool = False) -> Callable[[Rule], Rule]:
    def file(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, function))
        ANY_TYPE.update([function] * any_type)
        return function

    return file


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return bool(getattr(node.target, "is_view", False))


def _is_pure(node: Node) -> bool:
    """Others' custom ops may read the world, whatever their schemas say."""
    target: Any = node.target
    known = target is operator.getitem or getattr(target, "namespace", None) in ("aten", "prims", "dparrays")
    return (
        known
        and not node.is_impure()
        and torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ())
    )


def run_node(node: Node, values: Callable[[Node], Any], target: Any = None) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values)
    return (target or node.target)(*args, **kwargs)  # type: ignore[operator]


class Translation:
    def __init__(
        self,
        module: GraphModule,
        graph: Graph,
        device: torch.device,
        sizes: Sizes,
        precisions: dict[str, str],
    ) -> None:
        self.module, self.graph, self.device, self.sizes, self.precisions = (
            module,
            graph,
            device,
            sizes,
            precisions,
        )
        self.values: dict[Node, Any] = {}
        self.given: list[int] = []  # which of the call's inputs the graph's first inputs are
        self.held: list[torch.Tensor] = []  # its further inputs: the module's own, and what PyTorch folded
        self.constants: dict[Node, Callable[[], Any]] = {}  # how PyTorch would work each out

    def translate(self, inputs: Sequence[Any], frozen: Mapping[int, str]) -> None:
        nodes = list(self.module.graph.nodes)
        for i, (node, given) in enumerate(zip(nodes, inputs, strict=False)):
            self.values[node] = given
            if isinstance(given, torch.Tensor):
                self.given.append(i)
                self.values[node] = self._input(given, frozen.get(i))
                self.constants |= {node: lambda given=given: given} if i in frozen else {}
        for self.node in nodes[len(inputs) : -1]:
            self.values[self.node] = self._translate(self.node)

    @property
    def result(self) -> Tensor:
        """As eager PyTorch would make the present node's."""
        return self.eager(self.node)

    def eager(self, node: Node) -> Tensor:
        return self.sizes.noted(next(t for t in tree_leaves(node.meta["val"]) if t is not None)).layout

    def is_used(self, *indices: int) -> bool:
        """Whether anything reads one of these results of the present node."""
        return any(user.args[1] in indices and user.users for user in self.node.users)

    def _input(self, tensor: torch.Tensor, contents: str | None) -> Value:
        if tensor.is_neg() or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise Unsupported("a tensor is not a plain strided one")
        layout = self.sizes.noted(tensor).layout
        return self.graph.input(
            layout.dtype, layout.shape, layout.strides, contents if layout.dtype in _OWN_TYPES else None
        )

    def _hold(self, tensor: torch.Tensor) -> Value:
        self.held.append(tensor)
        return self._input(tensor, name_contents(tensor))

    def _translate(self, node: Node) -> Any:
        target, noted = node.target, node.meta.get("val")
        if node.op == "get_attr":
            attribute = operator.attrgetter(str(target))(self.module)
            return self._hold(attribute) if isinstance(attribute, torch.Tensor) else attribute
        if isinstance(noted, SYMBOLS):
            return self.sizes.number(noted)
        if _is_pure(node) and all(source in self.constants for source in node.all_input_nodes):
            self.constants[node] = lambda: run_node(node, lambda source: self.constants[source]())
        if target is operator.getitem or not any(
            isinstance(x, torch.Tensor) for x in self._noted_around(node)
        ):
            return run_node(node, self.values.__getitem__)
        try:
            return self._by_rule(node)
        except (Unsupported, TypeError, ValueError) as reason:  # the last two from our operations' checks
            if getattr(target, "overloadpacket", None) in _READS_STORAGE:
                raise Unsupported(f"{target} depends on how its operand is stored") from None
            return self._folded(node) if node in self.constants else self._foreign(node, str(reason))

    def _noted_around(self, node: Node) -> list[Any]:
        return tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])

    def _by_rule(self, node: Node) -> Any:
        target = node.target
        found = RULES.get(target) or RULES.get(getattr(target, "overloadpacket", None))
        if not (found := found or RULES.get(getattr(target, "namespace", None))):
            raise Unsupported("dparrays lacks it")
        for tensor in (x for x in self._noted_around(node) if isinstance(x, torch.Tensor)):
            dtype = str(tensor.dtype).removeprefix("torch.")
            if tensor.device != self.device or (
                dtype not in _OWN_TYPES and (found not in ANY_TYPE or "int" not in dtype)
            ):
                raise Unsupported(f"it has a tensor of {dtype} on {tensor.device}")
        args, kwargs = map_arg((node.args, node.kwargs), self.values.__getitem__)
        result = found(self, *args, **kwargs)
        if isinstance(result, Value):
            return self._conformed(result, node.meta["val"])
        used = [self.is_used(i) and noted is not None for i, noted in enumerate(node.meta["val"])]
        return [
            self._conformed(y, noted) if is_used else None
            for y, noted, is_used in zip(result, node.meta["val"], used, strict=True)
        ]

    def _conformed(self, value: Value | None, noted: torch.Tensor) -> Value:
        eager = self.sizes.noted(noted).layout
        if value is None or value.shape != eager.shape:
            raise Unsupported("dparrays would give another shape")
        return self.graph.cast(value, eager.dtype)

    def _folded(self, node: Node) -> Any:
        with torch.no_grad():
            result = self.constants[node]()
        return torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda tensor: self._hold(tensor.resolve_neg()), result
        )

    def _foreign(self, node: Node, reason: str) -> Any:
        values = {source: self.values[source] for source in node.all_input_nodes}
        sources = [source for source, value in values.items() if isinstance(value, Value)]
        noted, outline = torch.utils._pytree.tree_flatten(node.meta.get("val"))
        if any(isinstance(value, (list, tuple)) for value in values.values()) or any(
            isinstance(x, SYMBOLS) for x in noted
        ):
            raise Unsupported(f"{node.target} takes or gives more than tensors")
        others = {source: value for source, value in values.items() if source not in sources}
        places = [i for i, x in enumerate(noted) if isinstance(x, torch.Tensor)]

        def call(tensors: list[Any]) -> list[Any]:
            result = run_node(node, (others | dict(zip(sources, tensors, strict=True))).__getitem__)
            flat = [result] if isinstance(result, torch.Tensor) else tree_leaves(result)
            return [flat[i] for i in places]

        layouts = [self.sizes.noted(noted[i]).layout for i in places]
        if is_view(node):  # it may overlap itself, or be of memory that is used again
            layouts = [dense(y.dtype, y.shape, memory_order(y)) for y in layouts]
        wanted = [self.eager(source).strides for source in sources]
        foreign = Foreign(
            [values[source] for source in sources],
            call,
            wanted,
            layouts,
            str(node.target),
            reason,
            _is_pure(node),
        )
        for place, value in zip(places, self.graph.add(foreign), strict=True):
            noted[place] = value
        return torch.utils._pytree.tree_unflatten(noted, outline)

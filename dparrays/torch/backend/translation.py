"""An ATen graph as one of ours."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ...dtypes import FLOAT_TYPES, GRAPH_TYPES, type_name
from ...graph.builder import Graph
from ...graph.nodes import Foreign, Value, dense
from ...layout import Tensor, memory_order
from .calls import OPAQUE, Operand, Result, Target, copied, has_memory
from .contents import name_contents
from .operators import aten as aten
from .operators import base_of, is_pure, is_view, needs_own_storage, reads_storage, run_node
from .sizes import SYMBOLS, Sizes, Unsupported

Rule = Callable[..., Any]  # takes the translation and the operator's arguments, with values for tensors
RULES: dict[Any, Rule] = {}  # by operator, by all the overloads of one, or by namespace
_ALIASES = (aten.detach.default, aten.alias.default)


def rule(*operators: Any) -> Callable[[Rule], Rule]:
    def file(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return file


def float_rule(*operators: Any) -> Callable[[Rule], Rule]:
    """For operations that would read integers as pixels, where PyTorch's wrap around."""

    def file(function: Rule) -> Rule:
        def checked(t: Translation, *args: Any, **kwargs: Any) -> Any:
            if t.result.dtype not in FLOAT_TYPES:
                raise Unsupported(f"dparrays lacks it for {t.result.dtype}")
            return function(t, *args, **kwargs)

        rule(*operators)(checked)
        return function

    return file


def find_rule(target: Any) -> Rule | None:
    keys = target, getattr(target, "overloadpacket", None), getattr(target, "namespace", None)
    return next((RULES[key] for key in keys if key in RULES), None)


def _readers(users: Iterable[Node], noted: Any) -> Iterator[list[Node]]:
    """For each of a node's results, however they are nested: the nodes that take it."""
    if isinstance(noted, (tuple, list)):
        for i, part in enumerate(noted):
            picks = [user for user in users if user.target is operator.getitem and user.args[1] == i]
            yield from _readers([user for pick in picks for user in pick.users], part)
        return
    readers = list(users)
    for user in readers:
        readers += user.users if user.target in _ALIASES else ()
    yield [user for user in readers if user.target not in _ALIASES]


def is_opaque(value: Any) -> bool:
    return isinstance(value, Value) and value.dtype == OPAQUE.dtype


class _Constants:
    """The nodes that follow from frozen tensors alone. PyTorch works one out only if asked, and only once."""

    def __init__(self) -> None:
        self.nodes: set[Node] = set()
        self.results: dict[Node, Any] = {}
        self.reads: Counter[Node] = Counter()

    def add(self, node: Node, tensor: torch.Tensor) -> None:
        self.nodes.add(node)
        self.results[node] = tensor.detach()

    def evaluate(self, wanted: Node) -> Any:
        pending = [wanted]
        while pending:
            node = pending.pop()
            if missing := [source for source in node.all_input_nodes if source not in self.results]:
                pending += node, missing[0]
                continue
            self.results[node] = run_node(node, self.results.__getitem__)
            for source in node.all_input_nodes:
                self.reads[source] += 1
                if self.reads[source] == len(source.users):
                    del self.results[source]
        return self.results[wanted]


class Translation:
    def __init__(
        self,
        module: GraphModule,
        graph: Graph,
        device: torch.device,
        sizes: Sizes,
        precisions: dict[str, str],
    ) -> None:
        self.module, self.graph, self.device = module, graph, device
        self.sizes, self.precisions = sizes, precisions
        self.values: dict[Node, Any] = {}
        self.given: list[int] = []  # which of the call's inputs the graph's first inputs are
        self.held: list[torch.Tensor] = []  # its further inputs: the module's own, and what PyTorch folded
        self.constants = _Constants()

    def translate(self, inputs: Sequence[Any], frozen: Mapping[int, str]) -> None:
        nodes = list(self.module.graph.nodes)
        for i, (node, given) in enumerate(zip(nodes, inputs, strict=False)):
            self.values[node] = (
                self.sizes.inputs[i][0]
                if isinstance(given, (int, float)) and i in self.sizes.inputs
                else given
            )
            if isinstance(given, torch.Tensor):
                self.given.append(i)
                is_ours = self._is_ours(given) and has_memory(given)
                if is_ours and self.sizes.layout(given, i).shape == self.eager(node).shape:
                    self.values[node] = self._input(given, frozen.get(i), i)
                else:
                    self.values[node] = self.graph.input(OPAQUE.dtype, (), ())
                if i in frozen:
                    self.constants.add(node, given)
        for self.node in nodes[len(inputs) : -1]:
            self.values[self.node] = self._translate(self.node)

    @property
    def result(self) -> Tensor:
        """As eager PyTorch would make the present node's."""
        return self.eager(self.node)

    def eager(self, node: Node) -> Tensor:
        return self.sizes.layout(next(t for t in tree_leaves(node.meta["val"]) if t is not None))

    def is_used(self, *indices: int) -> bool:
        """Whether anything reads one of these results of the present node."""
        return any(user.args[1] in indices and user.users for user in self.node.users)

    def has_whole_storage(self, node: Node) -> bool:
        """Whether in eager PyTorch its elements are all of its storage. Nothing guards that for an input."""
        if node.op == "placeholder" or base_of(node) is not node or is_opaque(self.values[node]):
            return False
        eager, stored = self.eager(node), self.sizes.number(node.meta["val"].untyped_storage().nbytes())
        return eager.is_dense(memory_order(eager)) and bool(stored == eager.size * eager.itemsize)

    def _is_ours(self, tensor: torch.Tensor) -> bool:
        """Whether our kernels can at least copy it."""
        return type_name(tensor.dtype) in GRAPH_TYPES and tensor.device == self.device

    def _input(self, tensor: torch.Tensor, contents: str | None, index: int | None = None) -> Value:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise Unsupported("a tensor is not a plain strided one")
        layout = self.sizes.layout(tensor, index)
        return self.graph.input(layout.dtype, layout.shape, layout.strides, contents)

    def _hold(self, tensor: torch.Tensor) -> Any:
        """A constant that is not ours stays a tensor, which PyTorch's calls get as they get a number."""
        if not self._is_ours(tensor):
            return tensor
        self.held.append(tensor if has_memory(tensor) else copied(tensor, tensor.stride()))
        return self._input(self.held[-1], name_contents(self.held[-1]))

    def _translate(self, node: Node) -> Any:
        target, noted, sources = node.target, node.meta.get("val"), node.all_input_nodes
        if node.op == "get_attr":
            attribute = operator.attrgetter(str(target))(self.module)
            if isinstance(attribute, torch.Tensor):
                self.constants.add(node, attribute)
                return self._hold(attribute)
            return attribute
        if isinstance(noted, SYMBOLS):
            return self.sizes.number(noted)
        if is_pure(node) and self.constants.nodes.issuperset(sources):
            self.constants.nodes.add(node)
        if target is operator.getitem or not any(
            isinstance(x, torch.Tensor) for x in self._noted_around(node)
        ):
            return run_node(node, self.values.__getitem__)
        if target in _ALIASES:
            return self.values[sources[0]]
        try:
            return self._by_rule(node)
        except (Unsupported, TypeError, ValueError) as reason:  # the last two from our operations' checks
            if (
                reads_storage(node)
                and sources[0].op != "placeholder"
                and not self.has_whole_storage(sources[0])
            ):
                raise Unsupported(f"{target} depends on how its operand is stored") from None
            if target is aten.copy_.default:  # later steps may still need the old values
                raise Unsupported(f"it writes to an input, and {reason}") from None
            if node not in self.constants.nodes:
                return self._foreign(node, str(reason))
        return tree_map_only(torch.Tensor, self._hold, self.constants.evaluate(node))

    def _noted_around(self, node: Node) -> list[Any]:
        return tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])

    def _by_rule(self, node: Node) -> Any:
        if not (found := find_rule(node.target)):
            raise Unsupported("dparrays lacks it")
        for tensor in (x for x in self._noted_around(node) if isinstance(x, torch.Tensor)):
            if not self._is_ours(tensor):
                raise Unsupported(f"it has a tensor of {tensor.dtype} on {tensor.device}")
        if any(is_opaque(self.values[source]) for source in node.all_input_nodes):
            raise Unsupported("it has a tensor that is not as it was traced")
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
        eager = self.sizes.layout(noted)
        if value is None or value.shape != eager.shape:
            raise Unsupported("dparrays would give another shape")
        return self.graph.cast(value, eager.dtype)

    def _operand(self, source: Node, node: Node) -> Operand:
        if is_opaque(self.values[source]):
            return Operand(None)
        eager, start = self.eager(source), source.meta["val"].storage_offset()
        is_aligned = base_of(source).op != "placeholder" and statically_known_true(
            start * eager.itemsize % 16 == 0
        )
        return Operand(eager.strides, is_aligned, source.op != "placeholder" and needs_own_storage(node))

    def _result(self, node: Node, noted: torch.Tensor, readers: Sequence[Node]) -> Result:
        layout = self.sizes.layout(noted)
        if self._is_ours(noted) and any(find_rule(reader.target) for reader in readers):
            # A view may overlap itself.
            own = dense(layout.dtype, layout.shape, memory_order(layout)) if is_view(node) else layout
            return Result(own, self.device)
        return Result(layout if any(reader.op != "output" for reader in readers) else None, None)

    def _foreign(self, node: Node, reason: str) -> Any:
        values = {source: self.values[source] for source in node.all_input_nodes}
        (noted, outline), name = tree_flatten(node.meta.get("val")), str(node.target)
        if name.startswith(("aten.quantize_per", "aten._make_per")):  # their results are traced as floats
            raise Unsupported("it has quantized tensors")
        if (
            any(isinstance(value, (list, tuple)) for value in values.values())
            or any(isinstance(x, SYMBOLS) for x in noted)
            or (node.users and "val" not in node.meta)
        ):
            raise Unsupported(f"{name} takes or gives more than tensors")
        operands = {s: self._operand(s, node) for s, value in values.items() if isinstance(value, Value)}
        others = {source: value for source, value in values.items() if source not in operands}
        pairs = enumerate(zip(noted, _readers(node.users, node.meta.get("val")), strict=True))
        results = {
            i: self._result(node, x, readers) for i, (x, readers) in pairs if isinstance(x, torch.Tensor)
        }
        target = Target(node, (*operands.items(),), (*others.items(),), (*results.items(),))
        wanted = [operand.strides or () for operand in operands.values()]
        layouts = [y.layout if y.layout and y.device else OPAQUE for y in results.values()]
        foreign = Foreign([values[s] for s in operands], target, wanted, layouts, name, reason, is_pure(node))
        for i, value in zip(results, self.graph.add(foreign), strict=True):
            noted[i] = value
        return tree_unflatten(noted, outline)

"""A size or a number that depends on the data ends one program, and starts the next."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from ...graph.explanation import Left, ProgramExplanation
from ...planning.selector import thread_state
from .operators import aten
from .runner import Runner
from .sizes import SYMBOLS
from .specialized import find_device
from .writes import Compiled, add_copies, keeping_apart


def _noted(node: Node) -> list[Any]:
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, (torch.Tensor, *SYMBOLS))]


def _asks_the_data(node: Node) -> bool:
    return node.target is aten._local_scalar_dense.default or bool(node.meta.get("unbacked_bindings"))


def _parts(nodes: Iterable[Node]) -> list[list[Node]]:
    """A call that asks the data has a part to itself, with the checks that follow it."""
    parts: list[list[Node]] = []
    homes: dict[Node, list[Node]] = {}
    for node in nodes:
        if node.target is operator.getitem:
            homes[node] = homes[node.all_input_nodes[0]]
        else:
            has_tensors = any(isinstance(x, torch.Tensor) for x in _noted(node))
            if not parts or _asks_the_data(node) or (has_tensors and _asks_the_data(parts[-1][0])):
                parts.append([])
            homes[node] = parts[-1]
        homes[node].append(node)
    return parts


def _symbols_shown(node: Node) -> list[Any]:
    """Those that can be read off its value."""
    x = node.meta.get("val")
    is_strided = isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested
    numbers = (*x.shape, *x.stride()) if is_strided else (x,)  # type: ignore[union-attr]
    return [n.node.expr for n in numbers if isinstance(n, SYMBOLS) and n.node.expr.is_Symbol]


def _extract(
    module: GraphModule, reads: Sequence[Node], part: Sequence[Node], gives: Sequence[Node]
) -> GraphModule:
    graph, copies = Graph(), dict[Node, Node]()
    for node in reads:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = node.meta
    for node in part:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in gives])
    return GraphModule(module, graph)


def _run_in_pytorch(module: GraphModule, name: str, inputs: list[Any]) -> Any:
    if thread_state.explained is not None:
        thread_state.explained.append(ProgramExplanation("PyTorch", (Left(name, "it asks the data"),)))
    with torch._C._DisableAutocast():
        return module(*inputs)


def compile_stages(
    module: GraphModule,
    precision: str | None,
    frozen: Collection[int] = (),
    written: Mapping[int, int] | None = None,
    **options: Any,
) -> Compiled:
    """A `Runner`, with these `options`; or one for each stretch between the calls that ask the data.

    `written` has the inputs that change, and the output with the new value of each.
    """
    *nodes, output = module.graph.nodes
    placeholders = module.graph.find_nodes(op="placeholder")
    parts = _parts(nodes[len(placeholders) :])
    if not any(_asks_the_data(part[0]) for part in parts):
        in_place = add_copies(module, written, find_device(module)) if written else ()
        runner = Runner(module, precision, frozen=frozen, **options)
        others = [i for i in runner.tensors if i not in frozen]
        return keeping_apart(runner, in_place, others) if in_place and runner.is_plain else runner
    # The first node that shows each symbol. A stretch also gets it, if it needs that symbol.
    shown: dict[Any, Node] = {}
    for node in nodes:
        for symbol in _symbols_shown(node):
            shown.setdefault(symbol, node)
    constants, shows, stages = {placeholders[i] for i in frozen}, set(shown.values()), []
    for part in parts:
        inside = set(part)
        sources = [source for node in part for source in node.all_input_nodes]
        symbols = free_symbols([x for node in (*sources, *part) for x in _noted(node)])
        sources += [shown[symbol] for symbol in symbols if symbol in shown]
        reads = [node for node in dict.fromkeys(sources) if node not in inside]
        gives = [node for node in part if node in shows or not inside.issuperset(node.users)]
        stretch = _extract(module, reads, part, gives)
        run: Compiled = functools.partial(_run_in_pytorch, stretch, str(part[0].target))
        if not _asks_the_data(part[0]):
            fixed = [i for i, node in enumerate(reads) if node in constants]
            run = Runner(stretch, precision, frozen=fixed, is_backward=options.get("is_backward", False))
        stages.append((run, reads, gives))
    last_reader = {node: run for run, reads, _ in stages for node in reads} | dict.fromkeys(
        output.all_input_nodes
    )

    def run_stages(inputs: list[Any]) -> list[Any]:
        values = dict(zip(placeholders, inputs, strict=True))
        for run, reads, gives in stages:
            given = [values.pop(node) if last_reader[node] is run else values[node] for node in reads]
            values.update(zip(gives, run(given), strict=True))
        return [values[node] if isinstance(node, Node) else node for node in output.args[0]]

    vars(run_stages)["_boxed_call"] = True  # it takes its inputs as one list
    return run_stages

"""A size or a number that depends on the data ends one program, and starts the next.

A large backward pass is cut too, so that it frees what was saved before it makes all its gradients.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from ...graph.explanation import Left, ProgramExplanation
from ...planning.selector import thread_state
from .operators import aten, bytes_of, is_view, reads_storage
from .runner import Runner
from .sizes import SYMBOLS
from .specialized import find_device
from .writes import Compiled, boxed, followed_by, keeping_apart, sort_writes

_FEWEST_BYTES = 64 << 20  # of a backward pass that is worth cutting
_MOST_STRETCHES, _LEEWAY = 4, 16  # nodes past its due end, among which a better one is sought
_TEMPORARIES = 2.5  # that are alive together, in sizes of the largest
_CROSSING_BYTES = 1 << 22  # that take as long to store as a fusion's loss costs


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


def _crossing(nodes: Sequence[Node]) -> Any:
    """What a cut before each node would cost, in bytes. Several results of one node cannot pass it."""
    place, changes = {node: at for at, node in enumerate(nodes)}, np.zeros((2, len(nodes) + 1))
    for node, at in place.items():
        readers = [place[user] for user in node.users if user in place]
        if readers and not isinstance(noted := node.meta.get("val"), SYMBOLS):
            cost = bytes_of(node) + _CROSSING_BYTES
            changes[int(isinstance(noted, torch.Tensor)), [at + 1, max(readers) + 1]] += cost, -cost
    tuples, tensors = changes.cumsum(1)
    return np.where(tuples, np.inf, tensors)


def _around_checkpoints(nodes: Sequence[Node], crossing: Any) -> list[int]:
    """Cuts that give each its own stretch: whoever uses them cares more for memory than for host time."""
    place, spans = {node: at for at, node in enumerate(nodes)}, dict[int, tuple[int, int]]()
    for node, at in place.items():
        if "ac_graph_id" in node.meta and node.meta.get("partitioner_tag") == "is_forward":
            start, stop = spans.get(node.meta["ac_graph_id"], (at, at))
            spans[node.meta["ac_graph_id"]] = (
                start,
                max(stop, *(place.get(user, at) for user in node.users), at),
            )
    starts = [start for start, _ in spans.values()]
    windows = (
        range(stop + 1, min(stop + _LEEWAY, len(nodes), *(at + 1 for at in starts if at > stop)))
        for _, stop in spans.values()
    )
    cuts = {min(window, key=crossing.__getitem__) for window in windows if window}
    return sorted(cut for cut in {*starts[:1], *cuts} if cut and crossing[cut] < np.inf)


def _parts_for_memory(placeholders: Sequence[Node], nodes: Sequence[Node], output: Node) -> list[list[Node]]:
    """A stretch ends before its gradients and temporaries outgrow what earlier ones have freed."""
    place = {node: at for at, node in enumerate(nodes)}
    freed, made = np.zeros((2, len(nodes) + 1))  # before each node
    for x in placeholders:
        if x.users and not x.name.startswith(("primals", "tangents")):
            freed[max(place.get(user, len(nodes) - 1) for user in x.users) + 1] += bytes_of(x)
    for y in place.keys() & set(output.all_input_nodes):
        made[place[y] + 1] += bytes_of(y)
    freed, made = freed.cumsum(), made.cumsum()
    if not freed[-1] or freed[-1] + made[-1] < _FEWEST_BYTES or any(map(reads_storage, nodes)):
        return [list(nodes)]
    sizes = np.array([0 if is_view(node) else bytes_of(node) for node in nodes])
    first = max(sizes[: np.searchsorted(freed, freed[-1] / 16)], default=0)  # eager has such temporaries too
    spare, crossing, cuts = freed[-1] / 16 + made[-1] / 4 + _TEMPORARIES * first, _crossing(nodes), [0]
    cuts += _around_checkpoints(nodes, crossing)
    while len(cuts) < _MOST_STRETCHES:
        start = cuts[-1]
        needed = made[start + 1 :] + _TEMPORARIES * np.maximum.accumulate(sizes[start:])
        full = start + int(np.searchsorted(needed, freed[start] + spare))
        worthwhile = int(np.searchsorted(freed, freed[start] + freed[-1] / 8)) + 1
        stop = max(full, worthwhile)
        if stop >= len(nodes):
            break
        window = range(stop - (stop - start) // 4, min(max(full + 1, worthwhile + _LEEWAY), len(nodes)))
        if crossing[cut := min(window, key=lambda at: (crossing[at], abs(at - stop)))] == np.inf:
            break
        cuts.append(cut)
    return [list(nodes[start:stop]) for start, stop in itertools.pairwise([*cuts, len(nodes)])]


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
    module: GraphModule, precision: str | None, frozen: Collection[int] = (), **options: Any
) -> Compiled:
    """A `Runner`, with these `options`; or one for each stretch."""
    asks = any(map(_asks_the_data, module.graph.nodes))
    in_place, later = sort_writes(module, None if asks else find_device(module))
    if options.get("visible") is not None:
        options["visible"] += sum(write.operands for write in later)
    *nodes, output = module.graph.nodes
    placeholders = module.graph.find_nodes(op="placeholder")
    parts = _parts(nodes[len(placeholders) :])
    if options.get("is_backward") and parts and not (asks or in_place):
        parts = _parts_for_memory(placeholders, parts[0], output)
    if asks or len(parts) > 1:
        run = _in_stretches(module, parts, precision, frozen, options)
    else:
        run = runner = Runner(module, precision, frozen=frozen, **options)
        if in_place and runner.is_plain:
            run = keeping_apart(runner, in_place, [i for i in runner.tensors if i not in frozen])
    return followed_by(run, later) if later else run


def _in_stretches(
    module: GraphModule, parts: list[list[Node]], precision: str | None, frozen: Collection[int], options: Any
) -> Compiled:
    *nodes, output = module.graph.nodes
    placeholders, is_backward = module.graph.find_nodes(op="placeholder"), options.get("is_backward", False)
    passes_freely = not any(_asks_the_data(part[0]) for part in parts)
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
        gives.sort(key=lambda node: output not in node.users)
        visible = sum(output in node.users for node in gives) if passes_freely else None
        stretch = _extract(module, reads, part, gives)
        run: Compiled = functools.partial(_run_in_pytorch, stretch, str(part[0].target))
        if not _asks_the_data(part[0]):
            fixed = [i for i, node in enumerate(reads) if node in constants]
            run = Runner(stretch, precision, frozen=fixed, **options | {"visible": visible})
        stages.append((run, reads, gives))
    last_reader = {node: run for run, reads, _ in stages for node in reads} | dict.fromkeys(
        output.all_input_nodes
    )

    def run_stages(inputs: list[Any]) -> list[Any]:
        values = dict(zip(placeholders, inputs, strict=True))
        if is_backward:  # PyTorch has let go of them, unless it retains the graph
            inputs.clear()
        for run, reads, gives in stages:
            given = [values.pop(node) if last_reader[node] is run else values[node] for node in reads]
            values.update(zip(gives, run(given), strict=True))
        return [values[node] if isinstance(node, Node) else node for node in output.args[0]]

    return boxed(run_stages)

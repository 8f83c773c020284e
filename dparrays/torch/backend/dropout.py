"""Dropout as a function of a seed and each element's position, so that it joins a formula and saves no mask.

A graph draws all its seeds from PyTorch's generator in one call, ahead of its first launch. Whatever repeats
a dropout, be it a checkpoint or the backward pass, reads the same seed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ...graph.nodes import Value
from ...scalars.random import COUNTER_STEP, MIXERS, STREAM_STEP, dropped_below
from .devices import is_served
from .operators import aten
from .translation import Translation, rule

_WORD = 2**32
_ANY_SEED = -(2**63), 2**63 - 1

torch.library.define("dparrays::seed", "(Device device) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
torch.library.define("dparrays::kept", "(Tensor seed, SymInt[] shape, float dropped) -> Tensor")
SEED, KEPT = torch.ops.dparrays.seed.default, torch.ops.dparrays.kept.default


def new_seed(like: Tensor) -> Any:
    """While a graph is traced: a vector of one int64, on that tensor's device."""
    return SEED(like.device)


@torch.library.impl("dparrays::seed", "default")
@torch.library.register_fake("dparrays::seed")  # type: ignore[untyped-decorator]
def _draw(device: torch.device) -> Tensor:
    return torch.randint(*_ANY_SEED, (1,), device=device)


@torch.library.impl("dparrays::kept", "default")
def _kept_in_pytorch(seed: Tensor, shape: Sequence[int], dropped: float) -> Tensor:
    """`random_bits` again, for a graph that stays with PyTorch while the other pass may not."""
    position = torch.arange(math.prod(shape), device=seed.device).view(shape)
    seed = seed[0] + (position >> 32) * STREAM_STEP
    x = (position * COUNTER_STEP + seed) % _WORD
    x = (x ^ x >> 16 ^ seed >> 32) * MIXERS[0] % _WORD
    return (x ^ x >> 15) * MIXERS[1] % _WORD >= dropped_below(dropped)


@torch.library.register_fake("dparrays::kept")  # type: ignore[untyped-decorator]
def _blank(seed: Tensor, shape: Sequence[int], _dropped: float) -> Tensor:
    return seed.new_empty(shape, dtype=torch.bool)


@rule(KEPT)
def _kept(t: Translation, seed: Value, shape: Sequence[int], dropped: float) -> Value:
    graph, size = t.graph, math.prod(shape)
    position, seed = graph.reshape(graph.positions(size), shape), graph.reshape(seed, ())
    if size > _WORD:  # the counter wraps, so each lap takes another stream
        seed = graph.map("add", seed, graph.map("mul", graph.map("right_shift", position, 32), STREAM_STEP))
    return graph.map("is_kept", position, seed, dropped_below(dropped), dtype="bool")


def _is_ours(x: Tensor, share: Any) -> bool:
    return is_served(x) and x.is_floating_point() and isinstance(share, float) and 0 < share < 1


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not _is_ours(x, p):
        return NotImplemented
    kept = KEPT(new_seed(x), x.shape, p)
    return x * kept * (1 / (1 - p)), kept


def _bernoulli(x: Tensor, p: float, *, generator: Any = None) -> Any:
    """Dropout of whole channels or samples, and alpha dropout, are made of it."""
    if generator is not None or not _is_ours(x, p):
        return NotImplemented
    kept = KEPT(new_seed(x), x.shape, 1 - p)
    return kept.to(x.dtype) if x.is_contiguous() else aten.copy(x, kept)


DECOMPOSITIONS = {aten.native_dropout.default: _dropout, aten.bernoulli.p: _bernoulli}


def draw_seeds_at_once(module: GraphModule) -> None:
    graph = module.graph
    seeds = list(graph.find_nodes(op="call_function", target=SEED))
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for device in dict.fromkeys(seed.args[0] for seed in seeds):
        own = [seed for seed in seeds if seed.args[0] == device]
        with graph.inserting_before(first):
            drawn = graph.call_function(aten.randint.low, (*_ANY_SEED, [len(own)]), {"device": device})
        with (fake := own[0].meta["val"]).fake_mode:
            drawn.meta["val"] = fake.new_empty(len(own))
            for i, seed in enumerate(own):
                with graph.inserting_before(seed):
                    part = graph.call_function(aten.slice.Tensor, (drawn, 0, i, i + 1))
                part.meta = seed.meta | {"val": drawn.meta["val"][i : i + 1]}
                seed.replace_all_uses_with(part)
                first = part if seed is first else first
                graph.erase_node(seed)
    if seeds:
        module.recompile()

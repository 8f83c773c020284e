"""Rewrites of a graph, each of which keeps its meaning."""

from __future__ import annotations

from functools import partial

from ..builder import Graph
from ..reductions import expand_reductions
from .assemblies import copy_only_borders, fuse_concatenations
from .attention import recognize_attention
from .attention_operands import arrange_attention
from .casts import absorb_casts
from .division import divide_by_constants
from .epilogues import fuse_epilogues
from .fusion import fuse_elementwise, fuse_updates
from .gathering import gather_foreign
from .gelu import recognize_gelu
from .hoisting import hoist_over_views
from .int8 import use_int8_weights
from .inverses import recover_from_activations
from .leaves import join_leaves
from .nests import fuse_nests
from .norms import recognize_norms
from .order import choose_order
from .padding import expand_padding, fold_padding
from .positions import fold_positions
from .recomputing import recompute
from .regrouping import embed_patches_as_rows, gather_rows, join_views
from .rows import fuse_rows
from .scales import fold_scales
from .siblings import join_siblings, split_gates
from .simplify import simplify
from .upsampling import fold_upsampling

PASSES = (
    simplify,
    fold_positions,
    recognize_gelu,
    recognize_norms,
    recognize_attention,
    embed_patches_as_rows,
    join_views,
    arrange_attention,
    gather_rows,
    fuse_rows,
    simplify,  # layers have the same masks
    fold_padding,
    fuse_concatenations,
    hoist_over_views,
    fold_scales,
    use_int8_weights,
    fold_upsampling,
    expand_padding,
    expand_reductions,
    divide_by_constants,
    simplify,
    recover_from_activations,
    fuse_updates,
    partial(fuse_epilogues, broadcasts=False),  # step by step, as far as one further operand allows
    fuse_elementwise,
    split_gates,
    fuse_epilogues,  # whole chains, which may read the producer's value more than once
    join_siblings,
    recompute,
    copy_only_borders,
    absorb_casts,
    choose_order,
    fuse_nests,
    join_leaves,
    gather_foreign,
)


def optimize(graph: Graph) -> None:
    graph.prune()
    for rewrite in PASSES:
        rewrite(graph)

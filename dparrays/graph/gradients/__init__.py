"""Reverse-mode differentiation: one walk over a graph's nodes, from last to first, which adds more nodes.

    walk         finds what depends on the sources, and sums the gradients that reach each value
    formulas     the rules for element-wise steps, from the table of primitives and its `slopes`
    moves        for views, concatenations and gathers
    combining    for reductions, scans and scatters
    operations   for declared operations, with `statistics` for those of the norms

Rules build ordinary nodes, so the passes fuse them and another walk can differentiate them.
"""

from .rules import Flows, NoRuleError
from .walk import gradients

__all__ = ["Flows", "NoRuleError", "gradients"]

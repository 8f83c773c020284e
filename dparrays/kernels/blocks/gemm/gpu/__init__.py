"""A tiled matrix product whose rows and columns are gathered, for convolutions and projections on a GPU.

Each row and each column is a run of adjacent elements, once for every tap. Tables say where they
start and where each result goes, so no im2col buffer is ever made.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .....dtypes import HALF_TYPES, itemsize
from .....lang._hardware import CHUNK_BYTES
from .....layout import Tensor
from .....plan import Plan, round_up
from ...copy import plan_copy
from .kernel import NOWHERE, Column, Job, Tables, Tap
from .tiles import Tile


def operand_type(plan: Plan, x: Tensor, weight: Tensor) -> str:
    return x.dtype if x.dtype == weight.dtype in HALF_TYPES else plan.real


def in_chunks(plan: Plan, tensor: Tensor, dtype: str) -> Tensor:
    """The tensor, or a copy, with a last axis of whole aligned chunks: padded with zeros if need be."""
    chunk, (*outer, depth) = CHUNK_BYTES // itemsize(dtype), tensor.shape
    if tensor.dtype == dtype and tensor.has_vectors(-1, chunk) and min(tensor.strides) >= 0:
        return tensor
    distinct = [size if stride else 1 for size, stride in zip(outer, tensor.strides, strict=False)]
    shape = (*distinct, round_up(depth, chunk))
    with plan.packing(tensor, int(np.prod(shape)), dtype) as memory:
        copy, spare = memory.reshaped(shape), (*distinct, shape[-1] - depth)
        plan_copy(plan, replace(tensor, shape=(*distinct, depth)), replace(copy, shape=(*distinct, depth)))
        if spare[-1]:
            plan_copy(plan, plan.filled(spare), copy.view(spare, copy.strides, depth))
    strides = [stride if size > 1 else 0 for size, stride in zip(distinct, copy.strides, strict=False)]
    return copy.view((*outer, shape[-1]), (*strides, 1))


class JobList:
    """Collects the tables of a product."""

    def __init__(self, tile: Tile) -> None:
        self.width = tile.columns
        self.jobs: list[Job] = []
        self.columns: list[Column] = []
        self.taps: list[Tap] = []

    def add(self, columns: Sequence[Column], taps: Sequence[Tap], phase_d: int = 0, phase_h: int = 0) -> None:
        """Columns that share these taps, in as many jobs as they need."""
        spare = -len(columns) % self.width
        self.jobs += [Job(len(self.taps), len(taps), phase_d, phase_h)] * (
            (len(columns) + spare) // self.width
        )
        self.columns += [*columns, *[columns[0]._replace(phase=NOWHERE)] * spare]
        self.taps += taps

    def tables(self, plan: Plan, extra: Tensor | None = None) -> Tables:
        jobs, columns, taps = (plan.table(entries) for entries in (self.jobs, self.columns, self.taps))
        return Tables._make((jobs, columns, taps, extra or jobs))

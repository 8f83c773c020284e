"""Attention from every kernel, against its formula in float64."""

import math

import numpy as np
import pytest

import dparrays as dpa
from tests.support import FULL, VIEWS, check_into_guarded_out, normal, on_device, results_of, viewed


def oracle(q, k, v, mask=None, causal=False, window=None, lengths=None, scale=None):
    (batch, heads, queries, size), keys = q.shape, k.shape[2]
    y = np.zeros((batch, heads, queries, v.shape[3]))
    masks = np.broadcast_to(True if mask is None else mask, (batch, heads, queries, keys))
    for b, h in np.ndindex(batch, heads):
        length = keys if lengths is None else lengths[b]
        own_k, own_v = (x[b, h // (heads // k.shape[1]), :length].astype(float) for x in (k, v))
        ahead = np.arange(length) - (np.arange(queries)[:, None] + length - queries)
        seen, entries = (
            (abs(ahead) < (window or math.inf)) & ((ahead <= 0) | (not causal)),
            masks[b, h, :, :length],
        )
        with np.errstate(invalid="ignore"):
            scores = q[b, h].astype(float) @ own_k.T * (1 / math.sqrt(size) if scale is None else scale)
            scores = np.where(entries, scores, -np.inf) if entries.dtype == bool else scores + entries
            scores = np.where(seen, scores, -np.inf)
            rows = ~np.isneginf(scores).all(1)
            weights = np.exp(scores[rows] - scores[rows].max(1, keepdims=True, initial=-np.inf))
            y[b, h, rows] = weights / weights.sum(1, keepdims=True) @ own_v
    return y


def column(values, dtype="float32", size=1):
    return on_device(np.repeat(np.array(values, dtype).reshape(1, 1, -1, 1), size, 3))


def expect(expected, *arrays, **options):
    for y in results_of(dpa.attention, *arrays, **options):
        np.testing.assert_allclose(dpa.asnumpy(y).astype(float).ravel(), np.ravel(expected), rtol=5e-6)


def test_a_query_that_sees_no_key_gives_zeros():
    expect(
        [17.310586, 0], column([1, 1]), column([0, 1]), column([10, 20]), mask=[[True, True], [False, False]]
    )


def test_causal_aligns_the_last_query_with_the_last_key():
    expect([6, 14], column([0, 0]), column([0, 0, 0]), column([3, 9, 30]), causal=True)


def test_a_shared_head_serves_adjacent_heads():
    q, k = (on_device(np.ones((1, heads, 1, 1), "float32")) for heads in (4, 2))
    expect([5, 5, 7, 7], q, k, column([5, 7]).reshape(1, 2, 1, 1))


@pytest.mark.parametrize("large", [200, 60000])
def test_scores_may_overflow_float16(large):
    q, k = column([large], "float16", 4), column([large, large * 0.995], "float16", 4)
    expect([3], q, k, column([3, 9], "float16"))


def test_a_caches_unwritten_slots_are_not_read():
    k, v = column([0, 1, np.nan, np.inf]), column([10, 20, np.nan, np.nan])
    expect([17.310586], column([1]), k, v, lengths=[2])


def test_a_window_counts_the_querys_own_key():
    zeros, v = column([0] * 4), column([2, 4, 8, 16])
    expect([2, 3, 6, 12], zeros, zeros, v, causal=True, window=2)
    expect([12], column([0]), zeros, v, causal=True, window=2)
    expect([3, 14 / 3, 28 / 3, 12], zeros, zeros, v, window=2)


def test_a_mask_of_three_axes_starts_at_the_heads():
    q, k = (on_device(np.zeros((2, 2, length, 1), "float32")) for length in (1, 2))
    v = on_device(np.tile(np.float32([[1], [5]]), (2, 2, 1, 1)))
    expect([[1, 5], [1, 5]], q, k, v, mask=[[[True, False]], [[False, True]]])


def draw_mask(rng, kind, shape):
    """Whole blocks of it are hidden or clear, and others are mixed."""
    shape = [
        n if rng.random() < chance else 1 for n, chance in zip(shape, (0.5, 0.5, 0.7, 0.95), strict=True)
    ]
    coarse = rng.integers(0, 3, (*shape[:2], shape[2] // 200 + 1, shape[3] // 200 + 1))
    states = coarse.repeat(200, 2).repeat(200, 3)[:, :, : shape[2], : shape[3]]
    seen = (states == 1) | ((states == 2) & (rng.random(shape) < 0.7))
    return (
        seen if kind == "bool" else np.where(seen, normal(rng, shape) * (states == 2), -np.inf).astype(kind)
    )


def draw(rng, dtype, mask, few, sizes):
    batch, shared, sharing = (int(n) for n in rng.integers(1, (3, 3, 4)))
    queries = int(rng.integers(1, 3) if few else rng.choice([17, 49, 100, 197, 256, 330]))
    keys = int(rng.choice([1, 49, 128, 197, 450, 700, 1500 if few else 512]))
    q = normal(rng, (batch, shared * sharing, queries, sizes[0]), dtype, 2)
    k, v = (normal(rng, (batch, shared, keys, size), dtype) for size in sizes)
    options = {"causal": bool(rng.random() < 0.4)}
    if rng.random() < 0.3:
        options["window"] = int(rng.choice([1, 7, 64, 300]))
    if rng.random() < 0.3:
        options["scale"] = float(rng.choice([0.3, 0.05, 0.1, -0.2, 0]))
    if mask:
        options["mask"] = draw_mask(rng, mask, (*q.shape[:3], keys))
    if rng.random() < 0.4:
        options["lengths"] = rng.integers(0, keys + 1, batch)
        for b, length in enumerate(options["lengths"]):
            k[b, :, length:], v[b, :, length:] = np.inf, np.nan
    return (q, k, v), options


def check(arrays, options, rng):
    views = [str(view) for view in rng.choice([*VIEWS, *["first"] * 6], 5)]
    operands = [viewed(x, view) for x, view in zip(arrays, views, strict=False)]
    given = {name: viewed(x, views[3]) if name == "mask" else x for name, x in options.items()}
    check_into_guarded_out(
        dpa.attention, operands, given, oracle(*arrays, **options), arrays[0].dtype, views[4]
    )


KINDS = [
    ("float32", None, False, (64, 64)),
    ("float32", "bool", True, (40, 24)),
    ("float16", "float16", False, (21, 150)),
    *FULL
    * [
        (dtype, mask, few, sizes)
        for dtype in ("float16", "float32", "float64")
        for mask, sizes in ((None, (128, 128)), ("bool", (64, 64)), ("float32", (80, 33)), (None, (256, 256)))
        for few in (False, True)
    ],
]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_kernel_matches_the_oracle(kind):
    rng = np.random.default_rng(KINDS.index(kind))
    for _ in range(24 if FULL else 10):
        check(*draw(rng, *kind), rng)

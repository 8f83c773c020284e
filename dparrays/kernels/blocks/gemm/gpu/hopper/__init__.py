"""The matrix products on NVIDIA's Hopper GPUs, with copies by the TMA and arithmetic by `wgmma`.

    ring, tile, boxes        a work-group's roles and stages, its shape, and what the TMA copies
    kernel, product          the loop nest of a `Product`, and its plan
      tiling, packing          the choice of a tile, and the layout of the weights
      arithmetic, results      the split of float32, and the epilogue
      fallback                 plain sums for totals that a zero has made NaN
    outer_products           a weight's gradient in half precision, whose tile `outer_tiling` chooses
    gathered                 `wgmma` for the gradients that that leaves, on the portable pipeline

A warpgroup is 128 items, which multiply together. A strip is the 64 rows of one `wgmma`. A tile's rows are
a box of positions. A patch is what x has for a box and some taps, and a panel is one tap's weights for a
tile and a block of k. A stage is local memory for a patch and its panels.

Products that would leave a tile empty change their form first: see `merged_groups` (small groups),
`../unfolding.py` (few inputs), `folding.py` (few outputs in many phases) and `../ragged.py` (sequences).
"""

from .product import plan_product, refuse

__all__ = ["plan_product", "refuse"]

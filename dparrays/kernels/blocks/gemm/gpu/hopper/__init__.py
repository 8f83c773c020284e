"""The matrix products on NVIDIA's Hopper GPUs, with copies by the TMA and arithmetic by `wgmma`.

    ring, tile, boxes        a work-group's roles and stages, its shape, and what the TMA copies
    kernel, product          the loop nest of a `Product`, and its plan
      tiling, packing          the choice of a tile, and the layout of the weights
      arithmetic, results      the split of float32, and the epilogue
    outer_products           a weight's gradient in half precision, whose tile `outer_tiling` chooses
    gathered                 `wgmma` for the gradients that that leaves, on the portable pipeline

Products that would leave a tile empty change their form first: see `diagonal.py` (small groups),
`../unfolding.py` (few inputs), `folding.py` (few outputs in many phases) and `../ragged.py` (sequences).
"""

from .product import plan_product, refuse

__all__ = ["plan_product", "refuse"]

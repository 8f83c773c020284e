"""The GPU's GEMM. Convolutions, `linear` and the LSTM describe theirs as a `Product`.

`pipeline.py` is the loop over k, and `tiles.py` its arithmetic. `gathered.py` gives it a loader and an
epilogue for the product itself, and `outer_products.py` for its weight's gradient. `hopper/` is a second
back end for both. `unfolding.py` and `ragged.py` prepare x, and `splits.py` adds up a gradient's parts.
"""

from .....planning.plan import Plan
from . import hopper
from .gathered import plan_gathered
from .outer_products import plan_outer_products
from .product import Product, over_steps

__all__ = ["Product", "hopper", "over_steps", "plan_gathered", "plan_outer_products", "plan_product"]


def plan_product(plan: Plan, product: Product) -> None:
    """With the best back end that takes it."""
    (plan_gathered if hopper.refuse(product, plan.device) else hopper.plan_product)(plan, product)

"""Element-wise arithmetic: the table of primitives, formulas over it, and the activations."""

"""Each operation's kernels with the plans that launch them, and the pieces that they share.

A kernel takes a work item, pointers, and one named tuple `s` of sizes. What its factory's closure
holds is compiled in; batch, image size and sequence length are always in `s`.
"""

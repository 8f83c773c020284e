"""The matrix product on a CPU, C = A B, in BLIS's terms.

    for each K block:                         # at most KC deep, so that its part of B stays in cache
        for each MR rows of A:                # the macro-kernel
            tile = 0                          # MR x NR, in registers
            for each K segment of the block:  # a stretch of K over which A and B are evenly spaced
                for k in segment:             # the microkernel
                    tile += outer(A[rows, k], B[k, :NR])
            epilogue(tile)

Each k takes MR * NR multiply-adds, and loads MR + NR values. B is one panel of NR adjacent columns,
usually packed. A is read where it lies, so an index table of its rows and a list of K segments make an
implicit GEMM. Each K block's sum starts from zero, which keeps a long float32 sum from drifting.

`kernel` has these loops, `schedule` cuts K on the host, `packing` makes panels, `sharing` estimates how
cores share the work, and `products` and `outer_products` plan whole products, whose `rows` may lie anywhere.
With `pairs`, the same loops multiply 16-bit integers.
"""

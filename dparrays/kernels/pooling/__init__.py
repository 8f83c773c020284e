"""The kernels of pooling and unpooling.

average, maximum    as stencils, or as reductions if one window covers the image
choice              which of those kernels takes a call
reference           as formulas
unpooling           max unpooling, with `gpu_unpooling`
"""

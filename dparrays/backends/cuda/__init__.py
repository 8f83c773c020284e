"""NVIDIA devices: numba-cuda compiles, the driver launches, and CuPy or PyTorch allocates."""

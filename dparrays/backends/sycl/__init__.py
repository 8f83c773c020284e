"""OpenCL and Level Zero devices, through numba-dpex, dpctl and dpnp."""

"""Plain data: a device's description, the choice of a kernel, its launches, and the cores it may use."""

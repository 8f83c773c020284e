"""The matrix product, for each kind of device."""

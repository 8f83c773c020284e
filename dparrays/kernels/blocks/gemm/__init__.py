"""The matrix product: in tiles for each kind of device, and `thin` where memory sets its speed."""

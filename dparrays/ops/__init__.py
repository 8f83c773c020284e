"""A module for each operation: its public function, its checks and its shape rules."""

"""Winograd's fast convolution on the CPU."""

"""Kernels of paged attention."""

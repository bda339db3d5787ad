"""Kernels of dense projections and norms."""

"""Kernels of the gated delta net (GDN)."""

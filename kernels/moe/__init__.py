"""Kernels of the router, the experts and Moray's own transport."""

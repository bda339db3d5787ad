"""Implementations of the Experts protocol."""

"""Implementations of the Transport protocol."""

"""Benchmarks behind `moray bench`."""

"""Speculative decoding: steps that yield several tokens a sequence, and the very tokens of plain decoding."""

"""Sparse attention: an indexer scores a row's tokens, and the row attends to the best of them."""

"""Expert placement: the table `[layer, rank, slot] -> expert`, with -1 for an empty slot."""

"""Random placements and loads."""

import numpy as np


def random_placement(rng, layers, experts, ranks, slots, full=False):
    """Every expert somewhere, none twice on a rank; other slots hold replicas or, unless `full`, nothing."""
    table = np.full((layers, ranks, slots), -1)
    for layer in table:
        layer.flat[rng.permutation(layer.size)[:experts]] = np.arange(experts)
        for rank, slot in np.argwhere(layer < 0):
            absent = np.setdiff1d(np.arange(experts), layer[rank])
            if len(absent) and (full or rng.random() < 0.7):
                layer[rank, slot] = rng.choice(absent)
    return table


def random_shape(rng):
    """Layers, experts, ranks and slots."""
    experts, ranks = int(rng.integers(1, 25)), int(rng.integers(1, 10))
    return int(rng.integers(1, 4)), experts, ranks, -(-experts // ranks) + int(rng.integers(0, 4))


def random_load(rng, layers, experts):
    """From even to all on one expert, with idle experts and layers, in any unit."""
    load = rng.lognormal(0, rng.choice([0, 0.3, 1, 5]), (layers, experts)) * 10.0 ** rng.integers(-30, 30)
    return load * (rng.random((layers, experts)) < rng.choice([0.1, 0.8, 1, 1]))


def assert_servable(table, experts):
    for layer in table:
        assert set(layer.ravel().tolist()) - {-1} == set(range(experts))
        for own in layer:
            assert len(set(own[own >= 0].tolist())) == (own >= 0).sum()

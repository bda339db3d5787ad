"""Random placements and loads, and how to judge a placement."""

import numpy as np

from moray.eplb.placement import balance, rank_load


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


def random_samples(rng, load):
    """`load` in a few parts, from alike to unrelated, some of them empty."""
    parts = rng.lognormal(0, rng.choice([0, 0.3, 5]), (rng.integers(1, 40), *load.shape))
    parts[1:] *= rng.random((len(parts) - 1, len(load), 1)) < 0.8
    return load * (parts / parts.sum(0))


def topical_samples(rng, topics, count):
    """Each sample is one of `topics[topics, layers, experts]`, in proportions that differ from call to call."""
    return topics[rng.choice(len(topics), count, p=rng.dirichlet(np.full(len(topics), 4)))]


def score(load, table):
    return balance(rank_load(load, table))


def assert_servable(table, experts):
    for layer in table:
        assert set(layer.ravel().tolist()) - {-1} == set(range(experts))
        for own in layer:
            assert len(set(own[own >= 0].tolist())) == (own >= 0).sum()

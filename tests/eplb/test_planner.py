import time
import timeit

import numpy as np
import pytest

from moray.eplb import plan_placement
from moray.eplb.placement import arrivals, initial_placement, rank_load
from moray.errors import MorayError
from tests.eplb.tables import (
    assert_servable,
    random_load,
    random_placement,
    random_samples,
    random_shape,
    score,
    topical_samples,
)
from tests.work import counting_work


def test_measures():
    table = np.array([[[0, 1, -1], [0, 2, 3]]])
    assert rank_load([[10, 1, 2, 8]], table).tolist() == [[6, 15]]
    assert score([[10, 1, 2, 8]], table) == 0.7
    assert arrivals(table, np.array([[[1, 0, 3], [-1, 2, 1]]])).tolist() == [[[0, 0, 1], [0, 0, 1]]]


@pytest.mark.filterwarnings("error")
def test_invariants():
    for seed in range(300):
        rng = np.random.default_rng(seed)
        layers, experts, ranks, slots = shape = random_shape(rng)
        old, load = random_placement(rng, *shape), random_load(rng, layers, experts)
        nodes = rng.integers(0, 3, ranks) if seed % 2 else None
        given = random_samples(rng, load) if seed % 3 else load
        old.flags.writeable = given.flags.writeable = False
        new = plan_placement(given, old, nodes=nodes)
        assert new.shape == (layers, ranks, slots) and new.dtype == np.int64
        assert_servable(new, experts)
        assert np.array_equal(new, plan_placement(given, old, nodes=nodes))
        assert np.array_equal(arrivals(old, new), (new != old) & (new >= 0)), "an expert changed slots within a rank"
        for layer in np.flatnonzero((old >= 0).any(2).all(1) & (old != new).any((1, 2))):
            one = slice(layer, layer + 1)
            assert score(load[one], new[one]) >= score(load[one], old[one]) + 0.02


@pytest.mark.filterwarnings("error")
def test_any_ranks_may_be_lost_or_new():
    for seed in range(300):
        rng = np.random.default_rng(seed)
        layers, experts, ranks, slots = shape = random_shape(rng)
        survivors = random_placement(rng, *shape)[:, rng.random(ranks) < 0.6]
        fresh = max(-(-experts // slots) - survivors.shape[1], 0) + int(rng.integers(0, 3))
        old = np.concatenate([survivors, np.full((layers, fresh, slots), -1)], 1)
        load = random_load(rng, layers, experts)
        new = plan_placement(random_samples(rng, load) if seed % 2 else load, old)
        assert_servable(new, experts)
        assert np.array_equal(arrivals(old, new), (new != old) & (new >= 0))


def test_a_lost_rank_costs_few_moves_and_a_new_one_takes_its_share():
    load = np.random.default_rng(0).lognormal(0, 0.6, (8, 32))
    eight = plan_placement(load, initial_placement(8, 32, 8, 8))
    seven = plan_placement(load, eight[:, 1:])
    assert score(load, seven) > 0.94
    assert arrivals(eight[:, 1:], seven).mean() < 0.3  # the lost experts alone are over 0.1
    rejoined = plan_placement(load, np.concatenate([seven, np.full((8, 1, 5), -1)], 1))
    assert score(load, rejoined) > 0.94
    assert (rejoined[:, -1] >= 0).all()


def test_a_hot_expert_is_replicated():
    load = np.array([[100, 1, 1, 1, 1, 1, 1, 1]])
    new = plan_placement(load, initial_placement(1, 8, 4, 4))
    assert (new == 0).sum() == 4


def test_experts_that_rise_together_are_kept_apart():
    old = initial_placement(1, 4, 2)
    for swing, apart in ([3, -3, 3, -3], 2), ([3, -3, -3, 3], 3):
        samples = np.array([12, 12, 8, 8]) + np.outer([1, -1] * 8, swing)
        for rank in plan_placement(samples[:, None], old)[0]:
            assert (0 in rank) == (1 not in rank) == (apart not in rank)


def test_samples_of_one_mix_plan_like_their_sum():
    load, old = np.random.default_rng(0).lognormal(0, 0.6, (8, 32)), initial_placement(8, 32, 8, 8)
    plain = plan_placement(load, old)
    assert np.array_equal(plan_placement([0 * load, load, 0 * load], old), plain)
    assert score(load, plan_placement([load, 100 * load, 3 * load] * 8, old)) > score(load, plain) - 0.01


def test_a_plan_from_samples_serves_later_windows_better():
    rng = np.random.default_rng(0)
    topics, old = rng.lognormal(0, 0.6, (4, 24, 32)), initial_placement(24, 32, 8, 8)
    samples, *later = (topical_samples(rng, topics, 32) for _ in range(21))
    plain, hedged = (
        np.mean([score(window.sum(0), new) for window in later])
        for new in (plan_placement(samples.sum(0), old), plan_placement(samples, old))
    )
    assert hedged > plain + 0.03


def test_even_and_idle_layers_are_left_alone():
    old = initial_placement(3, 8, 4, 4)
    new = plan_placement([[5] * 8, [0] * 8, [9, 9, 1, 1, 1, 1, 1, 1]], old)
    assert np.array_equal(new[:2], old[:2])
    assert not np.array_equal(new[2], old[2])


def test_a_second_copy_on_a_rank_is_cleared():
    assert plan_placement([[1, 1]], [[[0, 0], [1, 1]]]).tolist() == [[[0, -1], [1, -1]]]


def test_copies_stay_within_a_node_where_they_can():
    first, second = np.random.default_rng(0).lognormal(0, 0.5, (2, 16, 64))
    old = plan_placement(first, initial_placement(16, 64, 16, 16))
    nodes = np.repeat(["a", "b"], 8)

    def remote(new):
        return arrivals(old.reshape(16, 2, -1), new.reshape(16, 2, -1)).sum()

    blind, aware = plan_placement(second, old), plan_placement(second, old, nodes=nodes)
    assert remote(aware) < 0.8 * remote(blind)
    assert score(second, aware) > score(second, blind) - 0.01


@pytest.mark.parametrize(
    ("load", "table", "nodes", "message"),
    [
        ([[1, 1, 1]], [[[0], [1]]], None, "2 ranks of 1 slots cannot hold 3 experts"),
        ([1, 1], [[[0], [1]]], None, r"\[layers, experts\]"),
        (np.ones((0, 1, 2)), [[[0], [1]]], None, r"\[samples, layers, experts\]"),
        ([[1, 1]], [[0], [1]], None, r"\[layers, ranks, slots\]"),
        ([[1, 1]], [[[0, 1], [1]]], None, "as many slots"),
        ([[1, 1]] * 2, [[[0], [1]]], None, "2 layers"),
        ([[1, np.nan]], [[[0], [1]]], None, "finite"),
        ([[1, -1]], [[[0], [1]]], None, "not negative"),
        ([[1, 1]], [[[0], [2]]], None, "rank 1 holds expert 2"),
        ([[1, 1]], [[[0], [1.5]]], None, "whole numbers"),
        ([[1, 1]], [[[0], [1]]], [0], "each of the 2 ranks"),
    ],
)
def test_bad_arguments(load, table, nodes, message):
    with pytest.raises(MorayError, match=message):
        plan_placement(load, table, nodes=nodes)


def large_change(ranks, redundant, samples):
    """A new load for 58 layers of 256 experts, in so many samples, and the placement for the load before it."""
    rng = np.random.default_rng(0)
    first, second = rng.lognormal(0, 0.8, (2, 58, 256))
    old = plan_placement(first, initial_placement(58, 256, ranks, redundant))
    parts = rng.lognormal(0, 0.3, (samples, 58, 256))
    return second * (parts / parts.sum(0)), old


@pytest.mark.parametrize(("ranks", "redundant", "least"), [(32, 32, 0.97), (320, 64, 0.53)])
@pytest.mark.parametrize("samples", [1, 64])
def test_a_large_model_is_planned_with_little_work(ranks, redundant, least, samples):
    """The search takes all layers and candidates at once in NumPy, so lines count its rounds, and bytes their size."""
    load, old = large_change(ranks, redundant, samples)
    with counting_work() as work:
        new = plan_placement(load, old)
    print(f"{ranks} ranks, {samples} samples: {work}")
    assert work.lines < 45_000 and work.allocated < 1.5e9  # each about 1.5 times what it takes
    assert score(load.sum(0), new) > least


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "redundant", "seconds"), [(32, 32, 1), (320, 64, 3)])
@pytest.mark.parametrize("samples", [1, 64])
def test_a_large_model_is_planned_quickly(ranks, redundant, seconds, samples):
    load, old = large_change(ranks, redundant, samples)
    new = plan_placement(load, old)
    took = min(timeit.repeat(lambda: plan_placement(load, old), timer=time.thread_time, repeat=3, number=1))
    moved = arrivals(old, new).mean()
    print(f"{ranks} ranks, {samples} samples: {took:.2f} s, balance {score(load.sum(0), new):.3f}, {moved:.1%} moved")
    assert took < seconds

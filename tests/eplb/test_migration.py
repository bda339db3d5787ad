from collections import Counter

import numpy as np

from moray.eplb.migration import Copy, plan_rounds, plan_steps
from moray.eplb.placement import arrivals
from tests.eplb.tables import assert_servable, random_placement, random_shape


def test_rounds_fit_the_staging_buffer_and_never_lose_an_expert():
    for seed in range(400):
        rng = np.random.default_rng(seed)
        shape, staging = random_shape(rng), int(rng.choice([1, 1, 2, 5, 100]))
        old, new = random_placement(rng, *shape), random_placement(rng, *shape)
        table, memory = old.copy(), old.copy()
        rounds = plan_rounds(old, new, staging)
        for round_ in rounds:
            assert max(Counter(copy.target for copy in round_.copies).values(), default=0) <= staging
            staged = [table[copy.layer, copy.source, copy.source_slot] for copy in round_.copies]
            for copy, expert in zip(round_.copies, staged, strict=True):
                assert copy.source != copy.target
                memory[copy.layer, copy.target, copy.target_slot] = expert
            for layer, rows in round_.tables.items():
                table[layer] = rows
            assert_servable(table, shape[1])
            assert np.array_equal(memory[table >= 0], table[table >= 0])
        assert np.array_equal(np.sort(table), np.sort(new))
        assert sum(len(round_.copies) for round_ in rounds) == arrivals(old, new).sum()


def test_another_order_of_slots_is_no_migration():
    assert plan_rounds(np.array([[[0, 1], [2, -1]]]), np.array([[[1, 0], [-1, 2]]]), 1) == []


def test_the_source_is_on_the_same_node_if_one_is():
    old, new = np.array([[[0], [0], [-1]]]), np.array([[[0], [0], [0]]])
    assert plan_rounds(old, new, 1, "aba")[0].copies == [Copy(0, 0, 0, 2, 0)]
    assert plan_rounds(old, new, 1, "abb")[0].copies == [Copy(0, 1, 0, 2, 0)]


def test_steps_keep_the_budget_and_carry_every_byte_once():
    for seed in range(100):
        rng = np.random.default_rng(seed)
        copies = [Copy(layer, source, 0, target, 0) for layer, source, target in rng.integers(0, 4, (9, 3)).tolist()]
        *sizes, budget = rng.integers(1, 60, 5).tolist()
        seen = np.zeros((len(copies), 60), int)
        for pieces in plan_steps(copies, sizes, budget):
            flow = np.zeros((4, 4), int)
            for index, start, stop in pieces:
                seen[index, start:stop] += 1
                flow[copies[index].source, copies[index].target] += stop - start
            assert 0 < max(flow.sum(0).max(), flow.sum(1).max()) <= budget
        assert (seen == (np.arange(60) < [[sizes[copy.layer]] for copy in copies])).all()

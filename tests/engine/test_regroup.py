"""Ranks that leave a group and form another keep their requests and their caches."""

import random

import numpy as np
import pytest

from moray.eplb.placement import check_placement, initial_placement, spread
from tests.checkpoints import assert_greedy_matches, oracle, random_prompt, reference_logprobs
from tests.engine.standins import as_on_a_gpu
from tests.ranks import Engines, request


def count_rows(engine):
    forward = engine.runner.forward

    def counted(chunks, *arguments):
        engine.rows = getattr(engine, "rows", 0) + sum(chunk.end - chunk.start for chunk in chunks)
        return forward(chunks, *arguments)

    engine.runner.forward = counted


@pytest.mark.parametrize(
    ("family", "transport", "ahead"), [("granite", "naive", False), ("gpt_oss", "alltoall", True)], ids=str
)
def test_requests_go_on_from_their_cache_as_ranks_are_lost(tiny, family, transport, ahead):
    def prepare(engine):
        count_rows(engine)
        if ahead:
            as_on_a_gpu(engine)

    folder, flags = tiny(family), {"all2all_backend": transport, "max_num_batched_tokens": 24}
    running = [request(random_prompt(60 + seed, seed), 90) for seed in range(3)]
    later = [request(random_prompt(200, 9), 4, prompt_logprobs=0), request(random_prompt(200, 9), 4)]
    with Engines(folder, 3, after=prepare, enable_prefix_caching=ahead, **flags) as engines:
        engines.submit(running, 1)
        engines.outputs(running[-1], 3)
        engines.regroup([], engines.info.placement[:, ::-1, ::-1].copy())
        engines.submit(later, 1)
        engines.outputs(running[-1], 8)
        for lost, size in ((0, 2), (2, 1)):
            engines.regroup([lost], spread(engines.info.placement, size))
            assert engines.call(lambda engine: len(engine.scheduler.running), 1)
        results = [engines.outputs(item) for item in running + later]
        rows = engines.call(lambda engine: engine.rows, 1)
    for item, result in zip(running + later, results, strict=True):
        assert len(result.tokens) == item.max_tokens
        assert_greedy_matches(oracle(folder), item.tokens, result.tokens, result.logprobs)
    expected = reference_logprobs(oracle(folder), later[0].tokens)[range(199), later[0].tokens[1:]]
    assert [entry.chosen for entry in results[3][0].prompt_logprobs] == pytest.approx(expected.tolist(), abs=1e-3)
    needed = sum(len(item.tokens) + item.max_tokens for item in running + later)
    assert rows <= needed + 2 * 2 * 24, "each loss costs two steps at most"


def test_spreading_over_other_ranks_keeps_every_expert_and_moves_few():
    rng = random.Random(0)
    for _ in range(100):
        experts, redundant = rng.randint(9, 40), rng.choice([0, 0, 5, 60])
        before, after = rng.randint(1, 9), rng.randint(1, 9)
        old = initial_placement(2, experts, before)
        new = check_placement(spread(old, after, redundant), experts)
        counts = (new >= 0).sum(2)
        assert new.shape[1] == after and counts.max() - counts.min() <= 1
        for rank in range(min(before, after)):
            kept = np.intersect1d(old[0, rank], new[0, rank])
            assert (kept >= 0).sum() == min(counts[0, rank], (old[0, rank] >= 0).sum())


def test_a_survivor_gives_back_what_its_last_group_shared(tiny):
    def share_memory(engine):
        held = engine.held = getattr(engine, "held", [])
        held.append(size := engine.group.size)
        engine.group.shared_memory.callback(held.remove, size)

    with Engines(tiny("granite"), 2, after=share_memory) as engines:
        assert engines.call(lambda engine: engine.held) == [2]
        engines.regroup([1], spread(engines.info.placement, 1))
        assert engines.call(lambda engine: engine.held) == [1]

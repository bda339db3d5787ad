"""Speculation on a GPU, where each step is really queued before the last one's drafts are counted."""

from functools import partial
from unittest import mock

import pytest
import torch

from moray.eplb.placement import spread
from tests.checkpoints import assert_within_bf16_error, random_prompt
from tests.engine.speculation.standins import never_ready
from tests.engine.speculation.test_same_tokens import (
    FLAGS,
    PAIRS,
    PATCHY,
    RIGHT,
    WRONG,
    assert_nothing_is_held,
    counts,
    drawn,
    foretell,
    lagged,
    plain,
    requests,
    speculating,
)
from tests.engine.test_gpu import count_compiles
from tests.ranks import Engines, request

pytestmark = pytest.mark.gpu
MORE = [("mtp", "deepseek"), ("mtp", "glm5")]


@pytest.mark.parametrize(("method", "family"), [*PAIRS, *MORE, ("eagle3", "glm5")])
def test_the_same_bits_at_each_depth(drafted, method, family):
    folder, config = drafted(method, family)
    expected = plain(folder, device="cuda")
    with speculating(folder, config, device="cuda", after=never_ready) as engines:
        for lies in None, RIGHT, WRONG, PATCHY:
            if lies:
                engines.call(partial(foretell, expected, lies))
            for depth in range(1, 6):
                engines.call(lambda engine, depth=depth: setattr(engine, "fixed_depth", depth))
                assert list(map(drawn, engines.generate(requests()))) == expected
            assert lagged(engines) if lies else counts(engines)[1]
        totals = engines.call(lambda engine: engine.totals)
        assert totals.graph_steps == totals.steps
        assert_nothing_is_held(engines)


@pytest.mark.parametrize(("method", "family"), PAIRS)
def test_the_same_bits_on_three_ranks_and_across_a_killed_one(drafted, method, family):
    folder, config = drafted(method, family)
    expected = plain(folder, device="cuda")
    flags = {"device": "cuda", "gpus_per_rank": 0.3, "all2all_backend": "alltoall"}
    with speculating(folder, config, 3, after=never_ready, **flags) as engines:
        for depth in range(5, 0, -1):
            for rank in range(3):
                engines.call(lambda engine, depth=depth: setattr(engine, "fixed_depth", depth), rank)
            engines.submit((batch := requests())[:5], 0)
            engines.submit(batch[5:], 1)  # the last rank is idle
            assert [drawn(engines.outputs(one)) for one in batch] == expected
        for rank in range(3):
            engines.call(lambda engine: setattr(engine, "fixed_depth", 3), rank)
        engines.submit(batch := requests())
        engines.outputs(batch[1], 3)
        engines.regroup([1], spread(engines.info.placement, 2))
        assert [drawn(engines.outputs(one)) for one in batch] == expected
        assert counts(engines)[1]
        assert_nothing_is_held(engines)


@pytest.mark.parametrize(("method", "family"), PAIRS)
def test_the_same_bits_at_the_depths_that_it_chooses(drafted, method, family):
    """Two tokens soon repeat, and at this temperature the shared noise makes a draft model right."""
    folder, config = drafted(method, family)
    params = {"temperature": 1, "logit_bias": {7: 100, 8: 100}} if method == "ngram" else {"temperature": 50}

    def replies(engines):
        batches = ([request([seed], 600, seed=seed, **params) for seed in range(size)] for size in (1, 6))
        return [drawn(result) for batch in batches for result in engines.generate(batch)]

    with Engines(folder, device="cuda", **FLAGS) as engines:
        expected = replies(engines)
    with Engines(folder, device="cuda", speculative_config=config, **FLAGS) as engines:
        assert replies(engines) == expected
        assert counts(engines)[1]
        assert_nothing_is_held(engines)


@pytest.mark.parametrize(("method", "family"), [("eagle3", "gpt_oss"), ("mtp", "qwen35")])
def test_one_long_pass_fills_the_cache_as_a_pass_for_each_step_does(drafted, method, family):
    folder, config = drafted(method, family)
    length, flags = 1500, {"device": "cuda", "max_num_batched_tokens": 8192, "kv_cache_memory_bytes": 1 << 27}

    def cache(*, waits):
        """As it is before the first drafts. In either order of the cache, the padding page lies in what is cut off."""

        def after(engine):
            never_ready(engine)
            drafter, engine.caches, engine.scheduler.token_budget = engine.drafter, [], 2048
            offer, guess, cache = drafter.offer, drafter.runner.guess, drafter.runner.attention.cache.zero_()
            drafter.offer = lambda chunk, *rest: offer(chunk, *rest) if chunk.start > length + 8 else 0
            drafter.runner.guess = lambda *rest: engine.caches.append(cache.clone()) or guess(*rest)
            if not waits:
                drafter._backlog.may_wait = lambda _: False
            drafter._backlog.take = engine.take = mock.Mock(wraps=drafter._backlog.take)

        with speculating(folder, config, depth=2, after=after, **flags) as engines:
            engines.generate([request(random_prompt(length, seed), 16, seed=seed) for seed in range(4)])
            assert engines.call(lambda engine: engine.take.call_count) == waits
            return engines.call(lambda engine: engine.caches[0][:, :, 2:].float().cpu())

    at_once = cache(waits=False)
    assert at_once.abs().max() > 0.5
    torch.testing.assert_close(cache(waits=True), at_once, atol=0.02, rtol=0.02)


@pytest.mark.parametrize(("method", "family"), [("eagle3", "gpt_oss"), ("mtp", "qwen35"), *MORE])
def test_the_usual_kernels_match_transformers_and_nothing_is_compiled_once_ready(drafted, method, family):
    """At this temperature some drafts of a random model are right. The longest contexts are split among blocks."""
    folder, config = drafted(method, family)
    flags = {"device": "cuda", "max_num_seqs": 24, "max_num_batched_tokens": 512, "moe_activations": "bf16"}

    def after(engine):
        never_ready(engine)
        count_compiles(engine)

    sequences, config = [], config | {"num_speculative_tokens": 3}
    with Engines(folder, speculative_config=config, after=after, kv_cache_memory_bytes=1 << 28, **flags) as engines:
        for size, length in (1, 1), (1, 120), (5, 1200), (17, 48):
            batch = [request(random_prompt(length + seed), 40, seed=seed, temperature=9) for seed in range(size)]
            results = engines.generate(batch)
            sequences += [(one.tokens + out.tokens, out.logprobs) for one, out in zip(batch, results, strict=True)]
        guessed, accepted = counts(engines)
        assert guessed / 10 < accepted < guessed and engines.call(lambda engine: engine.compiled) == []
    assert_within_bf16_error(folder, sequences, "cuda")

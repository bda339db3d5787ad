"""Under --deterministic, tokens and logprobs have the bits of plain decoding, whatever is drafted."""

import random
from array import array
from dataclasses import replace
from functools import cache, partial

import pytest

from moray.engine.sampling.sampler import Samples
from moray.eplb.placement import spread
from tests.checkpoints import random_prompt
from tests.engine.speculation.standins import Prophet, ahead, padded
from tests.ranks import Engines, request

FLAGS = {"deterministic": True, "max_num_seqs": 8, "max_num_batched_tokens": 48}
PAIRS = [("ngram", "gpt_oss"), ("mtp", "qwen35"), ("eagle3", "gpt_oss")]
RIGHT, WRONG, PATCHY = (lambda at: False), (lambda at: True), (lambda at: at % 7 in (2, 3))
repeats = partial(pytest.param, marks=pytest.mark.slow)  # a case whose parts other cases cover


def requests():
    """Their prompts share pages. At a high temperature the shared noise makes even a random draft model right."""
    settings = [
        {"temperature": 0, "logprobs": 2, "prompt_logprobs": 0},
        {"temperature": 9, "logprobs": None},
        {"temperature": 6, "top_k": 150, "top_p": 0.95, "logprobs": 40},
        {"temperature": 6, "presence_penalty": 2, "frequency_penalty": 2, "repetition_penalty": 3},
        {"logit_bias": {7: 100}, "stop_ids": [7], "min_tokens": 9},
        {"grammar": "start: /([0-9][xy]){9}/", "frequency_penalty": 1, "logprobs": 2},
        {"temperature": 50},
    ]
    *others, last = (
        request(random_prompt(20) + [seed] * seed, 24 - seed, seed=seed, **{"temperature": 1} | params)
        for seed, params in enumerate(settings)
    )
    return [*others, replace(last, allowed_ids=array("i", [7, 8, 9]), bad_words=((7, 7), (8, 9, 8)))]


def drawn(result):
    return [(output.token, output.logprobs, output.prompt_logprobs, output.finish) for output in result]


@cache
def plain(folder, **flags):
    with Engines(folder, enable_prefix_caching=False, **FLAGS | flags) as engines:
        return list(map(drawn, engines.generate(requests())))


def speculating(folder, config, ranks=1, depth=5, **flags):
    return Engines(folder, ranks, speculative_config=config | {"num_speculative_tokens": depth}, **FLAGS | flags)


def foretell(expected, lies, engine):
    texts = {one.seed: one.tokens + [token for token, *_ in run] for one, run in zip(requests(), expected, strict=True)}
    engine.drafter = Prophet(engine, texts, lies)


def counts(engines, ranks=1):
    totals = [engines.call(lambda engine: engine.totals, rank) for rank in range(ranks)]
    return sum(one.draft_tokens for one in totals), sum(sum(one.accepted_by_position) for one in totals)


def lagged(engines, rank=0):
    """How often a `Prophet` was asked for drafts before its last ones were counted."""
    return engines.call(lambda engine: engine.drafter.lagged, rank)


def assert_nothing_is_held(engines):
    def held(engine):
        owners = filter(None, [engine.scheduler, engine.scheduler.states])
        return sum(owner.pool.size - owner.pool.free for owner in owners)

    assert engines.call(held) == 0


@pytest.mark.parametrize(
    ("method", "family", "ranks"),
    [
        ("ngram", "gpt_oss", 1),
        ("mtp", "qwen35", 1),
        repeats("eagle3", "gpt_oss", 1),
        *(repeats(*pair, 3) for pair in PAIRS),
    ],
)
def test_at_each_depth_with_its_own_drafts_and_with_right_and_wrong_ones(drafted, method, family, ranks):
    folder, config = drafted(method, family)
    expected = plain(folder)
    with speculating(folder, config, ranks, after=padded) as engines:

        def run(depth):
            """The last rank is idle, and the sequences of the others reach their limits at different steps."""
            before, batch = counts(engines, ranks), requests()
            for rank in range(ranks):
                engines.call(lambda engine: setattr(engine, "fixed_depth", depth), rank)
            engines.submit(batch[:5], 0)
            engines.submit(batch[5:], ranks // 2)
            assert [drawn(engines.outputs(one)) for one in batch] == expected
            return [now - then for now, then in zip(counts(engines, ranks), before, strict=True)]

        own = [run(depth) for depth in range(1, 6)]
        assert all(0 < accepted < guessed for guessed, accepted in own)
        for lies, depth in (RIGHT, 5), (WRONG, 2):
            for rank in range(ranks):
                engines.call(partial(foretell, expected, lies), rank)
            guessed, accepted = run(depth)
            assert guessed > 50 and (accepted >= guessed - 2 * depth if lies is RIGHT else not accepted)
            assert lagged(engines)
        totals = engines.call(lambda engine: engine.totals)
        assert totals.graph_steps == totals.steps
        assert_nothing_is_held(engines)


@pytest.mark.parametrize(("method", "family"), [("ngram", "qwen35"), ("mtp", "deepseek"), ("eagle3", "gpt_oss")])
def test_across_a_killed_rank(drafted, method, family):
    folder, config = drafted(method, family)
    expected = plain(folder)

    def after(engine):
        padded(engine, whole_rows=4)  # so larger steps run their all2alls between graphs
        foretell(expected, PATCHY, engine)

    with speculating(folder, config, 3, depth=3, after=after) as engines:
        assert len(engines.info.placement) == {"ngram": 3, "mtp": 2 + 1, "eagle3": 2}[method]
        engines.submit(batch := requests())
        engines.outputs(batch[1], 3)
        engines.regroup([1], spread(engines.info.placement, 2))
        assert [drawn(engines.outputs(one)) for one in batch] == expected
        assert_nothing_is_held(engines)


@pytest.mark.parametrize(
    ("method", "family", "flags"),
    [
        ("ngram", "llama4", {"enable_dbo": True, "dbo_prefill_token_threshold": 8, "data_parallel_size": 2}),
        ("ngram", "qwen35", {"enable_dbo": True, "dbo_prefill_token_threshold": 4, "data_parallel_size": 2}),
        ("mtp", "glm5", {"max_model_len": 44}),
        repeats("mtp", "glm4", {"tensor_parallel_size": 2}),
        ("eagle3", "qwen3", {"tensor_parallel_size": 2}),
    ],
)
def test_with_micro_batches_and_under_tp(drafted, method, family, flags):
    folder, config = drafted(method, family)
    with speculating(folder, config, depth=3, after=ahead, **flags) as engines:
        assert list(map(drawn, engines.generate(requests()))) == plain(folder, **flags)
        assert counts(engines)[1]


@pytest.mark.parametrize(("method", "family", "room"), [("eagle3", "gpt_oss", 14 << 15), ("mtp", "qwen35", 10 << 20)])
def test_in_a_small_cache_and_from_the_prefix_cache(drafted, method, family, room):
    folder, config = drafted(method, family)
    expected = plain(folder)

    def after(engine):
        padded(engine)
        foretell(expected, PATCHY, engine)

    with speculating(folder, config, depth=2, after=after, kv_cache_memory_bytes=room) as engines:
        assert list(map(drawn, engines.generate(requests()))) == expected
        assert engines.call(lambda engine: engine.scheduler.preemptions or engine.scheduler.states.pool.size < 16)
        (first,) = engines.generate([item := requests()[1]])
        (resumed,) = engines.generate([replace(item, id="on", tokens=item.tokens + first.tokens[:14])])
        assert drawn(resumed) == expected[1][14:] and resumed[0].cached_tokens
        assert_nothing_is_held(engines)


def ragged_requests():
    rng = random.Random(1)
    settings = [
        {"temperature": 9, "logprobs": None},
        {"temperature": 20, "presence_penalty": 1, "top_k": 100},
        {"temperature": 1, "logit_bias": {7: 100, 8: 100}},
        {"temperature": 30, "stop_ids": range(12)},
    ]
    prompts = [random_prompt(30)[: rng.randint(1, 30)] + [seed] * rng.randint(0, 20) for seed in range(12)]
    batch = [request(one, rng.randint(1, 45), seed=seed, **settings[seed % 4]) for seed, one in enumerate(prompts)]
    return [replace(one, client=str(one.seed // 5)) for one in batch]


@pytest.mark.parametrize(
    ("method", "family", "flags"),
    [
        ("eagle3", "gpt_oss", {"kv_cache_memory_bytes": 20 << 15, "max_num_seqs": 5}),
        repeats("mtp", "qwen35", {"tensor_parallel_size": 2, "max_num_seqs": 4, "max_model_len": 96}),
        repeats("mtp", "deepseek", {"data_parallel_size": 2, "enable_dbo": True, "dbo_decode_token_threshold": 2}),
        repeats("ngram", "llama4", {"max_num_seqs": 4}),
    ],
)
def test_while_the_depth_changes_and_the_host_is_sometimes_late(drafted, method, family, flags):
    folder, config = drafted(method, family)
    with Engines(folder, tensor_parallel_size=flags.get("tensor_parallel_size", 1), **FLAGS) as engines:
        expected = list(map(drawn, engines.generate(ragged_requests())))

    def after(engine):
        padded(engine)
        host, group, chooser = random.Random(engine.group.rank), random.Random(0), engine._chooser
        Samples.ready = lambda _: host.random() < 0.15
        chooser.observe = lambda _: setattr(chooser, "depth", group.choice([chooser.depth] * 16 + [0, 0, 1, 3, 5]))

    with Engines(folder, speculative_config=config, after=after, **FLAGS | flags) as engines:
        assert list(map(drawn, engines.generate(ragged_requests()))) == expected
        assert counts(engines)[1]
        assert_nothing_is_held(engines)


def test_a_reply_may_end_between_the_offer_of_drafts_and_their_making(drafted):
    """The host finds each step's tokens ready just after it has scheduled the next."""
    folder, config = drafted("mtp", "qwen35")

    def after(engine):
        padded(engine)
        Samples.ready = lambda _: engine.phase.name != "schedule"

    batch = requests()
    ends = [run[one.seed % 3][0] for one, run in zip(batch, plain(folder), strict=True)]
    stopping = [
        replace(one, id=f"stop{one.id}", stop_ids=frozenset([end])) for one, end in zip(batch, ends, strict=True)
    ]
    with speculating(folder, config, depth=3, after=after) as engines:
        assert [engines.generate([one])[0].tokens[-1] for one in stopping[:4]] == ends[:4]
        assert list(map(drawn, engines.generate(stopping[5:] + batch)))[2:] == plain(folder)
        assert_nothing_is_held(engines)


def test_an_abort_among_drafts_frees_all_and_the_chosen_depth_changes_no_token(drafted):
    folder, config = drafted("mtp", "qwen35")
    with Engines(folder, 2, speculative_config=config, after=padded, **FLAGS) as engines:
        engines.submit([long := request([1, 2], 2000, temperature=50)])
        engines.outputs(long, 40)
        assert list(map(drawn, engines.generate(requests(), 0))) == plain(folder)
        engines.abort([long.id])
        engines.generate([request([1], 1)], 0)
        assert counts(engines)[1]
        assert_nothing_is_held(engines)


def test_a_prompt_does_not_wait_for_the_drafts_of_other_ranks_to_end(drafted):
    folder, config = drafted("ngram", "gpt_oss")
    with speculating(folder, config, 2, depth=1) as engines:
        engines.submit([long := request([7, 7, 7], 2000, logit_bias={7: 100})], 0)
        engines.outputs(long, 5)
        engines.generate([request([1, 2], 1)], 1)
        assert engines.call(lambda engine: len(engine.scheduler.running)) == 1

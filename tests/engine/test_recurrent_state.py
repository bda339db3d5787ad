"""A model with recurrent state keeps the engine's promises."""

import random

import pytest

from moray.config.engine import EngineConfig
from moray.engine.setup.estimate import estimate
from moray.eplb.placement import spread
from moray.errors import MorayError
from tests.checkpoints import assert_greedy_matches, assert_within_bf16_error, oracle, random_prompt
from tests.engine.standins import as_on_a_gpu
from tests.eplb.shuffler import generate_while_shuffling
from tests.ranks import Engines, request

PAGE_BYTES = 2 * 16 * 2 * 256 * 4


def bits(result):
    return [(output.token, output.logprobs) for output in result]


def ask(prompt, seed):
    return request(prompt, 25 + seed % 16, seed=seed, temperature=0.8, logprobs=2)


def conversations(engines, rng, count=4):
    """Two turns of each under one system prompt, a request at a time: the prompts and the replies' bits, by turn."""
    system, turns = random_prompt(40), ([], [])
    for seed in range(count):
        prompt = system
        for turn in turns:
            prompt = prompt + rng.choices(range(256), k=rng.randint(5, 45))
            (result,) = engines.generate([ask(prompt, seed)])
            turn.append((prompt, bits(result)))
            prompt = prompt + result.tokens
    return turns


def few_pages(engine):
    """So that sequences are preempted, whatever the states' share of the memory."""
    pool = engine.scheduler.pool
    for _ in range(pool.free - 14 if not hasattr(engine, "squeezed") else 0):
        pool.allocate()
    engine.squeezed = True


def assert_same_bits_through_everything(folder, after, **flags):
    with Engines(folder, deterministic=True, enable_prefix_caching=False, enforce_eager=True, **flags) as engines:
        first, second = conversations(engines, random.Random(21))
    flags |= {"gpus_per_rank": 0.5, "all2all_backend": "alltoall"} if "device" in flags else {}
    with Engines(folder, 2, after=after, deterministic=True, max_num_batched_tokens=29, **flags) as engines:
        (opening,) = engines.generate([ask(first[0][0], 0)], 1)
        (follow_up,) = engines.generate([ask(second[0][0], 0)], 1)
        assert [bits(opening), bits(follow_up)] == [first[0][1], second[0][1]]
        assert follow_up[0].cached_tokens >= len(first[0][0]) + len(opening) - 17

        crowd = engines.generate([ask(prompt, seed) for seed, (prompt, _) in enumerate(first)] + [ask([1], 15)], 1)
        assert [bits(result) for result in crowd[:-1]] == [expected for _, expected in first]
        assert engines.call(lambda engine: engine.scheduler.preemptions, 1)

        later = [ask(prompt, seed) for seed, (prompt, _) in enumerate(second)]
        engines.submit(later, 1)
        engines.outputs(later[0], 3)
        engines.regroup([0], spread(engines.info.placement, 1))
        results = [engines.outputs(item) for item in later]
        assert [bits(result) for result in results] == [expected for _, expected in second]
        assert any(result[0].cached_tokens for result in results)
    return [(prompt + [token for token, _ in reply], [s.chosen for _, s in reply]) for prompt, reply in first + second]


def test_prefix_hits_preemption_chunk_borders_and_a_killed_rank_change_no_bit(tiny):
    def prepare(engine):
        few_pages(engine)
        as_on_a_gpu(engine)

    assert_same_bits_through_everything(tiny("qwen35"), prepare)


@pytest.mark.gpu
def test_nor_do_they_on_a_gpu(tiny):
    sequences = assert_same_bits_through_everything(tiny("qwen35"), few_pages, device="cuda", max_num_seqs=8)
    assert_within_bf16_error(tiny("qwen35"), sequences)


@pytest.mark.gpu
def test_the_chunked_kernels_take_and_leave_snapshots(tiny):
    folder, sequences, hits = tiny("qwen3_next"), [], []
    with Engines(folder, device="cuda", max_num_seqs=8, max_num_batched_tokens=256) as engines:
        prompts = [random_prompt(100) + random_prompt(length) for length in (30, 77, 300)]
        for _ in range(3):
            results = engines.generate([request(prompt, 40) for prompt in prompts])
            hits.append([result[0].cached_tokens for result in results])
            sequences += [(prompt + out.tokens, out.logprobs) for prompt, out in zip(prompts, results, strict=True)]
            prompts = [tokens + random_prompt(70) for tokens, _ in sequences[-3:]]
    assert min(hits[1]) >= 160
    assert_within_bf16_error(folder, sequences)


def test_conversations_hit_nearly_as_often_as_with_a_paged_model(tiny):
    """Six of four turns under one system prompt, three at a time. Half drop the replies from their history."""

    def hit_rate(family):
        rng, histories, cached, total = random.Random(0), [random_prompt(100)] * 6, 0, 0
        with Engines(tiny(family), max_num_seqs=3, max_num_batched_tokens=128) as engines:
            for _ in range(4):
                prompts = [history + rng.choices(range(250), k=rng.randint(10, 50)) for history in histories]
                asked = [request([*prompt, 250, 251], rng.randint(10, 30)) for prompt in prompts]  # <think>\n
                results = engines.generate(asked)
                cached += sum(result[0].cached_tokens for result in results)
                total += sum(item.prompt_len for item in asked)
                histories = [asked[n].tokens + results[n].tokens if n % 2 else prompts[n] for n in range(6)]
        return cached / total

    paged, with_states = hit_rate("qwen3"), hit_rate("qwen3_next")
    print(f"hit rates: {paged:.3f} with pages alone, {with_states:.3f} with states")
    assert paged > 0.7 and with_states >= 0.9 * paged


@pytest.mark.parametrize(("ranks", "tp_size"), [(2, 1), (1, 2)])
def test_a_prompt_hands_its_state_on_between_micro_batches(tiny, ranks, tp_size):
    """One prompt is cut before its snapshot, and one right at it. The prompt after each starts from a snapshot."""
    folder, flags = tiny("qwen3_next"), {"enable_dbo": True, "dbo_prefill_token_threshold": 2}
    prompts = [random_prompt(70), random_prompt(70) + [5] * 9, random_prompt(32, 1), random_prompt(32, 1)]
    with Engines(folder, ranks, tensor_parallel_size=tp_size, **flags) as engines:
        assert engines.call(lambda engine: engine.runner.planner.split_mixed) <= 4
        results = [engines.generate([request(prompt, 3)], 0)[0] for prompt in prompts]
    assert [result[0].cached_tokens for result in results] == [0, 48, 0, 16]
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy_matches(oracle(folder), prompt, result.tokens, result.logprobs)


def test_experts_move_while_states_advance(tiny):
    folder, prompts = tiny("qwen3_next"), [random_prompt(9, seed) for seed in range(2)]
    with Engines(folder, 2, enable_eplb=True, eplb_config={"num_redundant_experts": 2}) as engines:
        results = list(generate_while_shuffling(engines, prompts, 12, placements=5))
    for index, result in results:
        assert_greedy_matches(oracle(folder), prompts[index], result.tokens, result.logprobs)
    assert results


def test_a_group_that_re_forms_keeps_its_replies_and_a_prompts_logprobs(tiny):
    folder, flags = tiny("qwen35"), {"max_num_batched_tokens": 24}
    running, scored = request(random_prompt(30), 60), request(random_prompt(150), 2, prompt_logprobs=0)
    with Engines(folder, 2, after=as_on_a_gpu, **flags) as engines:
        (expected,) = engines.generate([request(scored.tokens, 2, prompt_logprobs=0)], 1)
        engines.submit([running, scored])
        engines.outputs(running, 2)
        engines.regroup([], engines.info.placement[:, ::-1, ::-1].copy())
        result, scores = engines.outputs(running), engines.outputs(scored)[0].prompt_logprobs
    assert_greedy_matches(oracle(folder), running.tokens, result.tokens, result.logprobs)
    assert [s.chosen for s in scores] == pytest.approx([s.chosen for s in expected[0].prompt_logprobs], abs=1e-3)


@pytest.mark.parametrize("flags", [{}, {"enable_prefix_caching": False, "max_num_seqs": 3}, {"max_model_len": 2048}])
def test_states_and_pages_share_the_memory_as_the_dry_run_says(tiny, flags):
    folder, flags = tiny("qwen35"), flags | {"kv_cache_memory_bytes": 12 << 20, "device": "cpu"}

    def held(engine):
        states = engine.worker._cache.states.layers
        return engine.runner.attention.cache.nbytes + sum(part.nbytes for state in states for part in state)

    with Engines(folder, **flags) as engines:
        summary, used = engines.info.summary, engines.call(held)
    found = estimate(EngineConfig(model=str(folder), **flags).settle(0), 1 << 36)
    assert (found.kv_tokens, found.state_slots) == (summary["kv_cache_tokens"], summary["state_slots"])
    assert (12 << 20) - PAGE_BYTES < used <= 12 << 20
    assert found.kv_tokens >= flags.get("max_model_len", 0)


def test_a_tp_size_that_splits_a_key_head_is_refused(tiny):
    config = EngineConfig(model=str(tiny("qwen35")), device="cpu", tensor_parallel_size=4).settle(0)
    with pytest.raises(MorayError, match="does not divide 2 linear key heads"):
        estimate(config, 1 << 36)

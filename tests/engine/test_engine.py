"""Batching, the KV cache and scheduling ahead, on one rank."""

import time

import psutil
import pytest
import torch

from moray.errors import ErrorCode
from tests.checkpoints import (
    assert_greedy_matches,
    assert_within_bf16_error,
    edit_tensors,
    oracle,
    random_prompt,
    reference_logprobs,
    write_tiny,
)
from tests.engine.standins import as_on_a_gpu
from tests.ranks import Engines, request
from tests.server import wait_until


@pytest.fixture(scope="module", params=[None, as_on_a_gpu], ids=["in_turn", "ahead_and_padded"])
def after(request):
    return request.param


def check(folder, requests, results):
    for item, result in zip(requests, results, strict=True):
        assert_greedy_matches(oracle(folder), item.tokens, result.tokens, result.logprobs)


def test_concurrent_requests_share_steps(tiny, after):
    requests = [request(random_prompt(3 + index), 20 - index % 3) for index in range(30)]
    with Engines(tiny(), after=after, max_num_batched_tokens=1024) as engines:
        check(tiny(), requests, engines.generate(requests))
        assert engines.call(lambda engine: engine.step) <= 22


def test_preemption_changes_no_token(tiny, after):
    folder = tiny("gpt_oss")
    page_bytes = 2 * 16 * 2 * 64 * 4
    requests = [request(random_prompt(20 + index), 60) for index in range(6)]
    with Engines(folder, after=after, kv_cache_memory_bytes=26 * page_bytes, max_num_batched_tokens=24) as engines:
        assert engines.info.model.max_model_len == 20 * 16  # the layer with a window needs 5 of the 25 pages
        check(folder, requests, engines.generate(requests))
        assert engines.call(lambda engine: engine.scheduler.preemptions) > 2
        assert engines.call(lambda engine: engine.scheduler.load) == (0, 0, 0)
        longest = [request(random_prompt(278), 42)]
        check(folder, longest, engines.generate(longest))


@pytest.mark.parametrize("caching", [True, False])
def test_a_conversation_reuses_its_own_prompt_and_output(tiny, after, caching):
    with Engines(tiny(), after=after, enable_prefix_caching=caching) as engines:
        first = request(random_prompt(40), 30)
        (answer,) = engines.generate([first])
        second = [request([*first.tokens, *answer.tokens, 1, 2, 3])]
        results = engines.generate(second)
    check(tiny(), second, results)
    assert (answer[0].cached_tokens, results[0][0].cached_tokens) == (0, 64 if caching else 0)


def test_prompt_logprobs_cover_chunks_and_ignore_the_cache(tiny, after):
    prompt = random_prompt(700)
    with Engines(tiny(), after=after, max_num_batched_tokens=300) as engines:
        engines.generate([request(prompt)])
        _, scored, only_scored = engines.generate(
            [request([1, 2, 3], 50), request(prompt, 2, prompt_logprobs=3), request(prompt[:1], 0, prompt_logprobs=1)]
        )
    expected, entries = reference_logprobs(oracle(tiny()), prompt)[:-1], scored[0].prompt_logprobs
    assert [entry.chosen for entry in entries] == pytest.approx(expected[range(699), prompt[1:]].tolist(), abs=1e-3)
    tops = torch.tensor([[value for _, value in entry.top] for entry in entries])
    torch.testing.assert_close(tops, expected.topk(3).values, atol=1e-3, rtol=0)
    assert [(output.token, output.finish, output.prompt_logprobs) for output in only_scored] == [(None, "length", [])]


def test_a_stop_token_ends_its_request_alone(tiny, after):
    prompt = random_prompt(9)
    with Engines(tiny(), after=after) as engines:
        (free,) = engines.generate([request(prompt, 20)])
        stopped, other = engines.generate([request(prompt, 20, stop_ids=[free.tokens[5]]), request(prompt, 20)])
    assert stopped.tokens == free.tokens[: free.tokens.index(free.tokens[5]) + 1]
    assert (stopped[-1].finish, other[-1].finish, other.tokens) == ("stop", "length", free.tokens)


def test_an_abort_frees_running_and_waiting_requests(tiny, after):
    requests = [request(random_prompt(50, seed), 1900) for seed in range(4)]
    with Engines(tiny(), after=after, max_num_seqs=2) as engines:
        engines.submit(requests)
        engines.outputs(requests[0], 3)
        assert engines.call(lambda engine: engine.scheduler.load)[:2] == (2, 2)
        engines.abort([item.id for item in requests] + ["unknown"])
        assert engines.call(lambda engine: engine.scheduler.load) == (0, 0, 0)
        later = [request(requests[0].tokens)]
        check(tiny(), later, engines.generate(later))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_request_that_turns_to_nan_fails_alone(tmp_path, after, ranks):
    folder = edit_tensors(write_tiny(tmp_path, "qwen3"), lambda t: t["model.embed_tokens.weight"][270].fill_(torch.nan))

    def poison(engine):
        engine.runner.attention.cache.fill_(torch.nan)
        after and after(engine)

    healthy = [request(random_prompt(10, seed), 6, logit_bias={270: -100}) for seed in range(3)]
    with Engines(folder, ranks, after=poison) as engines:
        broken, *results = engines.generate([request([5, 270, 6]), *healthy])
        results += engines.generate(again := [request(random_prompt(3), 6, logit_bias={270: -100})])
    assert [(output.token, output.finish) for output in broken] == [(None, "error")]
    assert "not finite" in broken[0].error
    check(folder, healthy + again, results)


def test_an_idle_group_takes_no_steps_and_its_engines_do_not_spin(tiny):
    def count_waits(engine):
        engine.waits, wait = 0, engine.inbox.wait

        def counted(step):
            engine.waits += 1
            return wait(step)

        engine.inbox.wait = counted

    def look(rank):
        return engines.call(lambda engine: (engine.phase.name, engine.step, engine.waits), rank)

    with Engines(tiny(), 2, after=count_waits) as engines:
        engines.generate([request([1, 2, 3])])
        wait_until(lambda: look(0)[0] == look(1)[0] == "idle")
        before = [look(rank) for rank in (0, 1)]
        time.sleep(1)
        for rank, (_, step, waits) in enumerate(before):
            assert look(rank) == ("idle", step, waits + 1)  # it woke to be looked at, and for nothing else


@pytest.mark.slow
def test_an_idle_group_burns_no_cpu(tiny):
    with Engines(tiny(), 2) as engines:
        engines.generate([request([1, 2, 3])])
        time.sleep(0.5)
        processes = [psutil.Process(pid) for pid in engines.pids]
        step, before = engines.call(lambda engine: engine.step), [sum(p.cpu_times()[:2]) for p in processes]
        time.sleep(2)
        assert max(sum(p.cpu_times()[:2]) - used for p, used in zip(processes, before, strict=True)) < 0.06
        assert engines.call(lambda engine: engine.step) == step


def test_the_cpu_path_imports_no_gpu_library(tiny):
    def loaded(_):
        import sys

        return [name for name in ("triton", "flashinfer", "deep_ep") if name in sys.modules]

    with Engines(tiny("gpt_oss"), 2) as engines:
        engines.generate([request([1, 2, 3], temperature=1)])
        assert engines.call(loaded) == []


def test_bfloat16_on_the_cpu_strays_no_further_than_transformers_does(tiny):
    requests = [request(random_prompt(10 + seed), 30) for seed in range(12)]
    with Engines(tiny("gpt_oss"), 2, dtype="bfloat16") as engines:
        results = engines.generate(requests)
    sequences = [(item.tokens + out.tokens, out.logprobs) for item, out in zip(requests, results, strict=True)]
    assert_within_bf16_error(tiny("gpt_oss"), sequences)


def test_a_grammar_that_cannot_be_followed_is_the_requests_own_fault(tiny):
    with Engines(tiny()) as engines:
        ((refused,), served) = engines.generate([request([1, 2], grammar="start: ("), request([1, 2])])
    assert (refused.finish, refused.error_code) == ("error", ErrorCode.INVALID_REQUEST)
    assert len(served.tokens) == 8

"""Settings that stay on the device give the same seeded tokens however a request is served."""

from array import array
from dataclasses import replace

import pytest

from moray.engine.sampling import draws, slots
from moray.eplb.placement import spread
from moray.errors import ErrorCode
from tests.checkpoints import random_prompt
from tests.engine.standins import as_on_a_gpu
from tests.ranks import Engines, request

LENGTH = 40
FLAGS = {"deterministic": True, "max_num_seqs": 8, "max_num_batched_tokens": 48}
PAGE_BYTES = 2 * 16 * 2 * 64 * 4
ALLOWED, WORDS = [7, 8, 9, 10], ((10,), (7, 7), (8, 9, 8))


def requests():
    """More than there are slots, with prompts that share pages. Each kind of setting comes alone and with others."""
    settings = [
        {"logprobs": None},
        {"logprobs": 3},
        {"top_k": 20, "top_p": 0.95, "temperature": 0.6, "logprobs": None},
        {"min_p": 0.1, "logprobs": 40},
        {"presence_penalty": 1.5, "frequency_penalty": 0.3},
        {"repetition_penalty": 1.7, "temperature": 0},
        {"logit_bias": {7: 100}, "stop_ids": [7], "min_tokens": 16},
        {"grammar": "start: /[a-f]{60}/", "top_p": 0.9, "frequency_penalty": 1, "logprobs": 2},
        {"grammar": "start: /([0-9][xyz]){30}/"},
        {"temperature": 50},
    ]
    *others, last = (
        request(random_prompt(33) + [seed] * seed, LENGTH, seed=seed, **{"temperature": 1} | params)
        for seed, params in enumerate(settings)
    )
    return [*others, replace(last, allowed_ids=array("i", ALLOWED), bad_words=WORDS)]


def drawn(result):
    return [(output.token, output.logprobs) for output in result]


def one_by_one(engines):
    return [drawn(engines.generate([item], 0)[0]) for item in requests()]


def assert_same_together_and_resumed(engines, expected):
    assert list(map(drawn, engines.generate(requests(), 0))) == expected
    begun = [[token for token, _ in outputs[:13]] for outputs in expected]
    resumed = [replace(item, tokens=item.tokens + tokens) for item, tokens in zip(requests(), begun, strict=True)]
    results = engines.generate(resumed, 0)
    assert list(map(drawn, results)) == [outputs[13:] for outputs in expected]
    assert any(result[0].cached_tokens for result in results)


@pytest.fixture(scope="module")
def eager(tiny):
    with Engines(tiny("gpt_oss"), enable_prefix_caching=False, **FLAGS) as engines:
        yield engines


@pytest.fixture(scope="module")
def expected(eager):
    return one_by_one(eager)


def test_only_allowed_tokens_are_drawn_and_no_bad_word(expected):
    tokens = [token for token, _ in expected[-1]]
    runs = {tuple(tokens[start : start + length]) for start in range(LENGTH) for length in (1, 2, 3)}
    assert set(tokens) == {7, 8, 9} and runs.isdisjoint(WORDS) and runs >= {(8, 9), (9, 8)}


def test_a_request_that_has_no_token_left_fails_alone(eager):
    cornered = replace(request([1, 2]), allowed_ids=array("i", [7]), bad_words=((7, 7, 7),))
    failed, served = eager.generate([cornered, request([1, 2], presence_penalty=1)])
    assert (failed.tokens, failed[-1].error_code, len(served.tokens)) == ([7, 7], ErrorCode.INVALID_REQUEST, 8)


def as_on_another_gpu(engine):
    engine.runner.draws.all_late = True
    as_on_a_gpu(engine)


@pytest.mark.parametrize("after", [as_on_a_gpu, as_on_another_gpu])
def test_padded_steps_and_preemption_change_no_token(tiny, expected, after):
    with Engines(tiny("gpt_oss"), after=after, kv_cache_memory_bytes=46 * PAGE_BYTES, **FLAGS) as engines:
        assert_same_together_and_resumed(engines, expected)
        assert engines.call(lambda engine: engine.scheduler.preemptions)


def test_nor_do_steps_that_are_taken_back(tiny, expected):
    with Engines(tiny("gpt_oss"), 2, after=as_on_a_gpu, **FLAGS) as engines:
        engines.submit(running := requests())
        engines.outputs(running[4], 3)
        engines.regroup([1], spread(engines.info.placement, 1))
        assert [drawn(engines.outputs(item)) for item in running] == expected


def test_a_sequences_settings_are_sent_once(tiny):
    def count_loads(engine):
        engine.loaded, load = [], draws.load_slots
        draws.load_slots = lambda state, arrivals: (engine.loaded.extend(arrivals), load(state, arrivals))
        as_on_a_gpu(engine)

    with Engines(tiny("gpt_oss"), after=count_loads, **FLAGS) as engines:
        engines.generate(requests())
        assert engines.call(lambda engine: len(engine.loaded)) == len(requests()) - 2


def test_choices_that_start_together_have_their_lists_read_once(tiny, eager):
    def count_reads(engine):
        engine.reads = []
        for name in ("_load_marks", "_load_bad_words"):
            read = getattr(slots, name)
            setattr(slots, name, lambda *arguments, read=read: (engine.reads.append(0), read(*arguments)))

    first = request([7, 8], 12, temperature=2, repetition_penalty=9, min_tokens=5, stop_ids=[9])
    first = replace(first, allowed_ids=array("i", range(7, 14)), bad_words=WORDS)
    choices = [replace(first, id=str(seed), seed=seed) for seed in range(4)]
    others = [replace(first, id="a", tokens=[11, 12]), replace(first, id="b", stop_ids=frozenset([13]))]
    batch = [*choices, *others, replace(first, id="c", tokens=[7, 8, 8, 9])]
    with Engines(tiny("gpt_oss"), after=count_reads, **FLAGS) as engines:
        together = list(map(drawn, engines.generate(batch)))
        assert engines.call(lambda engine: len(engine.reads)) == 4 + 1
    assert together == [drawn(eager.generate([item])[0]) for item in batch]


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [True, False])
def test_on_a_gpu_graphs_change_no_token(tiny, kernel):
    def before(_):
        if not kernel:
            draws.is_hopper = lambda device: False

    flags = FLAGS | {"device": "cuda", "before": before}
    with Engines(tiny("gpt_oss"), enforce_eager=True, **flags) as engines:
        expected = one_by_one(engines)
    with Engines(tiny("gpt_oss"), **flags) as engines:
        assert engines.info.summary["graphs"]
        assert_same_together_and_resumed(engines, expected)

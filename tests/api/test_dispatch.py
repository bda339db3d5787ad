"""A request's life: its rank, its client leaving, the queue, and ranks that are lost."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from moray.api import dispatch, http
from moray.api.router import Router, page_hashes
from moray.errors import MorayError
from tests.api.scripted import Handle, ScriptedRank, letters
from tests.api.stage import COMPLETIONS, finish_reading, joined
from tests.server import wait_until


def until(condition, seconds=10):
    return wait_until(condition, seconds, interval=0.005)


def replace_rank(stage, script=letters):
    stage.ranks[0] = ScriptedRank(script)
    stage.controller.publish(state="serving", ranks={0: Handle(stage.ranks[0])})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "decoding", "recovering"])
def test_a_client_that_leaves_frees_its_sequences_within_a_second(stage, stream, phase):
    stage.ranks[0].step_seconds, stage.ranks[0].held = 0.01, phase == "queued"
    with stage.open(COMPLETIONS, prompt="x", n=2, max_tokens=8000, stream=stream):
        until(lambda: stage.running == 2)
        if phase == "recovering":
            stage.on_loop(stage.controller.publish, state="recovering", ranks={})
        assert stage.dispatcher.load == 2
    until(lambda: stage.running == stage.dispatcher.load == 0, seconds=1)


def test_a_slow_reader_holds_a_bounded_buffer_and_loses_nothing(stage_of, monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_UNREAD", 100)
    stage = stage_of(max_model_len=10**5)
    stage.say(letters, 20)
    fields = {"prompt": "x", "seed": 1, "max_tokens": 30_000}
    slow = stage.open(COMPLETIONS, receive_buffer=4096, stream=True, logprobs=20, **fields)
    until(lambda: stage.ranks[0].calls["abort"], seconds=30)
    assert stage.running == 0
    assert stage.ranks[0].calls["step"] < 20_000  # what the kernel's socket buffers hold
    reply = joined(finish_reading(slow).chunks)["choices"][0]
    assert reply["text"] == stage.post(COMPLETIONS, **fields)["choices"][0]["text"]
    assert len(reply["logprobs"]["tokens"]) == 30_000


def test_a_full_queue_answers_429(stage_of):
    stage = stage_of(max_num_seqs=2, max_queued_requests=1)
    stage.ranks[0].held = True
    first = stage.open(COMPLETIONS, prompt="x", n=2)
    until(lambda: stage.running == 2)
    refused = stage.send(COMPLETIONS, {"prompt": "x", "n": 2, "stream": True})
    assert (refused.status, refused.headers["Retry-After"], refused.json["error"]["code"]) == (429, "1", "queue_full")
    stage.ranks[0].held = False
    assert finish_reading(first).status == 200
    assert len(stage.post(COMPLETIONS, prompt="x", n=9)["choices"]) == 9


def test_calls_are_batched_and_an_idle_ingress_makes_none(stage):
    stage.post(COMPLETIONS, prompt=["x"] * 50, max_tokens=20)
    calls = stage.ranks[0].calls.copy()
    assert (calls["submit"], calls["abort"]) == (1, 0)
    assert calls["poll"] <= 20
    time.sleep(1.2)
    assert stage.ranks[0].calls == calls


def test_an_error_fails_only_its_own_request(stage):
    def script(request, output):
        if request.tokens[0] == ord("!") and len(output) == 3:
            raise MorayError("the logits are not finite")
        return 97

    stage.say(script)
    stage.ranks[0].step_seconds = 0.005
    healthy = stage.open(COMPLETIONS, prompt="x", max_tokens=60)
    assert stage.send(COMPLETIONS, {"prompt": ["!", "y"], "max_tokens": 8000}).status == 500
    assert stage.post(COMPLETIONS, prompt="!", stream=True)[-1]["error"]["message"] == "the logits are not finite"
    assert finish_reading(healthy).json["choices"][0]["text"] == "a" * 60
    assert stage.running == 0


@pytest.mark.parametrize("how", ["dies", "leaves the topology"])
def test_a_stream_outlives_its_rank(stage_of, how):
    stage = stage_of(ranks=2)
    fields = {"prompt": "abc", "seed": 1, "max_tokens": 60, "echo": True, "logprobs": 1, "n": 4}
    expected = stage.post(COMPLETIONS, **fields)
    for rank in stage.ranks:
        rank.step_seconds = 0.01
    stream = stage.open(COMPLETIONS, stream=True, stream_options={"include_usage": True}, **fields)
    until(lambda: stage.ranks[0].calls["step"] > 65)
    if how == "dies":
        stage.on_loop(stage.ranks[0].die)
    else:
        stage.on_loop(stage.controller.publish, ranks={1: stage.controller.now.ranks[1]})
    assert joined(finish_reading(stream).chunks) == {"choices": expected["choices"], "usage": expected["usage"]}
    resumed = stage.ranks[1].seen[-1]
    assert (resumed.prompt_len, resumed.max_tokens, resumed.params.prompt_logprobs) == (3, 60, None)
    assert len(resumed.tokens) > 3


def test_requests_wait_out_a_recovery_with_keep_alives(stage, monkeypatch):
    monkeypatch.setattr(http, "KEEP_ALIVE_SECONDS", 0.05)
    stage.ranks[0].held = True
    stream = stage.open(COMPLETIONS, prompt="x", stream=True)
    until(lambda: stage.running)
    stage.on_loop(stage.controller.publish, state="recovering", ranks={})
    late = stage.open(COMPLETIONS, prompt="x")
    assert stage.send("/health").status == 503
    time.sleep(0.3)
    stage.on_loop(replace_rank, stage)
    answer = finish_reading(stream)
    assert answer.data.startswith(b": keep-alive\n\n")
    assert len(joined(answer.chunks)["choices"][0]["text"]) == 16
    assert finish_reading(late).status == 200


@pytest.mark.parametrize(("state", "message"), [("recovering", "within 0.2 s"), ("failed", "no room")])
def test_without_a_recovery_requests_get_a_503(stage_of, state, message):
    stage = stage_of(recovery_timeout=0.2)
    stage.ranks[0].held = True
    waiting = stage.open(COMPLETIONS, prompt="x")
    until(lambda: stage.running)
    stage.on_loop(stage.controller.publish, state=state, ranks={}, error="no room" if state == "failed" else None)
    for answer in (finish_reading(waiting), stage.send(COMPLETIONS, {"prompt": "x", "stream": True})):
        assert (answer.status, answer.headers["Retry-After"]) == (503, "5")
        assert message in answer.json["error"]["message"]


def test_a_request_that_keeps_killing_ranks_is_given_up(stage):
    stage.ranks[0].held = True
    doomed = stage.open(COMPLETIONS, prompt="x")

    def crash():
        stage.ranks[0].die()
        replace_rank(stage)
        stage.ranks[0].held = True

    for _ in range(dispatch.MOST_CRASHES):
        until(lambda: stage.running)
        stage.on_loop(crash)
    answer = finish_reading(doomed)
    assert (answer.status, stage.running) == (500, 0)
    assert "4 times in a row" in answer.json["error"]["message"]


def test_the_header_pins_a_rank(stage_of):
    stage = stage_of(ranks=3)
    stage.post(COMPLETIONS, {"X-data-parallel-rank": "2"}, prompt="x", n=20)
    assert [len(rank.seen) for rank in stage.ranks] == [0, 0, 20]
    for value in ("3", "-1", "two", "9" * 5000):
        answer = stage.send(COMPLETIONS, {"prompt": "x"}, {"X-data-parallel-rank": value})
        assert (answer.status, answer.json["error"]["param"]) == (400, "X-data-parallel-rank")


def test_a_shared_prefix_does_not_pile_a_burst_on_one_rank(stage_of):
    stage = stage_of(ranks=4)
    stage.post(COMPLETIONS, prompt=["shared " * 200 + str(index) for index in range(40)])
    assert [len(rank.seen) for rank in stage.ranks] == [10] * 4


def test_a_conversation_returns_to_its_cache_unless_that_rank_is_overloaded():
    router, first = Router(), list(range(400))
    assert router.choose({0: 1, 1: 0}, page_hashes(first)) == 1
    assert router.choose({0: 8, 1: 12}, page_hashes(first + [1] * 50)) == 1
    assert router.choose({0: 2, 1: 20}, page_hashes(first + [1] * 99)) == 0
    router.forget(0)
    assert router.choose({0: 0, 1: 1}, page_hashes(first + [1] * 99)) == 1


def test_a_system_prompt_reaches_every_rank_even_under_light_load():
    router, loads = Router(), dict.fromkeys(range(4), 0)
    for user in range(100):
        router.choose(loads, page_hashes([0] * 320 + [user] * 32))
    for user in range(4):
        loads[router.choose(loads, page_hashes([0] * 320 + [1000 + user] * 32))] += 1
    assert list(loads.values()) == [1] * 4


def converse(client, seed, headers=None):
    """Five turns after a system prompt that every conversation of the run shares. Returns (cached, prompt) tokens."""
    rng, cached, total = random.Random(seed), 0, 0
    prompt = random.Random(seed // 1000).choices(range(256), k=64)
    for _ in range(5):
        prompt = prompt + rng.choices(range(256), k=rng.randint(40, 160))
        fields = {"max_tokens": rng.randint(4, 40), "ignore_eos": True, "return_token_ids": True}
        reply = client.post(COMPLETIONS, headers, prompt=prompt, **fields)
        cached += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        total += len(prompt)
        prompt = prompt + reply["choices"][0]["token_ids"]
    return cached, total


def hit_rate(client, run, headers=None):
    """Of 48 conversations, 16 at a time."""
    with ThreadPoolExecutor(16) as pool:
        cached, total = zip(*pool.map(lambda n: converse(client, 1000 * run + n, headers), range(48)), strict=True)
    return sum(cached) / sum(total)


def test_four_ranks_hit_their_caches_nearly_as_often_as_one_and_share_the_work(stage_of):
    one, four = stage_of(), stage_of(ranks=4)
    for rank in four.ranks:
        rank.step_seconds = 0.002
    assert hit_rate(four, 1) >= 0.9 * hit_rate(one, 1) > 0.5
    assert min(len(rank.seen) for rank in four.ranks) >= 240 / 4 / 2

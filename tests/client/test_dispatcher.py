"""A request's life: its rank, its client leaving, the queue, and ranks that are lost."""

import asyncio
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import permutations

import pytest

from moray.api import streaming
from moray.client import dispatcher as dispatch
from moray.client.rank_selector import RankSelector
from moray.client.request_state import Job
from moray.errors import MorayError
from moray.scheduler.pages import page_hashes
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
def test_a_client_that_leaves_frees_its_sequences(stage, stream, phase):
    stage.ranks[0].step_seconds, stage.ranks[0].held = 0.01, phase == "queued"
    with stage.open(COMPLETIONS, prompt="x", n=2, max_tokens=8000, stream=stream):
        until(lambda: stage.running == 2)
        if phase == "recovering":
            stage.on_loop(stage.controller.publish, state="recovering", ranks={})
        assert stage.dispatcher.load == 2
    until(lambda: stage.running == stage.dispatcher.load == 0)
    assert stage.ranks[0].calls["abort"] == 1


def test_a_slow_reader_holds_a_bounded_buffer_and_loses_nothing(stage_of, monkeypatch):
    monkeypatch.setattr("moray.client.delivery.MOST_UNREAD", 100)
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


@pytest.mark.parametrize(("length", "sizes"), [(10, [128, 128, 44]), (1000, [50] * 6)])
def test_a_large_batch_is_sent_and_read_in_turns(stage, monkeypatch, length, sizes):
    monkeypatch.setattr(dispatch, "TOKENS_A_TURN", 50_000)
    rank, sent, read = stage.ranks[0], [], []
    submit, changes = rank.submit, Job.changes

    async def counted_submit(client, requests):
        sent.append(len(requests))
        await submit(client, requests)

    async def counted_changes(job):
        read.append(await changes(job))
        return read[-1]

    monkeypatch.setattr(rank, "submit", counted_submit)
    monkeypatch.setattr(Job, "changes", counted_changes)
    prompts = [[index % 256, index // 256] * (length // 2) for index in range(300)]
    reply = stage.post(COMPLETIONS, prompt=prompts, max_tokens=3)
    assert [len(choice["text"]) for choice in reply["choices"]] == [3] * 300
    assert sent == sizes and [request.tokens for request in rank.seen] == prompts
    assert max(map(len, read)) <= 128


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
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.05)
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


def test_a_request_goes_only_where_a_cache_holds_it_now(stage_of):
    stage = stage_of(ranks=2, recovery_timeout=0.2)
    stage.on_loop(stage.controller.publish, cache_tokens={0: 16, 1: 32})
    until(lambda: stage.dispatcher.topology.cache_tokens)
    stage.post(COMPLETIONS, prompt=[[1] * 17, [2] * 32], max_tokens=2)
    assert [len(rank.seen) for rank in stage.ranks] == [0, 2]
    refused = stage.send(COMPLETIONS, {"prompt": [1] * 33})
    assert refused.status == 503 and "no KV cache holds 33 tokens" in refused.json["error"]["message"]


class FragileRank(ScriptedRank):
    """Dies at the third token of the prompt "!". It can be kept for a trial, as a real rank can."""

    def __init__(self, on_crash):
        super().__init__(self._write, 0.002)
        self.on_crash, self.trial, self.kept, self.dropped, self.interrupted = on_crash, None, [], [], []

    def _write(self, request, output):
        if request.tokens[0] == ord("!") and len(output) >= 2 and not (self.dead or self.held):
            self.on_crash(self)
        return letters(request, output)

    async def submit(self, client, requests):
        admitted = [request for request in requests if self.trial in (None, request.id.partition("/")[0])]
        self.kept += [(client, request) for request in requests if request not in admitted]
        await super().submit(client, admitted)

    async def abort(self, ids):
        self.kept = [(client, request) for client, request in self.kept if request.id not in ids]
        await super().abort(ids)

    async def poll(self, client):
        report = (await super().poll(client))._replace(dropped=self.dropped, interrupted=self.interrupted)
        self.dropped, self.interrupted = [], []
        return report

    def interrupt(self, ids):
        self.interrupted += ids
        for filled in self._filled.values():
            filled.set()

    async def isolate(self, trial):
        if self.trial is None:
            self.trial, self.dropped, self.running = trial, [*self.dropped, *self.running], {}
        return self.trial == trial

    async def reopen(self, trial):
        kept, self.trial, self.kept = self.kept, None, []
        for client, request in kept:
            await self.submit(client, [request])


class FragileGroup:
    """Two such ranks, which recover soon after each crash."""

    def __init__(self, stage, victim="its own rank"):
        self.stage, self.victim, self.handles = stage, victim, {}
        self.company = []
        """For each crash, how many other sequences were running."""
        stage.on_loop(self.recover)

    def publish(self, paused):
        ranks = {rank: self.handles[rank] for rank in range(2) if not self.stage.ranks[rank].dead}
        state, paused = ("recovering", frozenset(ranks)) if paused else ("serving", frozenset())
        self.stage.controller.publish(state=state, ranks=ranks, paused=paused, group_size=2)

    def recover(self):
        ranks = self.stage.ranks
        for rank in range(2):
            if ranks[rank].dead or not isinstance(ranks[rank], FragileRank):
                ranks[rank] = FragileRank(self.crash)
                self.handles[rank] = Handle(ranks[rank])
            ranks[rank].held = False
        self.publish(paused=False)

    def crash(self, home):
        ranks = self.stage.ranks
        self.company.append(self.stage.running - 1)
        for rank in ranks:
            rank.held = True
            rank.interrupt(rank.running)
        ranks[ranks.index(home) - (self.victim == "a peer")].die()
        self.publish(paused=True)
        self.stage.loop.call_later(0.05, self.recover)


@pytest.mark.parametrize("victim", ["its own rank", "a peer"])
def test_only_a_request_that_crashes_ranks_while_alone_is_given_up(stage_of, victim):
    stage = stage_of(ranks=2)
    fields = {"prompt": ["x", "y", "z"], "seed": 1, "max_tokens": 300, "n": 2}
    expected = stage.post(COMPLETIONS, **fields)["choices"]
    company = FragileGroup(stage, victim).company
    bystander = stage.open(COMPLETIONS, **fields)
    until(lambda: stage.running == 6)
    answer = stage.send(COMPLETIONS, {"prompt": "!", "max_tokens": 100})
    assert answer.status == 500 and "3 times while this request ran alone" in answer.json["error"]["message"]
    assert company[0] > 0 and company[-3:] == [0, 0, 0]
    assert finish_reading(bystander).json["choices"] == expected


def held_through_two_faults(stage, running, **fields):
    """A request on rank 0, whose peer is lost twice while that many of its sequences run."""
    group, rank = FragileGroup(stage), stage.ranks[0]
    rank.held = True
    pending = post_to_rank(stage, 0, **fields)
    until(lambda: len(rank.running) == fields["n"])
    [job] = stage.dispatcher.jobs
    for losses in (1, 2):
        stage.on_loop(group.publish, paused=True)
        until(lambda losses=losses: all(sequence.rank_losses == losses for sequence in job.sequences))
        stage.on_loop(rank.interrupt, list(rank.running)[:running])
        until(lambda losses=losses: job.sequences[0].record.crashes == losses)
        if losses == 1:
            stage.on_loop(group.publish, paused=False)
            until(lambda: not stage.dispatcher.topology.paused)
    return group, job, pending


def test_sequences_that_only_waited_on_a_survivor_are_no_suspects(stage_of):
    group, job, pending = held_through_two_faults(stage := stage_of(ranks=2), 3, prompt="x", n=100)
    assert [sequence.suspect for sequence in job.sequences] == [True] * 3 + [False] * 97
    stage.on_loop(group.recover)
    assert len(pending.result()["choices"]) == 100


def test_sequences_far_back_in_a_lost_ranks_queue_are_no_suspects(stage_of):
    stage = stage_of(max_num_seqs=4)
    stage.ranks[0].held = True
    with stage.open(COMPLETIONS, prompt="x", n=100):
        for _ in range(2):
            until(lambda: stage.running == 100)
            stage.on_loop(stage.controller.publish, state="recovering", ranks={})
            until(lambda: not stage.dispatcher.topology.ranks)
            [job] = stage.dispatcher.jobs
            suspects = [sequence.suspect for sequence in job.sequences]
            stage.on_loop(lambda: (replace_rank(stage), setattr(stage.ranks[0], "held", True)))
    assert suspects == [True] * 4 + [False] * 96


def test_a_crowd_of_suspects_is_halved(stage_of):
    stage = stage_of(ranks=2)
    fields = {"prompt": "x", "n": 64, "seed": 1, "max_tokens": 50}
    expected = stage.post(COMPLETIONS, **fields)["choices"]
    group, _, pending = held_through_two_faults(stage, 64, **fields)
    stage.on_loop(group.recover)
    assert pending.result()["choices"] == expected
    ids = [request.id for rank in stage.ranks for request in rank.seen]
    assert list(Counter(name.partition("/")[0] for name in ids if "/" in name).values()) == [32, 16, 8, 4, 2, 1, 1]


def test_a_suspect_is_tried_only_where_a_cache_holds_it(stage_of):
    stage = stage_of(ranks=2)
    stage.on_loop(stage.controller.publish, cache_tokens={0: 64, 1: 16})
    group, _, pending = held_through_two_faults(stage, 1, prompt=[1] * 20, n=1, max_tokens=8)
    stage.on_loop(group.recover)
    assert pending.result()["usage"]["completion_tokens"] == 8
    assert ["/" in request.id for request in stage.ranks[0].seen] == [False, True] and not stage.ranks[1].seen


def test_the_culprit_in_a_crowd_is_found_by_halves(stage_of):
    stage = stage_of(ranks=2)
    company = FragileGroup(stage).company
    answer = stage.send(COMPLETIONS, {"prompt": ["!", *["x"] * 63], "max_tokens": 100})
    assert answer.status == 500 and "3 times while this request ran alone" in answer.json["error"]["message"]
    assert company[0] == 63 and company[-3:] == [0, 0, 0] and len(company) <= 2 + 5 + 3


@pytest.mark.parametrize("order", list(permutations(["pause", "death", "news"])), ids="-".join)
def test_one_fault_is_one_crash_in_whatever_order_it_is_reported(stage_of, order):
    stage = stage_of(ranks=2)
    for rank in stage.ranks:
        rank.held = True
    waiting = stage.open(COMPLETIONS, prompt="x", n=8)
    until(lambda: stage.running == 8)
    survivor, publish = {0: stage.controller.now.ranks[0]}, partial(stage.controller.publish, state="recovering")
    reports = {
        "pause": partial(publish, paused=frozenset([0, 1])),
        "death": stage.ranks[1].die,
        "news": partial(publish, ranks=survivor, paused=frozenset([0])),
    }
    for name in order:
        stage.on_loop(reports[name])
        until(lambda: stage.dispatcher.topology.version == stage.controller.now.version)
    [job] = stage.dispatcher.jobs
    assert [(sequence.rank_losses, sequence.suspect) for sequence in job.sequences] == [(1, False)] * 8
    stage.ranks[0].held = False
    stage.on_loop(stage.controller.publish, state="serving", paused=frozenset())
    assert finish_reading(waiting).status == 200


def test_groups_that_go_with_one_node_are_one_crash(stage_of):
    stage = stage_of(ranks=3)
    stage.on_loop(stage.controller.publish, generations={0: "a", 1: "b", 2: "c"})
    for rank in stage.ranks:
        rank.held = True
    waiting = stage.open(COMPLETIONS, prompt="x", n=9)
    until(lambda: stage.running == 9)
    [job] = stage.dispatcher.jobs
    stage.on_loop(lambda: [rank.die() for rank in stage.ranks])
    until(lambda: all(len(sequence.record.generations) > 1 for sequence in job.sequences))
    stage.on_loop(stage.controller.publish, state="recovering", ranks={})
    until(lambda: not stage.dispatcher.topology.ranks)
    assert [(sequence.rank_losses, sequence.suspect) for sequence in job.sequences] == [(1, False)] * 9
    stage.on_loop(replace_rank, stage)
    assert finish_reading(waiting).status == 200


def test_an_abort_does_not_overtake_its_submit(stage, monkeypatch):
    rank, sent, arrives = stage.ranks[0], threading.Event(), asyncio.Event()
    rank.held, submit = True, rank.submit

    async def slow_submit(client, requests):
        sent.set()
        await arrives.wait()
        await submit(client, requests)

    monkeypatch.setattr(rank, "submit", slow_submit)
    with stage.open(COMPLETIONS, prompt="x"):
        until(sent.is_set)
    until(lambda: stage.dispatcher.load == 0)
    stage.on_loop(arrives.set)
    until(lambda: rank.seen and not rank.running)


def test_sequences_stay_on_a_paused_rank_unless_another_serves_or_the_deadline_passes(stage_of, monkeypatch):
    monkeypatch.setattr(dispatch, "STAY_SECONDS", 0.0)
    stage = stage_of(ranks=2, recovery_timeout=2)
    for rank in stage.ranks:
        rank.held = True
    waiting = stage.open(COMPLETIONS, prompt="x")
    until(lambda: stage.running)
    home = 0 if stage.ranks[0].running else 1
    stage.on_loop(stage.controller.publish, state="recovering", paused=frozenset([0, 1]))
    time.sleep(0.6)
    assert len(stage.ranks[home].running) == sum(len(rank.seen) for rank in stage.ranks) == 1
    stage.on_loop(stage.controller.publish, state="serving", paused=frozenset([home]))
    until(lambda: stage.ranks[1 - home].running and not stage.ranks[home].running)
    stage.on_loop(stage.controller.publish, state="recovering", paused=frozenset([0, 1]))
    assert finish_reading(waiting).status == 503


@pytest.mark.parametrize("body", [{}, {"new_data_parallel_size": 0}, {"new_data_parallel_size": "2"}, {"size": 2}])
def test_a_bad_size_is_refused(stage, body):
    answer = stage.send("/scale_elastic_ep", body)
    assert (answer.status, answer.json["error"]["param"]) == (400, "new_data_parallel_size")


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


def test_a_long_prompt_is_hashed_off_the_event_loop(stage_of, monkeypatch):
    def page_hashes_noting_the_thread(tokens, salt):
        threads[len(tokens)] = threading.current_thread()
        return page_hashes(tokens, salt)

    stage, threads = stage_of(ranks=2, max_model_len=4096), {}
    monkeypatch.setattr("moray.client.dispatcher.page_hashes", page_hashes_noting_the_thread)
    for length in (100, 101, 3000):
        assert stage.send("/v1/completions", {"prompt": [5] * length, "max_tokens": 1}).status == 200
    assert threads[100] is threads[101] is not threads[3000]


def test_a_conversation_returns_to_its_cache_unless_that_rank_is_overloaded():
    selector, first = RankSelector(), list(range(400))
    assert selector.choose({0: 1, 1: 0}, page_hashes(first)) == 1
    assert selector.choose({0: 8, 1: 12}, page_hashes(first + [1] * 50)) == 1
    assert selector.choose({0: 2, 1: 20}, page_hashes(first + [1] * 99)) == 0
    selector.forget(0)
    assert selector.choose({0: 0, 1: 1}, page_hashes(first + [1] * 99)) == 1


def test_a_system_prompt_reaches_every_rank_even_under_light_load():
    selector, loads = RankSelector(), dict.fromkeys(range(4), 0)
    for user in range(100):
        selector.choose(loads, page_hashes([0] * 320 + [user] * 32))
    for user in range(4):
        loads[selector.choose(loads, page_hashes([0] * 320 + [1000 + user] * 32))] += 1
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


def post_to_rank(stage, rank, **fields):
    return ThreadPoolExecutor(1).submit(stage.post, COMPLETIONS, {streaming.RANK_HEADER: str(rank)}, **fields)


def test_an_added_rank_takes_its_share_of_the_sequences_that_have_not_begun(stage):
    [old], new = stage.ranks, ScriptedRank()
    stage.on_loop(stage.controller.publish, size=2)  # the other rank is loading
    fields = {"prompt": [[token] * 1000 for token in range(1, 9)], "seed": 1}
    expected = stage.post(COMPLETIONS, **fields)["choices"]
    old.step_seconds = 0.005
    begun = stage.open(COMPLETIONS, prompt="x", max_tokens=8000, stream=True)
    until(lambda: any(sequence.tokens for job in list(stage.dispatcher.jobs) for sequence in job.sequences))
    old.held = new.held = True
    queued = stage.open(COMPLETIONS, **fields)
    until(lambda: stage.running == 9)
    pinned = post_to_rank(stage, 0, prompt=[99])
    until(lambda: stage.running == 10)
    reports = old.calls["report"]
    until(lambda: old.calls["report"] > reports)

    stage.on_loop(stage.controller.publish, ranks=stage.controller.now.ranks | {1: Handle(new)})
    until(lambda: len(old.running) == len(new.running) == 5)
    assert [request.tokens for request in new.seen] == fields["prompt"][3:]
    old.held = new.held = False
    assert finish_reading(queued).json["choices"] == expected and pinned.result()
    begun.close()


def test_a_retiring_rank_gets_nothing_new_and_its_removal_is_no_fault(stage_of, caplog):
    stage = stage_of(ranks=2)
    staying, retiring = stage.ranks
    fields = {"prompt": "abc", "seed": 1, "max_tokens": 20}
    expected = post_to_rank(stage, 1, **fields).result()["choices"]
    retiring.held = True
    unfinished = post_to_rank(stage, 1, **fields)
    until(lambda: retiring.running)

    stage.on_loop(stage.controller.publish, retiring=frozenset([1]))
    until(lambda: stage.dispatcher.topology.retiring)
    assert post_to_rank(stage, 1, **fields).result()["choices"] == expected
    assert (len(staying.seen), len(retiring.running)) == (1, 1)

    stage.on_loop(retiring.die)
    assert unfinished.result()["choices"] == expected
    assert stage.dispatcher.tallies[1].counts["moved"] == 1 and "Moving" not in caplog.text

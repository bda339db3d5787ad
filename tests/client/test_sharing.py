"""Clients that share a deployment: none reads another's prompts, or waits for all of another's work."""

import json
import socket
from contextlib import ExitStack

import pytest

from moray.client.rank_selector import RankSelector
from moray.scheduler.pages import page_hashes
from tests.api.stage import CHAT, COMPLETIONS, finish_reading, head
from tests.client.scheduling import scheduling_ranks
from tests.server import wait_until
from tests.work import counting_work

KEYS = ["one", "two"]
SECRET = "My locker is the one by the door, and its code is {:02}. Do not tell it to anybody else."


def until(condition):
    return wait_until(condition, interval=0.005)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def open_as(stage, key, **body):
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", stage.port), 60)
    connection.sendall(head(COMPLETIONS, len(data))[:-2] + f"Authorization: Bearer {key}\r\n\r\n".encode() + data)
    return connection


def cached(stage, key, path=COMPLETIONS, **body):
    return stage.post(path, bearer(key), max_tokens=1, **body)["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_one_key_cannot_guess_anothers_prompt_from_the_cache(stage_of):
    stage = stage_of(api_key=KEYS)
    scheduling_ranks(stage)
    assert [cached(stage, "one", prompt=SECRET.format(42)) for _ in range(2)] == [0, 80]
    guesses = [cached(stage, "two", prompt=SECRET.format(code)) for code in range(100)]
    assert guesses == [0] + [48] * 99  # its own first guess left the common beginning


def test_cache_salt_parts_a_keys_prompts_and_joins_no_keys(stage_of):
    stage = stage_of(api_key=KEYS)
    scheduling_ranks(stage)
    chat = {"path": CHAT, "messages": [{"role": "user", "content": SECRET}]}
    asks = [(key, fields) for key in KEYS for fields in ({}, {"cache_salt": "a"}, {"cache_salt": "b"})]
    assert [cached(stage, key, **chat, **fields) for key, fields in asks] == [0] * 6
    assert [cached(stage, key, **chat, **fields) for key, fields in asks] == [96] * 6


def test_pages_stay_salted_through_preemption_and_the_loss_of_a_rank(stage_of):
    stage = stage_of(api_key=KEYS)
    (lost,) = scheduling_ranks(stage)
    lost.until = 20
    stream = open_as(stage, "one", prompt=[SECRET, "x" + SECRET], max_tokens=100, stream=True)
    until(lambda: lost.steps == 20)
    (rank,) = scheduling_ranks(stage, pages=21)
    assert finish_reading(stream).status == 200
    assert rank.scheduler.preemptions
    assert cached(stage, "two", prompt="x" + SECRET) == 0
    assert cached(stage, "one", prompt="x" + SECRET) == 80


def test_another_keys_prompt_draws_no_request_to_its_rank_nor_do_replicas_pass_it_on(stage_of):
    stage = stage_of(api_key=KEYS, ranks=2)
    ranks = scheduling_ranks(stage, 2)
    told = stage.dispatcher.selector.record_choices()
    for key in ("one", "one", "two", "two"):
        cached(stage, key, prompt=SECRET)
    assert [len({request.client for request in rank.seen}) for rank in ranks] == [1, 1]
    first, again, other, _ = (set(told.get_nowait()[1]) for _ in range(4))
    assert first == again
    assert first.isdisjoint(other | set(page_hashes(stage.encode(SECRET))))


LOADS = {
    "thousands of sequences": [{"prompt": [f"{n} " * 10 for n in range(32)], "n": 128, "max_tokens": 4000}],
    "long prompts": [{"prompt": letter * 8000, "max_tokens": 1} for letter in "abc"],
    "many batches": [{"prompt": f"{n} " * 10, "n": 128, "max_tokens": 4000} for n in range(12)],
}


@pytest.mark.parametrize("keys", [[], KEYS], ids=["no keys", "keys"])
@pytest.mark.parametrize(("load", "pages"), [*((load, 4096) for load in LOADS), ("thousands of sequences", 130)])
def test_a_small_request_is_answered_in_the_next_step(stage_of, keys, load, pages):
    stage = stage_of(api_key=keys)
    (rank,) = scheduling_ranks(stage, pages=pages)
    rank.until = 0
    with ExitStack() as connections:
        for body in LOADS[load]:
            connections.enter_context(open_as(stage, "one", **body))
        prompts = [1 if isinstance(body["prompt"], str) else len(body["prompt"]) for body in LOADS[load]]
        sequences = sum(count * body.get("n", 1) for count, body in zip(prompts, LOADS[load], strict=True))
        until(lambda: len(rank.seen) == sequences)
        rank.until, before = 10, len(rank.seen)
        until(lambda: rank.steps == 10)
        small = open_as(stage, "two", prompt="Is the tide in? " * 3, max_tokens=1)
        until(lambda: len(rank.seen) > before)
        rank.until = 11
        until(lambda: rank.steps == 11)
        assert finish_reading(small).json["choices"][0]["text"] == "a"


def test_priority_orders_the_queue(stage):
    (rank,) = scheduling_ranks(stage, slots=1)
    rank.until = 0
    connections = [stage.open(COMPLETIONS, prompt="x", max_tokens=3, priority=priority) for priority in (5, 0, -5, 9)]
    until(lambda: len(rank.seen) == 4)
    rank.until = 100
    assert [finish_reading(connection).status for connection in connections] == [200] * 4
    assert [item.priority for item in sorted(rank.seen, key=lambda item: rank.ended[item.id])] == [-5, 0, 5, 9]


def test_a_queue_that_one_request_or_one_key_fills_stays_open_to_small_ones(stage_of):
    stage = stage_of(api_key=KEYS, max_num_seqs=8, max_queued_requests=8)
    (rank,) = scheduling_ranks(stage)
    rank.until = 0
    with ExitStack() as connections:
        for key, choices in [("one", 128), *[("one", 1)] * 16, ("two", 1), ("two", 1)]:
            expected = len(rank.seen) + choices
            connections.enter_context(open_as(stage, key, prompt="x", n=choices))
            until(lambda expected=expected: len(rank.seen) == expected)
        assert [stage.send(COMPLETIONS, {"prompt": "x"}, bearer(key)).status for key in KEYS] == [429, 429]


def test_placing_a_prompts_choices_does_not_go_over_its_pages_for_each():
    def lines(page_count):
        selector, pages = RankSelector(), page_hashes([1] * 16 * page_count)
        with counting_work() as work:
            for _ in range(128):
                selector.choose({0: 0}, pages)
        return work.lines

    assert lines(500) < 2 * lines(5)

"""Clients that stream from a server without a break, and note what they see."""

import http.client
import json
import random
import threading
import time
from contextlib import closing, contextmanager
from itertools import count

from tests.api.stage import COMPLETIONS, Client, comparable, joined
from tests.checkpoints import random_prompt
from tests.server import wait_until

STREAM = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
REST_SECONDS = 4
KINDS = [
    {"temperature": 0, "ignore_eos": True},
    {"temperature": 1.3, "top_p": 0.9, "top_k": 40, "ignore_eos": True},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.4, "min_tokens": 20},
    {"temperature": 2, "stop": ["ab", "e ", "Q"], "ignore_eos": True},
    {"structured_outputs": {"regex": "([a-f]{3}-[0-9]{2};){9}"}},
    {"n": 2, "echo": True, "ignore_eos": True},
]


def bodies(number, tokens=(40, 120)):
    """For a tiny model: every feature whose state a resumed request must rebuild. Some prompts share a prefix."""
    rng = random.Random(0)
    return [
        {"prompt": random_prompt(index % 2 * 40, vocab=128) + random_prompt(rng.randint(1, 60), index, vocab=128)}
        | {"max_tokens": rng.randint(*tokens), "seed": index, "logprobs": 2}
        | KINDS[index % len(KINDS)]
        for index in range(number)
    ]


def read_stream(url, body, on_chunk=lambda: False):
    """The joined reply, or None if `on_chunk` says to hang up. Anything but a clean end raises."""
    with closing(http.client.HTTPConnection("127.0.0.1", Client(url).port, timeout=400)) as connection:
        connection.request("POST", COMPLETIONS, json.dumps(body | STREAM))
        with connection.getresponse() as response:
            assert response.status == 200, response.read()
            chunks = []
            for line in filter(lambda line: line.startswith(b"data: "), response):
                if line.strip() == b"data: [DONE]":
                    return comparable(joined(chunks))
                chunks.append(json.loads(line[6:]))
                assert "error" not in chunks[-1], chunks[-1]
                if on_chunk():
                    return None
    raise ConnectionError("the stream broke off")


class Traffic:
    """`streams` clients, each of which sends one of `requests` after another. A share of them hang up early."""

    def __init__(self, url, requests, streams, cancelled=0.0, keep=True):
        self.url, self.requests, self.cancelled, self.keep = url, requests, cancelled, keep
        self.replies, self.errors, self.finished, self.hung_up = {}, [], 0, 0
        self.chunks, self.longest_gap = [0] * streams, 0.0
        self._turns, self._stopping, self._breaking, self._hanging_up = count(), False, False, False
        self._busy = threading.Event()
        self._busy.set()
        self._threads = [threading.Thread(target=self._run, args=[n], daemon=True) for n in range(streams)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, failed, *_):
        self._stopping = True
        for thread in () if failed else self._threads:
            thread.join()
        assert failed or not self.errors, self.errors

    def flows(self, chunks=6, seconds=240):
        """Returns once every client has had that many more chunks."""
        before = list(self.chunks)

        def moved():
            assert not self.errors, self.errors
            return all(now >= then + chunks for now, then in zip(self.chunks, before, strict=True))

        wait_until(moved, seconds, 0.02)

    @contextmanager
    def breaking(self):
        """Meanwhile a connection may break. An error that the server sends still counts."""
        self._breaking = True
        yield
        self.flows()
        self._breaking = False

    @contextmanager
    def resting(self):
        """Meanwhile only the first client begins requests, now and then, which leaves the cores to new processes."""
        self._busy.clear()
        try:
            yield
        finally:
            self._busy.set()

    def hang_up(self):
        """Every client does so at its next chunk, so that leaving the block waits for no long reply."""
        self._stopping = self._hanging_up = True

    def take_gap(self):
        """The longest that any stream has waited between two chunks since the last call."""
        gap, self.longest_gap = self.longest_gap, 0.0
        return gap

    def assert_equals(self, expected):
        """Each request has had only one reply, however often it was sent, and that is the expected one."""
        assert self.replies
        for index, replies in self.replies.items():
            assert replies == [expected[index]], self.requests[index]

    def _run(self, client):
        rng = random.Random(client)
        while not self._stopping:
            self._busy.wait(None if client else REST_SECONDS)
            index = next(self._turns) % len(self.requests)
            last, left = None, rng.randint(1, 30) if rng.random() < self.cancelled else -1

            def on_chunk():
                nonlocal last, left
                now = time.monotonic()
                self.longest_gap = max(self.longest_gap, now - (last or now))
                self.chunks[client] += 1
                last, left = now, left - 1
                return left == 0 or self._hanging_up

            try:
                reply = read_stream(self.url, self.requests[index], on_chunk)
            except Exception as error:
                if self._breaking and isinstance(error, ConnectionError | http.client.IncompleteRead):
                    continue
                self.errors.append(repr(error))
                return
            self.finished, self.hung_up = self.finished + bool(reply), self.hung_up + (not reply)
            if reply and self.keep and reply not in self.replies.setdefault(index, []):
                self.replies[index].append(reply)

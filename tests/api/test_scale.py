"""Each route takes the largest bodies in time and memory that grow no faster than they do, and stalls nobody.

The slow test measures that with Granite's tokenizer, and prints its figures under `-s`. The quick one counts work.
"""

import json
import random
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import pytest

from moray.api.anthropic import endpoints as anthropic
from moray.api.openai import endpoints
from moray.api.openai.responses.endpoint import responses
from moray.api.pieces import Document, write_json
from moray.api.protocol.ignored import IgnoredFields
from moray.errors import RequestError
from moray.frontend import jsontext
from moray.frontend.jsontext import read_object
from tests.api.agents import COUNT_TOKENS, MESSAGES, RESPONSES
from tests.api.scale import STEP_SECONDS
from tests.api.scripted import model_info
from tests.api.stage import CHAT, COMPLETIONS, HI, Client, finish_reading, head
from tests.work import counting_work

MIB = 2**20
LIMIT = 16 * MIB
USUAL = 2**14
"""A prompt of some 4,000 tokens."""
WORDS = ["the", "tide", "turned", "before", "seven", "boats", "left", "Oban,", "and", "nobody", "saw", "café", "why.\n"]
TRUNCATED = {"truncate_prompt_tokens": 1000, "max_tokens": 1}


def prose(size):
    page = " ".join(random.Random(0).choices(WORDS, k=1000)) + " "
    return (page * (size // len(page) + 1))[: int(size * 0.94)]  # room for the escapes


def ids(size, token):
    return [token] * int(0.99 * size / len(f"{token},"))


def messages(size):
    count = min(size // 256, 16_000)
    return [{"role": "user", "content": prose(size // count - 32)}] * count


def with_late_emoji(size):
    """One such character makes Python widen the whole text to 4 bytes a character."""
    return [{"role": "user", "content": prose(size) + "🌊"}]


def blocks(size):
    count = min(size // 256, 60_000)
    return [{"role": "user", "content": [{"type": "text", "text": prose(size // count - 36), "n": 1}] * count}]


def tools(size):
    count = min(size // 1024, 500)
    fields = {f"f{index}": {"type": "string", "description": prose(400)} for index in range(size // count // 460)}
    parameters = {"type": "object", "properties": fields}
    return [{"function": {"name": f"t{index}", "parameters": parameters}} for index in range(count)]


def nested(size):
    value = ids(size - 200, 1000)
    for _ in range(55):
        value = [value]
    return [{"function": {"name": "t", "parameters": {"enum": value}}}]


def batch(size, token):
    count = min(size // 1024, 2000)
    return [ids(size // count - 4, token)] * count


CASES = {
    "completions, prose": (COMPLETIONS, lambda size, _: {"prompt": prose(size), "max_tokens": 1}),
    "completions, truncated": (COMPLETIONS, lambda size, _: {"prompt": prose(size), **TRUNCATED}),
    "completions, ids": (COMPLETIONS, lambda size, token: {"prompt": ids(size, token), **TRUNCATED}),
    "completions, batch": (COMPLETIONS, lambda size, token: {"prompt": batch(size, token), "max_tokens": 1}),
    "completions, [[],...]": (COMPLETIONS, lambda size, _: {"prompt": "x", "metadata": [[]] * (size // 3 - 20)}),
    "completions, floats": (COMPLETIONS, lambda size, _: {"prompt": "x", "metadata": [0.25] * (size // 5 - 20)}),
    "chat, one message": (CHAT, lambda size, _: {"messages": [{"role": "user", "content": prose(size)}], **TRUNCATED}),
    "chat, late emoji": (CHAT, lambda size, _: {"messages": with_late_emoji(size), **TRUNCATED}),
    "chat, many messages": (CHAT, lambda size, _: {"messages": messages(size), **TRUNCATED}),
    "chat, tools": (CHAT, lambda size, _: {"messages": HI, "tools": tools(size), **TRUNCATED}),
    "responses, many items": (RESPONSES, lambda size, _: {"input": messages(size), "max_output_tokens": 1}),
    "messages, many blocks": (MESSAGES, lambda size, _: {"messages": blocks(size), "max_tokens": 1}),
    "count_tokens, many blocks": (COUNT_TOKENS, lambda size, _: {"messages": blocks(size)}),
    "tokenize, prose": ("/tokenize", lambda size, _: {"prompt": prose(size), "return_token_strs": True}),
    "tokenize, messages": ("/tokenize", lambda size, _: {"messages": messages(size)}),
    "tokenize, nested tool": ("/tokenize", lambda size, _: {"messages": HI, "tools": nested(size)}),
    "detokenize": ("/detokenize", lambda size, _: {"tokens": ids(size, 100)}),
}
"""A route, and its body of about `size` bytes."""
REFUSED_AT_THE_LIMIT = {
    "completions, prose": "prompt",
    "completions, [[],...]": "metadata",
    "responses, many items": "input",
    "messages, many blocks": "messages",
    "tokenize, nested tool": "tools",
}
ENDPOINTS = {
    COMPLETIONS: partial(endpoints.completions, client=""),
    CHAT: partial(endpoints.chat, client=""),
    RESPONSES: partial(responses, client=""),
    MESSAGES: partial(anthropic.messages, client=""),
    COUNT_TOKENS: anthropic.count_tokens,
    "/tokenize": endpoints.tokenize,
    "/detokenize": endpoints.detokenize,
}


def body_of(name, size, token):
    data = json.dumps(CASES[name][1](size, token), separators=(",", ":"), ensure_ascii=False).encode()
    assert 0.8 * size < len(data) < 1.05 * size
    return data


@pytest.mark.parametrize("name", CASES)
def test_ten_times_the_body_is_at_most_ten_times_the_work(stage, monkeypatch, name):
    monkeypatch.setattr(jsontext, "PIECE_BYTES", 2**10)  # so that these bodies go the way of large ones

    def work_for(size):
        data = body_of(name, size, 100)
        with counting_work() as work, suppress(RequestError):
            result = ENDPOINTS[CASES[name][0]](stage.frontend, read_object(data), model_info(2**17), IgnoredFields())
            assert not isinstance(result, Document) or sum(map(len, write_json(result.value)))
        return work

    work_for(2**12)  # fills the caches
    small, large = work_for(2**12), work_for(10 * 2**12)
    assert small.lines < large.lines < 12 * small.lines
    assert large.allocated < 15 * small.allocated


class Measured(Client):
    """An ingress in its own process, with a bystander's stream always open."""

    def __init__(self, folder, stack):
        command = [sys.executable, "-m", "tests.api.scale", str(folder)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = stack.enter_context(subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes))
        super().__init__(self._process.stdout.readline().strip())
        self.post(CHAT, messages=HI, max_tokens=1)
        stream = stack.enter_context(self.open(COMPLETIONS, prompt="x", stream=True, max_tokens=130_000, priority=-1))
        self._reader = threading.Thread(target=self._read, args=[stream], daemon=True)
        self._reader.start()
        self.used()

    def _read(self, stream):
        with suppress(OSError):
            while stream.recv(2**16):
                pass

    def used(self):
        assert self._reader.is_alive()
        print(file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


@pytest.fixture
def measured(granite):
    with ExitStack() as stack:
        yield Measured(granite, stack)


def report(name, size, status, used):
    figures = f"{used['cpu']:6.2f} s of CPU, {used['peak'] / MIB:4.0f} MiB above idle"
    waits = f"pause {1000 * used['pause']:3.0f} ms, gap {1000 * used['gap']:3.0f} ms"
    print(f"\n{name:25} {size / MIB:6.2f} MiB: {status}, {figures}, {waits}", end="")


def check_bounds(used, steps=4):
    """For a quiet machine: on a busy one, page faults alone can add 5 steps."""
    assert used["peak"] < 1024 * MIB
    assert used["pause"] < steps * STEP_SECONDS


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_route_at_ten_times_the_usual_size_and_at_its_limit(measured, name):
    runs = []
    for size in (10 * USUAL, LIMIT // 10, LIMIT):
        data = body_of(name, size, 10_000)
        measured.used()
        answer = measured.send(CASES[name][0], data)
        runs.append(measured.used())
        report(name, len(data), answer.status, runs[-1])
    assert answer.status == (400 if name in REFUSED_AT_THE_LIMIT else 200), answer.data[:300]
    assert answer.status == 200 or f"{REFUSED_AT_THE_LIMIT[name]}: " in answer.json["error"]["message"]
    for used in runs:
        check_bounds(used)
    tenth, whole = runs[1:]
    assert whole["cpu"] < 20 * tenth["cpu"] + 0.5  # twice linear, for the noise
    assert whole["peak"] < 15 * tenth["peak"] + 64 * MIB


@pytest.mark.slow
def test_a_hundred_stalled_uploads(measured):
    def upload(sock):
        with suppress(OSError):
            sock.sendall(b" " * 15 * MIB)

    socks = [measured.connect(head(COMPLETIONS, LIMIT)) for _ in range(100)]
    for sock in socks:
        sock.settimeout(300)
        threading.Thread(target=upload, args=[sock], daemon=True).start()
    measured.post(COMPLETIONS, prompt=prose(10 * USUAL), max_tokens=1)
    assert {finish_reading(sock).status for sock in socks} == {408}
    used = measured.used()
    report("100 stalled uploads", 15 * MIB, 408, used)
    check_bounds(used)


@pytest.mark.slow
def test_ten_abandoned_calls_to_tokenize(measured):
    data = json.dumps({"prompt": prose(4 * MIB)}).encode()
    assert measured.send("/tokenize", data).status == 200
    one = measured.used()
    for _ in range(10):
        measured.connect(head("/tokenize", len(data)) + data).close()
    assert measured.send("/tokenize", data).status == 200  # behind whatever is left of them
    used = measured.used()
    report("one call", len(data), 200, one)
    report("ten abandoned, and one", len(data), 200, used)
    check_bounds(used)
    assert used["cpu"] < 3 * one["cpu"]


@pytest.mark.slow
def test_many_bodies_at_the_limit_at_once(measured):
    data = body_of("completions, floats", LIMIT, 0)
    answers = []
    senders = [threading.Thread(target=lambda: answers.append(measured.send(COMPLETIONS, data))) for _ in range(20)]
    for sender in senders:
        sender.start()
    for sender in senders:
        sender.join()
    used = measured.used()
    report("20 at once", len(data), 200, used)
    assert [answer.status for answer in answers] == [200] * 20
    check_bounds(used, steps=8)


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_with_the_most_logprobs(measured, stream):
    body = {"prompt": "x", "n": 128, "logprobs": 20, "max_tokens": 1560, "stream": stream}
    sock = measured.open(COMPLETIONS, **body)
    sock.settimeout(500)
    answer = finish_reading(sock)
    used = measured.used()
    report(f"reply, stream={stream}", len(answer.data), answer.status, used)
    assert answer.status == 200
    check_bounds(used)

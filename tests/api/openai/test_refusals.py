"""Bad requests, and the limits on their fields."""

import json
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from moray.api import limits as http_limits
from moray.api.errors import HTTP_ERRORS
from moray.errors import ErrorCode, MorayError
from moray.frontend import limits
from tests.api.stage import CHAT, COMPLETIONS, HI, WEATHER, finish_reading, joined


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}}


EITHER = [
    *(({name: value}, name) for name, values in {
        "temperature": [-1, 1e300, "hot", True], "top_p": [0, 1.5], "top_k": [-2, 1.5], "min_p": [2],
        "presence_penalty": [3], "frequency_penalty": [-3], "repetition_penalty": [0, 1e-300, 1e300],
        "max_tokens": [-2, 10**6, 10**30, "5"], "min_tokens": [-1, 10**6], "n": [0, http_limits.CHOICES + 1],
        "priority": ["1", 0.5, 2**63], "cache_salt": ["", 7, "x" * (limits.CACHE_SALT_LENGTH + 1)],
        "seed": [0.5], "stream": ["yes"], "prompt_logprobs": [-1, 10**6], "truncate_prompt_tokens": [0, -2],
        "stop": [7, ["x"] * (limits.STOP_STRINGS + 1), "x" * (limits.STOP_LENGTH + 1)],
        "stop_token_ids": [[-1], [10**6], [1] * (limits.STOP_IDS + 1)],
        "logit_bias": [{"-1": 1}, {"1000000": 1}, {"1": 101}, [1]],
        "best_of": [2], "use_beam_search": [True], "vllm_xargs": [{"a": 1}],
        "bad_words": ["x", ["x"] * (limits.BAD_WORDS + 1)], "allowed_token_ids": [[-1], [10**6], [1] * 10**5, 1],
        "thinking_token_budget": [0, 100],
        "guided_regex": ["(", "a\\", "(?=a)"], "structured_outputs": [{}, {"json": "{"}],
    }.items() for value in values),
    *(({"bad_words": ["a", word]}, "bad_words[1]") for word in ("", 7, "x" * 32, "x" * 10**5)),
    ({"allowed_token_ids": [97, 98], "bad_words": ["a"], "stop_token_ids": [98], "min_tokens": 1}, "allowed_token_ids"),
    ({"logit_bias": {"a": 1}}, "logit_bias.a"),
    ({"logit_bias": {"1": "up"}}, "logit_bias.1"),
    ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
    ({"structured_outputs": {"json": {}, "whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern"),
    ({"stream": True, "prompt_logprobs": 1}, "prompt_logprobs"),
    ({"response_format": {"type": "yaml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    (schema({"type": "nonsense"}), "response_format"),
    (schema({"$ref": "#/$defs/absent"}), "response_format"),
    (schema({"type": "array", "contains": {}}), "response_format"),
    (schema({"description": "x" * limits.GRAMMAR_BYTES}), "response_format"),
    ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex"),
    ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
    ({"guided_regex": "a", "min_tokens": 2}, "min_tokens"),
]  # fmt: skip
BAD_COMPLETIONS = [
    *(({"prompt": value}, "prompt") for value in (None, "", [], [[]], [-1], [10**6], [2**70], 5, "x" * 10**5)),
    ({"prompt": [1, "a"]}, "prompt[1]"),
    ({"prompt": ["a"] * (http_limits.PROMPTS + 1)}, "prompt"),
    ({"prompt": ["a"] * 100, "n": 100}, "n"),
    ({"prompt": [[1] * 2000] * 110, "echo": True, "logprobs": 20}, "logprobs"),
    ({"prompt": [1] * 70_000 + [True]}, "prompt[70000]"),
    ({"prompt": [[1], [1] * 70_000 + [0.5]]}, "prompt[1][70000]"),
    ({"prompt": ["a"] * 32, "n": 128, "max_tokens": 1025, "logprobs": 0}, "max_tokens"),
    ({"logprobs": 21}, "logprobs"),
    ({"suffix": "end"}, "suffix"),
]
BAD_CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": [{"content": "x"}]}, "messages[0].role"),
    ({"messages": [{"role": "king"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
    ({"messages": [{"role": "user", "content": "x" * 10**5}]}, "messages"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 2000}, "max_tokens"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": [WEATHER], "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
    ({"tools": [WEATHER, WEATHER]}, "tools"),
    ({"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name"),
    ({"functions": [WEATHER["function"]]}, "functions"),
    ({"messages": [*HI, {"role": "assistant", "function_call": {"name": "f"}}]}, "messages[1].function_call"),
    ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    ({"reasoning_effort": "high"}, "reasoning_effort"),
    ({"modalities": ["audio"]}, "modalities[0]"),
    ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
]
BAD = [
    *((COMPLETIONS, {"prompt": "x"} | fields, param) for fields, param in EITHER + BAD_COMPLETIONS),
    *((CHAT, {"messages": HI} | fields, param) for fields, param in EITHER + BAD_CHATS),
    ("/detokenize", {"tokens": [10**6]}, "tokens"),
    ("/tokenize", {}, "prompt"),
]


def assert_all_refused(client):
    for path, body, param in BAD:
        answer = client.send(path, body)
        assert answer.status == 400, (str(body)[:200], answer.data[:200])
        error = answer.json["error"]
        assert (error["param"], error["type"]) == (param, "invalid_request_error"), str(body)[:200]
        assert error["message"].startswith(param)


def test_each_bad_value_is_named_and_a_healthy_stream_goes_on(stage):
    fields = {"prompt": "x", "seed": 3, "max_tokens": 2000}
    expected = stage.post(COMPLETIONS, **fields)["choices"][0]["text"]
    stage.ranks[0].step_seconds = 0.01
    healthy = stage.open(COMPLETIONS, stream=True, **fields)
    assert_all_refused(stage)
    assert (len(stage.ranks[0].seen), stage.running) == (2, 1)
    stage.ranks[0].step_seconds = 0
    assert joined(finish_reading(healthy).chunks)["choices"][0]["text"] == expected


def test_messages_help(stage):
    def error(**fields):
        return stage.send(COMPLETIONS, {"prompt": "x"} | fields).json["error"]

    assert error(bad_words=["x" * 40])["message"] == "bad_words[0]: has 40 tokens, and the limit is 32"
    assert error(prompt="x" * 9000)["code"] == "context_length_exceeded"
    assert "maximum context length is 8192 tokens" in error(max_tokens=9000)["message"]
    assert "contains" in error(**schema({"type": "array", "contains": {}}))["message"]


def test_every_error_code_has_a_status():
    assert set(HTTP_ERRORS) == set(ErrorCode)


def nested(depth):
    return b'{"prompt": "x", "metadata": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "x", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "x", "temperature": 1e999}', "temperature"),
        (b'{"prompt": "x", "logit_bias": {"1": 1e999}}', "logit_bias"),
        pytest.param(b'{"prompt": [' + b"9" * 9000 + b"]}", "not valid JSON", id="long number"),
        pytest.param(nested(limits.JSON_DEPTH + 1), "nests deeper", id="deep"),
        pytest.param(nested(10**6), "nests deeper", id="very deep"),
        pytest.param(json.dumps(dict.fromkeys(range(10**5), 1)).encode(), "100000 fields", id="many fields"),
        pytest.param(json.dumps({"prompt": "a b " * 4_000_000}).encode(), "context length", id="long text"),
        pytest.param(json.dumps({"prompt": [None] * 10**6}).encode(), "prompt[0]", id="many faults"),
    ],
)
def test_a_malformed_body_gets_a_400_before_much_is_tokenised(stage, monkeypatch, body, message):
    encode, lengths = stage.frontend.tokenizer.encode_pieces, []

    def counting(text, **options):
        for piece in encode(text, **options):
            lengths.append(len(piece))
            yield piece

    monkeypatch.setattr(stage.frontend.tokenizer, "encode_pieces", counting)
    answer = stage.send(COMPLETIONS, body)
    assert (answer.status, message in answer.json["error"]["message"]) == (400, True), answer.data
    assert sum(lengths) <= 2**16
    assert len(answer.data) < 2000


def test_what_lies_at_the_limits_is_served(stage):
    assert stage.send(COMPLETIONS, b"\xef\xbb\xbf" + nested(limits.JSON_DEPTH)).status == 200
    stops = [f"{index:0{limits.STOP_LENGTH}}" for index in range(limits.STOP_STRINGS)]
    reply = stage.post(COMPLETIONS, prompt=["x"] * http_limits.PROMPTS, n=2, max_tokens=1, stop=stops)
    assert len(reply["choices"]) == http_limits.SEQUENCES
    assert stage.post(COMPLETIONS, prompt=[1] * 8192, max_tokens=0)["usage"]["total_tokens"] == 8192


def test_a_large_body_gets_a_413_whether_or_not_it_declares_its_length(stage_of):
    stage = stage_of(max_request_bytes="1k")
    body = json.dumps({"prompt": "x" * 1000}).encode()
    assert stage.send(COMPLETIONS, body).status == 413
    assert stage.send(COMPLETIONS, iter([body[:600], body[600:]])).status == 413


@pytest.mark.slow
def test_tokenising_a_huge_prompt_stalls_no_stream(stage):
    stage.ranks[0].step_seconds = 0.01
    body = json.dumps({"prompt": "many words " * 200_000}).encode()
    with stage.open(COMPLETIONS, prompt="x", stream=True, max_tokens=8000) as stream, ThreadPoolExecutor() as pool:
        huge, times = pool.submit(stage.send, "/tokenize", body), [time.monotonic()]
        while not huge.done():
            assert stream.recv(2**16)
            times.append(time.monotonic())
    assert huge.result().json["count"] == 2_200_000
    assert max(b - a for a, b in pairwise(times)) < (times[-1] - times[0]) / 3


def test_a_stream_goes_on_while_a_huge_prompt_is_tokenised(stage, monkeypatch):
    encode, begun, overtaken = stage.frontend.tokenizer.encode_pieces, threading.Event(), threading.Event()

    def held_if_huge(text, **options):
        if len(text) > 1:
            begun.set()
            assert overtaken.wait(60)
        return encode(text, **options)

    monkeypatch.setattr(stage.frontend.tokenizer, "encode_pieces", held_if_huge)
    huge = stage.open("/tokenize", prompt="many words " * 10_000)
    assert begun.wait(60)
    assert len(joined(stage.post(COMPLETIONS, prompt="x", stream=True, max_tokens=50))["choices"][0]["text"]) == 50
    overtaken.set()
    assert finish_reading(huge).json["count"] == 110_000


@pytest.mark.parametrize(("path", "body"), [
    (COMPLETIONS, {"prompt": "x" * 2000}),
    (COMPLETIONS, {"prompt": ["x", "y"]}),
    (COMPLETIONS, {"prompt": [[1], [2]]}),
    *((COMPLETIONS, {"prompt": "x"} | extra) for extra in [
        {"n": 2}, {"guided_regex": "a+"}, {"guided_choice": ["a"]}, {"guided_json": {"type": "null"}},
        {"structured_outputs": {"regex": "a+"}}, schema({"type": "null"}),
    ]),
    (CHAT, {"messages": HI, "tools": [WEATHER], "tool_choice": "required"}),
    (CHAT, {"messages": HI, "chat_template_kwargs": {"repeats": 10**6}}),
])  # fmt: skip
def test_a_request_that_may_be_slow_to_prepare_holds_up_no_other(stage, monkeypatch, path, body):
    admit, begun, overtaken = stage.frontend.validator.admit, threading.Event(), threading.Event()

    def slow_the_first_time(*given):
        if not begun.is_set():
            begun.set()
            assert overtaken.wait(10)
        return admit(*given)

    monkeypatch.setattr(stage.frontend.validator, "admit", slow_the_first_time)
    connection = stage.open(path, max_tokens=1, **body)
    assert begun.wait(10)
    stage.post(COMPLETIONS, prompt="x", max_tokens=1)
    overtaken.set()
    assert finish_reading(connection).status == 200


def test_prompts_stay_out_of_the_log(stage_of, caplog):
    def fail(request, output):
        raise MorayError("the logits are not finite")

    caplog.set_level(logging.DEBUG)
    stage = stage_of(recovery_timeout=0.1)
    assert stage.send(COMPLETIONS, {"prompt": "private", "top_p": 9}).status == 400
    stage.say(fail)
    assert stage.send(COMPLETIONS, {"prompt": "private"}).status == 500
    stage.on_loop(stage.ranks[0].die)
    assert stage.send(COMPLETIONS, {"prompt": "private"}).status == 503
    assert "rank 0" in caplog.text
    assert "private" not in caplog.text

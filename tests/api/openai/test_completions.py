import json
import math

import pytest

from moray.messages.requests import Logprobs
from tests.api import scripted
from tests.api.scripted import EOS, write_model
from tests.api.stage import CHAT, COMPLETIONS, HI, staged


def test_every_form_of_prompt_is_taken_in_order(stage):
    stage.say(lambda request, output: request.tokens[0])
    for prompt, texts in [("ab", "a"), (["ab", "c", "d"], "acd"), ([101, 102], "e"), ([[103], [104, 97]], "gh")]:
        reply = stage.both(COMPLETIONS, prompt=prompt, max_tokens=1, n=2)
        assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == [
            (index, texts[index // 2]) for index in range(2 * len(texts))
        ]
    assert reply["usage"] | {"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7} == reply["usage"]


def test_text_gets_the_tokenizers_bos_and_ids_do_not(tmp_path):
    from tokenizers import Tokenizer, processors

    path = str(write_model(tmp_path, "plain") / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", EOS)])
    tokenizer.save(path)
    with staged(tmp_path) as stage:
        for fields, tokens in [({}, [EOS, 97]), ({"add_special_tokens": False}, [97]), ({"prompt": [97]}, [97])]:
            stage.post(COMPLETIONS, **{"prompt": "a"} | fields)
            assert stage.last_request.tokens == tokens
        choice = stage.post(COMPLETIONS, prompt="ab", echo=True, logprobs=0, max_tokens=1)["choices"][0]
        assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2]


def test_echo_scores_the_prompt(stage):
    stage.say("!")
    choice = stage.both(COMPLETIONS, prompt="aé", echo=True, logprobs=1, max_tokens=1)["choices"][0]
    assert choice["text"] == "aé!"
    assert choice["logprobs"]["tokens"] == ["a", "bytes:\\xc3", "bytes:\\xa9", "!"]
    assert choice["logprobs"]["token_logprobs"] == [None, *(-1 - token / 1000 for token in (0xC3, 0xA9, 33))]
    assert choice["logprobs"]["top_logprobs"][::3] == [None, {"!": -1.033, "bytes:\\xc8": -0.5}]
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 2]
    scored = stage.both(COMPLETIONS, prompt=[97, 98], echo=True, logprobs=0, max_tokens=0)["choices"][0]
    assert (scored["text"], scored["finish_reason"]) == ("ab", "length")
    assert scored["logprobs"]["token_logprobs"] == [None, -1.098]


def test_vllms_prompt_logprobs_and_token_ids(stage):
    stage.say("c")
    fields = {"prompt_logprobs": 1, "return_token_ids": True, "return_tokens_as_token_ids": True}
    choice = stage.post(COMPLETIONS, prompt="ab", **fields)["choices"][0]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == ([97, 98], [99, EOS])
    assert choice["prompt_logprobs"] == [
        None,
        {
            "98": {"logprob": -1.098, "rank": None, "decoded_token": "token_id:98"},
            "200": {"logprob": -0.5, "rank": 1, "decoded_token": "token_id:200"},
        },
    ]


def test_impossible_tokens_have_a_logprob_that_json_can_hold(stage, monkeypatch):
    monkeypatch.setattr(scripted, "score", lambda token, count: Logprobs(-math.inf, [(1, math.nan)]))
    entry = stage.both(CHAT, messages=HI, logprobs=True, top_logprobs=1, max_tokens=1)["choices"][0]["logprobs"]
    assert entry["content"][0]["logprob"] == entry["content"][0]["top_logprobs"][0]["logprob"] == -9999


@pytest.mark.parametrize("steps_per_report", [1, 50])
@pytest.mark.parametrize(
    ("fields", "text", "reason", "tokens"),
    [
        ({"stop": "two"}, "one ", "two", 7),
        ({"stop": ["three", "e t"]}, "on", "e t", 5),
        ({"stop": "two", "include_stop_str_in_output": True}, "one two", "two", 7),
        ({"stop": "twice"}, "one two three", None, 14),
        ({"stop": "threes"}, "one two three", None, 14),
        ({"stop": " ", "min_tokens": 4}, "one two", " ", 8),
        ({"stop_token_ids": [ord("w")]}, "one t", ord("w"), 6),
    ],
)
def test_stops(stage, steps_per_report, fields, text, reason, tokens):
    stage.say("one two three", steps_per_report)
    reply = stage.both(COMPLETIONS, prompt="x", **fields)
    choice = reply["choices"][0]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (text, "stop", reason)
    assert reply["usage"]["completion_tokens"] == tokens


def test_a_stop_string_frees_the_rank(stage):
    stage.ranks[0].step_seconds = 0.01
    stage.say(lambda request, output: 97)
    stage.post(COMPLETIONS, prompt="x", stop="aa", max_tokens=5000)
    assert stage.on_loop(lambda: stage.running) == 0


def test_special_tokens_are_hidden_unless_asked_for(stage):
    stage.say("a<|endoftext|>b")
    fields = {"prompt": "x", "ignore_eos": True, "max_tokens": 3}
    assert stage.both(COMPLETIONS, **fields)["choices"][0]["text"] == "ab"
    assert stage.both(COMPLETIONS, skip_special_tokens=False, **fields)["choices"][0]["text"] == "a<|endoftext|>b"


def test_a_character_over_four_tokens_arrives_whole_with_its_raw_bytes(stage):
    stage.say("🙂")
    stage.ranks[0].step_seconds = 0.01
    chunks = stage.post(CHAT, messages=HI, logprobs=True, stream=True)
    assert [text for chunk in chunks if (text := chunk["choices"][0]["delta"].get("content"))] == ["🙂"]
    entries = stage.both(CHAT, messages=HI, logprobs=True)["choices"][0]["logprobs"]["content"]
    assert [entry["bytes"] for entry in entries[:4]] == [[byte] for byte in "🙂".encode()]
    cut = stage.both(CHAT, messages=HI, logprobs=True, max_completion_tokens=2)["choices"][0]
    assert (cut["message"]["content"], cut["finish_reason"]) == ("\ufffd", "length")


def test_allowed_ids_and_bad_words_reach_the_rank_as_tokens(stage):
    stage.post(COMPLETIONS, prompt="x", allowed_token_ids=[9, 7, 9], bad_words=["ab", " ab", " c", "\n"])
    request = stage.last_request
    assert sorted(request.allowed_ids) == [7, 9]
    assert list(map(bytes, request.bad_words)) == [b"ab", b" ab", b"c", b" c", b"\n"]


def test_sampling_fields_reach_the_rank(stage):
    fields = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "min_tokens": 2, "presence_penalty": 1.5}
    fields |= {"frequency_penalty": -1.0, "repetition_penalty": 1.2}
    stage.post(COMPLETIONS, prompt="x", logit_bias={"5": -100}, seed=-1, stop_token_ids=[3], max_tokens=4.0, **fields)
    request = stage.last_request
    assert request.params.model_dump(include=set(fields)) == fields
    assert (request.params.logit_bias, request.seed, request.max_tokens) == ({5: -100}, 2**63 - 1, 4)
    assert request.stop_ids == {3, EOS}
    stage.post(COMPLETIONS, prompt="x", temperature=1e-300, top_k=10**30, ignore_eos=True)
    assert (stage.last_request.params.temperature, stage.last_request.params.top_k) == (0, 0)
    assert not stage.last_request.stop_ids


def test_a_seed_repeats_and_choices_differ(stage):
    def texts(**fields):
        return [choice["text"] for choice in stage.post(COMPLETIONS, prompt="x", n=3, **fields)["choices"]]

    assert texts(seed=5) == texts(seed=5)
    assert len({*texts(seed=5), *texts(), *texts()}) == 9


def test_defaults_come_from_the_generation_config(tmp_path):
    saved = {"temperature": 0.6, "top_k": 20, "max_new_tokens": 3, "do_sample": True}
    (write_model(tmp_path, "plain") / "generation_config.json").write_text(json.dumps(saved))
    with staged(tmp_path) as stage:
        stage.post(CHAT, messages=HI, temperature=None, top_k=-1)
        request = stage.last_request
        assert (request.params.temperature, request.params.top_k, request.max_tokens) == (0.6, 0, 3)
    with staged(tmp_path, generation_config="vllm", max_model_len=30) as stage:
        assert stage.post(CHAT, messages=HI)["usage"]["total_tokens"] == 30
        assert stage.last_request.params.temperature == 1
        assert stage.post(COMPLETIONS, prompt="x" * 25)["usage"]["completion_tokens"] == 5
        stage.post(COMPLETIONS, prompt="a" * 99 + "bc", truncate_prompt_tokens=3)
        assert stage.last_prompt == "abc"


def test_usage_in_a_stream(stage):
    fields = {"prompt": "x" * 40, "max_tokens": 3, "stream": True}
    assert all("usage" not in chunk for chunk in stage.post(COMPLETIONS, **fields))
    *chunks, last = stage.post(COMPLETIONS, stream_options={"include_usage": True}, **fields)
    assert all(chunk["usage"] is None for chunk in chunks)
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 43)
    assert last["usage"]["prompt_tokens_details"] == {"cached_tokens": 32}
    *chunks, last = stage.post(
        COMPLETIONS, stream_options={"include_usage": True, "continuous_usage_stats": True}, **fields
    )
    assert chunks[-1]["usage"] == last["usage"]


def test_tokenize_and_back(stage):
    answer = stage.post("/tokenize", prompt="hello é", return_token_strs=True)
    assert (answer["count"], answer["max_model_len"], answer["token_strs"][:2]) == (4, 8192, ["hello", " "])
    assert stage.post("/detokenize", tokens=answer["tokens"]) == {"prompt": "hello é"}
    stage.post(CHAT, messages=HI, max_tokens=1)
    assert stage.post("/tokenize", messages=HI)["tokens"] == stage.last_request.tokens


def test_without_a_tokenizer_prompts_are_ids(tmp_path):
    with staged(write_model(tmp_path, "plain"), skip_tokenizer_init=True) as stage:
        stage.say([7, 8])
        assert stage.both(COMPLETIONS, prompt=[1])["choices"][0]["text"] == "token_id:7token_id:8"
        for body in ({"prompt": "text"}, {"prompt": [1], "guided_regex": "a"}):
            assert "--skip-tokenizer-init" in stage.send(COMPLETIONS, body).json["error"]["message"]


def test_models_health_and_the_controllers_routes(stage_of):
    stage = stage_of(served_model_name=["org/first", "second"])
    assert [card["id"] for card in stage.send("/v1/models").json["data"]] == ["org/first", "second"]
    assert stage.send("/v1/models/org/first").json["max_model_len"] == 8192
    assert stage.post(COMPLETIONS, model="second", prompt="x")["model"] == "org/first"
    assert stage.send(COMPLETIONS, {"model": "third", "prompt": "x"}).json["error"]["code"] == "model_not_found"
    assert (stage.send("/health").status, stage.send("/moray/status").json["state"]) == (200, "serving")
    assert stage.send("/metrics").data == b"up 1\n"
    refused = stage.send("/moray/rebalance", {})
    assert (refused.status, refused.json["error"]["message"]) == (409, "balancing is off")
    assert (stage.send("/nowhere").status, stage.send(CHAT).status) == (404, 405)


@pytest.mark.parametrize(
    "options", [{}, {"include_usage": True}, {"include_usage": True, "continuous_usage_stats": True}]
)
@pytest.mark.parametrize(("path", "fields"), [(COMPLETIONS, {"prompt": "x"}), (CHAT, {"messages": HI})])
def test_a_chunk_of_text_alone_is_rendered_like_any_other(stage_of, path, fields, options):
    def middle(**more):
        stage.say(lambda request, output: ord('%"\n'[len(output) % 3]))
        chunks = stage.post(path, stream=True, stream_options=options, max_tokens=12, **fields, **more)
        for choice in (choice for chunk in chunks for choice in chunk["choices"]):
            choice.pop("token_ids", None)
        return [chunk | {"id": "", "created": 0} for chunk in chunks[1:]]

    stage = stage_of(served_model_name='100%d "m"')
    stage.ranks[0].step_seconds, stage.ranks[0].lockstep = 0.001, True
    assert len(middle()) >= 11  # and the prompt is now cached
    assert middle() == middle(return_token_ids=True)

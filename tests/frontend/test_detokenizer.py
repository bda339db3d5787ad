"""Seeded properties of the detokeniser and the parsers, over any tokens and any split."""

import random
from itertools import groupby, pairwise

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from moray import SamplingParams
from moray.frontend.detokenizer import Detokenizer
from moray.frontend.formats.base import Parser
from moray.frontend.formats.markers import SPELLING
from moray.frontend.formats.table import choose_format
from moray.frontend.tokenizer import HubTokenizer
from tests.api.openai.test_chat import CALLS
from tests.api.scripted import EOS, VOCAB, write_model
from tests.api.stage import CHAT, COMPLETIONS, HI, WEATHER

FAMILIES = ["granite", "qwen3", "harmony", "llama4", "deepseek"]
FRAGMENTS = [
    *SPELLING.values(), *'{}[]",: \n\\', '{"name": "get_weather"', ', "arguments": ', '{"a": [1, "}"]}',
    '"\\ud800"', "é🙂", "analysis", "final", "commentary", "assistant", " to=functions.get_weather", " to=",
    "hello world", "<function=get_weather>", "<parameter=city>", "</parameter>", "</function>",
    "get_weather(", "'", ")",
]  # fmt: skip


def soup(rng, tokenizer):
    """Pieces of every format among random tokens, or a good reply that has been damaged."""

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    tokens = encode(rng.choice(CALLS)[1]) if rng.random() < 0.5 else []
    for _ in range(rng.randint(0, 3) if tokens else rng.randint(1, 25)):
        at = rng.randint(0, len(tokens))
        piece = encode(rng.choice(FRAGMENTS)) if rng.random() < 0.8 else [rng.randrange(VOCAB)]
        tokens[at : at + rng.choice([0, 0, 2])] = piece
    return tokens


def run(decoder, tokens, cuts, finish):
    events = []
    for start, end in pairwise([0, *cuts, len(tokens)]):
        if decoder.finish is None:
            events += decoder.read(tokens[start:end], finish if end == len(tokens) else None)
    merged = [(kind, "".join(text for _, text in group)) for kind, group in groupby(events, lambda event: event.kind)]
    return merged, decoder.finish, decoder.stop_reason, decoder.count


@pytest.mark.parametrize("family", FAMILIES)
def test_any_split_of_any_tokens_gives_the_same_events(tmp_path, family):
    tokenizer, rng, seen = HubTokenizer(write_model(tmp_path, family)), random.Random(0), set()
    chat_format = choose_format(tokenizer)
    for _ in range(1500):
        tokens, finish = soup(rng, tokenizer), rng.choice(["stop", "length"])
        stop = rng.sample(FRAGMENTS, rng.choice([0, 0, 0, 2]))
        params = SamplingParams(stop=stop, skip_special_tokens=rng.random() < 0.8)
        setup = rng.choice(["turn", "turn", "reasoning", "answer"]), rng.choice([{}, *[{"get_weather": {}}] * 4])
        parallel = rng.random() < 0.7
        every = range(1, len(tokens))
        whole, *others = (
            run(
                Detokenizer(tokenizer, params, frozenset([EOS]), Parser(chat_format, *setup, parallel)),
                tokens,
                cuts,
                finish,
            )
            for cuts in ([], every, sorted(rng.sample(every, len(every) // 5)))
        )
        assert others == [whole, whole]
        kinds = [kind for kind, _ in whole[0]]
        assert "arguments" not in kinds[: kinds.index("call") if "call" in kinds else None]
        assert all(text.encode() for _, text in whole[0])  # no marker, and no lone surrogate, gets out
        seen |= {*kinds, whole[1]}
    assert seen >= {"content", "call", "arguments", "tool_calls", "stop", "length"}


@pytest.mark.parametrize("family", FAMILIES)
def test_text_without_markers_passes_every_parser_unchanged(tmp_path, family):
    chat_format, rng = choose_format(HubTokenizer(write_model(tmp_path, family))), random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices([*'{}[]",: \n\\<', '"name"', "word", "é"], k=rng.randint(1, 20)))
        parser = Parser(chat_format, tools={"get_weather": {}})
        assert "".join(event.text for event in parser.feed(text) + parser.close(cut=False)) == text


def check_against_the_library(folder, vocabulary):
    ours, theirs = HubTokenizer(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    rng = random.Random(0)
    for _ in range(1000):
        tokens, skip = rng.choices(range(vocabulary), k=rng.randint(1, 30)), rng.random() < 0.5
        text = theirs.decode(tokens, skip_special_tokens=skip)
        at = rng.randint(0, len(text))
        stop = text[at : at + 3] if rng.random() < 0.5 and "\ufffd" not in text[at : at + 3] else ""
        decoder = Detokenizer(ours, SamplingParams(skip_special_tokens=skip, stop=stop or None), frozenset())
        events = run(decoder, tokens, range(1, len(tokens)), "length")[0]
        assert "".join(part for _, part in events) == (text.partition(stop)[0] if stop else text)


def test_the_detokeniser_agrees_with_the_tokenizers_library(tmp_path):
    check_against_the_library(write_model(tmp_path, "qwen3"), VOCAB)


def test_a_sentencepiece_vocabulary_keeps_its_spaces_and_bytes(tmp_path):
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    library = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    library.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    library.decoder = decoders.Sequence(steps)
    library.save(str(tmp_path / "tokenizer.json"))
    tokenizer = HubTokenizer(tmp_path)
    tokens = tokenizer.encode("a aé", add_special_tokens=False)
    assert [tokenizer.piece(token) for token in tokens] == [b" a", b" a", b"\xc3", b"\xa9"]
    assert tokenizer.decode(tokens) == "a aé"


@pytest.mark.granite
def test_granites_tokens_and_template_agree_with_transformers(granite):
    from transformers import AutoTokenizer

    from moray.config.serve import ServeConfig
    from moray.frontend.conversation import Conversation
    from moray.frontend.frontend import Frontend

    check_against_the_library(granite, 49155)
    frontend = Frontend(ServeConfig(model=str(granite)))
    messages = [{"role": "user", "content": "Zoë's  café:\t12345 🙂\r\n"}]
    chat = Conversation.read({"messages": messages, "tools": [WEATHER]})
    expected = AutoTokenizer.from_pretrained(granite).apply_chat_template(
        messages, tools=[WEATHER], add_generation_prompt=True
    )
    assert (
        frontend.tokenizer.encode(frontend.render(chat, chat.tools), add_special_tokens=False) == expected["input_ids"]
    )
    assert (frontend.chat_format.tool_parser, frontend.chat_format.reasoning_parser) == ("granite", "none")


@pytest.mark.parametrize("family", ["granite", "qwen3", "harmony"])
def test_over_http_any_tokens_stream_to_the_unstreamed_reply(stage_of, family):
    stage, rng = stage_of(family), random.Random(1)
    for _ in range(150):
        tokens = soup(rng, stage.frontend.tokenizer)
        stage.say(tokens, rng.choice([1, 3, 100]))
        fields = {"max_tokens": rng.randint(0, len(tokens) + 5), "ignore_eos": rng.random() < 0.5, "n": 2}
        fields |= {"return_token_ids": rng.random() < 0.5, "logprobs": rng.choice([None, 2])}
        stage.both(COMPLETIONS, prompt="é", echo=rng.random() < 0.5, stop=rng.choice(FRAGMENTS), **fields)
        reply = stage.both(CHAT, messages=HI, tools=[WEATHER], **fields | {"logprobs": bool(fields["logprobs"])})
        if fields["ignore_eos"]:
            assert reply["usage"]["completion_tokens"] == 2 * fields["max_tokens"]

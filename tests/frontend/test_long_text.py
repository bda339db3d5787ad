"""A text that is worked on in slices comes out as if it had been whole."""

import random
import sys

import pytest

from moray.frontend import long_text
from moray.frontend.conversation import Conversation
from tests.api.scripted import TEMPLATES


@pytest.mark.parametrize("size", [1, 3, 64])
def test_joining_and_replacing(monkeypatch, size):
    monkeypatch.setattr(long_text, "SLICE", size)
    rng = random.Random(size)
    for _ in range(100):
        parts = ["".join(rng.choices("aé潮😀\ud800", k=rng.choice([0, 1, 5, 200]))) for _ in range(rng.randrange(6))]
        whole = "".join(parts)
        assert long_text.join(parts) == whole
        replaced = long_text.replace_characters(whole, {"\ud800": "<>", "é": ""})
        assert replaced == whole.replace("\ud800", "<>").replace("é", "")


@pytest.mark.parametrize("last", ["a", "\x7f", "\x80", "ÿ", "Ā", "\udfff", "\uffff", "\U00010000", "\U0010ffff"])
@pytest.mark.parametrize("separator", ["", "\n\n", "潮"])
def test_a_joined_text_is_stored_as_python_would_store_it(monkeypatch, last, separator):
    monkeypatch.setattr(long_text, "SLICE", 4)
    parts = ["the tide", "", "turned" + last]
    joined, whole = long_text.join(parts, separator), separator.join(parts)
    assert sys.getrefcount(joined) == sys.getrefcount(whole)
    assert (joined, sys.getsizeof(joined), hash(joined)) == (whole, sys.getsizeof(whole), hash(whole))


def test_a_prompt_has_the_same_ids_for_any_slice(stage_of, monkeypatch):
    added = "{{ messages[0].content + '<think>' + messages[0].content }}{{ ('<b>' | safe) + messages[0].content }}"
    frontend = stage_of("qwen3", chat_template=added + TEMPLATES["qwen3"]).frontend
    chat = Conversation.read({"messages": [{"role": "user", "content": "<think> café 😀" * 9}]})
    whole = frontend.tokenize(chat, add_special_tokens=False)
    monkeypatch.setattr(long_text, "SLICE", 4)
    assert frontend.tokenize(chat, add_special_tokens=False) == whole

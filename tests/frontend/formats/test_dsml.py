"""The prompts of DeepSeek-V3.2 and V4, as the code that comes with them writes them, and their calls."""

import json

import pytest

from tests.api.scripted import write_model
from tests.api.stage import CHAT, HI
from tests.frontend.formats.models import NOW, TIDE, Model, calls_of, same_json


def spelled(text):
    """With ! for the marker, and the roles' tokens in short."""
    tokens = {"B": "begin\u2581of\u2581sentence", "E": "end\u2581of\u2581sentence", "U": "User", "A": "Assistant"}
    for short, token in tokens.items():
        text = text.replace(f"<{short}>", f"<\uff5c{token}\uff5c>")
    return text.replace("!", "\uff5cDSML\uff5c")


def value(key, text, string="true"):
    return f'<!parameter name="{key}" string="{string}">{text}</!parameter>\n'


def calls(*bodies, name="tide"):
    invokes = "".join(f'<!invoke name="{name}">\n{body}</!invoke>\n' for body in bodies)
    return f"<!function_calls>\n{invokes}</!function_calls>"


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(write_model(tmp_path_factory.mktemp("dsml"), "dsml"))


@pytest.mark.parametrize(
    ("fields", "cue"),
    [
        ({}, "</think>"),
        ({"chat_template_kwargs": {"thinking": True}}, "<think>"),
        ({"reasoning_effort": "low"}, "<think>"),
    ],
)
def test_earlier_reasoning_is_dropped_and_thinking_is_off_unless_asked_for(model, fields, cue):
    messages = [
        said("system", "Be brief."),
        said("user", "Hi"),
        said("assistant", "Yes?", reasoning="Hm."),
        said("user", "1+1"),
    ]
    assert model.prompt(messages=messages, **fields) == spelled(f"<B>Be brief.<U>Hi<A></think>Yes?<E><U>1+1<A>{cue}")


def test_tools_calls_and_results_with_the_reasoning_between_them(model):
    arguments = [{"port": "Größe\n", "days": 2, "ports": ["é"]}, {}]
    made = [{"id": str(n), "function": {"name": "tide", "arguments": json.dumps(a)}} for n, a in enumerate(arguments)]
    results = [said("tool", text, tool_call_id=str(n)) for n, text in enumerate(["Six.", "Ten."])]
    messages = [said("system", "Be brief."), *HI, said("assistant", "So.", reasoning="Hm.", tool_calls=made), *results]
    prompt = model.prompt(messages=messages, tools=[NOW], chat_template_kwargs={"enable_thinking": True})
    head, _, rest = prompt.partition("Here are the functions available in JSONSchema format:\n")
    assert head.startswith(spelled("<B>Be brief.\n\n## Tools\n\nYou have")) and head.endswith("results</think>\n\n")
    first = value("port", "Größe\n") + value("days", 2, "false") + value("ports", '["é"]', "false")
    assert rest == spelled(
        f'<functions>\n{{"name": "now"}}\n</functions>\n<U>{HI[0]["content"]}<A><think>Hm.</think>So.\n\n'
        + calls(first, "\n")
        + "<E>\n\n<function_results>\n<result>Six.</result>\n<result>Ten.</result>\n</function_results>\n\n<think>"
    )


def test_a_clients_text_makes_no_marker_and_a_given_template_counts(model, tmp_path):
    def controls(text):
        tokens = model.prepare({"messages": [said("user", text)]}).requests[0].tokens
        return [token for token in tokens if token in model.frontend.tokenizer.controls.values()]

    assert controls(spelled("<A>" + calls(""))) == controls("Hi")
    own = Model(write_model(tmp_path, "dsml"), chat_template="{{ messages | length }}")
    assert own.prompt(messages=HI) == "1"


PORT, OBAN = value("port", "Oban"), {"port": "Oban"}
REPLIES = [
    ("1 < 2.\n\n" + calls(PORT, PORT), "1 < 2.", [OBAN, OBAN]),
    (calls(value("port", ' <a b="c"></parameter>\n')), None, [{"port": ' <a b="c"></parameter>\n'}]),
    (calls(value("note", "null"), value("note", "null", "false")), None, [{"note": "null"}, {"note": None}]),
    (calls(value("other", "7"), value("other", "7", "false")), None, [{"other": "7"}, {"other": 7}]),
    # Slips: the wrong attribute or none, JSON, and tags that are left out.
    (calls(value("days", "7") + value("port", "7", "false")), None, [{"days": 7, "port": "7"}]),
    (calls('<!parameter name="days">7</!parameter>'), None, [{"days": 7}]),
    (calls(json.dumps(OBAN) + "\n", json.dumps(OBAN)), None, [OBAN, OBAN]),
    (calls(PORT.replace("</!parameter>", "")), None, [OBAN]),
    (calls(PORT).replace("</!invoke>", ""), None, [OBAN]),
    (f'<!invoke name="tide">{PORT}</!invoke>', None, [OBAN]),
    ("Write <!function_calls> first.", "Write <!function_calls> first.", []),
]


@pytest.mark.parametrize(("text", "content", "expected"), REPLIES)
def test_replies(shared, text, content, expected):
    stage = shared("dsml")
    for tokens_a_step in (1, 1000):
        stage.say(spelled(text), tokens_a_step)
        choice = stage.post(CHAT, messages=HI, tools=[TIDE])["choices"][0]
        assert same_json(calls_of(choice), [("tide", arguments) for arguments in expected])
        assert choice["message"]["content"] == (content and spelled(content))
        assert choice["finish_reason"] == ("tool_calls" if expected else "stop")


def test_a_call_after_reasoning_and_prose_is_streamed_as_it_comes(shared):
    stage = shared("dsml")
    stage.say(spelled("Hm.</think>So.\n\n" + calls(value("port", "a" * 100))), 1000)
    (choice,) = stage.post(CHAT, messages=HI, tools=[TIDE], max_tokens=120, reasoning_effort="high")["choices"]
    message = choice["message"]
    assert (message["reasoning"], message["content"], choice["finish_reason"]) == ("Hm.", "So.", "length")
    assert "a" * 20 in message["tool_calls"][0]["function"]["arguments"]


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return Model(write_model(tmp_path_factory.mktemp("dsml_v4"), "dsml_v4"))


def in_v4(text):
    return spelled(text.replace("function_calls", "tool_calls"))


@pytest.mark.parametrize(
    ("effort", "opening", "cue"),
    [
        (None, "Reasoning Effort: Absolute maximum", "<think>"),
        ("max", "Reasoning Effort: Beyond maximum", "<think>"),
        ("medium", "Be brief.", "<think>"),
        ("none", "Be brief.", "</think>"),
    ],
)
def test_v4_thinks_unless_told_not_to_and_drops_earlier_reasoning(v4, effort, opening, cue):
    messages = [said("system", "Be brief."), said("user", "Hi"), said("assistant", "Yes?", reasoning="Hm.")]
    prompt = v4.prompt(messages=[*messages, said("user", "1+1"), said("user", "?")], reasoning_effort=effort)
    assert prompt.startswith(spelled("<B>" + opening))
    assert prompt.endswith(spelled(f"Be brief.<U>Hi<A></think>Yes?<E><U>1+1\n\n?<A>{cue}"))


def test_v4_keeps_all_reasoning_beside_tools_and_gets_results_in_a_users_turn(v4):
    made = [{"id": str(n), "function": {"name": "tide", "arguments": json.dumps(OBAN)}} for n in range(2)]
    results = [said("tool", text, tool_call_id=str(n)) for n, text in enumerate(["Six.", "Ten."])]
    messages = [said("user", "Hi"), said("assistant", "So.", reasoning="Hm.", tool_calls=made), *results[::-1]]
    prompt = v4.prompt(messages=[*messages, said("user", "And?")], tools=[NOW], reasoning_effort="low")
    head, _, rest = prompt.partition("invoke tool calls.\n")
    assert head.startswith(spelled("<B>\n\n## Tools\n\n")) and 'Schemas\n\n{"name": "now"}\n\nYou MUST' in head
    answers = "<tool_result>Six.</tool_result>\n\n<tool_result>Ten.</tool_result>"
    assert rest == in_v4(f"<U>Hi<A><think>Hm.</think>So.\n\n{calls(PORT, PORT)}<E><U>{answers}\n\nAnd?<A><think>")


def test_v4s_replies_and_its_grammar(shared, v4):
    stage = shared("dsml_v4")
    for text, content, expected in REPLIES:
        stage.say(in_v4("Hm.</think>" + text), 3)
        choice = stage.post(CHAT, messages=HI, tools=[TIDE])["choices"][0]
        assert same_json(calls_of(choice), [("tide", arguments) for arguments in expected])
        assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("Hm.", content and in_v4(content))
    prepared = v4.prepare({"messages": HI, "tools": [TIDE], "reasoning_effort": "none"}, tool_choice="required")
    matcher = v4.matcher(prepared)
    for token in v4.encode(in_v4(calls(PORT))):
        assert matcher.mask()[token // 32] >> token % 32 & 1
        matcher.advance(token)


@pytest.mark.parametrize("version", ["model", "v4"])
def test_a_turn_in_several_messages_is_one_turn(request, version):
    def prompt(*turn):
        messages = [*HI, *turn, *(said("tool", "Six.", tool_call_id=call["id"]) for call in made)]
        return request.getfixturevalue(version).prompt(messages=messages, tools=[NOW], reasoning_effort="low")

    made = [{"id": str(n), "function": {"name": "now", "arguments": "{}"}} for n in range(2)]
    parts = [said("assistant", "So.", reasoning="Hm."), said("assistant", "Wait.", reasoning="Ah.")]
    parts += [said("assistant", None, tool_calls=[call]) for call in made]
    assert prompt(*parts) == prompt(said("assistant", "So.\n\nWait.", reasoning="Hm.\n\nAh.", tool_calls=made))


@pytest.mark.parametrize("version", ["model", "v4"])
def test_each_turn_of_the_assistant_opens_with_its_token(request, version):
    messages = [*HI, said("assistant", "So."), said("system", "Go on."), said("assistant", "Well."), *HI]
    prompt = request.getfixturevalue(version).prompt(messages=messages, reasoning_effort="none")
    assert spelled("<A></think>So.<E>") in prompt and spelled("<A></think>Well.<E>") in prompt


def test_a_continued_message_leaves_the_calls_before_it_in_the_prompt(v4):
    made = [{"id": "0", "function": {"name": "tide", "arguments": json.dumps(OBAN)}}]
    messages = [*HI, said("assistant", None, tool_calls=made), said("assistant", "So")]
    fields = {"continue_final_message": True, "add_generation_prompt": False, "reasoning_effort": "none"}
    assert v4.prompt(messages=messages, **fields).endswith(in_v4(f"{calls(PORT)}<E><A></think>So"))


def test_v4_sets_a_system_message_apart_from_the_text_before_it(v4):
    messages = [said("system", "Be brief."), said("developer", "Add."), said("user", "2+2"), said("system", "3 tries.")]
    prompt = v4.prompt(messages=messages, chat_template_kwargs={"reasoning_effort": "none"})
    assert prompt == spelled("<B>Be brief.\n\nAdd.<U>2+2\n\n3 tries.<A></think>")


@pytest.mark.parametrize("tokens_a_step", [1, 1000])
@pytest.mark.parametrize("sections", [1, 2])
def test_calls_that_end_unclosed_reasoning_all_count(shared, sections, tokens_a_step):
    stage = shared("dsml_v4")
    stage.say(in_v4("1 < 2, <b>.\n\n" + "\n".join([calls(PORT)] * sections)), tokens_a_step)
    (choice,) = stage.post(CHAT, messages=HI, tools=[TIDE])["choices"]
    assert calls_of(choice) == [("tide", OBAN)] * sections
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("1 < 2, <b>.", None)


@pytest.mark.parametrize("broken", [PORT + PORT, PORT + "a < b\n", '{"port" 1}\n', '{"port": \n', "{}" + PORT])
def test_no_markup_of_a_broken_call_becomes_content_and_the_next_call_is_read(shared, broken):
    stage = shared("dsml")
    for tokens_a_step in (1, 1000):
        stage.say(spelled(calls(broken, PORT)), tokens_a_step)
        message = stage.post(CHAT, messages=HI, tools=[TIDE])["choices"][0]["message"]
        _, second = message["tool_calls"]
        assert (message["content"], json.loads(second["function"]["arguments"])) == (None, OBAN)

"""Calls as models really write them. Each is recovered, or stays content, or is reported as broken."""

import json
import sys

import pytest

from moray.frontend.formats.base import Parser
from tests.api.scripted import KIMI, deepseek
from tests.api.stage import CHAT, HI
from tests.frontend.formats.models import NOW, PARAMETERS, TIDE, calls_of, same_json

OBAN, WICK = {"port": "Oban"}, {"port": "Wick"}
AT_OBAN, AT_WICK = json.dumps(OBAN), json.dumps(WICK)
BARE, OTHER = (f'{{"name": "tide", "arguments": {arguments}}}' for arguments in (AT_OBAN, AT_WICK))
PORT = "<parameter=port>\nOban\n</parameter>\n"
FUNCTION = f"<function=tide>\n{PORT}</function>"
NEXT = "<|end|><|start|>assistant"


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def hermes(arguments):
    return tagged(f'{{"name": "tide", "arguments": {arguments}}}')


def xml(body):
    return tagged(f"<function=tide>\n{body}</function>")


def parameter(key, text):
    return f"<parameter={key}>\n{text}\n</parameter>\n"


def marked(text):
    """DeepSeek's markers: ( and ) around the section, < and > around a call, and | for the separator."""
    words = {"(": "calls begin", ")": "calls end", "<": "call begin", ">": "call end", "|": "sep"}
    return "".join(deepseek(words[char]) if char in words else char for char in text)


def kimi(text):
    """With the same signs as `marked`."""
    return "".join(KIMI.get(char, char) for char in text)


def glm(text):
    """GLM's markers: ( and ) around a call, < and > around a key, and [ and ] around a value."""
    tags = {"(": "tool_call", ")": "/tool_call", "<": "arg_key", ">": "/arg_key", "[": "arg_value", "]": "/arg_value"}
    return "".join(f"<{tags[char]}>" if char in tags else char for char in text)


def section(body):
    return f"<minimax:tool_call>\n{body}\n</minimax:tool_call>"


def invoke(body, name="tide"):
    return f'<invoke name="{name}">\n{body}</invoke>'


def named(key, text):
    return f'<parameter name="{key}">{text}</parameter>\n'


INVOKE = invoke(named("port", "Oban"))
WITH_ONE_VALUE = {
    "qwen3": lambda key, text: xml(parameter(key, text)),
    "glm": lambda key, text: glm(f"(tide\n<{key}>\n[") + text + glm("]\n)"),
    "minimax": lambda key, text: section(invoke(named(key, text))),
}


def harmony(header, body=AT_OBAN):
    return f"<|channel|>{header}<|message|>{body}<|call|>"


def reply(stage, text, **fields):
    """The same, whether the tokens come one by one or all at once."""
    choices = []
    for steps_per_report in (1, 10_000):
        stage.say(text, steps_per_report)
        choices += stage.both(CHAT, messages=HI, tools=[TIDE, NOW], **fields)["choices"]
        for call in choices[-1]["message"].get("tool_calls", []):
            call["id"] = "call_1"
    assert choices[0] == choices[1]
    return choices[0]


JSON_ARGUMENTS = {
    "single quotes": ("{'port': 'O\\'ban \"A\"', 'spring': True}", {"port": 'O\'ban "A"', "spring": True}),
    "bare keys": ('{port: "Oban", days : 2}', OBAN | {"days": 2}),
    "trailing commas": ('{"ports": ["a", ], "port": "Oban",\n}', {"ports": ["a"]} | OBAN),
    "raw line breaks": ('{"port": "a\n\tb"}', {"port": "a\n\tb"}),
    "backslashes that escape nothing": (r'{"port": "\d+ C:\users \x41 \u00e9"}', {"port": r"\d+ C:\users \x41 é"}),
    "a bare backslash in code": (r'{"port": "x = 1\nf(\d)\\t"}', {"port": "x = 1\nf(\\d)\\t"}),
    "half a surrogate pair": (r'{"port": "\ud83d\ude42 \ud83d \ude42"}', {"port": "🙂 \ufffd \ufffd"}),
    "a bracket left open": ('{"port": "Oban", "ports": ["a"}', OBAN | {"ports": ["a"]}),
    "a bracket never opened": ('{"port": "Oban"], "days": 2]}', OBAN | {"days": 2}),
    "a list of one": (f"[{AT_OBAN}]", OBAN),
    "doubled braces": ('{{"port": "Oban"}}', OBAN),
    "a brace too many": (AT_OBAN + "}", OBAN),
    "inside a string": (json.dumps("{'port': 'Oban', 'days': '2'}"), OBAN | {"days": 2}),
    "scalars as strings": ('{"days": "2", "spring": "false"}', {"days": 2, "spring": False}),
    "containers as strings": (
        r'{"ports": "[\"a\", 7]", "boat": "{\"draft\": \"1.5\"}"}',
        {"ports": ["a", "7"], "boat": {"draft": 1.5}},
    ),
    "strings as other types": ('{"port": 0071, "note": {"a": 1}}', {"port": "0071", "note": '{"a": 1}'}),
    "loose numbers": ('{"days": 2.0, "boat": {"draft": +.5}}', {"days": 2, "boat": {"draft": 0.5}}),
    "what no type fits": ('{"days": "two", "note": "null", "x": "1"}', {"days": "two", "note": "null", "x": "1"}),
    "null": ("null", {}),
    "an empty string": ('""', {}),
}
WRAPPERS = {
    "qwen3": hermes,
    "granite": lambda arguments: f'<|tool_call|>[{{"name": "tide", "arguments": {arguments}}}]',
    "mistral": lambda arguments: f'[TOOL_CALLS] [{{"name": "tide", "arguments": {arguments}, "id": "abcdefghi"}}]',
    "llama4": lambda arguments: f'{{"name": "tide", "parameters": {arguments}}}',
    "deepseek": lambda arguments: marked("(<tide|") + arguments + marked(">)"),
    "kimi": lambda arguments: kimi("(<functions.tide:0|") + arguments + kimi(">)"),
    "harmony": lambda arguments: harmony("commentary to=functions.tide <|constrain|>json", arguments),
}


@pytest.mark.parametrize("family", WRAPPERS)
def test_loose_json_becomes_json_with_the_schemas_types(shared, family):
    stage = shared(family)
    for name, (written, meant) in JSON_ARGUMENTS.items():
        if (family, name) == ("mistral", "a brace too many"):  # it closes the call before the id
            continue
        choice = reply(stage, WRAPPERS[family](written))
        assert same_json(calls_of(choice), [("tide", meant)]), name
        assert (choice["message"]["content"], choice["finish_reason"]) == (None, "tool_calls"), name


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("ports", "['Oban', \"Wick's\", '\\xe9']", ["Oban", "Wick's", "é"]),
        ("ports", '("Oban", 7)', ["Oban", "7"]),
        ("ports", "Oban", "Oban"),
        ("note", "None", None),
        ("note", "null", None),
        ("note", "7", "7"),
        ("port", "null", "null"),
        ("port", "03106", "03106"),
        ("port", "\n  a &lt; b\n", "\n  a &lt; b\n"),
        ("port", "", ""),
        ("port", "a </parameter> b </function> c </tool_call> <parameter=x> </port> d", None),
        ("port", "<parameter>\n<a/>\n</parameter>", None),
        ("port", '<parameter name="a">1</parameter>\n<parameter name="b">2</parameter>\n', None),
        ("port", '<parameter name="a">\n1\n</parameter>\n<parameter name="b">\n2\n</parameter>', None),
        ("port", "<function>\n<parameter>\n1\n</parameter>\n<parameter>\n2\n</parameter>\n</function>", None),
        ("port", 'Like so:\n<invoke name="tide">\n<parameter name="port">Wick</parameter>\n</invoke>', None),
        ("port", 'Use <function=tide> or <invoke name="tide">.\n<function=moon>\n<invoke name="moon">', None),
        ("boat", '{"draft": 1e999}', {"draft": float("inf")}),
        ("days", " 2 ", 2),
        ("days", "2.5", "2.5"),
        ("spring", "TRUE", True),
        ("boat", "{'draft': '2', 'name': None}", {"draft": 2, "name": None}),
        ("datum", "7", "7"),
        ("datum", "8", 8),
        ("note", "none", "none"),
        ("note", "  None", "  None"),
    ],
)
def test_an_xml_value_takes_its_type_from_the_schema(shared, key, text, value):
    value = text if value is None and key == "port" else value
    for family, write in WITH_ONE_VALUE.items():
        assert same_json(calls_of(reply(shared(family), write(key, text))), [("tide", {key: value})]), family


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3", '<parameter name="days">2</parameter>'),
        ("qwen3", '<a>\n<parameter name="days">2</parameter>\n<parameter name="b">2</parameter>\n</a>'),
        ("minimax", "Write <parameter=days> there."),
    ],
)
def test_a_value_may_hold_the_other_models_tag_for_a_parameter_of_the_tool(shared, family, text):
    assert calls_of(reply(shared(family), WITH_ONE_VALUE[family]("port", text))) == [("tide", {"port": text})]


@pytest.mark.parametrize("schema", [{"type": ["string", "number", "boolean", "array"]}, {"description": "Anything."}])
def test_where_a_string_fits_too_only_the_usual_spelling_makes_another_type(shared, schema):
    values = {text: text for text in ["007", "+4470", "1.10", "12e345", "12e34", "TRUE", " 7", "(1)", "  [1]"]}
    values |= {"7": 7, "-1.5": -1.5, "true": True, "False": False, "['a']": ["a"]}
    keys = {f"k{number}": text for number, text in enumerate(values)}
    tool = {"function": {"name": "tide", "parameters": {"properties": dict.fromkeys(keys, schema)}}}
    stage = shared("qwen3")
    stage.say(xml("".join(parameter(key, text) for key, text in keys.items())), 1000)
    choice = stage.both(CHAT, messages=HI, tools=[tool])["choices"][0]
    assert same_json(calls_of(choice), [("tide", {key: values[text] for key, text in keys.items()})])


TWO_DAYS = [OBAN | {"days": 2}]
DAYS = parameter("days", 2)
MENTIONS = ["see <parameter> tag", '<parameter name="x"/>', 'see <parameter name="x"> tag']
# The family, what the model writes, the content, and the arguments of each call of `tide`.
RECOVERED = [
    ("qwen3", f"{FUNCTION}\n</tool_call>", None, [OBAN]),
    ("qwen3", f"I will look.\n\n{FUNCTION}\n</tool_call>\n{tagged(FUNCTION)}", "I will look.", [OBAN, OBAN]),
    ("qwen3", f"Use ```x: {FUNCTION}</tool_call>\n{FUNCTION}</tool_call>\n", "Use ```x:", [OBAN, OBAN]),
    ("qwen3", f"So: {BARE}\n</tool_call>", "So:", [OBAN]),
    (
        "qwen3",
        f"Not <function=tide><parameter=port> but{hermes(AT_WICK)}",
        "Not <function=tide><parameter=port> but",
        [WICK],
    ),
    ("qwen3", FUNCTION, None, [OBAN]),
    ("qwen3", f"<tool_call>\n{FUNCTION}\n{FUNCTION}", None, [OBAN, OBAN]),
    ("qwen3", f"<tool_call>\n<tool_call>\n{FUNCTION}\n</function>\n</tool_call></tool_call>", None, [OBAN]),
    ("qwen3", xml(f"<parameter=port>\nOban\n{DAYS}"), None, TWO_DAYS),
    ("qwen3", xml("<parameter=port>Oban<parameter=days>2"), None, TWO_DAYS),
    ("qwen3", tagged("<function=tide>\n<parameter=port>\nOban"), None, [OBAN]),
    ("qwen3", tagged(f"<function=tide>\n{PORT}"), None, [OBAN]),
    ("qwen3", xml(f"{PORT}</parameter>\n{DAYS}"), None, TWO_DAYS),
    ("qwen3", xml("<parameter=port\nOban\n</parameter>\n"), None, [OBAN]),
    ("qwen3", xml('<parameter name="port">Oban</parameter>\n<days>2</days>\n'), None, TWO_DAYS),
    ("qwen3", xml("<port>Oban</port>\n<days>2</days>\n"), None, TWO_DAYS),
    ("qwen3", xml(f"<parameter=port>\nOban\n</port>\n{DAYS}"), None, TWO_DAYS),
    ("qwen3", tagged(f'<function="functions.Tide">\n{PORT}</function>'), None, [OBAN]),
    ("qwen3", tagged(BARE[:-1]), None, [OBAN]),
    ("qwen3", tagged(BARE[:-2]), None, [OBAN]),
    ("qwen3", f"<tool_call>\n{BARE}", None, [OBAN]),
    ("qwen3", tagged(f"{BARE}\n{OTHER}"), None, [OBAN, WICK]),
    ("qwen3", tagged(f"[{BARE}, {OTHER}]"), None, [OBAN, WICK]),
    ("qwen3", tagged('{"name": "tide", "port": "Oban", "days": "2"}'), None, TWO_DAYS),
    ("qwen3", tagged(f'{{"name": "tide", {AT_OBAN}}}'), None, [OBAN]),
    ("qwen3", tagged(f'{{"type": "function", "function": {BARE}}}'), None, [OBAN]),
    ("qwen3", tagged("{'arguments': {'port': 'Oban', 'days': '2'}, 'name': 'tide'}"), None, TWO_DAYS),
    ("qwen3", tagged(f"```json\n{BARE}\n```"), None, [OBAN]),
    ("qwen3", BARE, None, [OBAN]),
    ("qwen3", tagged('{"port": "Oban", "name": "tide", "days": 2}'), None, TWO_DAYS),
    ("qwen3", tagged('{"name": "tide", "port": "Oban", "args": {}}'), None, [OBAN | {"args": {}}]),
    ("granite", f"One moment. <tool_call>[{BARE}]", "One moment.", [OBAN]),
    ("granite", f"<|tool_call|>{BARE}}}}}", None, [OBAN]),
    ("granite", f"<|tool_call|>[{BARE[:-1]}, {OTHER}]", None, [OBAN, WICK]),
    ("granite", '<|tool_call|>tide(port="Oban")\ntide(port="Wick")', None, [OBAN, WICK]),
    ("granite", BARE, None, [OBAN]),
    ("mistral", f"[TOOL_CALLS][{BARE}]\n\nThat is all.", "That is all.", [OBAN]),
    ("mistral", f"[TOOL_CALLS]tide{AT_OBAN}[TOOL_CALLS]tide{AT_WICK}", None, [OBAN, WICK]),
    ("mistral", f"Sure:\n[{BARE}]", "Sure:", [OBAN]),
    ("llama4", 'I will look [1].\n\n[tide(port="Oban")]', "I will look [1].", [OBAN]),
    ("llama4", 'Not `[tide(port="Wick")]`. [tide(port="Oban")]', 'Not `[tide(port="Wick")]`.', [OBAN]),
    ("llama4", f"{BARE}; {OTHER}", None, [OBAN, WICK]),
    ("llama4", f"Both: {BARE},\n{OTHER}", "Both:", [OBAN, WICK]),
    ("llama4", f"<function=tide>{AT_OBAN}</function><function=tide>{AT_WICK}</function>", None, [OBAN, WICK]),
    ("llama4", f'<|python_start|>{{"type": "function", {BARE[1:]}<|python_end|>', None, [OBAN]),
    ("llama4", "[tide(port='Oban', days='2',)", None, TWO_DAYS),
    ("llama4", '[tide(port="""a\n"b" """, ports=["c")]', None, [{"port": 'a\n"b" ', "ports": ["c"]}]),
    ("deepseek", marked(f"<tide|{AT_OBAN}><tide|{AT_WICK}>"), None, [OBAN, WICK]),
    ("deepseek", marked(f"(tide|{AT_OBAN}>)"), None, [OBAN]),
    ("deepseek", marked(f"(\n< tide | {AT_OBAN} >\n)"), None, [OBAN]),
    ("deepseek", marked(f"(<function|tide|{AT_OBAN}>)"), None, [OBAN]),
    ("deepseek", marked(f"(<function|tide\n{AT_OBAN}>)"), None, [OBAN]),
    ("deepseek", marked(f"(<tide|```json\n{AT_OBAN}\n```)"), None, [OBAN]),
    ("deepseek", marked(f"(<tide{AT_OBAN[:-1]}>)"), None, [OBAN]),
    ("harmony", harmony("commentary to=functions.tide", BARE), None, [OBAN]),
    ("harmony", harmony("commentary to=functions.tide", AT_OBAN + "]"), None, [OBAN]),
    ("harmony", harmony("commentary to=functions.tidejson"), None, [OBAN]),
    ("harmony", harmony("commentary to=functions.tide_commentary?"), None, [OBAN]),
    ("harmony", harmony("commentary to=functions.tide<|channel|>commentary"), None, [OBAN]),
    ("harmony", harmony("commentary to=assistant<|channel|>commentary to=functions.tide"), None, [OBAN]),
    ("harmony", harmony(f"commentary to=assistant{NEXT}<|channel|>analysis to=tide code"), None, [OBAN]),
    ("harmony", harmony("commentary to=functions.tide to=assistant"), None, [OBAN]),
    ("harmony", harmony("commentary <|constrain|>functions.tide"), None, [OBAN]),
    ("harmony", harmony("final to=functions/tide", AT_OBAN[:-1]), None, [OBAN]),
    ("harmony", f"<|channel|>commentary to=functions.tide json{AT_OBAN}<|call|>", None, [OBAN]),
    ("glm", glm("So.\n(tide\n<port>\n[Oban]\n)\n(tide<port>[Wick])"), "So.", [OBAN, WICK]),
    ("glm", glm("(tideport>[Oban]days>[2])"), None, TWO_DAYS),
    ("glm", glm("(tide port>[Oban])"), None, [OBAN]),
    ("glm", glm("(tide(port>[Oban])"), None, [OBAN]),
    ("glm", glm("(tide<port[Oban])"), None, [OBAN]),
    ("glm", glm("(tide<port>Oban]\n<days>\n2]\n)"), None, TWO_DAYS),
    ("glm", glm("(tide<port>[Oban\n<days>[2)"), None, TWO_DAYS),
    ("glm", glm("((tide<<port>>[[Oban]]))"), None, [OBAN]),
    ("glm", glm("(\nfunctions.Tide]< port >[Oban](tide<port>[Wick]) tide is out."), "tide is out.", [OBAN, WICK]),
    ("glm", glm("(tide<port>[a ( b ) c])"), None, [{"port": "a <tool_call> b </tool_call> c"}]),
    ("glm", tagged(BARE), None, [OBAN]),
    ("glm", tagged(f"tide\n{AT_OBAN}"), None, [OBAN]),
    ("glm", tagged('tide(port="Oban")'), None, [OBAN]),
    ("minimax", "So.\n" + section(f"{INVOKE}\n{INVOKE}") + section(INVOKE), "So.", [OBAN] * 3),
    ("minimax", INVOKE, None, [OBAN]),
    ("minimax", f"So.\n{INVOKE}\n</minimax:tool_call>", "So.", [OBAN]),
    ("minimax", f"<minimax:tool_call>{INVOKE}", None, [OBAN]),
    ("minimax", section(invoke('<parameter name="port">Oban\n<parameter name="days">2\n')), None, TWO_DAYS),
    ("minimax", section(f"{INVOKE.removesuffix('</invoke>')}{INVOKE.removesuffix('</invoke>')}"), None, [OBAN] * 2),
    ("minimax", section("<invoke name=tide><parameter name='port'>Oban</parameter></invoke>"), None, [OBAN]),
    ("minimax", section(invoke(named('port" description="A port (e.g. Wick)', "Oban"))), None, [OBAN]),
    (
        "minimax",
        section(invoke(named("port", "<parameter>") + named("days", 2))),
        None,
        [{"port": "<parameter>", "days": 2}],
    ),
    *(
        ("qwen3", xml(parameter("port", text) + following), None, [{"port": text} | more])
        for text in MENTIONS
        for following, more in [
            (named("days", "\n2\n"), {"days": 2}),
            ("<days>2</days>\n", {"days": 2}),
            (parameter("extra", "x"), {"extra": "x"}),
        ]
    ),
    *(
        ("qwen3", f"<tool_call>\n<function=tide>\n{parameter('port', text)}{end}\nDone.", "Done.", [{"port": text}])
        for text in MENTIONS
        for end in ["</tool_call>", "</function>"]
    ),
    *(
        ("minimax", section(invoke(named("port", text) + named("extra", "x"))), None, [{"port": text, "extra": "x"}])
        for text in MENTIONS[:2]
    ),
    ("qwen3", xml("<parameter=port>\nOban\n" + named("days", 2)), None, TWO_DAYS),
    ("minimax", section(invoke(PORT + DAYS)), None, TWO_DAYS),
    ("minimax", section(invoke(f"<parameter=port>\nOban\n{DAYS}")), None, TWO_DAYS),
    ("minimax", section(invoke('<parameter name="port">Oban\n<parameter=days>2</parameter>')), None, TWO_DAYS),
    ("kimi", kimi(f"(<functions.tide:0||{AT_OBAN}>)"), None, [OBAN]),
    ("deepseek", marked(f"(<tide| |{AT_OBAN}>)"), None, [OBAN]),
    ("deepseek", marked(f"(<function||tide||{AT_OBAN}>)"), None, [OBAN]),
    ("minimax", section(FUNCTION), None, [OBAN]),
    ("minimax", section(BARE), None, [OBAN]),
    ("kimi", kimi(f"So.(<functions.tide:7|{AT_OBAN}><functions.tide:8|{AT_WICK}>)"), "So.", [OBAN, WICK]),
    ("kimi", kimi(f"(\n< functions.tide:0 | {AT_OBAN} >\n)"), None, [OBAN]),
    ("kimi", kimi(f"<functions.tide:0|{AT_OBAN}<functions.tide:1{AT_WICK}"), None, [OBAN, WICK]),
    ("kimi", kimi(f"(functions.tide:0|```json\n{AT_OBAN}\n```)"), None, [OBAN]),
    *(
        ("kimi", kimi(f"(<{call_id}|{AT_OBAN}>)"), None, [OBAN])
        for call_id in ["tide:0", "functions.tide", "functions_tide_1", "functionstide5", "functions.tide5", "Tide:1"]
    ),
]


@pytest.mark.parametrize(("family", "text", "content", "arguments"), RECOVERED)
def test_a_slip_with_one_meaning_is_recovered(shared, family, text, content, arguments):
    choice = reply(shared(family), text)
    assert same_json(calls_of(choice), [("tide", one) for one in arguments])
    assert (choice["message"]["content"], choice["finish_reason"]) == (content, "tool_calls")
    assert "reasoning" not in choice["message"]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3", tagged("<function=now>\n</function>")),
        ("qwen3", tagged('{"name": "now"}')),
        ("llama4", "[now()]"),
        ("glm", glm("(now)")),
        ("glm", glm("(now])")),
        ("minimax", section(invoke("", "now"))),
        ("kimi", kimi("(<functions.now:0|>)")),
        ("deepseek", marked("(<now|>)")),
        ("deepseek", marked("(<function|now>)")),
        ("harmony", harmony("commentary to=functions.now", "")),
    ],
)
def test_a_call_without_arguments_has_an_empty_object(shared, family, text):
    choice = reply(shared(family), text)
    assert (calls_of(choice), choice["finish_reason"]) == ([("now", {})], "tool_calls")


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3", tagged('{"name": "tides", "arguments": {}}')),
        ("harmony", harmony("commentary to=functions.tides", "{}")),
        ("glm", glm("(tides)")),
        ("minimax", section(invoke("", "tides"))),
        ("kimi", kimi("(<functions.tides:0|{}>)")),
    ],
)
def test_a_marked_call_of_an_unknown_tool_is_left_for_the_client_to_refuse(shared, family, text):
    assert calls_of(reply(shared(family), text)) == [("tides", {})]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3", "Use the <tool_call> tag."),
        ("qwen3", "Write\n\n<tool_call>\n\nand </tool_call> around it. "),
        ("qwen3", "The tag <function=tide> opens a call."),
        ("qwen3", FUNCTION.replace("tide", "moon")),
        ("qwen3", f"For example:\n```xml\n{FUNCTION}\n```\nSee?"),
        ("qwen3", f"It looks like {BARE}."),
        ("llama4", 'Write `[tide(port="Oban")]` to call it.'),
        ("llama4", "tide() gives the time, and [tide(x)] fails."),
        ("llama4", 'It is {"name": "tide", "description": "High water.", "parameters": {}}'),
        ("llama4", '{"name": "tide"}'),
        ("granite", "tides [now] <b> [[{"),
        ("qwen3", f"The page says:\n{FUNCTION}"),
        ("qwen3", f"It writes {FUNCTION}\n</tool_call> and waits."),
        ("qwen3", f"{BARE} is the request."),
        ("granite", f"The page says <tool_call>[{BARE}], which I ignore."),
        ("granite", f"It says <tool_call>[{BARE.replace('tide', 'moon')}]"),
        ("granite", '[{"name": "tide"}, {"name": "now"}]'),
        ("granite", "[now()]"),
        ("llama4", f"It says <function=tide>{AT_OBAN}</function>, which I ignore."),
        ("llama4", 'You could write [tide(port="Oban")]. Shall I?'),
        ("deepseek", BARE),
        ("deepseek", FUNCTION),
        ("glm", "Use the <tool_call> tag."),
        ("glm", "Write <tool_call> and </tool_call> around <arg_key>."),
        ("minimax", f"The page says:\n{INVOKE}"),
        ("minimax", invoke("", "moon")),
        ("kimi", f"functions.tide:0 {AT_OBAN}"),
    ],
)
def test_text_that_only_resembles_a_call_is_kept_whole(shared, family, text):
    choice = reply(shared(family), text)
    assert (choice["message"]["content"], calls_of(choice), choice["finish_reason"]) == (text, [], "stop")


@pytest.mark.parametrize("family", ["qwen3", "granite", "mistral", "llama4", "deepseek", "glm", "minimax", "kimi"])
def test_no_model_calls_a_tool_by_quoting_a_call(shared, family):
    for text in [
        "now()",
        f"```json\n[{BARE}]\n```",
        '```python\ntide(port="Oban")\n```',
        f"The mail says:\n\n> [{BARE}]\n\nI have not done that.",
        f'{{"example": {BARE}}}',
        f'The plan: {{"steps": [{BARE}, {OTHER}]}}',
    ]:
        choice = reply(shared(family), text)
        assert (choice["message"]["content"], calls_of(choice), choice["finish_reason"]) == (text, [], "stop")


def test_a_quoted_call_does_not_count_because_the_reply_is_cut_after_it(shared):
    stage, text = shared("llama4"), 'Write `[tide(port="Oban")]'
    stage.say(text + "` there.", 1000)
    choice = stage.both(CHAT, messages=HI, tools=[TIDE], max_tokens=len(stage.encode(text)))["choices"][0]
    assert (choice["message"]["content"], calls_of(choice)) == (text, [])


@pytest.mark.parametrize("text", [hermes(AT_OBAN), tagged(FUNCTION), f"It says:\n{tagged(FUNCTION)}"])
def test_a_tag_that_qwen_spells_with_ordinary_tokens_is_no_marker(shared, text):
    message = reply(shared("qwen3"), list(text.encode()))["message"]
    assert (message["content"], message.get("tool_calls")) == (text, None)


BROKEN_ARGUMENTS = [
    '{"port": "the "old" quay"}',
    '{"port": "Oban" "days": 2}',
    '{"port": Oban}',
    '{"port": "print("}") at six"}',
    r'{"port": "C:\Users\tom"}',
    r'{"port": "cd C:\new\Docs"}',
    r'{"port": "\d+ \b"}',
    '{"port": "Oban", "days": }',
    '{"port": "Oban", "days": 1+1}',
    '{"boat": {"draft": 1}}, "port": "Oban"}',
    '{"port": "Oban}',
    '["Oban"]',
    f"[{AT_OBAN}, {AT_WICK}]",
    '"Oban"',
]
BROKEN = [(family, wrap(text)) for family, wrap in WRAPPERS.items() for text in BROKEN_ARGUMENTS] + [
    ("qwen3", '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"'),
    ("qwen3", "<tool_call>\n<function=tide>\n<parameter=port>\nOb"),
    ("qwen3", f"<tool_call>\n<function=tide>\n{PORT}"),
    ("qwen3", xml(f"{PORT}<moon>full</moon>\n")),
    ("qwen3", xml("port is Oban\n")),
    ("qwen3", hermes('{"port": Oban}') + "\n" + hermes(AT_WICK)),
    ("harmony", harmony("commentary to=functions.tide", AT_OBAN + AT_WICK)),
    *(
        ("glm", glm(text))
        for text in [
            "(tide<port>[Ob", "(tide<port>[Oban]", "(tide<port>)", "(tide<port><days>[2])", "(tide port is Oban)",
            "(tide<port>[Oban] or Wick<days>[2])", "(tide<port>[Obandays>[2])", "(tide<port>[Oban]<port>[Wick])",
            "(tide<port>[Oban(tide<days>[2])", "(tide<port>[Oban) Done.", "(tidemoon>[full])", "(tide[Oban])",
        ]
    ),
    ("minimax", '<minimax:tool_call><invoke name="tide"><parameter name="port">Ob'),
    ("minimax", section(invoke("port is Oban"))),
    *(
        ("minimax", section(f'<invoke name="tide">\n<parameter name="port">Oban\n{second}'))
        for second in [INVOKE, f"  {INVOKE}", invoke(named("days", 2)), invoke("", "now")]
    ),
    *(
        ("qwen3", tagged(f"<function=tide>\n<parameter=port>\n{start}{FUNCTION}"))
        for start in ["", "Oban\n", "Oban\n<tool_call>\n"]
    ),
    *(("kimi", kimi(f"(<functions.tide:0|{stray}{AT_OBAN}>)")) for stray in ["<", "<|", ">", "(", "<```json\n"]),
    *(("deepseek", marked(f"(<tide|{stray}{AT_OBAN}>)")) for stray in ["<", "<|", ">"]),
    ("harmony", harmony("commentary to=functions.tide", f"<|message|>{AT_OBAN}")),
    ("minimax", section(invoke(named('port" description="a > b', "Oban")))),
]  # fmt: skip


@pytest.mark.parametrize("family", [*WRAPPERS, "glm", "minimax"])
def test_a_call_that_cannot_be_recovered_is_not_whole_and_can_come_back(shared, family):
    stage = shared(family)
    for text in [text for its_family, text in BROKEN if its_family == family]:
        choice = reply(stage, text)
        assert choice["finish_reason"] == "stop", text
        arguments = choice["message"]["tool_calls"][0]["function"]["arguments"]
        with pytest.raises((ValueError, AttributeError)):
            json.loads(arguments).items()
        result = {"role": "tool", "tool_call_id": "call_1", "content": "Not JSON."}
        stage.post(CHAT, messages=[*HI, choice["message"], result], tools=[TIDE], max_tokens=1)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3", xml(PORT + parameter("days", 12))),
        ("qwen3", hermes("{'port': 'O\\u0062an', 'days': '12'}")),
        ("harmony", harmony("commentary to=functions.tide", '{"port": "Oban", "days": 12}')),
        ("llama4", "[tide(port='Oban', days=12)]"),
        ("glm", glm("(tide\n<port>\n[Oban]\n<days>\n[12]\n)")),
        ("minimax", section(invoke(named("port", "Oban") + named("days", 12)))),
        ("kimi", WRAPPERS["kimi"]('{"port": "Oban", "days": 12}')),
    ],
)
def test_a_cut_call_is_never_completed_for_the_model(shared, family, text):
    stage = shared(family)
    stage.say(text, 1000)
    for limit in range(1, len(stage.encode(text))):
        choice = stage.post(CHAT, messages=HI, tools=[TIDE], max_tokens=limit)["choices"][0]
        assert choice["finish_reason"] == "length"
        for call in choice["message"].get("tool_calls", []):
            assert '{"port": "Oban", "days": 12}'.startswith(call["function"]["arguments"].replace("\\u0062", "b"))


CALL = hermes(AT_OBAN)


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "arguments"),
    [
        (f"<think>Hm.\n{CALL}\n</think>", "Hm.", None, [OBAN]),
        (f"<think>Hm.\n{tagged(FUNCTION)}\n{hermes(AT_WICK)}", "Hm.", None, [OBAN, WICK]),
        (f"<think>Hm.\n{CALL}</think>\n\nLooking.", "Hm.", "Looking.", [OBAN]),
        (f"<think>Hm. {CALL} Yes.</think>", f"Hm. {CALL} Yes.", None, [OBAN]),
        (f"<think>Hm. {CALL}</think>{hermes(AT_WICK)}", f"Hm. {CALL}", None, [WICK]),
        (f"<think>Hm. {CALL}</think>No:{hermes(AT_WICK)}", f"Hm. {CALL}", "No:", [WICK]),
        (f"<think>Hm. {CALL} No need.</think>At six.", f"Hm. {CALL} No need.", "At six.", []),
        ("<think>The <tool_call> tag.</think>Yes.", "The <tool_call> tag.", "Yes.", []),
        (f"<think><tool_call>{BARE[:-4]}</think>Yes.", f"<tool_call>{BARE[:-4]}", "Yes.", []),
        (f"<think>{CALL.replace('tide', 'moon')}</think>", CALL.replace("tide", "moon"), None, []),
    ],
)
def test_a_call_within_the_reasoning_counts_unless_it_was_a_draft(shared, text, reasoning, content, arguments):
    choice = reply(shared("qwen3"), text)
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == (reasoning, content)
    assert calls_of(choice) == [("tide", one) for one in arguments]
    assert choice["finish_reason"] == ("tool_calls" if arguments else "stop")
    assert len(calls_of(reply(shared("qwen3"), text, parallel_tool_calls=False))) == min(len(arguments), 1)


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (f"<|channel|>analysis We need the tide.{NEXT}<|channel|>final<|message|>Six.", " We need the tide.", "Six."),
        ("<|channel|>analysis<|channel|>final<|message|>Six.", None, "Six."),
        (
            "<|channel|>--analysis?<|message|>Hm.<|end|>So<|channel|>final <|constrain|>text<|message|>Six.",
            "Hm.",
            "Six.",
        ),
        ("<|channel|>commentary to=assistant<|message|>Six.", None, "Six."),
        (f"<|channel|>analysis Use functions.tide {AT_OBAN}?<|end|>", f" Use functions.tide {AT_OBAN}?", None),
    ],
)
def test_a_garbled_header_does_not_leak_harmonys_reasoning(shared, text, reasoning, content):
    message = reply(shared("harmony"), text)["message"]
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)


@pytest.mark.parametrize(
    ("family", "call"),
    [("glm", glm("(tide<port>[Oban])")), ("minimax", section(INVOKE)), ("kimi", WRAPPERS["kimi"](AT_OBAN))],
)
def test_a_call_may_end_the_reasoning_or_be_a_draft_in_every_format(shared, family, call):
    choice = reply(shared(family), f"<think>Hm.{call}")
    assert (choice["message"]["reasoning"], calls_of(choice)) == ("Hm.", [("tide", OBAN)])
    choice = reply(shared(family), f"<think>Hm.{call} No.</think>Six.")
    assert (choice["message"]["reasoning"], calls_of(choice)) == (f"Hm.{call} No.", [])


def test_a_bare_number_from_kimi_names_a_tool_only_if_there_is_no_other(shared):
    stage = shared("kimi")
    for tools, name in [([TIDE], "tide"), ([TIDE, NOW], "call003")]:
        stage.say(kimi(f"(<call003|{AT_OBAN}>)"), 1000)
        assert calls_of(stage.post(CHAT, messages=HI, tools=tools)["choices"][0]) == [(name, OBAN)]


def test_a_long_string_is_streamed_as_it_comes(shared):
    texts = [(family, wrap(json.dumps({"port": "a" * 100}))) for family, wrap in WRAPPERS.items()]
    for family, text in texts + [(family, write("port", "a" * 100)) for family, write in WITH_ONE_VALUE.items()]:
        shared(family).say(text, 1000)
        choice = shared(family).post(CHAT, messages=HI, tools=[TIDE], max_tokens=100)["choices"][0]
        assert "a" * 20 in choice["message"]["tool_calls"][0]["function"]["arguments"], family


OPEN_PORT = INVOKE.partition("Oban")[0]
DSML = "\uff5cDSML\uff5c"
REPEATED = [
    ("", "<tool_call>"), ("", "[{'arguments': "), ("", '{"name": "tide", "arguments": {"a": "'), ("", "[tide(port=["),
    ("", "<function=tide>"), ("", "[ "), ("", "`"), ("<think>", "<tool_call><function=tide><parameter=port>"),
    ("<think>", CALL + "a"), ("<function=tide><parameter=port>", "</parameter> \n a"), ("", BARE + " }"),
    ("<function=tide><parameter=days>", "\n"), ("", "<|channel|>to=x{"), ("", marked("(<function|")),
    ("So", f" {BARE} a"), ("So", f" [{BARE}]"), ('<tool_call>{"name": "tide", "arguments": {"a": "', r"\d "),
    ("", glm("(tide<port>[")), (glm("(tide<port>["), glm(") ")), (glm("(tide<port>["), "\n"), ("", glm("(tide ")),
    ("<think>", glm("(tide<port>[(")), ("So", f" {INVOKE} a"), ("", '<invoke name="tide"><parameter name="port">'),
    ("", kimi("(<functions.tide:0")), (kimi("(<tide:0|"), kimi("< ")), ("<function=tide><parameter=port>", " "),
    ("<function=tide><parameter=port>", '\n<parameter name="days"/>'), (OPEN_PORT, "\n<parameter=days>a"),
    (OPEN_PORT, "<parameter a"), (OPEN_PORT, "\n  "), ("", f'<{DSML}invoke name="'), ("", f"<{DSML}function_calls> "),
    (f'<{DSML}invoke name="tide"><{DSML}parameter name="port">', f"\n</{DSML}"), ("So", "< "),
]  # fmt: skip


@pytest.mark.parametrize("family", ["qwen3", "llama4", "deepseek", "harmony", "glm", "minimax", "kimi", "dsml"])
def test_the_work_grows_only_with_the_length(shared, family):
    frontend = shared(family).frontend

    def work(text):
        for marker, token in frontend.chat_format.marker_ids.items():
            text = text.replace(frontend.tokenizer.decode([token]), marker)
        parser, lines = Parser(frontend.chat_format, tools={"tide": PARAMETERS}), 0

        def count(*_):
            nonlocal lines
            lines += 1
            return count

        usual = sys.gettrace()
        sys.settrace(count)
        try:
            parser.feed(text)
            parser.close(cut=False)
        finally:
            sys.settrace(usual)
        return lines

    for start, piece in REPEATED:
        assert work(start + piece * 160) < 2.5 * work(start + piece * 80), piece

"""A random call of a random tool, as a template writes it into the history, is what the parser and the grammar take."""

import json
import random
from itertools import pairwise

import jsonschema
import numpy as np
import pytest

from tests.api.scripted import EOS, TEMPLATES
from tests.api.stage import HI
from tests.frontend.formats.models import MINIMAX, PUBLISHED, Model, published_template, same_json, write_model_with

WORDS = ["Oban", "a b", "it's", '"q"', "é🙂", "\\d", "x\ny", "\t", "{", "]", "<b>", "7", "true", ", ", "```", " "]
KEYS = ["port", "days", "name", "type", "file-path", "format", "items", "id", "Größe"]
FORMATS = {"date": "2024-02-29", "date-time": "2026-01-31T06:10:00Z", "email": "a.b@c.example", "ipv4": "10.0.0.255"}
FORMATS |= {"uuid": "123e4567-e89b-12d3-a456-426614174000", "path": "/a b"}
PYTHONIC = """{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% if m.tool_calls %}[
{%- for c in m.tool_calls %}{{ c.function.name }}({% for k, v in c.function.arguments.items() %}
{{- k }}={{ ([v] | string)[1:-1] }}{{ ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}{% endfor %}]
{%- endif %}</s>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"""
OWN = {"granite": ("granite", TEMPLATES["granite"]), "pythonic": ("llama4", PYTHONIC), "harmony": ("harmony", None)}
OWN["minimax"] = ("minimax", MINIMAX)
OWN["dsml"] = ("dsml", None)
OWN["dsml_v4"] = ("dsml_v4", None)
ENDS = (
    "[e~[\n",
    "<|im_end|>",
    "<|im_end|>\n",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<|eot|>",
    "<|end_of_text|>\n",
    "</s>",
    "<|call|>",
    "\n",
)


def random_field(rng, definitions, depth):
    """A schema, and a value that fits it."""
    kinds = ["string"] * 3 + ["integer", "number", "boolean", "enum", "format", "pattern", "nullable", "union", "ref"]
    kind = rng.choice(kinds + ["array", "object", "map", "tuple"] * (depth < 3))
    if kind == "string":
        text = "".join(rng.choices(WORDS, k=rng.randint(0, 4)))
        return {"type": "string"} | rng.choice([{}, {"maxLength": len(text) + 2, "minLength": len(text) // 2}]), text
    if kind == "integer":
        return {"type": "integer"} | rng.choice([{}, {"minimum": -99, "maximum": 999}]), rng.randint(-99, 999)
    if kind == "number":
        return {"type": "number"}, rng.choice([0.5, -12.25, 3, 1e-07])
    if kind == "boolean":
        return {"type": "boolean"}, rng.random() < 0.5
    if kind == "enum":
        values = rng.choice([["low", "high water", "7"], [1, 7], ["auto", 0, None]])
        return {"enum": values}, rng.choice(values)
    if kind == "format":
        name = rng.choice(list(FORMATS))
        return {"type": "string", "format": name}, FORMATS[name]
    if kind == "pattern":
        return {"type": "string", "pattern": r"^[A-Z]{2}\d+$"}, f"OB{rng.randint(0, 99)}"
    if kind == "union":
        options = [{"type": "string"}, {"type": "integer", "minimum": 1}, {"type": "array", "items": {"type": "null"}}]
        return {"anyOf": options}, rng.choice(["Oban", 12, [None]])
    if kind == "tuple":
        parts = [{"type": "integer"}, {"type": "number"}]
        return {"type": "array", "prefixItems": parts, "minItems": 2, "maxItems": 2}, [1, 2.5]
    if kind == "object":
        return random_object(rng, definitions, depth + 1)
    schema, value = random_field(rng, definitions, depth + 1)
    if kind == "nullable":
        return {"anyOf": [schema, {"type": "null"}]}, rng.choice([value, None])
    if kind == "ref":
        definitions[name := f"d{len(definitions)}"] = schema
        return {"$ref": f"#/$defs/{name}"}, value
    if kind == "map":
        return {"type": "object", "additionalProperties": schema}, dict.fromkeys(rng.sample(KEYS, 2), value)
    return {"type": "array", "items": schema, "maxItems": 3}, [value] * rng.randint(0, 3)


def random_object(rng, definitions, depth):
    fields = {key: random_field(rng, definitions, depth) for key in rng.sample(KEYS, rng.randint(0, 4))}
    value = {key: field[1] for key, field in fields.items() if rng.random() < 0.8}
    properties = {key: field[0] for key, field in fields.items()}
    required = [key for key in value if rng.random() < 0.6]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}, value


def random_tools(rng):
    """Tools, and a call of each."""
    tools, calls = [], []
    for name in rng.sample(["tide", "tide.table", "tides", "function", "get-moon"], 2):
        definitions = {}
        schema, value = random_object(rng, definitions, 0)
        tools.append({"function": {"name": name, "parameters": schema | {"$defs": definitions}, "strict": True}})
        calls.append((name, value))
    return tools, calls


def read(prepared, tokens, cuts):
    """The calls, and the finish reason."""
    (detokenizer,), calls = prepared.detokenizers, []
    for start, end in pairwise([0, *cuts, len(tokens)]):
        for kind, text in detokenizer.read(tokens[start:end], "stop" if end == len(tokens) else None):
            if kind == "call":
                calls.append([text, ""])
            elif kind == "arguments":
                calls[-1][1] += text
    return [(name, json.loads(text)) for name, text in calls], detokenizer.finish


def written_turn(model, chat, calls, content):
    """What the model would have written after its cue to make this turn of the history."""
    functions = [{"name": name, "arguments": json.dumps(value, ensure_ascii=False)} for name, value in calls]
    calls = [{"id": "a" * 9, "function": function} for function in functions]
    turn = {"role": "assistant", "content": content, "tool_calls": calls}
    cue = model.prompt(**chat)
    whole = model.prompt(**chat | {"messages": [*HI, turn], "add_generation_prompt": False})
    think = next((end for end in ("<think>\n", "<think>") if cue.endswith(end)), "")
    text = whole.removeprefix(cue.removesuffix(think))
    assert text != whole
    if think:
        text = text.removeprefix(think) if "</think>" in text else "</think>" + text
    return text.removesuffix(next((end for end in ENDS if text.endswith(end)), ""))


def in_prompt_order(value, schema, definitions):
    """As Kimi K2.5 sees an object's keys: the required ones first, and each group sorted."""
    while "$ref" in schema or "anyOf" in schema:
        schema = schema["anyOf"][0] if "anyOf" in schema else definitions[schema["$ref"].rpartition("/")[2]]
    if isinstance(value, list):
        return [in_prompt_order(item, schema.get("items", {}), definitions) for item in value]
    if not isinstance(value, dict):
        return value
    parts = schema.get("properties") or dict.fromkeys(value, schema["additionalProperties"])
    keys = sorted(value, key=lambda key: (key not in schema.get("required", []), key))
    return {key: in_prompt_order(value[key], parts[key], definitions) for key in keys}


def check_round_trips(model, rounds):
    rng = random.Random(0)
    for _ in range(rounds):
        tools, calls = random_tools(rng)
        if model.frontend.chat_format.form.required_first:
            schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
            calls = [(name, in_prompt_order(value, schemas[name], schemas[name]["$defs"])) for name, value in calls]
        calls = calls[: rng.randint(1, 2) if model.frontend.chat_format.form.separators else 1]
        content = rng.choice(["", "", "I will look."])
        strict = {"messages": HI, "tools": tools}
        free = {"messages": HI, "tools": [{"function": tool["function"] | {"strict": False}} for tool in tools]}
        text = written_turn(model, strict, calls, content)
        tokens = [*model.encode(text), EOS]
        every = range(1, len(tokens))
        for chat, cuts in [(free, []), (free, every), (strict, sorted(rng.sample(every, len(every) // 4)))]:
            assert same_json(read(model.prepare(chat), tokens, cuts), (calls, "tool_calls")), text
        assert model.accepts(model.prepare(strict), text), (text, tools)
        if not content:
            assert model.accepts(model.prepare(free, tool_choice="required"), text), (text, tools)


@pytest.mark.parametrize("name", PUBLISHED)
def test_with_a_published_template(tmp_path, test_data, name):
    check_round_trips(Model(write_model_with(tmp_path, PUBLISHED[name], published_template(test_data, name))), 12)


@pytest.mark.parametrize("name", OWN)
def test_with_the_forms_that_no_published_template_has(tmp_path, name):
    check_round_trips(Model(write_model_with(tmp_path, *OWN[name])), 12)


@pytest.mark.granite
def test_with_granites_template(tmp_path, granite):
    template = json.loads((granite / "tokenizer_config.json").read_text())["chat_template"]
    check_round_trips(Model(write_model_with(tmp_path, "granite", template)), 12)


@pytest.mark.parametrize(
    ("family", "parser"),
    [
        ("qwen3", "qwen3_coder"),
        ("llama4", "llama4_pythonic"),
        ("llama4", "llama4_json"),
        ("deepseek", "deepseek_v31"),
        ("glm", "glm45"),
        ("glm", "glm47"),
        ("minimax", "minimax_m2"),
        ("kimi", "kimi_k2"),
        ("dsml", "deepseek_v32"),
    ],
)
def test_whatever_the_grammar_allows_fits_the_schema_once_it_is_parsed(tmp_path, family, parser):
    model = Model(write_model_with(tmp_path, family, TEMPLATES[family]), tool_call_parser=parser)
    rng, finished = random.Random(0), 0
    likely = "\"']}),\n 1[" + "<" * (family in ("minimax", "dsml"))
    for _ in range(30):
        tools, _ = random_tools(rng)
        prepared = model.prepare({"messages": HI, "tools": tools}, tool_choice="required")
        matcher, tokens, ended = model.matcher(prepared), [], False
        while not ended and len(tokens) < 600:
            allowed = np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")).tolist()
            ending = model.encode("\n" * (family != "minimax") + "</parameter>")
            ending = model.encode("</\uff5cDSML\uff5c") if family == "dsml" else ending
            begun = next((n for n in range(len(ending) - 1, 0, -1) if tokens[-n:] == ending[:n]), 0)
            weights = [12 if token >= EOS or chr(token) in likely else 1 for token in allowed]
            tokens += [ending[begun]] if begun and ending[begun] in allowed else rng.choices(allowed, weights)
            ended = matcher.advance(tokens[-1])
        if ended:
            calls, finish = read(prepared, tokens, [])
            assert finish == "tool_calls"
            schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
            for name, value in calls:
                jsonschema.validate(value, schemas[name], format_checker=jsonschema.FormatChecker(["date", "ipv4"]))
            finished += 1
    assert finished > 20

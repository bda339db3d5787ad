"""The llguidance grammar, in Lark syntax, that holds a reply to a response format or to calls of the given tools."""

import json
import re
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher

from moray.errors import RequestError
from moray.frontend import limits
from moray.frontend.formats.dialect import (
    CHANNEL,
    CONSTRAIN,
    END,
    END_ENTRY,
    END_SECTION,
    END_THINK,
    END_TOOL,
    ENTRY,
    MESSAGE,
    SECTION,
    SEPARATOR,
    START,
    THINK,
    TOOL,
    Dialect,
    Opening,
)
from moray.frontend.jsontext import read_object
from moray.messages.sampling import StructuredOutputs

# One line, with fixed separators: a model that may write any white space can write nothing else until max_tokens.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
REGEX_ESCAPES = {"/": "\\/", "\n": "\\n", "\r": "\\r", "\\\n": "\\n", "\\\r": "\\r"}


@dataclass(frozen=True)
class Calls:
    functions: list[dict[str, Any]]
    """As in a request: `name`, and perhaps `parameters` and `strict`."""
    required: bool
    parallel: bool


def answer_rule(form: StructuredOutputs, param: str) -> str:
    """The body of a rule that matches `form`. `param` is the request field to blame."""
    if form.regex is not None:
        # Between slashes, a slash or a line break needs an escape; escapes that are already there pass as they are.
        pattern = re.sub(r"(?s)\\.|[/\n\r]", lambda match: REGEX_ESCAPES.get(match[0], match[0]), form.regex)
        if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
            raise RequestError("the regex ends in a lone backslash", param)
        return _checked(f"/(?:{pattern})/", param)
    if form.choice is not None:
        return _checked(" | ".join(map(_literal, form.choice)), param)
    schema: Any = {"type": "object"} if form.json_schema is None else form.json_schema
    if isinstance(schema, str):
        schema = read_object(schema.encode(errors="replace"), param)
    return _checked(_json(schema, strict=True), param)


def grammar(dialect: Dialect, opening: Opening, answer: str | None, calls: Calls | None = None) -> str:
    """For a whole reply: any reasoning, then `answer` (an `answer_rule`; None is free text) or the calls."""
    mark = {name: f"<[{token}]>" for name, token in dialect.ids.items()}
    rules = {"answer": answer or "TEXT", "TEXT": "/(?s:.*)/"}
    fresh = dialect.harmony and opening == "turn"
    replies = [f'{mark[CHANNEL]} "final" {mark[MESSAGE]} answer' if fresh else "answer"]
    if calls:
        rules |= _call_rules(dialect, mark, calls)
        rules["answer"] = answer or "PROSE"
        preamble = "" if calls.required or answer or dialect.harmony else "answer "
        replies = [preamble + "calls", *([] if calls.required else replies)]
    reasoning = ""
    if fresh:
        reasoning = f'({mark[CHANNEL]} "analysis" {mark[MESSAGE]} TEXT {mark[END]} {mark[START]} "assistant")?'
    elif dialect.thinks and opening != "answer":
        rest = f"TEXT {mark[END_THINK]} /\\n{{1,2}}/?"
        reasoning = rest if opening == "reasoning" else f"({mark[THINK]} {rest})?"
    lines = [f"start: {reasoning} ({' | '.join(replies)})", *(f"{name}: {body}" for name, body in rules.items())]
    text = "\n".join(lines)
    if calls:
        _validate(text, "tools")
    return text


def _call_rules(dialect: Dialect, mark: dict[str, str], calls: Calls) -> dict[str, str]:
    rules, options = {"PROSE": "TEXT"}, []
    for index, function in enumerate(calls.functions):
        schema = {"type": "object"} | (function.get("parameters") or {"additionalProperties": False})
        rules[f"arguments{index}"] = _json(schema, strict=bool(function.get("strict")))
        if dialect.harmony:
            head = f"{mark[CHANNEL]} {_literal('commentary to=functions.' + function['name'] + ' ')}"
            options.append(f'{head} {mark.get(CONSTRAIN, "")} "json" {mark[MESSAGE]} arguments{index}')
        elif dialect.tools == "deepseek_v3":
            head = f'"function" {mark[SEPARATOR]} ' + _literal(function["name"] + "\n```json\n")
            options.append(f'{mark[ENTRY]} {head} arguments{index} "\\n```" {mark[END_ENTRY]}')
        else:
            head = _literal(f'{{"name": {json.dumps(function["name"])}, "arguments": ')
            options.append(f'{head} arguments{index} "}}"')
    rules["call"] = " | ".join(options)
    if dialect.harmony:  # its turn ends with the first call
        return rules | {"calls": "call"}
    if dialect.tools == "hermes":
        one = f'{mark[TOOL]} "\\n" call "\\n" {mark[END_TOOL]}'
        return rules | {"calls": f'{one} ("\\n" {one})*' if calls.parallel else one}
    if dialect.tools == "deepseek_v3":
        more = '("\\n" call)*' if calls.parallel else ""
        return rules | {"calls": f"{mark[SECTION]} call {more} {mark[END_SECTION]}"}
    marker = f'({mark[dialect.opener]} | "<tool_call>")?' if dialect.opener else ""
    more = '(", " call)*' if calls.parallel else ""
    # These models may open a call with ordinary tokens, so their free text must not begin like one.
    begins = r"[\[{]" if dialect.tools == "llama4_json" else r"\[\s*\{"
    prose = rf"/(?s:.*)/ & ~/(?s:\s*(<tool_call>|{begins}).*)/"
    return rules | {"calls": f'{marker} "[" call {more} "]"', "PROSE": prose}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _json(schema: dict[str, Any], *, strict: bool) -> str:
    """Unless `strict`, keywords that llguidance cannot enforce are passed over."""
    return "%json " + json.dumps(schema | {"x-guidance": LAYOUT | {"lenient": not strict}}, ensure_ascii=False)


def _checked(rule: str, param: str) -> str:
    _validate(f"start: {rule}", param)
    return rule


def _validate(text: str, param: str) -> None:
    if len(text.encode()) > limits.GRAMMAR_BYTES:
        raise RequestError(f"is larger than the limit of {limits.GRAMMAR_BYTES} bytes", param)
    if problem := LLMatcher.validate_grammar(text):
        lines = [line.strip() for line in problem.splitlines() if not re.match(r"\s*(\d+ \||\^|$)", line)]
        reason = re.sub(r"^at \d+\(\d+\): ", "", " ".join(lines))
        raise RequestError(f"cannot be enforced: {reason[:300]}", param)

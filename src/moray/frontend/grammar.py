"""The llguidance grammar, in Lark syntax, that holds a reply to a response format or to calls of the given tools."""

import json
import re
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher

from moray.errors import RequestError
from moray.frontend import limits
from moray.frontend.formats.base import ChatFormat, literal
from moray.frontend.formats.scanner import Opening
from moray.frontend.jsontext import read_object
from moray.messages.sampling import StructuredOutputs

# One line, with fixed separators: a model that may write any white space can write nothing else until max_tokens.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
REGEX_ESCAPES = {"/": "\\/", "\n": "\\n", "\r": "\\r", "\\\n": "\\n", "\\\r": "\\r"}


@dataclass(frozen=True)
class AllowedCalls:
    """The tool calls that a grammar allows, or demands."""

    functions: list[dict[str, Any]]
    """As in a request: `name`, and perhaps `parameters` and `strict`."""
    required: bool
    parallel: bool


def output_rule(form: StructuredOutputs, param: str) -> str:
    """The body of a rule that matches `form`. `param` is the request field to blame."""
    if form.regex is not None:
        # Between slashes, a slash or a line break needs an escape; escapes that are already there pass as they are.
        pattern = re.sub(r"(?s)\\.|[/\n\r]", lambda match: REGEX_ESCAPES.get(match[0], match[0]), form.regex)
        final_backslashes = len(pattern) - len(pattern.rstrip("\\"))
        if final_backslashes % 2:
            raise RequestError("the regex ends in a lone backslash", param)
        return _checked(f"/(?:{pattern})/", param)
    if form.choice is not None:
        return _checked(" | ".join(map(literal, form.choice)), param)
    schema: Any = {"type": "object"} if form.json_schema is None else form.json_schema
    if isinstance(schema, str):
        schema = read_object(schema.encode(errors="replace"), param)
    return _checked(_json(schema, strict=True), param)


def reply_grammar(
    chat_format: ChatFormat, opening: Opening, answer: str | None, calls: AllowedCalls | None = None
) -> str:
    """For a whole reply: any reasoning, then `answer` (from `output_rule`; None is free text) or the calls."""
    rules = {"answer": answer or "TEXT", "TEXT": "/(?s:.*)/"}
    replies = [chat_format.answer_rule(opening)]
    if calls:
        rules |= _call_rules(chat_format, calls)
        rules["answer"] = answer or "PROSE"
        if calls.required:
            replies = ["calls"]
        elif answer is None and chat_format.text_before_calls:
            replies.insert(0, "answer calls")
        else:
            replies.insert(0, "calls")
    lines = [f"start: {chat_format.reasoning_rule(opening)} ({' | '.join(replies)})"]
    lines += [f"{name}: {body}" for name, body in rules.items()]
    text = "\n".join(lines)
    if calls:
        _validate(text, "tools")
    return text


def _call_rules(chat_format: ChatFormat, calls: AllowedCalls) -> dict[str, str]:
    rules = {"PROSE": chat_format.prose_rule()}
    options = []
    for index, function in enumerate(calls.functions):
        schema = {"type": "object"} | (function.get("parameters") or {"additionalProperties": False})
        rules[f"arguments{index}"] = _json(schema, strict=bool(function.get("strict")))
        options.append(chat_format.call_rule(function["name"], f"arguments{index}"))
    rules["call"] = " | ".join(options)
    rules["calls"] = chat_format.calls_rule(parallel=calls.parallel)
    return rules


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
        # Without the lines that quote the grammar, and the position in it: the client has never seen that text.
        lines = [line.strip() for line in problem.splitlines() if not re.match(r"\s*(\d+ \||\^|$)", line)]
        reason = re.sub(r"^at \d+\(\d+\): ", "", " ".join(lines))
        raise RequestError(f"cannot be enforced: {reason[:300]}", param)

"""Kimi K2: a marked section of marked calls. A call is its id, functions.NAME:NUMBER, a separator and JSON."""

import re
import unicodedata
from collections.abc import Container
from dataclasses import replace
from typing import Any

from moray.frontend.cancellation import check_cancelled
from moray.frontend.formats.base import Json, SectionFormat
from moray.frontend.formats.calls.form import NUMBER, CallForm
from moray.frontend.formats.calls.json_call import read_fenced_call
from moray.frontend.formats.markers import marker
from moray.frontend.formats.scanner import LONGEST_NAME, Scanner, Steps
from moray.frontend.formats.typescript.kimi import Join, declare_tools

SECTION, END_SECTION = marker("<|tool_calls_section_begin|>"), marker("<|tool_calls_section_end|>")
CALL, END_CALL = marker("<|tool_call_begin|>"), marker("<|tool_call_end|>")
SEPARATOR = marker("<|tool_call_argument_begin|>")
FORM = CallForm((SECTION,), ((f"{CALL}functions.", f":{NUMBER}{SEPARATOR}"),), END_CALL, ("",), (END_SECTION,))
DECLARATIONS = "tools_ts_str"
"""The variable in which templates from K2.5 on expect the tools from the checkpoint's own code."""
HEADERS = ("system", "developer", "user", "assistant", "tool", "tooldeclare")
"""The letters of the words that say who speaks in a turn."""


class KimiFormat(SectionFormat):
    tool_parsers = ("kimi_k2",)
    markers = SECTION + END_SECTION + CALL + SEPARATOR + END_CALL
    call_markers = SECTION + CALL
    call_closers = (END_CALL, END_SECTION)
    begin_call = CALL
    forms = (FORM,)
    _numbers_each_turn = False
    _takes_typescript = False

    def follow_template(self, prompt: str, name: str, variables: Container[str]) -> None:
        # The first template ignores a call's id and counts from 0 in each turn, though it shows a result's id.
        self._numbers_each_turn = FORM.heads_of(name)[0] in prompt
        self._takes_typescript = DECLARATIONS in variables
        self.form = replace(FORM, required_first=self._takes_typescript)

    def read_from_head(self, scanner: Scanner) -> Steps[bool]:
        call_id = yield from scanner.word()
        separated = yield from scanner.accept_repeated(SEPARATOR)
        return (yield from read_fenced_call(scanner, _tool_of(scanner, call_id), END_CALL, separated=separated))

    def history(self, messages: list[Json]) -> list[Json]:
        """The model copies the style of earlier ids, and only its own style names the tool. So all ids are replaced."""
        turn, count = TurnCalls([], 0), 0
        for message in messages:
            check_cancelled()
            role, calls = message["role"], message.get("tool_calls", [])
            if role == "assistant" or calls:
                turn = TurnCalls(calls, 0 if self._numbers_each_turn else count)
                count += len(calls)
            called = turn.answer(message) if role == "tool" else None
            if "name" in message and not _may_head_turn(message["name"], role, called):
                del message["name"]
        return messages

    def tool_variables(self, tools: list[Json], join: Join) -> Json:
        if not self._takes_typescript:
            return {"tools": tools}
        tools = _with_sorted_keys(tools)
        return {"tools": tools, DECLARATIONS: declare_tools(tools, join)}


class TurnCalls:
    """Gives the calls of one assistant's turn ids in Kimi's style, and each result the id of its call."""

    def __init__(self, calls: list[Json], first_number: int) -> None:
        self._new_ids: dict[str | None, str] = {}
        self._unanswered: dict[str, str] = {}
        """The tool of each new id."""
        for number, call in enumerate(calls, first_number):
            tool = call["function"]["name"]
            new_id = f"functions.{tool}:{number}"
            self._new_ids.setdefault(call["id"], new_id)
            self._unanswered[new_id] = tool
            call["id"] = new_id

    def answer(self, result: Json) -> str | None:
        """The tool that was called. A result whose id fits no open call answers the first one."""
        given: str = result.get("tool_call_id", "")
        new_id = self._new_ids.get(given, given)
        if new_id not in self._unanswered:
            new_id = next(iter(self._unanswered), new_id)
        result["tool_call_id"] = new_id
        return self._unanswered.pop(new_id, None)


def _may_head_turn(name: str, role: str, called: str | None) -> bool:
    """Templates write a message's name in the place of its role, and open a result with the system's token."""
    if role == "system":
        return True
    if len(name) > LONGEST_NAME or (role not in ("user", "assistant") and name != called):
        return False
    return "".join(filter(str.isalpha, unicodedata.normalize("NFKD", name))).casefold() not in HEADERS


def _tool_of(scanner: Scanner, call_id: str) -> str:
    """The model may drop or change the id's signs, as in functions_tide_1, or write only a number."""
    written = re.sub(r"^functions\.|:[0-9]+$", "", call_id)
    if name := scanner.tool_named(written):
        return name
    rest = re.sub("^functions[._]?", "", call_id)
    fitting = [tool for tool in scanner.tools if rest.startswith(tool) and re.fullmatch("_?[0-9]*", rest[len(tool) :])]
    if re.fullmatch("(call_?)?[0-9]+", call_id):
        fitting = list(scanner.tools)
    return fitting[0] if len(fitting) == 1 else written


def _with_sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        check_cancelled()
        return {key: _with_sorted_keys(value[key]) for key in sorted(value, key=str)}
    return list(map(_with_sorted_keys, value)) if isinstance(value, list) else value

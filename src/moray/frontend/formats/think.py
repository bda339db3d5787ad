"""Reasoning between <think> and </think>, as most models write it. It goes with any form of tool call."""

import json
from collections.abc import Callable
from typing import NamedTuple

from moray.frontend.formats.markers import SPELLING, marker
from moray.frontend.formats.scanner import Event, Opening, Scanner, Steps

THINK, END_THINK = marker("<think>"), marker("</think>")
IN_CONTENT = "minimax_m2_append_think"
"""Leaves the reasoning in the content, with its tags, for clients that send only content back."""
REASONING_PARSERS = (
    "qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "minimax_m2", "kimi_k2", IN_CONTENT,
)  # fmt: skip


class DraftedCalls(NamedTuple):
    """Whole calls within the reasoning. The model may mean them, or only be planning: the answer tells which."""

    events: list[Event]
    held: str
    """Their text, if they end the reasoning. Otherwise it has gone out as reasoning."""


def is_open(text: str) -> bool:
    """Whether an assistant's message ends within its reasoning."""
    return text.rfind(SPELLING[THINK]) > text.rfind(SPELLING[END_THINK])


def opening_of(prompt: str, continued: str | None) -> Opening:
    """Some templates open the reasoning for the model, and some close it to turn it off.

    `prompt` has the markers as their characters, so a client's text that spells one does not count. `continued` is
    the last message, if the model is to go on with it.
    """
    tail = prompt[-64:].rstrip()
    if tail.endswith(THINK):
        return "reasoning"
    if continued is not None and is_open(continued) and prompt.rfind(THINK) > prompt.rfind(END_THINK):
        return "mid-reasoning"
    if continued is not None or tail.endswith(END_THINK):
        return "answer"
    return "turn"


def read_reasoning(
    scanner: Scanner, opening: Opening, call_starts: tuple[str, ...], read_calls: Callable[[Scanner], Steps[bool]]
) -> Steps[DraftedCalls | None]:
    """Gives the last calls within it, for `settle`."""
    if opening == "answer" or (opening == "turn" and not (yield from scanner.accept(THINK))):
        return None
    if opening != "mid-reasoning":
        yield from scanner.accept(THINK)  # the model may repeat the one that the template wrote
        yield from scanner.skip_space()
    draft = None
    first_characters = "".join(text[0] for text in call_starts)
    while (yield from scanner.copy("reasoning", END_THINK + first_characters)) not in (END_THINK, ""):
        start = scanner.position
        events = yield from _read_draft(scanner, call_starts, read_calls)
        if events and (yield from scanner.follows(END_THINK, "")):
            draft = DraftedCalls(events, scanner.since(start))
        else:
            draft = DraftedCalls(events, "") if events else draft
            scanner.emit("reasoning", scanner.since(start))
    yield from scanner.accept(END_THINK)
    yield from scanner.skip_space()
    if draft and (yield from scanner.follows(*call_starts)):
        scanner.emit("reasoning", draft.held)
        return None
    return draft


def _read_draft(
    scanner: Scanner, call_starts: tuple[str, ...], read_calls: Callable[[Scanner], Steps[bool]]
) -> Steps[list[Event]]:
    """The events of the calls that stand here, if all are whole and name tools on offer."""
    yield from scanner.skip_space()
    fork = scanner.fork(up_to=END_THINK)
    while (yield from fork.follows(*call_starts)) and (yield from read_calls(fork)):
        pass
    scanner.position = max(fork.position, scanner.position + 1)
    return fork.take_whole_calls()


def settle(scanner: Scanner, draft: DraftedCalls, *, answered: bool) -> None:
    """At the reply's end. The calls count if no others came, and they ended the reasoning or nothing else was said."""
    if scanner.calls or scanner.ran_out or (answered and not draft.held):
        scanner.emit("reasoning", draft.held)
    else:
        scanner.emit_whole_calls(draft.events)


def reasoning_rule(tokens: dict[str, str], opening: Opening, before: str) -> str:
    """`tokens` names each marker's token as a grammar does. The text `before` may precede <think>."""
    if opening == "answer":
        return ""
    rest = f"TEXT {tokens[END_THINK]} /\\n{{1,2}}/?"
    lead = f"{json.dumps(before)}? " if before else ""
    return f"({lead}{tokens[THINK]} {rest})?" if opening == "turn" else rest

"""A conversation from a protocol's items or blocks, which are finer than the messages that chat templates take."""

from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from typing import Any

from moray.api.protocol.reading import Json
from moray.frontend import long_text
from moray.frontend.body import validate
from moray.frontend.cancellation import check_cancelled
from moray.frontend.conversation import Conversation
from moray.frontend.frontend import Frontend

PACKED = "moray:"


def pack_reasoning(text: str) -> str:
    """For the opaque field in which a client carries reasoning to the next turn. It is encoded, not encrypted."""
    return PACKED + b64encode(text.encode()).decode()


def unpack_reasoning(opaque: str) -> str:
    """Empty for what another provider wrote, which only that provider can read."""
    try:
        return b64decode(opaque.removeprefix(PACKED), validate=True).decode() if opaque.startswith(PACKED) else ""
    except ValueError:
        return ""


@dataclass
class Turn:
    """One message, as its parts come."""

    role: str
    call_id: str | None = None
    """Of the call that a tool's message answers."""
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def as_message(self) -> Json:
        return {
            "role": self.role,
            "content": long_text.join(filter(None, self.texts), "\n\n"),
            "reasoning": long_text.join(self.reasoning, "\n\n") or None,
            "tool_calls": self.calls,
            "tool_call_id": self.call_id,
        }


class HistoryBuilder:
    """What follows one another in the same role becomes one message, since many templates need roles to alternate."""

    def __init__(self, frontend: Frontend) -> None:
        self.turns: list[Turn] = []
        self._traits = frontend.template.traits

    def add_text(self, role: str, text: str) -> None:
        if role not in ("system", "developer"):
            self._turn(role).texts.append(text)
        elif text:
            self._turn_for_instructions().texts.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        self._turn("assistant").calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def add_result(self, call_id: str, text: str) -> None:
        self.turns.append(Turn("tool", call_id, [text]))

    def conversation(self, functions: list[Json], **fields: Any) -> Conversation:
        messages = [turn.as_message() for turn in self.turns]
        tools = [{"function": function} for function in functions]
        return validate(Conversation, {"messages": messages, "tools": tools, **fields})

    def _turn(self, role: str) -> Turn:
        check_cancelled()
        if not self.turns or self.turns[-1].role != role:
            self.turns.append(Turn(role))
        return self.turns[-1]

    def _turn_for_instructions(self) -> Turn:
        """Agents add instructions as they go. Moved to the front, each would void the cached prefix."""
        at_start = not self.turns or self.turns[-1].role == "system"
        if at_start or self._traits.keeps_late_system_messages:
            return self._turn("system")
        # A user's message after a tool's would end the assistant's turn, and templates then drop its reasoning.
        return self.turns[-1] if self.turns[-1].role == "tool" else self._turn("user")

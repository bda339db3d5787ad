"""The steps that every format's parser is made of.

A parser is a recursive descent, written as a generator that pauses when it runs out of text. Every step looks at one
character, so the events cannot depend on how the text was split; and whatever does not parse is content.
"""

import json
from collections.abc import Generator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from moray.frontend.formats.markers import ANY_MARKER, spell_out

T = TypeVar("T")
Steps = Generator[None, None, T]
"""A step yields when it needs more text, and returns its result."""
Kind = Literal["content", "reasoning", "call", "arguments"]
Opening = Literal["turn", "reasoning", "answer"]
"""Where the prompt leaves the model: at the start of its turn, inside its reasoning, or past it."""


class Event(NamedTuple):
    kind: Kind
    """`call` opens a tool call and brings its name; `arguments` adds to the latest call."""
    text: str


class Scanner:
    """One reply's text so far, the position in it, and the events that have been found."""

    def __init__(self, tools: Mapping[str, Any], parallel: bool) -> None:
        self.tools = tools
        """The parameters' schema of each tool on offer. With none, nothing is read as a call."""
        self.parallel = parallel
        """Whether the reply may hold more than one call."""
        self.position = 0
        self.calls = 0
        self.in_call = False
        """Whether the latest call still lacks part of its arguments."""
        self.closed = False
        """No more text will come."""
        self.cut = False
        """The text ended at max_tokens, so the model had more to write."""
        self._chars: list[str] = []
        self._events: list[tuple[Kind, list[str]]] = []

    @property
    def may_call(self) -> bool:
        """False once a reply that may hold only one call has it."""
        return self.parallel or not self.calls

    def extend(self, text: str) -> None:
        self._chars += text

    def take_events(self) -> list[Event]:
        events = [Event(kind, "".join(parts)) for kind, parts in self._events]
        self._events.clear()
        return events

    def emit(self, kind: Kind, text: str) -> None:
        if kind != "call" and self._events and self._events[-1][0] == kind:
            self._events[-1][1].append(text)
        elif text:
            self._events.append((kind, [text]))
            if kind == "call":
                self.calls += 1

    def since(self, start: int) -> str:
        return "".join(self._chars[start : self.position])

    def peek(self) -> Steps[str]:
        """The next character, or "" at the end."""
        while self.position == len(self._chars):
            if self.closed:
                return ""
            yield
        return self._chars[self.position]

    def skip_space(self) -> Steps[str]:
        """Take white space, and peek at what follows."""
        while (char := (yield from self.peek())).isspace():
            self.position += 1
        return char

    def accept(self, expected: str) -> Steps[bool]:
        """Take white space and then `expected`, or else nothing."""
        start = self.position
        yield from self.skip_space()
        for char in expected:
            if (yield from self.peek()) != char:
                self.position = start
                return False
            self.position += 1
        return True

    def copy(self, kind: Kind, ends: str, *, trim: bool = True) -> Steps[str]:
        """Emit text up to one of the markers `ends`, and take and return that. `trim` drops white space before it."""
        while True:
            start = self.position
            char = yield from (self.skip_space() if trim else self.peek())
            if not char:
                self.emit(kind, self.since(start))
                return ""
            self.position += 1
            if char in ends:
                return char
            self.emit(kind, self.since(start))

    def until(self, closing: str, ends: str = "") -> Steps[str | None]:
        """The text up to `closing`, which is taken too. None if one of `ends`, or the end, comes first."""
        start = self.position
        while (char := (yield from self.peek())) and char not in ends:
            self.position += 1
            if char == closing[-1] and self.since(max(start, self.position - len(closing))) == closing:
                return spell_out(self.since(start).removesuffix(closing))
        return None

    def string(self) -> Steps[str]:
        """A JSON string's value, or "" if there is none."""
        if (yield from self.skip_space()) != '"':
            return ""
        start = self.position
        yield from self.value(emit=False)
        try:
            text = json.loads(spell_out(self.since(start)), strict=False)
        except ValueError:
            return ""
        return str(text).encode(errors="replace").decode()  # an escape may have spelled a lone surrogate

    def value(self, *, emit: bool, quotes: str = '"') -> Steps[bool]:
        """Pass over one value, by its brackets and quotes alone. False if it breaks off.

        With `emit`, its text is added to the latest call's arguments.
        """
        depth, open_quote, escaped = 0, "", False
        yield from self.skip_space()
        while char := (yield from self.peek()):
            if not open_quote and (char in ANY_MARKER or (depth == 0 and char in ",]}")):
                return depth == 0
            self.position += 1
            if emit:
                self.emit("arguments", char)
            if escaped:
                escaped = False
            elif open_quote:
                escaped = char == "\\"
                if char == open_quote:
                    open_quote = ""
            elif char in quotes:
                open_quote = char
            elif char in "[{(":
                depth += 1
            elif char in "]})":
                depth -= 1
            if depth == 0 and not open_quote and char in '"]})':
                return True
        return False

"""The state machine that separates a chat reply into reasoning, content and tool calls.

It is a recursive-descent parser that pauses when it runs out of text. Every step looks at one character, so the
events cannot depend on how the text was split; and whatever does not parse is content.
"""

import json
import re
from collections.abc import Generator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from moray.frontend.formats.arguments import python_arguments, xml_value
from moray.frontend.formats.dialect import (
    CALL,
    CHANNEL,
    CONSTRAIN,
    END,
    END_ENTRY,
    END_PYTHON,
    END_SECTION,
    END_THINK,
    END_TOOL,
    ENTRY,
    MARKS,
    MESSAGE,
    PYTHON,
    RETURN,
    SECTION,
    SEPARATOR,
    SPELLING,
    START,
    THINK,
    Dialect,
    Opening,
)

T = TypeVar("T")
Steps = Generator[None, None, T]
Kind = Literal["content", "reasoning", "call", "arguments"]

ENDS = END + CALL + RETURN
LONGEST_HEADER = 256
SPELL = str.maketrans(SPELLING)
RECIPIENT = re.compile(rf"to=([^\s{MARKS}]+)")
HEADER_WORDS = re.compile(
    rf"(?:{START}(?:assistant)?|{CHANNEL}(?:analysis|commentary|final)?|\s*{CONSTRAIN}(?:json)?|\s*to=[\w.-]*)*"
)


class Event(NamedTuple):
    kind: Kind
    """`call` opens a tool call and brings its name; `arguments` adds to the latest call."""
    text: str


class Parser:
    def __init__(
        self, dialect: Dialect, opening: Opening = "turn", tools: Mapping[str, Any] = {}, parallel: bool = True
    ) -> None:
        """`tools` holds the parameters' schema of each one on offer; with none, nothing is read as a call."""
        self.dialect = dialect
        self.calls = 0
        self.in_call = False
        """Whether the latest call still lacks part of its arguments."""
        self.done = False
        """Whether the reply is over, as it is after one call when parallel calls are off."""
        self._tools = tools
        self._parallel = parallel
        self._llama = dialect.tools == "llama4_json"
        self._text: list[str] = []
        self._at = 0
        self._closed = self._cut = False
        self._events: list[tuple[Kind, list[str]]] = []
        self._steps = self._harmony(opening) if dialect.harmony else self._tagged(opening)

    def feed(self, text: str) -> list[Event]:
        self._text += text
        self.done = next(self._steps, True) is True
        events = [Event(kind, "".join(parts)) for kind, parts in self._events]
        self._events.clear()
        return events

    def close(self, *, cut: bool) -> list[Event]:
        """The events that were held back. `cut` says that the model had more to write."""
        self._closed, self._cut = True, cut
        return self.feed("")

    def _emit(self, kind: Kind, text: str) -> None:
        if kind != "call" and self._events and self._events[-1][0] == kind:
            self._events[-1][1].append(text)
        elif text:
            self._events.append((kind, [text]))
            self.calls += kind == "call"

    def _since(self, start: int) -> str:
        return "".join(self._text[start : self._at])

    def _peek(self) -> Steps[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text):
            if self._closed:
                return ""
            yield
        return self._text[self._at]

    def _skip_space(self) -> Steps[str]:
        while (char := (yield from self._peek())).isspace():
            self._at += 1
        return char

    def _accept(self, expected: str) -> Steps[bool]:
        """Take white space and then `expected`, or else nothing."""
        start = self._at
        yield from self._skip_space()
        for char in expected:
            if (yield from self._peek()) != char:
                self._at = start
                return False
            self._at += 1
        return True

    def _copy(self, kind: Kind, ends: str, *, trim: bool = True) -> Steps[str]:
        """Emit text up to one of the markers `ends`, and take that. `trim` drops the white space before it."""
        while True:
            start = self._at
            char = yield from (self._skip_space() if trim else self._peek())
            if not char:
                self._emit(kind, self._since(start))
                return ""
            self._at += 1
            if char in ends:
                return char
            self._emit(kind, self._since(start))

    # Tagged replies: <think>...</think>, then text, <tool_call>{...}</tool_call> or <|tool_call|>[{...}] and the like.

    def _tagged(self, opening: Opening) -> Steps[None]:
        if self.dialect.thinks and (opening == "reasoning" or (opening == "turn" and (yield from self._accept(THINK)))):
            yield from self._skip_space()
            yield from self._copy("reasoning", END_THINK)
            yield from self._skip_space()
        if self._tools and self.dialect.tools not in ("hermes", "deepseek_v3"):
            # These models often leave the marker out, and Granite spells it with ordinary tokens.
            start = self._at
            marked = yield from self._accept("<tool_call>")
            yield from self._calls(start, marked=marked)
        openers = PYTHON + END_PYTHON if self._llama else self.dialect.opener
        while self._parallel or not self.calls:
            if not (opener := (yield from self._copy("content", openers if self._tools else ""))):
                return
            yield from (self._section() if opener == SECTION else self._calls(self._at - 1, marked=not self._llama))

    def _calls(self, start: int, *, marked: bool) -> Steps[None]:
        """One call or a list of them. If there is none, the text from `start` was content after all.

        Unless a marker announced it, only a call of a tool that is on offer counts.
        """
        before = self.calls
        listed = yield from self._accept("[")
        while (listed or marked or self._llama) and (yield from self._any_call(listed=listed, marked=marked)):
            if not self._parallel:
                return
            start = self._at
            following = yield from self._skip_space()
            if not ((yield from self._accept(",")) if listed else self._llama and following == "{"):
                for closing in ("]", END_TOOL, "</tool_call>", END_PYTHON):
                    yield from self._accept(closing)
                yield from self._skip_space()
                return
        # The start of a call that max_tokens cut short is not content; text that merely begins with [ is.
        if not (self._cut and (marked or self.calls > before) and not (yield from self._skip_space())):
            self._emit("content", self._since(start))

    def _any_call(self, *, listed: bool, marked: bool) -> Steps[bool]:
        if marked and (yield from self._accept("<function=")):
            return (yield from self._xml_call())
        if self._llama and listed and (yield from self._skip_space()) != "{":
            return (yield from self._python_call())
        return (yield from self._call(marked=marked))

    def _section(self) -> Steps[None]:
        """DeepSeek's calls: `function`, a separator, the name and fenced JSON; or the name, a separator and JSON."""
        while (self._parallel or not self.calls) and (yield from self._accept(ENTRY)):
            name = yield from self._until(SEPARATOR, ends=END_ENTRY + END_SECTION)
            if name == "function" and (yield from self._skip_space()) != "{":
                name = yield from self._until("\n", ends=MARKS)
                if (yield from self._accept("`")):
                    yield from self._until("\n", ends=MARKS)
            if not name:
                break
            self._emit("call", name)
            yield from self._arguments(emit=True)
            yield from self._until(END_ENTRY, ends=END_SECTION)
        if self._parallel:
            yield from self._accept(END_SECTION)

    def _python_call(self) -> Steps[bool]:
        """Llama 4's name(key=value, ...). It is emitted whole, since only then can it be turned into JSON."""
        start = self._at
        while (char := (yield from self._peek())) and any(n.startswith(self._since(start) + char) for n in self._tools):
            self._at += 1
        name, start = self._since(start), self._at
        if not (char == "(" and name in self._tools and (yield from self._value(emit=False, quotes="\"'"))):
            return False
        if arguments := python_arguments(self._since(start).translate(SPELL)):
            self._emit("call", name)
            self._emit("arguments", arguments)
        return bool(arguments)

    def _call(self, *, marked: bool) -> Steps[bool]:
        """{"name": ..., "arguments": ...}, in either order. False if it turns out to have no name."""
        named, arguments = False, None
        more = yield from self._accept("{")
        while more and (key := (yield from self._string())) and (yield from self._accept(":")):
            if key == "name" and not named:
                name = yield from self._string()
                if not name or not (marked or name in self._tools):
                    return False
                named, self.in_call = True, arguments is None
                self._emit("call", name)
                self._emit("arguments", arguments or "")
            elif key in ("arguments", "parameters") and arguments is None:
                arguments = yield from self._arguments(emit=named)
            else:
                yield from self._value(emit=False)
            more = yield from self._accept(",")
        if named and (yield from self._accept("}")) and arguments is None:
            self._emit("arguments", "{}")
            self.in_call = False
        return named

    def _xml_call(self) -> Steps[bool]:
        """Qwen3-Coder's <function=NAME><parameter=KEY>VALUE</parameter>...</function>, as JSON."""
        if not (name := (yield from self._until(">", ends=MARKS + "\n"))):
            return False
        self._emit("call", name)
        self._emit("arguments", "{")
        self.in_call, separator = True, ""
        while (yield from self._accept("<parameter=")):
            key = yield from self._until(">", ends=MARKS + "\n")
            text = yield from self._until("</parameter>")
            if key is None or text is None:
                return True
            value = xml_value(text.removeprefix("\n").removesuffix("\n"), self._tools.get(name, {}), key)
            self._emit("arguments", separator + json.dumps({key: value}, ensure_ascii=False)[1:-1])
            separator = ", "
        if (yield from self._accept("</function>")) or (yield from self._skip_space()) == END_TOOL:
            self._emit("arguments", "}")
            self.in_call = False
        else:
            yield from self._until(END_TOOL)  # the rest of a broken call is not content
        return True

    def _until(self, closing: str, ends: str = "") -> Steps[str | None]:
        """The text up to `closing`, which is taken too. None if one of `ends`, or the end, comes first."""
        start = self._at
        while (char := (yield from self._peek())) and char not in ends:
            self._at += 1
            if char == closing[-1] and self._since(max(start, self._at - len(closing))) == closing:
                return self._since(start).removesuffix(closing).translate(SPELL)
        return None

    def _arguments(self, *, emit: bool) -> Steps[str]:
        if (yield from self._skip_space()) == '"':  # some models write the object inside a string
            text = yield from self._string()
            self._emit("arguments", text if emit else "")
            whole = bool(text)
        else:
            start = self._at
            whole = yield from self._value(emit=emit)
            text = self._since(start)
        if emit:
            self.in_call = not whole
        return text

    def _string(self) -> Steps[str]:
        """A JSON string's value, or "" if there is none."""
        if (yield from self._skip_space()) != '"':
            return ""
        start = self._at
        yield from self._value(emit=False)
        try:
            text = self._since(start).translate(SPELL)
            return str(json.loads(text, strict=False)).encode(errors="replace").decode()
        except ValueError:
            return ""

    def _value(self, *, emit: bool, quotes: str = '"') -> Steps[bool]:
        """Pass over one value, by its brackets and quotes alone. False if it breaks off."""
        depth, quoted, escaped = 0, "", False
        yield from self._skip_space()
        while char := (yield from self._peek()):
            if not quoted and (char in MARKS or (depth == 0 and char in ",]}")):
                return depth == 0
            self._at += 1
            if emit:
                self._emit("arguments", char)
            if quoted:
                quoted, escaped = quoted if escaped or char != quoted else "", not escaped and char == "\\"
            else:
                quoted = char if char in quotes else ""
                depth += (char in "[{(") - (char in "]})")
            if depth == 0 and not quoted and char in '"]})':
                return True
        return False

    # Harmony (gpt-oss): messages of the form <|start|>assistant<|channel|>NAME to=RECIPIENT<|message|>...<|end|>.

    def _harmony(self, opening: Opening) -> Steps[None]:
        seen: set[Kind] = set()
        if opening == "answer":
            yield from self._body("content")
        while (self._parallel or not self.calls) and (yield from self._peek()):
            start = self._at
            while (char := (yield from self._peek())) and char not in MESSAGE + ENDS:
                if self._at - start == LONGEST_HEADER:
                    break
                self._at += 1
            header = self._since(start)
            kind: Kind = "content"
            if char == MESSAGE:
                self._at += 1
                kind = self._open_message(header)
                self._emit(kind, "\n" if kind in seen and kind != "arguments" else "")
                seen.add(kind)
            elif char or not (self._cut and header.startswith((START, CHANNEL, " to"))):
                self._emit("content", HEADER_WORDS.sub("", header, count=1))  # a header that never ends is content
            yield from self._body(kind)

    def _body(self, kind: Kind) -> Steps[None]:
        if (yield from self._copy(kind, ENDS + START + CHANNEL, trim=False)) in (START, CHANNEL):
            self._at -= 1  # the model left out <|end|>

    def _open_message(self, header: str) -> Kind:
        recipient = RECIPIENT.search(header)
        space, _, name = (recipient[1] if recipient else "").rpartition("functions.")
        if recipient and name and not space and self._tools and (name != recipient[1] or name in self._tools):
            self._emit("call", name)
            return "arguments"
        private = re.search(rf"{CHANNEL}\s*analysis", header) or (recipient and name != "assistant")
        return "reasoning" if private and self.dialect.reasoning != "none" else "content"

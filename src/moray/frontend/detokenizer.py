"""Tokens to events: bytes, then characters, then stop strings, then the chat parser."""

import codecs

from moray.frontend.formats.base import Parser
from moray.frontend.formats.markers import SPELLING
from moray.frontend.formats.scanner import Event
from moray.frontend.tokenizer import Tokenizer
from moray.messages.requests import Finish
from moray.messages.sampling import SamplingParams

Utf8 = codecs.getincrementaldecoder("utf-8")


class Stops:
    """Lets text through up to the first stop string, holding back whatever may be the start of one."""

    def __init__(self, strings: dict[str, str], include: bool) -> None:
        """`strings` leads from each stop string, as it would appear here, to the client's spelling."""
        self.found: str | None = None
        self._strings = strings
        self._starts = {string[0] for string in strings}
        self._include = include
        self._held = ""

    def feed(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if self._starts.isdisjoint(text):
            return text
        if hits := [(at + len(string), at, string) for string in self._strings if (at := text.find(string)) >= 0]:
            end, start, string = min(hits)
            self.found = self._strings[string]
            return text[: end if self._include else start]
        for at, char in enumerate(text):
            if char in self._starts and any(string.startswith(text[at:]) for string in self._strings):
                text, self._held = text[:at], text[at:]
                break
        return text

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


class Detokenizer:
    """Of one sequence. What it gives out depends on the tokens alone, never on how they were batched."""

    def __init__(
        self, tokenizer: Tokenizer, params: SamplingParams, stop_ids: frozenset[int], parser: Parser | None = None
    ) -> None:
        self.count = 0
        """Tokens that belong to the reply. Those that a rank wrote past a stop string do not."""
        self.offsets: list[int] = []
        """Where in the text each token starts. Only complete when logprobs are wanted."""
        self.finish: str | None = None
        self.stop_reason: str | int | None = None
        self._tokenizer = tokenizer
        self._params = params
        self._stop_ids = stop_ids
        self._parser = parser
        self._utf8 = Utf8("replace")
        self._length = 0
        self._hidden = tokenizer.special if params.skip_special_tokens else frozenset()
        self._marks = {token: mark for mark, token in parser.marker_ids.items()} if parser else {}
        self._shown = {
            ord(mark): "" if token in self._hidden else SPELLING[mark] for token, mark in self._marks.items()
        }
        strings = {string: string for string in params.stop}
        for marked in params.stop:
            string = marked
            for mark in self._marks.values():
                marked = marked.replace(SPELLING[mark], mark)
            strings[marked] = string
        self._stops = Stops(strings, params.include_stop_str_in_output)
        self._plain = params.detokenize and params.logprobs is None and not strings and parser is None

    def read(self, tokens: list[int], finish: Finish | None) -> list[Event]:
        """The events that `tokens` complete. `finish` comes with the rank's last ones."""
        if self._plain and finish is None:  # nothing here looks at single tokens
            self.count += len(tokens)
            piece, hidden = self._tokenizer.piece, self._hidden
            text = self._utf8.decode(b"".join([piece(token) for token in tokens if token not in hidden]))
            return [Event("content", text)] if text else []
        events: list[Event] = []
        last = self.count + len(tokens)
        stopped = finish == "stop" and bool(tokens) and tokens[-1] in self._stop_ids
        if not self._params.detokenize:
            self.count = last
        for token in tokens if self._params.detokenize else ():
            self.count += 1
            self.offsets.append(self._length)
            if stopped and self.count == last and not self._params.include_stop_str_in_output:
                break
            self._pass(self._characters(token), events)
            if self._stops.found is not None or (self._parser and self._parser.done):
                finish, stopped = "stop", False
                break
        if finish is not None:
            if stopped and tokens[-1] in self._params.stop_token_ids:
                self.stop_reason = tokens[-1]
            self._close(finish, events)
        if self._shown:
            events = [Event(kind, shown) for kind, text in events if (shown := text.translate(self._shown))]
        return events

    def _characters(self, token: int) -> str:
        if token in self._marks:
            text = self._utf8.decode(b"", final=True) + self._marks[token]
        else:
            text = "" if token in self._hidden else self._utf8.decode(self._tokenizer.piece(token))
        self._length += len(text)
        return text

    def _pass(self, text: str, events: list[Event]) -> None:
        self._parse(self._stops.feed(text) if self.count > self._params.min_tokens else text, events)

    def _parse(self, text: str, events: list[Event]) -> None:
        if text:
            events += self._parser.feed(text) if self._parser else [Event("content", text)]

    def _close(self, finish: str, events: list[Event]) -> None:
        if self._stops.found is None:
            self._parse(self._stops.flush() + self._utf8.decode(b"", final=True), events)
        else:
            self.stop_reason = self._stops.found
        if parser := self._parser:
            whole = parser.done or (finish == "stop" and self._stops.found is None)
            events += parser.close(cut=finish == "length")
            if whole and finish == "stop" and parser.has_whole_calls:
                finish = "tool_calls"
        self.finish = finish

"""DeepSeek: a marked section of marked calls.

In V3 and R1 a call is `function`, a separator, the name and fenced JSON. In V3.1 it is the name, a separator and JSON.
"""

from moray.frontend.formats.base import ChatFormat, literal
from moray.frontend.formats.calls import read_arguments
from moray.frontend.formats.markers import ANY_MARKER, marker
from moray.frontend.formats.scanner import Scanner, Steps


def _marker(words: str) -> str:
    """Its tokens have full-width bars around them, and SentencePiece's sign for a space."""
    return marker("<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>")


SECTION, END_SECTION = _marker("tool calls begin"), _marker("tool calls end")
CALL, SEPARATOR, END_CALL = _marker("tool call begin"), _marker("tool sep"), _marker("tool call end")


class DeepSeekFormat(ChatFormat):
    tool_parsers = ("deepseek_v3",)
    markers = SECTION + END_SECTION + CALL + SEPARATOR + END_CALL
    call_marker = SECTION
    unmarked_calls = False

    def read_after_marker(self, scanner: Scanner) -> Steps[None]:
        while scanner.may_call and (yield from scanner.accept(CALL)):
            name = yield from scanner.until(SEPARATOR, ends=END_CALL + END_SECTION)
            if name == "function" and (yield from scanner.skip_space()) != "{":
                name = yield from scanner.until("\n", ends=ANY_MARKER)
                if (yield from scanner.accept("`")):  # the line that opens the fence
                    yield from scanner.until("\n", ends=ANY_MARKER)
            if not name:
                break
            scanner.emit("call", name)
            yield from read_arguments(scanner, emit=True)
            yield from scanner.until(END_CALL, ends=END_SECTION)
        if scanner.parallel:
            yield from scanner.accept(END_SECTION)

    def call_rule(self, name: str, arguments: str) -> str:
        head = f'"function" {self.tokens[SEPARATOR]} ' + literal(name + "\n```json\n")
        return f'{self.tokens[CALL]} {head} {arguments} "\\n```" {self.tokens[END_CALL]}'

    def calls_rule(self, *, parallel: bool) -> str:
        more = '("\\n" call)*' if parallel else ""
        return f"{self.tokens[SECTION]} call {more} {self.tokens[END_SECTION]}"

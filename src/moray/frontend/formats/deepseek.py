"""DeepSeek: a marked section of marked calls.

In V3 and R1 a call is `function`, a separator, the name and fenced JSON. In V3.1 it is the name, a separator and JSON.
"""

from moray.frontend.formats.base import SectionFormat
from moray.frontend.formats.calls.form import CallForm
from moray.frontend.formats.calls.json_call import FENCE, read_fenced_call
from moray.frontend.formats.markers import marker
from moray.frontend.formats.scanner import Scanner, Steps


def _marker(words: str) -> str:
    """Its tokens have full-width bars around them, and SentencePiece's sign for a space."""
    return marker("<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>")


SECTION, END_SECTION = _marker("tool calls begin"), _marker("tool calls end")
CALL, SEPARATOR, END_CALL = _marker("tool call begin"), _marker("tool sep"), _marker("tool call end")

V3_HEAD = (f"{CALL}function{SEPARATOR}", f"\n{FENCE}json\n")
V3_FORM = CallForm((SECTION,), (V3_HEAD,), f"\n{FENCE}{END_CALL}", ("\n",), (END_SECTION,))
V31_FORM = CallForm((SECTION,), ((CALL, SEPARATOR),), END_CALL, ("",), (END_SECTION,), tool_parsers=("deepseek_v31",))


class DeepSeekFormat(SectionFormat):
    tool_parsers = ("deepseek_v3", *V31_FORM.tool_parsers)
    markers = SECTION + END_SECTION + CALL + SEPARATOR + END_CALL
    call_markers = SECTION + CALL
    call_closers = (END_CALL, END_SECTION, *SectionFormat.call_closers)
    begin_call = CALL
    forms = (V3_FORM, V31_FORM)

    def read_from_head(self, scanner: Scanner) -> Steps[bool]:
        """Either form, or a mix of the two."""
        name = yield from scanner.word()
        separated = yield from scanner.accept_repeated(SEPARATOR)
        if name == "function" and separated:
            yield from scanner.skip_space()
            name = (yield from scanner.word()) or name
            yield from scanner.accept_repeated(SEPARATOR)
        name = scanner.tool_named(name) or name
        return (yield from read_fenced_call(scanner, name, END_CALL, separated=separated))

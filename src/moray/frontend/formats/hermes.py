"""Hermes and Qwen3: each call between <tool_call> and </tool_call>, as JSON or as Qwen3-Coder's XML."""

from moray.frontend.formats.base import ChatFormat
from moray.frontend.formats.calls import END_TOOL, TOOL


class HermesFormat(ChatFormat):
    tool_parsers = ("hermes", "qwen3_coder", "qwen3_xml")
    markers = TOOL + END_TOOL
    call_marker = TOOL
    unmarked_calls = False

    def calls_rule(self, *, parallel: bool) -> str:
        one = f'{self.tokens[TOOL]} "\\n" call "\\n" {self.tokens[END_TOOL]}'
        return f'{one} ("\\n" {one})*' if parallel else one

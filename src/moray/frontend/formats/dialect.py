"""How a model marks its reasoning and its tool calls."""

from dataclasses import dataclass, field
from typing import Literal

from moray.config.serve import ReasoningParser, ToolParser
from moray.errors import MorayError
from moray.frontend.tokenizer import Tokenizer

SPELLING: dict[str, str] = {}


def _mark(spelling: str) -> str:
    """On its way to the parser, a marker token becomes a lone surrogate, which no decoded text can hold.

    So a marker is always one character, and the same letters spelled with ordinary tokens are not mistaken for it.
    """
    mark = chr(0xD800 + len(SPELLING))
    SPELLING[mark] = spelling
    return mark


def _deepseek(words: str) -> str:
    return _mark("<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>")


THINK, END_THINK = _mark("<think>"), _mark("</think>")
TOOL, END_TOOL = _mark("<tool_call>"), _mark("</tool_call>")
GRANITE_LIST, MISTRAL_LIST = _mark("<|tool_call|>"), _mark("[TOOL_CALLS]")
PYTHON, END_PYTHON = _mark("<|python_start|>"), _mark("<|python_end|>")
SECTION, END_SECTION = _deepseek("tool calls begin"), _deepseek("tool calls end")
ENTRY, SEPARATOR, END_ENTRY = _deepseek("tool call begin"), _deepseek("tool sep"), _deepseek("tool call end")
START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN = (
    _mark(f"<|{name}|>") for name in ("start", "channel", "constrain", "message", "end", "call", "return")
)
MARKS = "".join(SPELLING)

HARMONY = START + CHANNEL + MESSAGE + END
# The markers that each parser needs, in the order in which `auto` tries them. A tool parser's first opens its calls.
TOOL_MARKS = {
    "openai": HARMONY,
    "hermes": TOOL + END_TOOL,
    "granite": GRANITE_LIST,
    "mistral": MISTRAL_LIST,
    "llama4_json": PYTHON + END_PYTHON,
    "deepseek_v3": SECTION + END_SECTION + ENTRY + SEPARATOR + END_ENTRY,
    "none": "",
}
REASONING_MARKS = {"openai_gptoss": HARMONY, "qwen3": THINK + END_THINK, "none": ""}
SAME_AS = {"qwen3_coder": "hermes", "qwen3_xml": "hermes", "llama4_pythonic": "llama4_json", "deepseek_r1": "qwen3"}

Opening = Literal["turn", "reasoning", "answer"]
"""Where the prompt leaves the model: at the start of its turn, inside its reasoning, or past it."""


@dataclass(frozen=True)
class Dialect:
    tools: str = "none"
    reasoning: str = "none"
    ids: dict[str, int] = field(default_factory=dict)
    """The token of each marker that the tokenizer has."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, tools: ToolParser = "auto", reasoning: ReasoningParser = "auto") -> "Dialect":
        ids = {mark: tokenizer.added[text] for mark, text in SPELLING.items() if text in tokenizer.added}

        def choose(flag: str, given: str, needs: dict[str, str]) -> str:
            if given == "auto":
                return next(name for name, marks in needs.items() if ids.keys() >= set(marks))
            name = SAME_AS.get(given, given)
            if missing := [SPELLING[mark] for mark in needs[name] if mark not in ids]:
                raise MorayError(f"{flag} {given} does not fit this model: its tokenizer has no {missing[0]} token")
            return name

        return cls(
            choose("--tool-call-parser", tools, TOOL_MARKS),
            choose("--reasoning-parser", reasoning, REASONING_MARKS),
            ids,
        )

    @property
    def opener(self) -> str:
        return TOOL_MARKS[self.tools][:1]

    @property
    def harmony(self) -> bool:
        return self.tools == "openai" or self.reasoning == "openai_gptoss"

    @property
    def thinks(self) -> bool:
        """Whether reasoning stands between <think> and </think>."""
        return self.reasoning == "qwen3"

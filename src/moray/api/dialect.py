"""How a model marks its reasoning and its tool calls."""

from dataclasses import dataclass, field
from typing import Literal

from moray.api.tokenizer import Tokenizer
from moray.config.serve import ReasoningParser, ToolParser
from moray.errors import MorayError

# On its way to the parser, a marker token becomes a lone surrogate, which no decoded text can hold. So a marker is
# always one character, and the same letters spelled with ordinary tokens are not mistaken for it.
SPELLINGS = (
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
)
MARKS = "".join(chr(0xD800 + index) for index in range(len(SPELLINGS)))
THINK, END_THINK, TOOL, END_TOOL, TOOL_LIST, START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN = tuple(MARKS)
SPELLING = dict(zip(MARKS, SPELLINGS, strict=True))

HARMONY = START + CHANNEL + MESSAGE + END
NEEDS = {
    "openai": HARMONY,
    "hermes": TOOL + END_TOOL,
    "granite": TOOL_LIST,
    "openai_gptoss": HARMONY,
    "qwen3": THINK + END_THINK,
    "deepseek_r1": THINK + END_THINK,
    "none": "",
}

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

        def choose(flag: str, name: str, candidates: list[str]) -> str:
            if name == "auto":
                return next(name for name in [*candidates, "none"] if ids.keys() >= set(NEEDS[name]))
            if missing := [SPELLING[mark] for mark in NEEDS[name] if mark not in ids]:
                raise MorayError(f"{flag} {name} does not fit this model: its tokenizer has no {missing[0]} token")
            return name

        tools = "hermes" if tools.startswith("qwen3_") else tools  # one parser reads JSON and XML between the tags
        return cls(
            choose("--tool-call-parser", tools, ["openai", "hermes", "granite"]),
            choose("--reasoning-parser", reasoning, ["openai_gptoss", "qwen3"]),
            ids,
        )

    @property
    def harmony(self) -> bool:
        return self.tools == "openai" or self.reasoning == "openai_gptoss"

    @property
    def thinks(self) -> bool:
        """Whether reasoning stands between <think> and </think>."""
        return self.reasoning in ("qwen3", "deepseek_r1")

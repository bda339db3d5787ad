"""The chat formats that Moray reads, and the choice among them."""

from moray.config.serve import ReasoningParser, ToolParser
from moray.errors import MorayError
from moray.frontend.formats import deepseek, dsml, glm, granite, harmony, hermes, kimi, llama4, minimax, mistral, think
from moray.frontend.formats.base import ChatFormat
from moray.frontend.formats.dsml.v4 import DsmlV4Format
from moray.frontend.formats.markers import SPELLING
from moray.frontend.tokenizer import Tokenizer

# In the order in which `auto` tries them. GLM has Hermes's markers too, and each DeepSeek has the last one's.
FORMATS: tuple[type[ChatFormat], ...] = (
    harmony.HarmonyFormat,
    glm.GlmFormat,
    minimax.MiniMaxFormat,
    kimi.KimiFormat,
    hermes.HermesFormat,
    granite.GraniteFormat,
    mistral.MistralFormat,
    llama4.Llama4Format,
    DsmlV4Format,
    dsml.DsmlFormat,
    deepseek.DeepSeekFormat,
)

# For each value of the two flags, the markers that the tokenizer must have.
TOOL_PARSERS = {name: kind.markers for kind in FORMATS for name in kind.tool_parsers}
TOOL_PARSERS["none"] = ""
REASONING_PARSERS = {name: kind.markers for kind in FORMATS for name in kind.reasoning_parsers}
REASONING_PARSERS |= dict.fromkeys(think.REASONING_PARSERS, think.THINK + think.END_THINK)
REASONING_PARSERS["none"] = ""


def choose_format(
    tokenizer: Tokenizer, tool_parser: ToolParser = "auto", reasoning_parser: ReasoningParser = "auto"
) -> ChatFormat:
    marker_ids = {marker: tokenizer.added[text] for marker, text in SPELLING.items() if text in tokenizer.added}
    tools = _choose_parser("--tool-call-parser", tool_parser, TOOL_PARSERS, marker_ids)
    reasoning = _choose_parser("--reasoning-parser", reasoning_parser, REASONING_PARSERS, marker_ids)
    for kind in FORMATS:
        if tools in kind.tool_parsers or reasoning in kind.reasoning_parsers:
            return kind(marker_ids, tools, reasoning)
    return ChatFormat(marker_ids, tools, reasoning)


def _choose_parser(flag: str, given: str, parsers: dict[str, str], marker_ids: dict[str, int]) -> str:
    if given == "auto":
        return next(name for name, markers in parsers.items() if all(marker in marker_ids for marker in markers))
    for marker in parsers[given]:
        if marker not in marker_ids:
            raise MorayError(f"{flag} {given} does not fit this model: its tokenizer has no {SPELLING[marker]} token")
    return given

"""A conversation, in the shape that chat templates take: messages with roles, and tools with JSON schemas."""

from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import Field, model_validator

from moray.frontend import limits, long_text
from moray.frontend.body import Body, Harmless, Items

Name = Annotated[str, Field(pattern=r"^[\w.:/-]+$", max_length=128)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)
"""From the least to the most."""


class Part(Body):
    type: Literal["text", "refusal"]
    text: str = ""
    refusal: str = ""
    cache_control: Harmless = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, values: Any) -> Any:
        kind = values.get("type") if isinstance(values, dict) else None
        if isinstance(kind, str) and kind.startswith(("image", "input_", "audio", "video", "file")):
            raise ValueError(f"{kind[:50]} is not supported: Moray serves text only")
        return values


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"
    parsed_arguments: Harmless = None


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: Harmless = None


class Message(Body):
    unsupported: ClassVar = {
        "function_call": "is not supported; send tool_calls",
        "audio": "is not supported: Moray serves text only",
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Part] = ""
    name: str | None = None
    refusal: str = ""
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] = Field([], max_length=limits.MESSAGES)
    tool_call_id: str | None = None
    annotations: Harmless = None
    parsed: Harmless = None
    cache_control: Harmless = None

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content or self.refusal
        return long_text.join([part.text or part.refusal for part in self.content], "\n") or self.refusal


class Function(Body):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function
    cache_control: Harmless = None


class Conversation(Body):
    """What the chat template needs."""

    messages: Items[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    tools: Items[Tool] = Field([], max_length=limits.TOOLS)
    documents: Items[dict[str, Any]] | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

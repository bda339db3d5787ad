"""The bodies of requests. A field that is not listed here is refused by name, and null means absent."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, model_validator

from moray.api.limits import CHOICES
from moray.errors import RequestError
from moray.frontend import limits
from moray.messages.sampling import StructuredOutputs

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # a million bad items make one error
Harmless = Annotated[Any, Field(description="Accepted, and has no effect.")]
Name = Annotated[str, Field(pattern=r"^[\w.:/-]+$", max_length=128)]
MOST_FIELDS = 128


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        """Also reads 16.0 as 16, since JSON has only one kind of number."""
        if not isinstance(values, dict):
            return values
        if len(values) > MOST_FIELDS:
            raise ValueError(f"has {len(values)} fields, which is more than exist")
        return {
            key: int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 else value
            for key, value in values.items()
            if value is not None
        }

    @classmethod
    def read(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise explain(error, values, cls) from None


def explain(error: ValidationError, values: dict[str, Any], model: type[BaseModel]) -> RequestError:
    """The problem that lies deepest: of a union's alternatives, that is the one that the client meant."""
    problems = error.errors(include_url=False)
    first = [problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(first, key=lambda p: (len(_path(p, values)), not p["type"].endswith("_type")))
    path = _path(problem, values)
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        close = get_close_matches(str(path[0])[:64], model.model_fields, n=1, cutoff=0.8) if len(path) == 1 else []
        message = "is not supported" + "".join(f" (did you mean {name}?)" for name in close)
    elif problem["type"] == "literal_error":
        message = f"only {problem['ctx']['expected']} is supported"
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")
    return RequestError(message, param or None)


def _path(problem: Mapping[str, Any], value: Any) -> list[str | int]:
    """The problem's location without the names of union members."""
    path = []
    missing = problem["type"] == "missing"
    for part in problem["loc"][: -1 if missing else None]:
        if (isinstance(value, dict) and part in value) or (isinstance(value, list) and isinstance(part, int)):
            path.append(part)
            value = value[part]
    return [*path, problem["loc"][-1]] if missing else path


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class NamedSchema(Body):
    name: Harmless = None
    description: Harmless = None
    strict: Harmless = None
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Addressed(Body):
    model: str | None = None


class Generation(Addressed):
    """What completions and chat share. The ranges of the sampling fields are those of SamplingParams."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    n: int = Field(1, ge=1, le=CHOICES)
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[str, Any], Field(max_length=limits.BIASED_TOKENS)] | None = None
    """Token ids, as strings, and a number from -100 to 100 for each."""
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: NonNegativeInt | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    """Keep only this many of the prompt's last tokens; -1 keeps as many as fit."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[Items[str], Field(min_length=1)] | None = None

    user: Harmless = None
    metadata: Harmless = None
    store: Harmless = None
    service_tier: Harmless = None
    safety_identifier: Harmless = None
    prompt_cache_key: Harmless = None
    prompt_cache_retention: Harmless = None
    request_id: Harmless = None
    spaces_between_special_tokens: Harmless = None
    best_of: Literal[1] = 1
    use_beam_search: Literal[False] = False
    length_penalty: Literal[1] = 1
    priority: Literal[0] = 0


class CompletionBody(Generation):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    logprobs: NonNegativeInt | None = None
    add_special_tokens: bool = True
    suffix: Literal[""] = ""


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
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Part] = ""
    name: str | None = None
    refusal: str = ""
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] = Field([], max_length=limits.TOOLS)
    tool_call_id: str | None = None
    annotations: Harmless = None
    parsed: Harmless = None
    cache_control: Harmless = None

    @property
    def text(self) -> str:
        parts = self.content
        return (parts if isinstance(parts, str) else "\n".join(p.text or p.refusal for p in parts)) or self.refusal


class Function(Body):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function
    cache_control: Harmless = None


class Conversation(Addressed):
    """What the chat template needs."""

    messages: Items[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    tools: Items[Tool] = Field([], max_length=limits.TOOLS)
    documents: Items[dict[str, Any]] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False


class ChatBody(Generation, Conversation):
    max_completion_tokens: NonNegativeInt | None = None
    logprobs: bool = False
    top_logprobs: NonNegativeInt | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    modalities: Items[Literal["text"]] = Field([])
    prediction: Harmless = None


class TokenizeText(Addressed):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Conversation):
    return_token_strs: bool = False


class DetokenizeBody(Addressed):
    tokens: Items[int]


class ScaleBody(Body):
    new_data_parallel_size: int = Field(ge=1, le=4096)
    """Attention replicas in all."""
    drain_timeout: Harmless = None

"""How a request's tokens are chosen, and when it ends."""

from collections.abc import Mapping
from enum import Enum
from numbers import Integral
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from moray.messages.arguments import Arguments, InvalidArgument

WHOLE_VOCABULARY = -1
LOGPROB_COUNTS = ("logprobs", "prompt_logprobs")
COLDEST = 1e-5
"""Lower temperatures are greedy: dividing by them could overflow float32."""
MOST_BIASES, MOST_BAD_WORDS, BAD_WORD_TOKENS = 1024, 1024, 32
"""What a rank has room for, for each sequence. Each spelling of a bad word counts."""


class RequestOutputKind(Enum):
    """What `AsyncLLM` yields: the whole reply so far, only what is new, or nothing before the end."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


class StructuredOutputs(Arguments):
    """The form that the output must take. Give exactly one."""

    model_config = ConfigDict(extra="forbid", frozen=True, serialize_by_alias=True)
    lacking: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ["whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"], ""
    )

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    json_object: bool | None = None
    grammar: str | None = None
    """In GBNF or Lark syntax."""
    structural_tag: dict[str, Any] | str | None = None

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        forms = [self.json_schema, self.regex, self.choice, self.json_object or None, self.grammar, self.structural_tag]
        if sum(form is not None for form in forms) != 1:
            raise ValueError("give exactly one of json, regex, choice, json_object, grammar and structural_tag")
        return self


StructuredOutputsParams = StructuredOutputs
"""Its name in vLLM."""


class SamplingParams(Arguments):
    """A program may change its own, as in vLLM. `moray.LLM` takes a copy, and nothing past it changes one."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, allow_inf_nan=False)
    lacking: ClassVar[Mapping[str, str]] = {
        "skip_reading_prefix_cache": "give the prompt a cache_salt of its own",
        **dict.fromkeys(["logits_processors", "extra_args", "watermarking", "repetition_detection"], ""),
        **dict.fromkeys(["logprob_token_ids", "prompt_logprob_token_ids", "prompt_logprob_start"], ""),
        **dict.fromkeys(["thinking_token_budget", "routed_experts_prompt_start", "trace_decode_token_ids"], ""),
    }
    harmless: ClassVar = frozenset(["spaces_between_special_tokens", "stream_interval", "flat_logprobs", "skip_clone"])

    temperature: float = Field(1.0, ge=0, le=1000)
    """0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    """0 and -1 keep every token."""
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = None
    max_tokens: NonNegativeInt | None = 16
    """None runs to the end of the context; 0 only scores the prompt."""
    n: PositiveInt = 1
    min_tokens: NonNegativeInt = 0
    stop: list[Annotated[str, Field(min_length=1)]] = Field([])
    stop_token_ids: list[int] = Field([])
    ignore_eos: bool = False
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.001, le=1000)
    logit_bias: dict[int, float] = Field({})
    allowed_token_ids: list[int] = Field([], fail_fast=True)
    """Empty allows all."""
    bad_words: list[str] = Field([], fail_fast=True)
    logprobs: NonNegativeInt | None = None
    """Report each output token's logprob and this many of the likeliest."""
    prompt_logprobs: NonNegativeInt | None = None
    """The same for the prompt's tokens."""
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputs | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    @field_validator("stop", "stop_token_ids", mode="before")
    @classmethod
    def _accept_one_or_none(cls, value: Any) -> Any:
        if value is None:
            return []
        return [value] if isinstance(value, str) else value

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        return cls(**fields)

    def clone(self) -> Self:
        return self.model_copy(deep=True)

    def _initialize(self, given: dict[str, Any]) -> None:
        """The values -1 are for Python alone: over HTTP, nothing would turn them into counts."""
        special = {name: given.pop(name) for name in ("seed", *LOGPROB_COUNTS) if _is_minus_one(given.get(name))}
        super()._initialize(given)
        for name, value in special.items():
            setattr(self, name, value)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidArgument(f"is more than max_tokens, which is {self.max_tokens}", "min_tokens")
        if self.stop and not self.detokenize:
            raise InvalidArgument("stop strings need detokenize=True", "stop")

    if not TYPE_CHECKING:  # or type checkers would allow any attribute

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "seed" and _is_minus_one(value):
                self._assign(name, None)
            elif name in LOGPROB_COUNTS and _is_minus_one(value):
                self._assign(name, 0)
                self.__dict__[name] = WHOLE_VOCABULARY
            else:
                self._assign(name, value)


def _is_minus_one(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) == -1

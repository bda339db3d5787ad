"""The fields that every generating route takes, and their translation for the frontend."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from moray.api.protocol.reading import Addressed
from moray.errors import RequestError
from moray.frontend import limits
from moray.frontend.body import Body, Harmless, Items, TokenIds, validate
from moray.frontend.frontend import Frontend
from moray.frontend.grammar import output_rule
from moray.messages.requests import Grammar
from moray.messages.sampling import SamplingParams, StructuredOutputs

NOT_SUPPORTED = "is not supported"
OLDER_SPELLINGS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "structural_tag": "structural_tag",
}
"""Of the fields of `structured_outputs`."""
ONLY_IN_CHAT = "is not supported here, but on /v1/chat/completions"


def fields_of_other_routes(**own_names: str) -> dict[str, str]:
    """Why Responses or Messages refuses each. Ignored, it would lift a limit or lose a part of the prompt."""
    own_names |= {name: f"structured_outputs.{form}" for name, form in OLDER_SPELLINGS.items()}
    reasons = {name: f"belongs to another route; send {own}" for name, own in own_names.items()}
    lacking = ["logprobs", "top_logprobs", "prompt_logprobs", "truncate_prompt_tokens", "documents"]
    return reasons | dict.fromkeys(lacking, ONLY_IN_CHAT)


class StructuredOutputsBody(Body, StructuredOutputs):
    """The form that the output must take. Give exactly one."""

    model_config = ConfigDict(extra="ignore")
    unsupported: ClassVar = dict.fromkeys(["whitespace_pattern", "disable_additional_properties"], NOT_SUPPORTED)


class SamplingBody(Addressed):
    """The ranges of the sampling fields are those of SamplingParams."""

    unsupported: ClassVar[Mapping[str, str]] = {
        "chat_template": "is not supported; start the server with --chat-template",
        **dict.fromkeys(["logits_processors", "vllm_xargs", "kv_transfer_params", "prompt_embeds"], NOT_SUPPORTED),
        **dict.fromkeys(["repetition_detection", "logprob_token_ids", "guided_whitespace_pattern"], NOT_SUPPORTED),
    }

    min_tokens: int | None = None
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
    allowed_token_ids: Annotated[TokenIds, Field(max_length=2**20)] | None = None
    """Only these may be drawn."""
    bad_words: Annotated[Items[str], Field(max_length=limits.BAD_WORDS)] | None = None
    """Texts whose tokens the output may not hold, with or without a space before them."""
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsBody | None = None
    priority: int = 0
    """Lower runs first."""
    cache_salt: str | None = None
    """Requests share cached prefixes only if they have the same key and the same salt."""
    stream: bool = False

    thinking_token_budget: Literal[-1] = -1
    """No limit."""
    metadata: Harmless = None
    service_tier: Harmless = None
    request_id: Harmless = None


SAMPLING_FIELDS = (SamplingBody.model_fields.keys() & SamplingParams.model_fields.keys()) - {"structured_outputs"}
"""Those that a body spells just as SamplingParams does."""


def sampling_params(
    body: SamplingBody, frontend: Frontend, stop: str | list[str] | None, **others: int | None
) -> SamplingParams:
    """Over the model's own defaults. `others` are the fields that each protocol spells in its own way."""
    given: dict[str, Any] = {name: value for name, value in body if name in SAMPLING_FIELDS and value is not None}
    given["stop"] = list(filter(None, [stop] if isinstance(stop, str) else stop or []))
    return validate(SamplingParams, frontend.defaults | given | others)


def one_output_rule(forms: Mapping[str, StructuredOutputs | None]) -> Grammar | None:
    """The rule for the answer's form, from whichever of these fields gives one."""
    given = [(param, form) for param, form in forms.items() if form is not None]
    if not given:
        return None
    (param, form), *others = given
    if others:
        raise RequestError(f"cannot be combined with {others[0][0]}", param)
    return output_rule(form, param)

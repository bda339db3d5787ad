"""Settings of speculative decoding."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from moray.config.base import Settings
from moray.errors import MorayError

MOST_DRAFTS = 15
DEEPEST_CHOICE = 5
"""The most drafts when the depth is left to the group."""
LOOKUP_TOKENS = 5
LookupSize = Annotated[int, Field(ge=1, le=64)]


class SpeculativeConfig(Settings):
    method: Literal["ngram", "mtp", "eagle3"] | None = None
    """The drafter: earlier text of the request, the checkpoint's own prediction layer, or an EAGLE-3 checkpoint."""
    num_speculative_tokens: Annotated[int, Field(ge=1, le=MOST_DRAFTS)] | None = None
    """Drafts for each sequence in a step. Default: the group chooses from 0 to 5 as it goes."""
    model: str | None = Field(None, min_length=1)
    """For `eagle3`: the draft checkpoint, as a Hub id or a folder."""
    revision: str | None = None
    """Its branch, tag or commit on the Hub."""
    prompt_lookup_min: LookupSize | None = None
    """For `ngram`: the fewest last tokens that must have occurred before. Default: the other bound, or 5."""
    prompt_lookup_max: LookupSize | None = None
    """For `ngram`: a match of up to this many tokens is preferred to a shorter one. Default: likewise."""
    rejection_sample_method: Literal["standard", "synthetic"] = "standard"
    """`synthetic` accepts drafts whatever they are, so its text is garbage. It is for benchmarks on random weights."""
    synthetic_acceptance_length: float | None = Field(None, ge=1)
    """With `synthetic`: the mean number of tokens that a sequence yields in a step."""

    @model_validator(mode="before")
    @classmethod
    def _infer_method(cls, values: Any) -> Any:
        """As in vLLM, `model` alone is enough, and may hold the method's name."""
        if not isinstance(values, dict) or not values.get("model"):
            return values
        if values["model"] in ("ngram", "[ngram]", "mtp"):
            return {"method": values["model"].strip("[]")} | values | {"model": None}
        return values | {"method": values.get("method") or "eagle3"}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.method is None and self.model_dump(exclude_defaults=True):
            raise ValueError("needs a `method`: ngram, mtp or eagle3")
        if self.method == "eagle3" and not self.model:
            raise ValueError("eagle3 needs a draft checkpoint: name it as `model`")
        if self.method != "eagle3" and (self.model or self.revision):
            raise ValueError(f"{self.method} reads no other checkpoint: leave `model` and `revision` out")
        if self.method != "ngram" and (self.prompt_lookup_min or self.prompt_lookup_max):
            raise ValueError("`prompt_lookup_min` and `prompt_lookup_max` are for the method ngram")
        if not self.lookup_sizes:
            raise ValueError("`prompt_lookup_min` is above `prompt_lookup_max`")
        length = self.synthetic_acceptance_length
        if (self.rejection_sample_method == "synthetic") != (length is not None):
            raise ValueError("give `synthetic_acceptance_length` and the `rejection_sample_method` synthetic together")
        if length is not None and length > self.deepest + 1:
            raise ValueError(f"`synthetic_acceptance_length` is {length}, and a step yields at most {self.deepest + 1}")
        return self

    def check_for_server(self) -> None:
        if self.rejection_sample_method == "synthetic":
            raise MorayError(
                "--speculative-config: synthetic acceptance writes garbage, so no server takes it; "
                "time it with `moray bench engine`"
            )

    @property
    def deepest(self) -> int:
        return self.num_speculative_tokens or DEEPEST_CHOICE

    @property
    def lookup_sizes(self) -> range:
        least, most = self.prompt_lookup_min, self.prompt_lookup_max
        return range(least or most or LOOKUP_TOKENS, (most or least or LOOKUP_TOKENS) + 1)

"""How a request's tokens are chosen, and when it ends."""

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt


class SamplingParams(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    temperature: float = Field(1.0, ge=0)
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
    stop: list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, gt=0)
    logit_bias: dict[int, float] = {}
    logprobs: NonNegativeInt | None = None
    """Report each output token's logprob and this many of the likeliest."""
    prompt_logprobs: NonNegativeInt | None = None
    """The same for the prompt's tokens."""
    detokenize: bool = True

"""What an ingress sends to a rank, and what comes back."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from moray.errors import ErrorCode
from moray.messages.sampling import SamplingParams

Finish = Literal["stop", "length", "error"]
PAGE_SIZE = 16
"""Tokens per page of the KV cache, which is also the grain of the prefix cache."""
LEAST_LOGPROB = -9999.0
"""Stands for anything lower, since JSON has no -inf."""


@dataclass(slots=True)
class Grammar:
    """What an output must follow. All sequences of a request share one, so it is sent and held once."""

    text: str
    """In llguidance's Lark syntax."""
    param: str
    """The request's field to blame."""
    part: "Grammar | None" = None
    """What another field has added to it. If that fails by itself, that field is to blame."""
    costly: bool = False
    """Set by its trial at the ingress: it takes long to compile."""


@dataclass(frozen=True, slots=True)
class Request:
    """One sequence to generate. The sender has checked every id and length: ranks trust it."""

    id: str
    tokens: list[int]
    """The prompt, followed by the output so far when the request is resumed."""
    prompt_len: int
    max_tokens: int
    """Output tokens in all, counted from `prompt_len`. With 0 the prompt is only scored."""
    seed: int
    """In [0, 2**63). A draw depends on this and on the token's position, and on nothing else."""
    stop_ids: frozenset[int]
    """Tokens that end the request. Ranks know no others, not even the model's end-of-text."""
    params: SamplingParams
    """Ranks read the temperature, the filters, the penalties, the bias, `min_tokens` and the logprob counts."""
    grammar: Grammar | None = None
    salt: bytes = b""
    """A digest of the API key and `cache_salt`. Only requests with the same salt share pages of the prefix cache."""
    priority: int = 0
    """Lower runs first, and is preempted last."""
    client: str = ""
    """An opaque name of the API key. Clients take turns."""
    parent: str = ""
    """Shared by all sequences of one request, which the scheduler weighs together."""
    allowed_ids: "array[int] | None" = None
    """The only tokens that may be drawn."""
    bad_words: tuple[tuple[int, ...], ...] = ()
    """Runs of tokens that the output may not hold."""


class Logprobs(NamedTuple):
    """Of the model's own distribution, before temperature, penalties and filters."""

    chosen: float
    top: list[tuple[int, float]]
    """The likeliest tokens with their logprobs, likeliest first."""

    def ranked(self, token: int, count: int) -> dict[int, tuple[float, int | None]]:
        """Logprob and rank of the chosen `token`, then of the `count` likeliest. Outside those, the rank is unknown."""
        top = {other: (logprob, rank) for rank, (other, logprob) in enumerate(self.top[:count], 1)}
        return {token: (self.chosen, None), **top}


class Output(NamedTuple):
    """What one step did for one request."""

    id: str
    token: int | None
    """None only on a last output that brings no token: an error, or `max_tokens` of 0."""
    finish: Finish | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: Sequence[Logprobs] | None = None
    """On the first output: one entry for each prompt token but the first."""
    cached_tokens: int = 0
    """On the first output: how many prompt tokens the prefix cache held."""
    error: str | None = None
    queue_seconds: float = 0.0
    """On the first output: how long the request waited on its rank before it first ran."""
    error_code: ErrorCode | None = None
    """With `error`, if the request itself is at fault."""
    preemptions: int = 0
    """Since its previous output."""

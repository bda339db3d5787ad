"""The checks between clients and ranks. Ranks trust a Request, so every id, length and number is checked here."""

import random
from array import array
from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import islice

from moray.errors import ErrorCode, RequestError
from moray.frontend import limits, token_rules
from moray.frontend.cancellation import check_cancelled
from moray.frontend.request import GenerationRequest
from moray.frontend.tokenizer import HubTokenizer, MarkedText, Tokenizer
from moray.messages.requests import Grammar, Request
from moray.messages.sampling import COLDEST, SamplingParams
from moray.messages.status import ModelInfo

IDS_AT_ONCE = 2**16
"""A call into C holds the GIL until it returns."""


def check_ids(tokens: Iterable[int], model: ModelInfo, param: str) -> None:
    rest = iter(tokens)
    while some := list(islice(rest, IDS_AT_ONCE)):
        check_cancelled()
        if set(map(type, some)) - {int}:
            raise RequestError("token ids must be integers", param)
        for token in (min(some), max(some)):
            if not 0 <= token < model.vocab_size:
                shown = f"token id {token}" if abs(token) < 2**64 else "a token id"
                raise RequestError(f"{shown} is outside the vocabulary, 0 to {model.vocab_size - 1}", param)


def too_long(problem: str, model: ModelInfo, param: str) -> RequestError:
    # Clients that shorten a conversation and try again look for these words, or for this code.
    message = f"this model's maximum context length is {model.max_model_len} tokens, and {problem}"
    return RequestError(message, param, code=ErrorCode.CONTEXT_LENGTH_EXCEEDED)


def _check_scheduling(request: GenerationRequest) -> None:
    if type(request.priority) is not int or not -(2**63) <= request.priority < 2**63:
        raise RequestError("must be an integer of at most 64 bits", "priority")
    salt = request.cache_salt
    if salt is not None and not (isinstance(salt, str) and 0 < len(salt) <= limits.CACHE_SALT_LENGTH):
        raise RequestError(f"must be a string of 1 to {limits.CACHE_SALT_LENGTH} characters", "cache_salt")


class Validator:
    def __init__(self, tokenizer: Tokenizer, seed: str | None, max_logprobs: int | None) -> None:
        """`seed` decides the seeds of the requests that bring none. With None, nobody can foresee them."""
        self._tokenizer = tokenizer
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)
        self._max_logprobs = max_logprobs
        # The prompts of one call share the work, and the result.
        self._distinct_ids = lru_cache(4)(token_rules.distinct_ids)
        self._last_allowed: tuple[list[int], array[int] | None] = [], None
        self._bad_word_tokens = lru_cache(4)(partial(token_rules.bad_word_tokens, tokenizer))

    def encode(self, text: str | MarkedText, model: ModelInfo, param: str, *, add_special_tokens: bool) -> list[int]:
        """Text that runs far past the context is only begun."""
        tokens: list[int] = []
        for piece in self._tokenizer.encode_pieces(text, add_special_tokens=add_special_tokens):
            if piece and len(tokens) > model.max_model_len:
                raise too_long(f"the prompt has over {len(tokens)}", model, param)
            tokens += piece
        return tokens

    def admit(
        self,
        request: GenerationRequest,
        prompt: list[int],
        params: SamplingParams,
        model: ModelInfo,
        grammar: Grammar | None,
        param: str = "prompt",
    ) -> list[Request]:
        """One Request for each of the `n` choices. The dispatcher gives them their ids."""
        if not prompt:
            raise RequestError("is empty", param)
        room = model.max_model_len - len(prompt)
        max_tokens = max(room, 1) if params.max_tokens is None else params.max_tokens
        if room < min(max_tokens, 1):  # a prompt that is only scored may fill the context
            raise too_long(f"the prompt has {len(prompt)}, which leaves no room for a reply", model, param)
        if max_tokens > room:
            raise too_long(f"the prompt's {len(prompt)} leave room for only {room} more", model, "max_tokens")
        if params.min_tokens > max_tokens:
            raise RequestError(f"is more than the {max_tokens} tokens that the reply may have", "min_tokens")
        check_ids(prompt, model, param)
        self._check(params, model)
        _check_scheduling(request)
        stop_ids = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else model.eos_ids)
        if params.min_tokens and len(stop_ids) >= model.vocab_size:
            raise RequestError("holds every token, so min_tokens cannot be reached", "stop_token_ids")
        if grammar is not None:
            self._check_with_grammar(params)
        allowed = self._allowed_ids(params.allowed_token_ids, model)
        words = self._bad_word_tokens(tuple(params.bad_words), model.vocab_size) if params.bad_words else ()
        if allowed:
            token_rules.check_a_token_is_left(allowed, words, stop_ids if params.min_tokens else frozenset())
        # What ranks get: extremes that would overflow are clamped, and what the ingress handles is left out.
        safe = params.model_copy(
            update={
                "temperature": params.temperature if params.temperature >= COLDEST else 0.0,
                "top_k": params.top_k if 0 < params.top_k < model.vocab_size else 0,
                "top_p": max(params.top_p, 1e-9),
                "n": 1,
                "stop": [],
                "allowed_token_ids": [],
                "bad_words": [],
                "structured_outputs": None,
            }
        )
        first = self._seeds.getrandbits(63) if params.seed is None else params.seed
        seeds = ((first + choice) % 2**63 for choice in range(params.n))
        sequence = partial(
            Request, salt=request.salt, priority=request.priority, client=request.client, parent=request.id
        )
        sequence = partial(sequence, allowed_ids=allowed, bad_words=words)
        return [sequence("", prompt, len(prompt), max_tokens, seed, stop_ids, safe, grammar) for seed in seeds]

    def check_logprobs(self, count: int | None, model: ModelInfo, param: str) -> None:
        most = model.vocab_size if self._max_logprobs is None else min(self._max_logprobs, model.vocab_size)
        if count is not None and count > most:
            raise RequestError(f"is above the limit of {most}", param)

    def _allowed_ids(self, given: list[int], model: ModelInfo) -> "array[int] | None":
        """A call may have thousands of prompts and one list of the whole vocabulary, which is read once."""
        if not given:
            return None
        checked, allowed = self._last_allowed
        if given is not checked:
            check_ids(given, model, "allowed_token_ids")
            allowed = self._distinct_ids(tuple(given))
            self._last_allowed = given, allowed
        return allowed

    def _check(self, params: SamplingParams, model: ModelInfo) -> None:
        for param, count, most in (
            ("stop", len(params.stop), limits.STOP_STRINGS),
            ("stop_token_ids", len(params.stop_token_ids), limits.STOP_IDS),
            ("logit_bias", len(params.logit_bias), limits.BIASED_TOKENS),
            ("allowed_token_ids", len(params.allowed_token_ids), model.vocab_size),
            ("bad_words", len(params.bad_words), limits.BAD_WORDS),
        ):
            if count > most:
                raise RequestError(f"has {count} entries, and the limit is {most}", param)
        if any(len(stop) > limits.STOP_LENGTH for stop in params.stop):
            raise RequestError(f"a stop string may have at most {limits.STOP_LENGTH} characters", "stop")
        if params.stop and not params.detokenize:
            raise RequestError("stop strings need detokenize=True", "stop")
        check_ids(params.stop_token_ids, model, "stop_token_ids")
        check_ids(params.logit_bias, model, "logit_bias")
        if any(abs(bias) > 100 for bias in params.logit_bias.values()):
            raise RequestError("each bias must lie between -100 and 100", "logit_bias")
        self.check_logprobs(params.logprobs, model, "logprobs")
        self.check_logprobs(params.prompt_logprobs, model, "prompt_logprobs")

    def _check_with_grammar(self, params: SamplingParams) -> None:
        if not isinstance(self._tokenizer, HubTokenizer):
            raise RequestError("structured output needs a tokenizer, and --skip-tokenizer-init is set")
        for param in ("min_tokens", "ignore_eos"):  # either could leave no token to choose from
            if getattr(params, param):
                raise RequestError("cannot be combined with structured output or a forced tool call", param)

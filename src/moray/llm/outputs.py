"""Results in vLLM's shape, and how they are gathered from a prompt's deltas."""

from dataclasses import dataclass, field
from itertools import count, repeat

from moray.errors import ErrorCode
from moray.frontend.deltas import Delta
from moray.frontend.frontend import PreparedRequest
from moray.frontend.tokenizer import Tokenizer
from moray.messages.logprobs import PackedLogprobs

SEQUENCE_ERRORS = (ErrorCode.INVALID_REQUEST, ErrorCode.INTERNAL)
"""These end one sequence and spoil no other. Any other error is raised."""


@dataclass(slots=True, unsafe_hash=True)  # a frozen one takes four times as long to make
class Logprob:
    logprob: float
    rank: int | None
    """From 1. None for a chosen token that is not among the likeliest that were asked for."""
    decoded_token: str | None


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    """`stop`, `length`, `abort` or `error`. None until the end."""
    stop_reason: str | int | None
    """The stop string or token that ended it, or the error's message."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


@dataclass(slots=True)
class _ChoiceSoFar:
    latest: Delta | None = None
    texts: list[str] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    start: int = 0
    """The first token that `texts` and `logprobs` cover."""


class OutputBuilder:
    """Of one prompt. Adding a delta is cheap: the work is left to `build`."""

    def __init__(self, prepared: PreparedRequest, tokenizer: Tokenizer) -> None:
        self.running = len(prepared.requests)
        """The choices that have not ended."""
        self._text = prepared.texts[0]
        self._request = prepared.requests[0]
        self._tokenizer = tokenizer
        self._choices = [_ChoiceSoFar() for _ in prepared.requests]
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._cached_tokens = 0

    def add(self, index: int, delta: Delta) -> None:
        """Raises an error that is not the sequence's own."""
        choice = self._choices[index]
        choice.latest = delta
        for event in delta.events:
            choice.texts.append(event.text)
        if (finish := delta.detokenizer.finish) is not None:
            self.running -= 1
            error = delta.sequence.error
            if finish == "error" and error and error.code not in SEQUENCE_ERRORS:
                raise error

    def read_logprobs(self, index: int) -> None:
        """Of that choice's new tokens. This is most of `build`'s work, so do it early if there is time to spare."""
        choice = self._choices[index]
        if choice.latest is None or self._request.params.logprobs is None:
            return
        sequence, detokenizer, _, _ = choice.latest
        start, stop = choice.start + len(choice.logprobs), detokenizer.count
        for token, row in zip(sequence.tokens[start:stop], sequence.logprobs.rows(start, stop), strict=True):
            choice.cumulative_logprob += row[0]
            choice.logprobs.append(self._ranked(token, *row))

    def build(self, request_id: str, *, only_new: bool = False) -> RequestOutput:
        """With `only_new`, it holds what has been added since the last call, and only the choices that have any."""
        prompt, prompt_logprobs = self._request.tokens, None if only_new else self._prompt_logprobs
        if first := self._choices[0].latest:
            self._cached_tokens = first.sequence.cached_tokens
            scores = first.sequence.prompt_logprobs
            if scores is not None and self._prompt_logprobs is None:  # nothing predicts the first token
                rows = zip(prompt[1:], PackedLogprobs(scores).rows(0, len(scores)), strict=True)
                prompt_logprobs = self._prompt_logprobs = [None, *(self._ranked(token, *row) for token, row in rows)]
        outputs = []
        for index, choice in enumerate(self._choices):
            if choice.latest or not only_new:
                outputs.append(self._output(index, choice))
            if only_new:
                choice.start += len(outputs[-1].token_ids) if choice.latest else 0
                choice.latest, choice.texts, choice.logprobs = None, [], []
        finished = not self.running
        return RequestOutput(request_id, self._text, prompt, prompt_logprobs, outputs, self._cached_tokens, finished)

    def _output(self, index: int, choice: _ChoiceSoFar) -> CompletionOutput:
        tokens: list[int] = []
        finish: str | None = None
        stop_reason: str | int | None = None
        scored = self._request.params.logprobs is not None
        if choice.latest:
            sequence, detokenizer, _, _ = choice.latest
            tokens = sequence.tokens[choice.start : detokenizer.count]
            finish, stop_reason = detokenizer.finish, detokenizer.stop_reason
            if finish == "error":  # `AsyncLLM.abort` ends a sequence in this way too, but with no error
                finish, stop_reason = ("error", str(sequence.error)) if sequence.error else ("abort", None)
            self.read_logprobs(index)
        choice.texts = ["".join(choice.texts)]
        return CompletionOutput(
            index=index,
            text=choice.texts[0],
            token_ids=tokens,
            cumulative_logprob=choice.cumulative_logprob if scored else None,
            logprobs=list(choice.logprobs) if scored else None,
            finish_reason=finish,
            stop_reason=stop_reason,
        )

    def _ranked(self, chosen: int, logprob: float, likeliest: list[float], values: list[float]) -> dict[int, Logprob]:
        """The chosen token comes first. This runs for every token, so its loops are left to C."""
        tokens, named = list(map(int, likeliest)), self._request.params.detokenize
        names = map(self._tokenizer.name, tokens) if named else repeat(None)
        ranked = {chosen: Logprob(logprob, None, self._tokenizer.name(chosen) if named else None)}
        ranked.update(zip(tokens, map(Logprob, values, count(1), names), strict=True))
        return ranked

"""Giving a rank's outputs to their sequences, and measuring TTFT and inter-token latency. This runs for every token."""

import time

from moray.client.request_state import RequestState
from moray.errors import ErrorCode, RequestError
from moray.messages.requests import Output, Request
from moray.metrics.requests import Tally

MOST_UNREAD = 2048
"""Tokens that a sequence may run ahead of its reader. Then it leaves its rank until the reader catches up."""


def deliver(outputs: list[Output], live: dict[str, RequestState], tally: Tally, *, prefix_caching: bool) -> None:
    """`live` has the rank's sequences by their ids. Those that end or pause leave it."""
    now = time.monotonic()
    tokens = 0
    observe_gap = tally.histograms["inter_token_latency_seconds"].observe
    for output in outputs:
        sequence = live.get(output.id)
        if sequence is None:
            continue
        sequence.preemptions += output.preemptions
        if not sequence.tokens:
            sequence.prompt_logprobs, sequence.cached_tokens = output.prompt_logprobs, output.cached_tokens
            if output.finish != "error":
                cached = output.cached_tokens if prefix_caching else None
                tally.begin(sequence.request.prompt_len, cached, output.queue_seconds, now - sequence.job.arrived)
                sequence.first_at, sequence.queue_seconds = now, output.queue_seconds
                sequence.prefill_seconds = max(now - (sequence.submitted_at or now) - output.queue_seconds, 0.0)
        elif output.token is not None:
            observe_gap(now - sequence.token_at)
        if output.token is not None:
            sequence.token_at = now
            tokens += 1
            sequence.tokens.append(output.token)
            if output.logprobs is not None:
                sequence.logprobs.append(output.logprobs)
        if output.finish is not None:
            del live[output.id]
            sequence.connection, sequence.finish = None, output.finish
            if output.finish == "error":
                sequence.error = _error_of(output, sequence.request)
        elif len(sequence.tokens) - sequence.taken >= MOST_UNREAD:
            sequence.job.dispatcher.end(sequence)
            sequence.paused = True
        sequence.notify_reader()
    tally.counts["generation_tokens"] += tokens


def _error_of(output: Output, request: Request) -> RequestError:
    """A rank finds fault with nothing in a request but its grammar."""
    param = request.grammar.param if request.grammar and output.error_code else None
    return RequestError(
        output.error or "the rank failed the request", param, code=output.error_code or ErrorCode.INTERNAL
    )

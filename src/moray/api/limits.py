"""The limits on an HTTP request, and their checks. frontend/limits.py has those that hold for `moray.LLM` too."""

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from moray.client.dispatcher import Dispatcher
from moray.config.serve import ServeConfig
from moray.errors import ErrorCode, RequestError
from moray.messages.requests import Request

PROMPTS = 2048
CHOICES = 128
"""The largest `n`."""
SEQUENCES = 4096
"""Prompts times `n`."""
PROMPT_LOGPROBS = 2**22
"""Logprobs reported for the prompts of one request."""
ADMIN_BODY_BYTES = 2**16


async def read_body(request: HttpRequest, limit: int) -> bytes:
    too_large = RequestError(f"the body is larger than the limit of {limit} bytes", code=ErrorCode.BODY_TOO_LARGE)
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise RequestError("the body broke off") from None
    return bytes(body)


def check_batch(prompts: int, choices: int) -> None:
    if prompts > PROMPTS:
        raise RequestError(f"holds {prompts} prompts, and the limit is {PROMPTS}", "prompt")
    if prompts * choices > SEQUENCES:
        raise RequestError(f"prompts times n is {prompts * choices}, and the limit is {SEQUENCES}", "n")


def check_prompt_logprobs(sequences: list[Request]) -> None:
    alternatives = sequences[0].params.prompt_logprobs
    if alternatives is None:
        return
    total = (alternatives + 1) * sum(sequence.prompt_len for sequence in sequences)
    if total > PROMPT_LOGPROBS:
        raise RequestError(f"the prompts would have {total} logprobs, and the limit is {PROMPT_LOGPROBS}", "logprobs")


def check_queue(dispatcher: Dispatcher, config: ServeConfig, sequences: int) -> None:
    """An idle server takes any request, or else one larger than the queue could never run."""
    load = dispatcher.load
    room = len(dispatcher.topology.ranks) * config.max_num_seqs + config.max_queued_requests
    if load and load + sequences > room:
        raise RequestError("the queue is full; try again shortly", code=ErrorCode.QUEUE_FULL)

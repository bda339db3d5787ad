"""A running job's tokens as deltas of its replies. An unstreamed reply is the streamed one, joined."""

from collections.abc import AsyncIterator, Container
from typing import NamedTuple

from moray.client.request_state import Job, RequestState
from moray.errors import ErrorCode
from moray.frontend.detokenizer import Detokenizer
from moray.frontend.formats.scanner import Event

MERGED_CHARACTERS = 4096


class Delta(NamedTuple):
    """What one sequence has added to its reply."""

    sequence: RequestState
    detokenizer: Detokenizer
    events: list[Event]
    start: int
    """It covers the tokens from this one up to `detokenizer.count`."""


async def stream_deltas(job: Job, detokenizers: list[Detokenizer]) -> AsyncIterator[list[Delta]]:
    """Deltas as they come, until every sequence has finished. A list is empty if something else woke the job."""
    running = len(detokenizers)
    while running:
        deltas = []
        for sequence in await job.changes():
            detokenizer = detokenizers[sequence.index]
            if detokenizer.finish is not None:
                continue
            start = detokenizer.count
            events = detokenizer.read(job.take(sequence), sequence.finish)
            deltas.append(Delta(sequence, detokenizer, events, start))
            if detokenizer.finish is not None:
                job.finish(sequence, detokenizer.finish, detokenizer.count)
                running -= 1
        yield deltas


async def join_deltas(job: Job, detokenizers: list[Detokenizer], tolerated: Container[ErrorCode] = ()) -> list[Delta]:
    """One delta for each sequence, with its whole reply. Raises a sequence's error, unless its code is tolerated."""
    wholes = [Delta(sequence, detokenizers[sequence.index], [], 0) for sequence in job.sequences]
    async for deltas in stream_deltas(job, detokenizers):
        for sequence, detokenizer, events, _ in deltas:
            if sequence.error and detokenizer.finish == "error" and sequence.error.code not in tolerated:
                raise sequence.error
            _append_merged(wholes[sequence.index].events, events)
    return wholes


def _append_merged(events: list[Event], new: list[Event]) -> None:
    """The garbage collector walks every event in one go, so a long reply must not keep one for each token."""
    for event in new:
        if events and events[-1].kind == event.kind != "call" and len(events[-1].text) < MERGED_CHARACTERS:
            events[-1] = Event(event.kind, events[-1].text + event.text)
        else:
            events.append(event)

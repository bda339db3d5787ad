"""What the ingress holds of a call's sequences, and how their reader takes the tokens."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, Protocol, Self

from moray.client.crash_record import CrashRecord
from moray.errors import RequestError
from moray.messages.logprobs import PackedLogprobs
from moray.messages.requests import Finish, Logprobs, Request
from moray.messages.sampling import SamplingParams
from moray.metrics.requests import REASONS, Finished, Tally

SEQUENCES_A_TURN = 128
"""Of one job, how many are placed or read in one turn of the event loop, which all streams share."""


@dataclass(eq=False, slots=True)
class RequestState:
    """One choice of one prompt. The ingress holds all of it, so any rank can take it over."""

    job: "Job"
    index: int
    request: Request
    pages: list[bytes]
    """The hashes of its prompt's pages, for choosing a rank."""
    tokens: list[int] = field(default_factory=list)
    logprobs: PackedLogprobs = field(default_factory=PackedLogprobs)
    prompt_logprobs: Sequence[Logprobs] | None = None
    cached_tokens: int = 0
    finish: Finish | None = None
    error: RequestError | None = None
    taken: int = 0
    """How many of the tokens the reader has had."""
    paused: bool = False
    """It has left its rank until its reader catches up."""
    connection: "RankConnection | None" = None
    id: str = ""
    """Its name on that connection: each submission has a new one, so late outputs of an old one match nothing."""
    record: CrashRecord = field(default_factory=CrashRecord)
    deadline: float = 0.0
    """If no rank serves by then, it fails."""
    last_rank: int = 0
    submitted_at: float | None = None
    """When it was last sent to a rank."""
    first_at: float | None = None
    """When its first output arrived."""
    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0
    preemptions: int = 0
    rank_losses: int = 0
    """How often its group has lost a rank under it."""
    token_at: float = 0.0
    """When its latest token arrived."""
    ended: str | None = None
    """One of REASONS, once its end is in the metrics."""
    length: int = 0
    """The tokens of its reply, once it has ended."""

    @property
    def decode_seconds(self) -> float:
        return self.token_at - self.first_at if self.tokens and self.first_at is not None else 0.0

    @property
    def context_length(self) -> int:
        return len(self.request.tokens) + len(self.tokens)

    @property
    def suspect(self) -> bool:
        return self.record.suspect(len(self.tokens))

    def notify_reader(self) -> None:
        self.job.changed[self] = None
        self.job.wake.set()


@dataclass(eq=False)
class RankConnection:
    """What this client has on one rank."""

    rank: int
    handle: Any
    live: dict[str, RequestState] = field(default_factory=dict)
    submits: dict[str, Request] = field(default_factory=dict)
    aborts: list[str] = field(default_factory=list)
    """This and `submits` have yet to be sent."""
    unconfirmed: dict[str, bool] = field(default_factory=dict)
    """The submits that are on their way, and whether each has been ended since. Ray may let an abort overtake one."""
    generation: str = ""
    """Of the rank's group. However many of its ranks report a fault, and in whatever order, that is one crash."""
    other_clients_load: int = 0
    """Sequences of other clients, as of the last report."""
    waiting: int = 0
    """The length of the rank's queue, as of the same."""
    polling: bool = False
    avoid_until: float = 0.0
    """After a failed call, it gets no new sequences until then."""
    paused_since: float | None = None
    """While its group recovers."""
    retiring: bool = False
    """Its group is being removed."""
    ending: bool = False
    """It is about to be ended for a peer's loss, and has said which sequences it was running."""


class JobSummary(NamedTuple):
    """What a job came to, without its text. The times are of the sequence whose first output came first, if any did."""

    params: SamplingParams
    max_tokens: int
    choices: int
    has_grammar: bool
    prompt_tokens: int
    cached_tokens: int
    """As in `usage`, both count a prompt once, however many choices it has."""
    output_tokens: int
    finish: list[str]
    ranks: list[int]
    rank_losses: int
    error: RequestError | None
    ttft: float | None = None
    queue: float | None = None
    prefill: float | None = None
    decode: float | None = None


class JobOwner(Protocol):
    """What a job needs of the dispatcher."""

    tallies: defaultdict[int, Tally]
    jobs: set["Job"]

    def resume(self, sequence: RequestState) -> None: ...

    def end(self, sequence: RequestState) -> None: ...


class Job:
    """The sequences of one call. Leaving its `with` block, for any reason, frees whatever still runs."""

    def __init__(self, dispatcher: JobOwner, rank: int | None, requests: list[Request]) -> None:
        self.dispatcher = dispatcher
        self.rank = rank
        self.client = requests[0].client if requests else ""
        self.unfinished = len(requests)
        self.arrived = time.monotonic()
        self.sequences: list[RequestState] = []
        self.changed: dict[RequestState, None] = {}
        self.wake = asyncio.Event()
        self.summary: JobSummary | None = None
        """Set on leaving the `with` block."""
        self._has_more_changes = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dispatcher.jobs.discard(self)
        for sequence in self.sequences:
            self.finish(sequence, "error" if sequence.error else "abort", sequence.taken)
        if self.sequences:
            prompts = self._by_prompt()
            for choices in prompts:
                if all(choice.ended in ("stop", "length") for choice in choices):
                    self.dispatcher.tallies[choices[0].last_rank].finish_prompt([choice.length for choice in choices])
            self.summary = self._summarise(prompts)
        self.sequences, self.changed = [], {}  # they point back here, and a cycle would wait for the collector

    def finish(self, sequence: RequestState, reason: str, length: int) -> None:
        """The reader is done with it, after `length` tokens."""
        self.dispatcher.end(sequence)
        if sequence.ended:
            return
        if reason not in REASONS:  # tool_calls
            reason = "stop"
        sequence.ended, sequence.length = reason, length
        self.unfinished -= 1
        tally = self.dispatcher.tallies[sequence.last_rank]
        tally.counts[reason] += 1
        if reason in ("stop", "length"):
            request, decode, gaps = sequence.request, sequence.decode_seconds, len(sequence.tokens) - 1
            sizes = request.prompt_len, sequence.cached_tokens, length, request.max_tokens
            times = time.monotonic() - self.arrived, sequence.prefill_seconds, decode
            tally.finish(Finished(*sizes, *times, decode / gaps if gaps > 0 else None, sequence.preemptions))

    def _by_prompt(self) -> list[list[RequestState]]:
        """The choices of one prompt share its list of tokens."""
        prompts = defaultdict(list)
        for sequence in self.sequences:
            prompts[id(sequence.request.tokens)].append(sequence)
        return list(prompts.values())

    def _summarise(self, prompts: list[list[RequestState]]) -> JobSummary:
        sequences, request = self.sequences, self.sequences[0].request
        summary = JobSummary(
            request.params,
            request.max_tokens,
            choices=len(prompts[0]),
            has_grammar=request.grammar is not None,
            prompt_tokens=sum(choices[0].request.prompt_len for choices in prompts),
            cached_tokens=sum(choices[0].cached_tokens for choices in prompts),
            output_tokens=sum(sequence.length for sequence in sequences),
            finish=sorted({sequence.ended for sequence in sequences if sequence.ended}),
            ranks=sorted({sequence.last_rank for sequence in sequences if sequence.submitted_at is not None}),
            rank_losses=max(sequence.rank_losses for sequence in sequences),
            error=next((sequence.error for sequence in sequences if sequence.ended == "error"), None),
        )
        begun = [(sequence.first_at, sequence) for sequence in sequences if sequence.first_at is not None]
        if not begun:
            return summary
        at, first = min(begun, key=lambda pair: pair[0])
        return summary._replace(
            ttft=at - self.arrived,
            queue=first.queue_seconds,
            prefill=first.prefill_seconds,
            decode=first.decode_seconds,
        )

    async def changes(self) -> list[RequestState]:
        """Sequences that have new tokens or have ended, oldest first. Empty if something else has set `wake`."""
        if self._has_more_changes:
            await asyncio.sleep(0)
        await self.wake.wait()
        changed = list(islice(self.changed, SEQUENCES_A_TURN))
        for sequence in changed:
            del self.changed[sequence]
        self._has_more_changes = bool(self.changed)
        if not self.changed:
            self.wake.clear()
        return changed

    def take(self, sequence: RequestState) -> list[int]:
        """The tokens that have come since the last call."""
        tokens = sequence.tokens[sequence.taken :]
        sequence.taken += len(tokens)
        if sequence.paused:
            self.dispatcher.resume(sequence)
        return tokens

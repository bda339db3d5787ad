"""Carrying sequences to the ranks and their tokens back, and moving them when a rank is lost.

Everything here runs on one event loop. Each step of a rank costs one Ray call, however many sequences it served.
"""

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from itertools import count
from typing import Any

from moray.client.quarantine import GUILTY_AFTER, hold_trial
from moray.client.rank_selector import RankSelector
from moray.client.request_state import Job, RankConnection, RequestState
from moray.config.engine import EngineConfig
from moray.errors import ErrorCode, RequestError
from moray.messages.requests import Request
from moray.messages.status import ModelInfo, Report, State, Topology
from moray.metrics.requests import Tally
from moray.scheduler.pages import page_hashes

log = logging.getLogger(__name__)

MOST_UNREAD = 2048
"""Tokens that a sequence may run ahead of its reader. Then it leaves its rank until the reader catches up."""
STAY_SECONDS = 5.0
"""How long a sequence stays with its cache in a group that is recovering, when another group serves."""
RETRY_SECONDS = 0.5
UNAVAILABLE_CODES: dict[State, ErrorCode] = {
    "loading": ErrorCode.LOADING,
    "serving": ErrorCode.RECOVERING,  # the ranks do not answer, and the controller has not noticed yet
    "recovering": ErrorCode.RECOVERING,
    "failed": ErrorCode.FAILED,
    "stopped": ErrorCode.STOPPED,
}


class Dispatcher:
    def __init__(self, topologies: Callable[[int], Awaitable[Topology]], config: EngineConfig, patience: float) -> None:
        """`topologies` is the controller's long poll. A sequence waits `patience` seconds for a rank to serve."""
        self.topology = Topology(-1, "loading", {}, None)
        self.selector = RankSelector()
        self.client = secrets.token_hex(6)
        self.tallies: defaultdict[int, Tally] = defaultdict(Tally)
        """By rank, since they were last taken away."""
        self.down_since: float | None = time.monotonic()
        self._topologies = topologies
        self._patience = patience
        self._caching = config.enable_prefix_caching
        self._rank_count = config.data_parallel_size or 0
        self._links: dict[int, RankConnection] = {}
        self._stranded: dict[RequestState, None] = {}
        self._unsent: dict[RankConnection, None] = {}
        self._epoch = 0  # counts changes of the ranks and their state; a new controller starts its versions afresh
        self._news = asyncio.Event()
        self._numbers = count()
        self._tasks: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        self._judging = False

    def open(self) -> None:
        self.spawn(self._watch())

    async def close(self) -> None:
        self._apply(replace(self.topology, state="stopped", ranks={}))
        self._send()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    @property
    def load(self) -> int:
        return len(self._stranded) + sum(len(link.live) for link in self._links.values())

    async def serving(self, *, through_loading: bool = False) -> ModelInfo:
        """Wait out a recovery. Raises if nothing serves by the deadline, or if nothing is going to."""
        deadline = time.monotonic() + self._patience
        while (topology := self.topology).state != "serving" or topology.model is None:
            loading = topology.state == "loading" and topology.model is None
            if topology.state in ("failed", "stopped") or (loading and not through_loading):
                raise self.unavailable()
            try:
                async with asyncio.timeout(None if loading else deadline - time.monotonic()):
                    await self._news.wait()
            except TimeoutError:
                raise self.unavailable() from None
        return topology.model

    def unavailable(self) -> RequestError:
        state = self.topology.state
        reasons = {"loading": "the model is still loading", "stopped": "the server is shutting down"}
        reason = self.topology.error or reasons.get(state, f"no rank has recovered within {self._patience:g} s")
        return RequestError(reason, code=UNAVAILABLE_CODES[state])

    def start(self, requests: list[Request], rank: int | None = None, param: str = "data_parallel_rank") -> Job:
        """`rank` pins the requests to that rank for as long as it serves."""
        if rank is not None and not 0 <= rank < self._rank_count:
            raise RequestError(f"must be from 0 to {self._rank_count - 1}", param)
        job = Job(self, rank)
        prompt, pages = None, []
        for index, request in enumerate(requests):
            if request.tokens is not prompt and self._caching and self._rank_count > 1:
                prompt, pages = request.tokens, page_hashes(request.tokens)
            job.sequences.append(RequestState(job, index, request, pages))
            self.resume(job.sequences[-1])
        return job

    def resume(self, sequence: RequestState) -> None:
        sequence.paused = False
        sequence.deadline = time.monotonic() + self._patience
        self._place(sequence)

    def end(self, sequence: RequestState) -> None:
        """Take it off its rank, if it is on one."""
        self._stranded.pop(sequence, None)
        link, sequence.link, sequence.paused = sequence.link, None, False
        if link is not None:
            del link.live[sequence.id]
            if link.submits.pop(sequence.id, None) is None:
                link.aborts.append(sequence.id)
                self._send_soon(link)

    def _open_links(self) -> list[RankConnection]:
        now = time.monotonic()
        return [link for link in self._links.values() if link.rests_until <= now and link.paused_since is None]

    def _place(self, sequence: RequestState) -> None:
        loads = {link.rank: len(link.live) + link.others for link in self._open_links()}
        if loads and not sequence.suspect:
            rank = self.selector.choose(loads, sequence.pages, sequence.job.rank)
            self._submit(sequence, self._links[rank], self._new_id())
        elif not loads and (self.topology.state in ("failed", "stopped") or time.monotonic() >= sequence.deadline):
            self._fail(sequence, self.unavailable())
        else:
            self._stranded[sequence] = None
            self._retry_soon()
            if loads:  # it waits for its trial, not for a recovery
                sequence.deadline = time.monotonic() + self._patience
                if not self._judging:
                    self._judging = True
                    self.spawn(self._judge())

    def _new_id(self) -> str:
        return f"{self.client}-{next(self._numbers)}"

    def _submit(self, sequence: RequestState, link: RankConnection, name: str) -> None:
        sequence.link, sequence.id, sequence.engine = link, name, link.rank
        sequence.record.on_trial = sequence.suspect
        request = replace(sequence.request, id=sequence.id)
        if sequence.tokens:  # the prompt has been scored already
            params = request.params.model_copy(update={"prompt_logprobs": None})
            request = replace(request, tokens=request.tokens + sequence.tokens, params=params)
        link.live[sequence.id] = sequence
        link.submits[sequence.id] = request
        self._send_soon(link)

    def _retry_soon(self) -> None:
        self._retry = self._retry or asyncio.get_running_loop().call_later(RETRY_SECONDS, self._place_stranded)

    def _place_stranded(self) -> None:
        """And those that have waited long enough on a paused rank."""
        if self._retry:
            self._retry.cancel()
        stranded, self._stranded, self._retry = list(self._stranded), {}, None
        now, elsewhere = time.monotonic(), bool(self._open_links())
        for link in self._links.values():
            if link.paused_since is not None and link.live:
                self._retry_soon()
                moving = elsewhere and now - link.paused_since >= STAY_SECONDS
                for sequence in [one for one in link.live.values() if moving or now >= one.deadline]:
                    self.end(sequence)
                    stranded.append(sequence)
        for sequence in stranded:
            self._place(sequence)

    async def _judge(self) -> None:
        """One suspect after another gets an expert group to itself, until it makes progress or a rank is lost."""
        while (links := self._open_links()) and (sequence := next((s for s in self._stranded if s.suspect), None)):
            if not await self._try(sequence, links[-1]):
                await asyncio.sleep(RETRY_SECONDS)
        self._judging = False

    async def _try(self, sequence: RequestState, link: RankConnection) -> bool:
        name, epoch, size = self._new_id(), self._epoch, self.topology.group_size

        def begin() -> None:
            if sequence in self._stranded and self._epoch == epoch:
                del self._stranded[sequence]
                self._submit(sequence, link, name)

        group = [peer.handle for rank, peer in sorted(self._links.items()) if rank // size == link.rank // size]
        return await hold_trial(group, name, begin, lambda: name in link.live and sequence.suspect)

    def _fail(self, sequence: RequestState, error: RequestError) -> None:
        sequence.finish, sequence.error = "error", error
        sequence.touch()

    def _send_soon(self, link: RankConnection) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._send)
        self._unsent[link] = None

    def _send(self) -> None:
        """One submit and one abort per rank, for all that came up in this turn of the loop."""
        unsent, self._unsent = self._unsent, {}
        for link in unsent:
            aborts, link.aborts = link.aborts, []
            submits, link.submits = list(link.submits.values()), {}
            try:
                if aborts:
                    self.spawn(self._confirm(link.handle.abort.remote(aborts), link, []))
                if submits:
                    self.spawn(self._confirm(link.handle.submit.remote(self.client, submits), link, submits))
            except Exception as error:
                self._lose(link, error)
            if link.live and not link.polling:
                link.polling = True
                self.spawn(self._poll(link))

    async def _confirm(self, call: Awaitable[object], link: RankConnection, submitted: list[Request]) -> None:
        try:
            await call
        except Exception as error:
            if any(request.id in link.live for request in submitted):
                self._lose(link, error)

    async def _poll(self, link: RankConnection) -> None:
        try:
            while link.live:
                self._deliver(link, await link.handle.poll.remote(self.client))
                await asyncio.sleep(0)  # the readers go first: while they are busy, the rank gathers one fuller report
        except Exception as error:  # whatever Ray raises, the remedy is the same
            self._lose(link, error)
        finally:
            link.polling, link.others = False, 0

    def _deliver(self, link: RankConnection, report: Report) -> None:
        live, now, tally, tokens = link.live, time.monotonic(), self.tallies[link.rank], 0
        observe_gap = tally.histograms["inter_token_latency_seconds"].observe
        for output in report.outputs:
            sequence = live.get(output.id)
            if sequence is None:
                continue
            if not sequence.tokens:
                sequence.prompt_logprobs, sequence.cached_tokens = output.prompt_logprobs, output.cached_tokens
                if output.finish != "error":
                    cached = output.cached_tokens if self._caching else None
                    tally.begin(sequence.request.prompt_len, cached, output.queue_seconds, now - sequence.job.arrived)
            elif output.token is not None:
                observe_gap(now - sequence.token_at)
            if output.token is not None:
                sequence.token_at, tokens = now, tokens + 1
                sequence.tokens.append(output.token)
                if output.logprobs is not None:
                    sequence.logprobs.append(output.logprobs)
            if output.finish is not None:
                del live[output.id]
                sequence.link, sequence.finish = None, output.finish
                if output.finish == "error":
                    reason = output.error or "the rank failed the request"
                    own_fault = sequence.request.grammar is not None and "grammar" in reason
                    code = ErrorCode.INVALID_REQUEST if own_fault else ErrorCode.INTERNAL
                    sequence.error = RequestError(reason, code=code)
            elif len(sequence.tokens) - sequence.taken >= MOST_UNREAD:
                self.end(sequence)
                sequence.paused = True
            sequence.touch()
        tally.counts["generation_tokens"] += tokens
        for sequence in filter(None, [live.pop(name, None) for name in report.dropped]):
            sequence.link = None
            self.resume(sequence)
        link.others = max(report.load.running + report.load.waiting - len(live), 0)

    def _lose(self, link: RankConnection, error: Exception | None = None) -> None:
        """Move the rank's sequences elsewhere, and leave the rank alone for a moment."""
        link.rests_until = time.monotonic() + RETRY_SECONDS
        lost = list(link.live.values())
        struck = sum(map(self._strike, lost))  # while the controller is away, they come back to dead ranks
        if struck and self.topology.state not in ("failed", "stopped"):
            cause = type(error).__name__ if error else "it left the deployment"  # the message might quote a prompt
            log.warning("Moving %d sequences from rank %d: %s", struck, link.rank, cause)
            self.tallies[link.rank].counts["moved"] += struck
        for sequence in lost:
            self._move(sequence)

    def _strike(self, sequence: RequestState) -> bool:
        if news := sequence.record.strike(self._epoch, len(sequence.tokens)):
            sequence.deadline = time.monotonic() + self._patience
        return news

    def _move(self, sequence: RequestState) -> None:
        self.end(sequence)  # in case the rank is alive after all
        if sequence.record.guilty:
            message = f"a rank was lost {GUILTY_AFTER} times while this request ran alone"
            log.warning("Failing a request: %s", message)
            self._fail(sequence, RequestError(message, code=ErrorCode.INTERNAL))
        elif time.monotonic() >= sequence.deadline:
            self._fail(sequence, self.unavailable())
        else:
            self._place(sequence)

    def _pause(self, link: RankConnection) -> None:
        """The rank has lost a peer, perhaps through one of its own sequences. They stay, unless they are suspects."""
        for sequence in list(link.live.values()):
            self._strike(sequence)
            if sequence.suspect:
                self._move(sequence)

    async def _watch(self) -> None:
        known = -1
        while True:
            try:
                topology = await self._topologies(known)
            except Exception:  # the controller is restarting; ranks that die with it show in their own calls
                known = -1
                await asyncio.sleep(RETRY_SECONDS)
            else:
                known = topology.version
                self._apply(topology)

    def _apply(self, topology: Topology) -> None:
        old = self._links
        self.down_since = None if topology.state == "serving" else self.down_since or time.monotonic()
        self.topology = replace(topology, model=topology.model or self.topology.model)
        self._links = {
            rank: old[rank] if rank in old and old[rank].handle == handle else RankConnection(rank, handle)
            for rank, handle in topology.ranks.items()
        }
        self._rank_count = topology.size or max(self._rank_count, max(self._links, default=-1) + 1)
        flipped = [link for rank, link in self._links.items() if (rank in topology.paused) == (not link.paused_since)]
        for link in flipped:
            link.paused_since = None if link.paused_since else time.monotonic()
        for rank, link in old.items():
            if self._links.get(rank) is not link:
                self.selector.forget(rank)
                self._lose(link)
        for link in flipped:
            if link.paused_since:
                self._pause(link)
        self._epoch += bool(flipped) or self._links != old
        self._place_stranded()
        self._news.set()
        self._news = asyncio.Event()

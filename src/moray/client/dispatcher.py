"""Placing sequences on the ranks, and moving them when a rank is lost. Everything here runs on one event loop."""

import asyncio
import logging
import math
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice
from typing import Any

from moray.client.crash_record import GIVE_UP_AFTER, Trial
from moray.client.delivery import deliver
from moray.client.quarantine import Quarantine
from moray.client.rank_calls import RankCalls
from moray.client.rank_selector import RankSelector
from moray.client.request_state import SEQUENCES_A_TURN, Job, RankConnection, RequestState
from moray.config.engine import EngineConfig
from moray.errors import ErrorCode, RequestError
from moray.messages.requests import Request
from moray.messages.status import ModelInfo, Report, State, Topology
from moray.metrics.requests import Tally
from moray.scheduler.fair_queue import CROWD
from moray.scheduler.pages import page_hashes

log = logging.getLogger(__name__)

QUICKLY_HASHED_TOKENS = 2048  # in about the time that the way to a thread and back takes
TOKENS_A_TURN = 2**17
"""Of one job's prompts. Ray serialises a call on the event loop."""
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
    def __init__(
        self, topologies: Callable[[int], Awaitable[Topology]], config: EngineConfig, recovery_timeout: float
    ) -> None:
        """`topologies` is the controller's long poll. A sequence waits `recovery_timeout` seconds for a rank."""
        self.topology = Topology(-1, "loading", {}, None)
        self.selector = RankSelector()
        self.client = secrets.token_hex(6)
        """This dispatcher's name on the ranks."""
        self.tallies: defaultdict[int, Tally] = defaultdict(Tally)
        """By rank, since they were last taken away."""
        self.jobs: set[Job] = set()
        self.waiting: dict[RequestState, None] = {}
        """The sequences that wait for a rank, in order."""
        self.down_since: float | None = time.monotonic()
        """Since when no group has served."""
        self._topologies = topologies
        self._recovery_timeout = recovery_timeout
        self._caching = config.enable_prefix_caching
        self._slots = config.max_num_seqs
        self._rank_count = config.data_parallel_size or 0
        self._connections: dict[int, RankConnection] = {}
        self._calls = RankCalls(self.client, self.spawn, self._take_report, self._lose)
        self._serving_generations: set[str] = set()
        self._topology_changed = asyncio.Event()
        self._numbers = count()
        self._tasks: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        self._quarantine = Quarantine(self, self._slots)

    def open(self) -> None:
        self.spawn(self._watch())

    async def close(self) -> None:
        self._apply(replace(self.topology, state="stopped", ranks={}))
        self._calls.send()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    @property
    def load(self) -> int:
        return len(self.waiting) + sum(len(connection.live) for connection in self._connections.values())

    def admits(self, sequences: int, client: str, room: int) -> bool:
        """Whether a request of this many sequences may join a queue with `room` for that many in all.

        An idle server takes any request, or else one larger than the queue could never run. A queue that one request
        or one client has filled stays open to much smaller ones.
        """
        load = self.load
        if not load or load + sequences <= room:
            return True
        by_client: Counter[str] = Counter()
        for job in self.jobs:
            by_client[job.client] += job.unfinished
        largest = max((job.unfinished for job in self.jobs), default=0)
        if CROWD * sequences <= largest and load - largest + sequences <= room:
            return True
        return CROWD * (by_client[client] + sequences) <= min(room, max(by_client.values(), default=0))

    async def serving(self, *, through_loading: bool = False) -> ModelInfo:
        """Wait out a recovery. Raises if nothing serves by the deadline, or if nothing is going to."""
        deadline = time.monotonic() + self._recovery_timeout
        while (topology := self.topology).state != "serving" or topology.model is None:
            loading = topology.state == "loading" and topology.model is None
            if topology.state in ("failed", "stopped") or topology.error or (loading and not through_loading):
                raise self.unavailable()
            try:
                async with asyncio.timeout(None if loading else deadline - time.monotonic()):
                    await self._topology_changed.wait()
            except TimeoutError:
                raise self.unavailable() from None
        return topology.model

    async def first_topology(self, seconds: float) -> None:
        """Until the controller has answered, even a model that serves seems to load."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.topology.version < 0:
                    await self._topology_changed.wait()

    def unavailable(self) -> RequestError:
        state = self.topology.state
        reasons = {"loading": "the model is still loading", "stopped": "the server is shutting down"}
        reason = self.topology.error or reasons.get(state, f"no rank has recovered within {self._recovery_timeout:g} s")
        return RequestError(reason, code=UNAVAILABLE_CODES[state])

    async def hash_prompts(self, requests: list[Request]) -> list[list[bytes]]:
        """Each request's page hashes, if they can help to choose its rank. No stream waits for a long prompt's."""
        if not self._caching or self._rank_count == 1:
            return [[] for _ in requests]
        if sum(len(request.tokens) for request in requests) <= QUICKLY_HASHED_TOKENS:
            return _hash_prompts(requests)
        return await asyncio.to_thread(_hash_prompts, requests)

    def start(
        self,
        requests: list[Request],
        hashes: list[list[bytes]],
        rank: int | None = None,
        param: str = "data_parallel_rank",
    ) -> Job:
        """`hashes` come from `hash_prompts`. `rank` pins the requests to that rank for as long as it serves."""
        if rank is not None and not 0 <= rank < self._rank_count:
            raise RequestError(f"must be from 0 to {self._rank_count - 1}", param)
        job = Job(self, rank, requests)
        self.jobs.add(job)
        deadline = time.monotonic() + self._recovery_timeout
        for index, (request, pages) in enumerate(zip(requests, hashes, strict=True)):
            job.sequences.append(RequestState(job, index, request, pages, deadline=deadline))
        first, *later = _in_turns(job.sequences)
        for sequence in first:
            self._place(sequence)
        if later:
            self.waiting |= dict.fromkeys(job.sequences[len(first) :])
            self.spawn(self._place_in_turns(later))
        return job

    async def _place_in_turns(self, turns: list[list[RequestState]]) -> None:
        for turn in turns:
            await asyncio.sleep(0)
            for sequence in turn:
                if sequence in self.waiting:
                    del self.waiting[sequence]
                    self._place(sequence)

    def resume(self, sequence: RequestState) -> None:
        sequence.paused = False
        sequence.deadline = time.monotonic() + self._recovery_timeout
        self._place(sequence)

    def end(self, sequence: RequestState) -> None:
        """Take it off its rank, if it is on one."""
        self.waiting.pop(sequence, None)
        connection, sequence.connection = sequence.connection, None
        sequence.paused = False
        if connection is not None:
            del connection.live[sequence.id]
            self._calls.abort(connection, sequence.id)

    def open_connections(self, context_length: int = 0) -> list[RankConnection]:
        """Those that may be sent a sequence of that length now."""
        now, cache_tokens = time.monotonic(), self.topology.cache_tokens
        return [
            connection
            for rank, connection in self._connections.items()
            if connection.avoid_until <= now and connection.paused_since is None and not connection.retiring
            if context_length <= cache_tokens.get(rank, context_length)
        ]

    def group_of(self, rank: int) -> list[RankConnection]:
        """The ranks of its expert group, in order."""
        size = self.topology.group_size
        return [peer for other, peer in sorted(self._connections.items()) if other // size == rank // size]

    def _place(self, sequence: RequestState) -> None:
        """Send it to a rank, or let it wait for one, or fail it."""
        length = sequence.context_length
        loads = {
            connection.rank: len(connection.live) + connection.other_clients_load
            for connection in self.open_connections(length)
        }
        if loads and not sequence.suspect:
            rank = self.selector.choose(loads, sequence.pages, sequence.job.rank)
            self.submit(sequence, self._connections[rank])
        elif loads:  # a suspect waits for its trial, not for a recovery, so its deadline moves on
            sequence.deadline = time.monotonic() + self._recovery_timeout
            self.waiting[sequence] = None
            self._retry_soon()
            self._quarantine.start()
        elif self.topology.state in ("failed", "stopped") or time.monotonic() >= sequence.deadline:
            self._fail(sequence, self._too_long(length) if self.open_connections() else self.unavailable())
        else:
            self.waiting[sequence] = None
            self._retry_soon()

    def _too_long(self, length: int) -> RequestError:
        message = f"no KV cache holds {length} tokens until a lost rank is replaced"
        return RequestError(f"{message}, which none was within {self._recovery_timeout:g} s", code=ErrorCode.RECOVERING)

    def new_id(self) -> str:
        return f"{self.client}-{next(self._numbers)}"

    def submit(self, sequence: RequestState, connection: RankConnection, trial: Trial | None = None) -> None:
        sequence.connection = connection
        sequence.id = f"{trial.name}/{self.new_id()}" if trial else self.new_id()
        sequence.last_rank, sequence.submitted_at = connection.rank, time.monotonic()
        sequence.record.trial = trial
        request = replace(sequence.request, id=sequence.id)
        if sequence.tokens:  # the prompt has been scored already
            params = request.params.model_copy(update={"prompt_logprobs": None})
            request = replace(request, tokens=request.tokens + sequence.tokens, params=params)
        connection.live[sequence.id] = sequence
        self._calls.submit(connection, request)

    def _retry_soon(self) -> None:
        if self._retry is None:
            self._retry = asyncio.get_running_loop().call_later(RETRY_SECONDS, self._place_waiting)

    def _place_waiting(self) -> None:
        """Place the sequences that have no rank, and those that have waited long enough on a paused one."""
        if self._retry:
            self._retry.cancel()
            self._retry = None
        waiting = list(self.waiting)
        self.waiting = {}
        now = time.monotonic()
        another_serves = bool(self.open_connections())
        for connection in self._connections.values():
            if connection.paused_since is None or not connection.live:
                continue
            self._retry_soon()
            move_all = another_serves and now - connection.paused_since >= STAY_SECONDS
            for sequence in list(connection.live.values()):
                if move_all or now >= sequence.deadline:
                    self.end(sequence)
                    waiting.append(sequence)
        for sequence in waiting:
            self._place(sequence)

    def _share_queues(self) -> None:
        """Ranks have been added. Sequences that wait on the fuller ranks go to the emptier, the latest first."""
        connections = self.open_connections()
        share = math.ceil(sum(len(connection.live) for connection in connections) / len(connections))
        for connection in connections:
            surplus = min(len(connection.live) - share, connection.waiting)
            movable = (
                sequence
                for sequence in reversed(connection.live.values())
                if sequence.first_at is None and sequence.job.rank is None and not sequence.suspect
            )
            for sequence in reversed(list(islice(movable, max(surplus, 0)))):
                self.end(sequence)
                loads = {other.rank: len(other.live) for other in connections if len(other.live) < share}
                rank = self.selector.choose(loads, sequence.pages)
                self.submit(sequence, self._connections[rank])

    def _fail(self, sequence: RequestState, error: RequestError) -> None:
        sequence.finish, sequence.error = "error", error
        sequence.notify_reader()

    def _take_report(self, connection: RankConnection, report: Report) -> None:
        live = connection.live
        deliver(report.outputs, live, self.tallies[connection.rank], prefix_caching=self._caching)
        for sequence in [live[request_id] for request_id in report.interrupted if request_id in live]:
            self._record_fault(sequence, connection)
            self._blame(sequence)
        dropped = [live.pop(request_id) for request_id in report.dropped if request_id in live]
        for sequence in dropped:
            sequence.connection = None
            self.resume(sequence)
        connection.waiting, connection.ending = report.load.waiting, report.ending
        connection.other_clients_load = max(report.load.running + report.load.waiting - len(live), 0)

    def _lose(self, connection: RankConnection, error: Exception | None = None) -> None:
        """Move the rank's sequences elsewhere, and leave the rank alone for a moment."""
        connection.avoid_until = time.monotonic() + RETRY_SECONDS
        lost = list(connection.live.values())
        if connection.retiring:  # it was meant to go, so no sequence is to blame
            self.tallies[connection.rank].counts["moved"] += len(lost)
            for sequence in lost:
                self.end(sequence)
                self.resume(sequence)
            return
        # While the controller is away, sequences come back to dead ranks. Count and log only the first time.
        moved = sum(self._record_fault(sequence, connection) for sequence in lost)
        if moved and self.topology.state not in ("failed", "stopped"):
            cause = type(error).__name__ if error else "it left the deployment"  # the message might quote a prompt
            log.warning("Moving %d sequences from rank %d: %s", moved, connection.rank, cause)
            self.tallies[connection.rank].counts["moved"] += moved
        if not connection.ending:
            for sequence in _may_have_run(lost, self._slots):
                sequence.record.blame()
        for sequence in lost:
            self._move(sequence)

    def _record_fault(self, sequence: RequestState, connection: RankConnection) -> bool:
        """Whether this fault is a new one to the sequence. If so, its wait for a recovery starts afresh."""
        is_new = sequence.record.add_fault(connection.generation, self._serving_generations, len(sequence.tokens))
        if is_new:
            sequence.rank_losses += 1
            sequence.deadline = time.monotonic() + self._recovery_timeout
        return is_new

    def _move(self, sequence: RequestState) -> None:
        self.end(sequence)  # in case the rank is alive after all
        if sequence.record.causes_crashes:
            message = f"a rank was lost {GIVE_UP_AFTER} times while this request ran alone"
            log.warning("Failing a request: %s", message)
            self._fail(sequence, RequestError(message, code=ErrorCode.INTERNAL))
        elif time.monotonic() >= sequence.deadline:
            self._fail(sequence, self.unavailable())
        else:
            self._place(sequence)

    def _blame(self, sequence: RequestState) -> None:
        """It was running when its rank lost a peer. It stays there, unless that makes it a suspect."""
        sequence.record.blame()
        if sequence.suspect:
            self._move(sequence)

    def _pause(self, connection: RankConnection) -> None:
        """The rank has lost a peer. It will report which sequences were running, but a trial cannot wait for that."""
        for sequence in list(connection.live.values()):
            self._record_fault(sequence, connection)
            if sequence.suspect:
                self._blame(sequence)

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
        """Follow the controller's new topology: connect to new ranks, and move sequences off those that have gone."""
        if topology.state == "serving":
            self.down_since = None
        elif self.down_since is None:
            self.down_since = time.monotonic()
        self.topology = replace(topology, model=topology.model or self.topology.model)

        old, self._connections = self._connections, {}
        for rank, handle in topology.ranks.items():
            same_actor = rank in old and old[rank].handle == handle
            connection = self._connections[rank] = old[rank] if same_actor else RankConnection(rank, handle)
            connection.retiring, connection.generation = rank in topology.retiring, topology.generations[rank]
        self._rank_count = topology.size or max(self._rank_count, max(self._connections, default=-1) + 1)

        newly_paused = []
        for rank, connection in self._connections.items():
            was_paused, is_paused = connection.paused_since is not None, rank in topology.paused
            if is_paused != was_paused:
                connection.paused_since = time.monotonic() if is_paused else None
                if is_paused:
                    newly_paused.append(connection)
        for rank, connection in old.items():
            if self._connections.get(rank) is not connection:
                self.selector.forget(rank)
                self._lose(connection)
        for connection in newly_paused:
            self._pause(connection)
        self._serving_generations = {topology.generations[rank] for rank in topology.ranks.keys() - topology.paused}
        self._place_waiting()
        if any(connection.rank not in old for connection in self.open_connections()):
            self._share_queues()
        self._topology_changed.set()
        self._topology_changed = asyncio.Event()


def _in_turns(sequences: list[RequestState]) -> Iterator[list[RequestState]]:
    """The choices of one prompt share its list of tokens, which a call carries once."""
    turn: list[RequestState] = []
    tokens = 0
    for sequence in sequences:
        is_new_prompt = not turn or sequence.request.tokens is not turn[-1].request.tokens
        if len(turn) == SEQUENCES_A_TURN or (is_new_prompt and tokens >= TOKENS_A_TURN):
            yield turn
            turn, tokens = [], 0
        if is_new_prompt:
            tokens += len(sequence.request.tokens)
        turn.append(sequence)
    yield turn


def _may_have_run(lost: list[RequestState], slots: int) -> Iterator[RequestState]:
    """A lost rank cannot say. But it starts a request's sequences in order, and runs at most `slots` at once."""
    ahead: Counter[tuple[Job, int]] = Counter()
    for sequence in lost:
        queue = sequence.job, sequence.request.priority
        if ahead[queue] < slots:
            yield sequence
        ahead[queue] += 1


def _hash_prompts(requests: list[Request]) -> list[list[bytes]]:
    """The choices of one prompt share its list of tokens, which is hashed once."""
    prompts = {(id(request.tokens), request.salt): request for request in requests}
    hashes = {key: page_hashes(request.tokens, request.salt) for key, request in prompts.items()}
    return [hashes[id(request.tokens), request.salt] for request in requests]

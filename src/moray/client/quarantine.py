"""Telling a request that crashes ranks from those that were merely there.

Suspects get an expert group to themselves, half of a crowd at a time. Those that make progress there are cleared, and
those that crash again are the next crowd.
"""

import asyncio
import math
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any, Protocol

from moray.client.crash_record import Trial
from moray.client.request_state import RankConnection, RequestState

RENEW_SECONDS = 1.0
CHECK_SECONDS = 0.02
RECLAIM_SECONDS = 0.5


class TrialHost(Protocol):
    """What trials need of the dispatcher."""

    waiting: dict[RequestState, None]

    def spawn(self, work: Coroutine[Any, Any, None]) -> None: ...

    def new_id(self) -> str: ...

    def open_connections(self, context_length: int = 0) -> list[RankConnection]: ...

    def group_of(self, rank: int) -> list[RankConnection]: ...

    def submit(self, sequence: RequestState, connection: RankConnection, trial: Trial | None = None) -> None: ...

    def end(self, sequence: RequestState) -> None: ...

    def resume(self, sequence: RequestState) -> None: ...


class Quarantine:
    """Runs the trials of the suspects that wait in a dispatcher, one trial at a time."""

    def __init__(self, host: TrialHost, most_suspects: int) -> None:
        self._host, self._most_suspects = host, most_suspects
        self._running = False

    def start(self) -> None:
        """A suspect has begun to wait."""
        if not self._running:
            self._running = True
            self._host.spawn(self._run())

    async def _run(self) -> None:
        while suspects := self._suspects_with_a_rank():
            crowd = [sequence for sequence in suspects if sequence.record.crowd == suspects[0].record.crowd]
            half = crowd[: min(math.ceil(len(crowd) / 2), self._most_suspects)]
            connections = self._host.open_connections(max(sequence.context_length for sequence in half))
            if not await self._run_trial(half, connections[-1]):
                await asyncio.sleep(RECLAIM_SECONDS)
        self._running = False

    def _suspects_with_a_rank(self) -> list[RequestState]:
        """A KV cache that has lent its pages may be too small for some."""
        host = self._host
        return [one for one in host.waiting if one.suspect and host.open_connections(one.context_length)]

    async def _run_trial(self, suspects: list[RequestState], connection: RankConnection) -> bool:
        """Until they are cleared or a rank is lost. False if the ranks of that group could not be had."""
        host = self._host
        name, generation = host.new_id(), connection.generation
        claim = GroupClaim([peer.handle for peer in host.group_of(connection.rank)], name)
        try:
            if not await claim.acquire():
                return False
            if connection not in host.open_connections() or connection.generation != generation:
                return True
            suspects = [sequence for sequence in suspects if sequence in host.waiting]
            trial = Trial(name, len(suspects))
            for sequence in suspects:
                del host.waiting[sequence]
                host.submit(sequence, connection, trial)
            while True:
                running = [sequence for sequence in connection.live.values() if sequence.record.trial is trial]
                cleared = [sequence for sequence in running if not sequence.suspect]
                if len(cleared) == len(running):
                    return True
                for sequence in cleared:  # the others may be waiting for its pages
                    host.end(sequence)
                    host.resume(sequence)
                await claim.hold()
        except Exception:  # whatever Ray raises, a rank is lost, and the request's own calls show that too
            return False
        finally:
            await claim.release()


class GroupClaim:
    """Keeps the ranks of one expert group for one trial. A rank reopens by itself unless the claim is renewed."""

    def __init__(self, ranks: Sequence[Any], trial: str) -> None:
        self._ranks = ranks
        self._trial = trial
        self._claimed: list[Any] = []
        self._renewed = 0.0

    async def acquire(self) -> bool:
        """False if another trial has them. Every ingress claims them in the same order, so one of two always wins."""
        for rank in self._ranks:
            self._claimed.append(rank)
            if not await rank.isolate.remote(self._trial):
                return False
        self._renewed = time.monotonic()
        return True

    async def hold(self) -> None:
        """Wait a moment, and renew the claim if that is due."""
        await asyncio.sleep(CHECK_SECONDS)
        if time.monotonic() - self._renewed > RENEW_SECONDS:
            await asyncio.gather(*(rank.isolate.remote(self._trial) for rank in self._ranks))
            self._renewed = time.monotonic()

    async def release(self) -> None:
        for rank in self._claimed:
            with suppress(Exception):  # the rank is lost
                await rank.reopen.remote(self._trial)

"""Choosing an expert group's back ends from its real hardware, and having every rank check them before weights load.

A library that fails may leave its process without a CUDA context, or hung. So nothing is tried twice in one process:
the group's ranks are ended, and new ones choose again without it.
"""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any

from moray.actors.rank_handle import RankHandle
from moray.actors.rank_pool import RankPool
from moray.config.engine import EngineConfig
from moray.messages.groups import BackendNames, GroupLayout, RankAssignment
from moray.messages.hardware import GroupHardware
from moray.messages.status import Fault

CONNECT_SECONDS = 120.0
"""What opening a transport may take beyond a step's deadline, since it compiles kernels too."""


class BackendSelector:
    def __init__(self, config: EngineConfig, pool: RankPool) -> None:
        self._config, self._pool = config, pool
        self._failed: dict[str, str] = {}  # why each check failed, by its name
        self._checking: str | None = None
        self._passed_before: set[str] = set()
        self._excused: set[str] = set()  # checks that have failed once, perhaps by chance
        self._settled = True  # False from a failed check until the next `select`

    def hardware(self, ranks: list[RankHandle]) -> GroupHardware:
        """Of those that have been surveyed, with the checks that failed on the way to the present choice."""
        return GroupHardware(tuple(rank.hardware for rank in ranks if rank.hardware), dict(self._failed))

    async def select(self, ranks: list[RankHandle], config: EngineConfig, layout: GroupLayout) -> BackendNames | None:
        """For a whole group of new ranks. None if one is lost meanwhile, as it is when a check fails."""
        if self._settled:  # these may be other nodes than last time
            self._failed.clear()
            self._excused.clear()
        self._settled = True
        if not await _all(rank.survey() for rank in ranks):
            return None
        first = ranks[0]
        call = first.handle.choose_backends.remote(self._config.for_group(len(ranks)), self.hardware(ranks))
        backends: BackendNames | None = await first.ask(call, config.startup_timeout)
        if backends is None:
            return None
        assignments = {rank: self._pool.first_assignment(rank, config, layout, backends) for rank in ranks}
        # So that a fault of the model's files is not taken for one of a library.
        reads = (rank.ask(rank.handle.read_model.remote(assignments[rank]), config.startup_timeout) for rank in ranks)
        if not await _all(reads):
            return None
        for name in backends.checks:
            self._checking = name
            if not await _all(self._check_library(rank, assignments[rank], name) for rank in ranks):
                return None
        if backends.opens_early:
            self._checking = backends.transport
            if not await self._open_transport(assignments):
                return None
        self._checking, self._passed_before = None, {*backends.checks, backends.transport}
        return backends

    async def admit(self, rank: RankHandle, peers: list[RankHandle], assignment: RankAssignment) -> bool:
        """Whether a new rank can run the back ends that its group already has. If it cannot, it is lost."""
        if not await rank.survey():
            return False
        hardware = self.hardware(peers)
        if not await rank.ask(rank.handle.accept_backends.remote(assignment, hardware), self._config.startup_timeout):
            return False
        for name in assignment.backends.checks:
            if not await self._check_library(rank, assignment, name):
                return False
        return True

    def blame(self, fault: Fault, what: str) -> str | None:
        """If a rank's fault came during a check, that check has failed: `select` again, with new ranks. Says why."""
        name, self._checking = self._checking, None
        if name is None:
            return None
        self._settled = False
        how = what if fault.cause == "failed" else f"it {what}"
        reason = f"{name} failed its start-up check on rank {fault.rank}: {how}"
        may_be_chance = fault.cause == "died" or name in self._passed_before  # a preempted node, say
        if may_be_chance and name not in self._excused:
            self._excused.add(name)
        else:
            self._failed[name] = reason
        return reason

    def cancel(self) -> None:
        """The ranks have been ended, so no later fault is due to the check that they were in."""
        self._checking = None

    def _check_library(self, rank: RankHandle, assignment: RankAssignment, name: str) -> Awaitable[Any]:
        return rank.ask(rank.handle.check_library.remote(assignment, name), self._config.startup_timeout)

    async def _open_transport(self, assignments: dict[RankHandle, RankAssignment]) -> bool:
        first, seconds = next(iter(assignments)), self._config.step_timeout + CONNECT_SECONDS
        store = await first.ask(first.handle.host_store.remote(), seconds)
        return store is not None and await _all(
            rank.ask(rank.handle.open_transport.remote(assignment, store, seconds), seconds)
            for rank, assignment in assignments.items()
        )


async def _all(answers: Iterable[Awaitable[object]]) -> bool:
    return all(await asyncio.gather(*answers))

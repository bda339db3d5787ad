"""The rank actors of one expert group, from their reservation until they have loaded, and their end."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group

from moray.actors.group.adoption import Orphan
from moray.actors.group.turns import ReservationTurns
from moray.actors.placement_groups import reserve
from moray.actors.rank_handle import RankHandle, SpawnedActor, Supervisor, create_actor, spawn_actors
from moray.config.engine import EngineConfig
from moray.messages.groups import BackendNames, GroupLayout, RankAssignment
from moray.messages.pin import ModelPin


@dataclass(frozen=True)
class SharedState:
    """What the groups of a deployment share."""

    census: Callable[[], Counter[str]]
    """The deployment's ranks on each machine."""
    changed: Callable[[], None]
    """Called whenever a group's state or its ranks may have changed."""
    pin: ModelPin
    """It grows as ranks load."""
    deployment: str | None
    """Its name. Without one, the ranks end with this process."""
    turns: ReservationTurns = field(default_factory=ReservationTurns)


class RankPool:
    """A rank's index is its number within the whole group. The ranks of a TP group come and go together."""

    def __init__(self, config: EngineConfig, first_rank: int, shared: SharedState, supervisor: Supervisor) -> None:
        self.first_rank = first_rank
        self.members: dict[int, RankHandle] = {}  # by index
        self._config, self._shared, self._supervisor = config, shared, supervisor
        self._reservations: dict[int, PlacementGroup] = {}  # by the index of the TP group's first rank
        self._removals: set[asyncio.Future[None]] = set()
        self._has_freed_room = False  # since it last asked for some

    def index(self, rank: RankHandle) -> int:
        return rank.rank - self.first_rank

    def missing(self, size: int) -> list[int]:
        """The indices of the first ranks of the TP groups that a group of this size lacks."""
        return [index for index in range(0, size, self._config.tensor_parallel_size) if index not in self.members]

    def ready(self, size: int) -> list[RankHandle]:
        """In order, those of a group of this size whose whole TP group has loaded."""
        ranks = [rank for index, rank in sorted(self.members.items()) if index < size]
        loading = {self._leader(rank) for rank in ranks if rank.inventory is None}
        return [rank for rank in ranks if self._leader(rank) not in loading]

    async def check_room(self, size: int) -> None:
        """Raise unless the cluster has room for the missing TP groups."""
        for reservation in await self._reserve(size, some=False):
            remove_placement_group(reservation)

    async def spawn(self, size: int, *, some: bool) -> list[RankHandle]:
        """Start the missing TP groups' actors, or with `some` those that find room. A node's ranks are consecutive."""
        reservations = await self._reserve(size, some=some)
        try:
            spawn = partial(spawn_actors, self._config, self._shared.pin, self._shared.deployment)
            spawned = await asyncio.gather(*map(spawn, reservations))
        except BaseException:
            for reservation in reservations:
                remove_placement_group(reservation)
            raise
        tp_groups = sorted(zip(spawned, reservations, strict=True), key=lambda pair: pair[0][0].order)  # by first actor
        new = []
        for first, (actors, reservation) in zip(self.missing(size), tp_groups, strict=False):
            self._reservations[first] = reservation
            for index, actor in enumerate(actors, first):
                self.members[index] = RankHandle(self.first_rank + index, actor, self._config, self._supervisor)
                new.append(self.members[index])
        return new

    def adopt(self, orphan: Orphan) -> RankHandle:
        record = orphan.record
        assert record.assignment
        actor = SpawnedActor(orphan.handle, record.where, orphan.place)
        rank = RankHandle(orphan.membership.rank, actor, self._config, self._supervisor)
        rank.hardware, rank.inventory, rank.node_ranks = record.hardware, record.inventory, record.assignment.node_ranks
        rank.has_served, rank.profiling = record.info is not None, record.profiling
        self.members[self.index(rank)], self._reservations[self._leader(rank)] = rank, orphan.reservation
        return rank

    def create_standby(self, rank: RankHandle) -> Any:
        """An actor beside that rank's. It ends with the rank's reservation."""
        shared, reservation = self._shared, self._reservations[self._leader(rank)]
        place, nothing = rank.place.other, {"num_cpus": 0.0}
        return create_actor(self._config, shared.pin, shared.deployment, reservation, place, nothing, rank.where.card)

    def promote_standbys(self) -> list[RankHandle]:
        """End all ranks. Where a whole TP group has standbys, those become its ranks, and have yet to take over."""
        self.kill([rank for rank in self.members.values() if not rank.standby])
        for index, old in self.members.items():
            assert old.standby
            old.kill()
            ray.kill(old.handle)
            new = self.members[index] = RankHandle(old.rank, old.standby, self._config, self._supervisor)
            new.hardware, new.node_ranks = old.hardware, old.node_ranks
        return list(self.members.values())

    def node_ranks(self, rank: RankHandle, *, whole: bool) -> int:
        """The ranks that share its machine. In a group that is not whole, the lost ranks' cores are kept free."""
        rank.node_ranks = max(self._shared.census()[rank.where.machine], 1 if whole else rank.node_ranks)
        return rank.node_ranks

    def first_assignment(
        self, rank: RankHandle, config: EngineConfig, layout: GroupLayout, backends: BackendNames
    ) -> RankAssignment:
        """What a new rank loads: its part of the whole group."""
        node_ranks = self.node_ranks(rank, whole=True)
        return RankAssignment(config.for_group(layout.size), self.index(rank), backends, layout.placement, node_ranks)

    def kill(self, ranks: Iterable[RankHandle]) -> None:
        """End these ranks, and the rest of their TP groups."""
        loop = asyncio.get_running_loop()
        for first in {self._leader(rank) for rank in ranks if not rank.gone}:
            for index in range(first, first + self._config.tensor_parallel_size):
                self.members.pop(index).kill()
            # Off the event loop, since the call can take seconds when a rank is frozen.
            removal = loop.run_in_executor(None, remove_placement_group, self._reservations.pop(first))
            self._has_freed_room = True
            self._removals.add(removal)
            removal.add_done_callback(self._removals.discard)

    async def vacated(self) -> None:
        """Returns once the killed ranks' room has been given back."""
        if self._removals:
            await asyncio.wait(self._removals)

    async def _reserve(self, size: int, *, some: bool) -> list[PlacementGroup]:
        if not self.missing(size):
            return []
        await self.vacated()
        urgent, self._has_freed_room = self._has_freed_room, False

        async def reserve_missing() -> list[PlacementGroup]:
            near = {rank.where.node_id for rank in self.members.values()}
            return await reserve(self._config, self._shared.deployment, len(self.missing(size)), near, some=some)

        return await self._shared.turns.take(reserve_missing, urgent=urgent)

    def _leader(self, rank: RankHandle) -> int:
        return self.index(rank) - self.index(rank) % self._config.tensor_parallel_size

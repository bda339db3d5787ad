"""The rank actors of one expert group, from their reservation until they have loaded, and their dismissal."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ray.util.placement_group import PlacementGroup, remove_placement_group

from moray.actors.placement_groups import reserve
from moray.actors.rank_handle import RankHandle, spawn_actors
from moray.config.engine import EngineConfig
from moray.messages.status import Fault


@dataclass(frozen=True)
class SharedState:
    """What the groups of a deployment share."""

    census: Callable[[], Counter[str]]
    """The deployment's ranks on each machine."""
    changed: Callable[[], None]
    """Called whenever a group's state or its ranks may have changed."""
    reserving: asyncio.Lock = field(default_factory=asyncio.Lock)
    """One group at a time, so that each sees what the others have taken."""


class RankPool:
    """A rank's place is its number within the whole group. The ranks of a replica come and go together."""

    def __init__(
        self, config: EngineConfig, first_rank: int, shared: SharedState, lose: Callable[[RankHandle, Fault, str], None]
    ):
        self.first_rank, self.members = first_rank, dict[int, RankHandle]()
        self._config, self._shared, self._lose = config, shared, lose
        self._reservations: dict[int, PlacementGroup] = {}  # by the place of the replica's first rank
        self._removals: set[asyncio.Future[None]] = set()

    def place(self, member: RankHandle) -> int:
        return member.rank - self.first_rank

    def missing(self, size: int) -> list[int]:
        """The places of the first ranks of the replicas that a group of this size lacks."""
        return [place for place in range(0, size, self._config.tensor_parallel_size) if place not in self.members]

    def ready(self, size: int) -> list[RankHandle]:
        """In order, those of a group of this size whose whole replica has loaded."""
        members = [member for place, member in sorted(self.members.items()) if place < size]
        loading = {self._leader(member) for member in members if member.inventory is None}
        return [member for member in members if self._leader(member) not in loading]

    async def check_room(self, size: int) -> None:
        """Raise unless the cluster has room for the missing replicas."""
        for reservation in await self._reserve(size, some=False):
            remove_placement_group(reservation)

    async def spawn(self, size: int, *, some: bool) -> list[RankHandle]:
        """Start the missing replicas' actors, or with `some` those that find room. A node's ranks are consecutive."""
        reservations = await self._reserve(size, some=some)
        try:
            spawned = await asyncio.gather(*(spawn_actors(self._config, reservation) for reservation in reservations))
        except BaseException:
            for reservation in reservations:
                remove_placement_group(reservation)
            raise
        replicas = sorted(zip(spawned, reservations, strict=True), key=lambda replica: replica[0][0].order)
        new = []
        for first, (actors, reservation) in zip(self.missing(size), replicas, strict=False):
            self._reservations[first] = reservation
            for place, actor in enumerate(actors, first):
                self.members[place] = RankHandle(self.first_rank + place, actor, self._config, self._lose)
                new.append(self.members[place])
        return new

    def node_ranks(self, member: RankHandle, *, whole: bool) -> int:
        """The ranks that share its machine. In a group that is not whole, the lost ranks' cores are kept free."""
        member.node_ranks = max(self._shared.census()[member.where.machine], 1 if whole else member.node_ranks)
        return member.node_ranks

    def kill(self, members: Iterable[RankHandle]) -> None:
        """End these ranks, and the rest of their replicas."""
        loop = asyncio.get_running_loop()
        for first in {self._leader(member) for member in members if not member.gone}:
            for place in range(first, first + self._config.tensor_parallel_size):
                self.members.pop(place).kill()
            # Off the event loop, since the call can take seconds when a rank is frozen.
            removal = loop.run_in_executor(None, remove_placement_group, self._reservations.pop(first))
            self._removals.add(removal)
            removal.add_done_callback(self._removals.discard)

    async def vacated(self) -> None:
        """Returns once the dismissed ranks' room has been given back."""
        if self._removals:
            await asyncio.wait(self._removals)

    async def _reserve(self, size: int, *, some: bool) -> list[PlacementGroup]:
        if not self.missing(size):
            return []
        await self.vacated()
        async with self._shared.reserving:
            near = {member.where.node_id for member in self.members.values()}
            return await reserve(self._config, len(self.missing(size)), near, some=some)

    def _leader(self, member: RankHandle) -> int:
        return self.place(member) - self.place(member) % self._config.tensor_parallel_size

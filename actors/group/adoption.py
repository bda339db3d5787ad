"""Finding the ranks that a lost controller has left. They have served on, and each can say where it stands."""

import asyncio
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, remove_placement_group

from moray.actors.cluster.ownership import ActorPlace, find_actors, find_reservations
from moray.actors.rank.record import Membership, RankRecord
from moray.actors.silence import LEAST_SILENCE_SECONDS
from moray.messages.groups import GroupLayout


class Orphan(NamedTuple):
    handle: Any
    record: RankRecord
    membership: Membership
    reservation: PlacementGroup
    place: ActorPlace


async def find_orphans(deployment: str, layouts: list[GroupLayout], tp_size: int) -> list[list[Orphan]]:
    """For each layout its ranks, in order. Those that are silent, still loading or of another layout are ended."""
    reservations = await asyncio.to_thread(find_reservations, deployment)
    found = await asyncio.gather(*(_ask_tp_group(reservation, tp_size) for reservation in reservations))
    # A lost rank that was never ended can have the number of its replacement, which then has the later generation.
    tp_groups = sorted(filter(None, found), key=lambda orphans: orphans[0].membership.generation)
    by_rank = {orphan.membership.rank: orphan for orphans in tp_groups for orphan in orphans}
    groups, first = [], 0
    for layout in layouts:
        orphans = [by_rank[rank] for rank in range(first, first + layout.size) if rank in by_rank]
        groups.append(orphans if all(_fits(orphan, layout) for orphan in orphans) else [])
        first += layout.size
    kept = {orphan.reservation.id for orphans in groups for orphan in orphans}
    await asyncio.gather(*(asyncio.to_thread(remove_placement_group, r) for r in reservations if r.id not in kept))
    return groups


async def _ask_tp_group(reservation: PlacementGroup, tp_size: int) -> list[Orphan]:
    """Empty unless all its ranks answer, and have been called to join a group. Their standbys are ended."""
    actors = await asyncio.to_thread(find_actors, reservation, tp_size)
    records = await asyncio.gather(*map(_ask, actors.values()))
    orphans = []
    for (place, handle), record in zip(actors.items(), records, strict=True):
        if record and record.membership:
            orphans.append(Orphan(handle, record, record.membership, reservation, place))
        else:
            ray.kill(handle)
    return orphans if [orphan.place.bundle for orphan in orphans] == list(range(tp_size)) else []


async def _ask(handle: Any) -> RankRecord | None:
    try:
        async with asyncio.timeout(LEAST_SILENCE_SECONDS):
            record: RankRecord = await handle.record.remote()
    except (RayError, TimeoutError):
        return None
    return record


def _fits(orphan: Orphan, layout: GroupLayout) -> bool:
    """A resize that was under way is given up, as its caller has been told."""
    assignment, backends = orphan.record.assignment, layout.backends
    if assignment is None or backends is None or orphan.membership.group_size != layout.size:
        return False
    its = assignment.backends
    return (its.transport, its.experts, its.attention) == (backends.transport, backends.experts, backends.attention)

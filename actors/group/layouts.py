"""Where the experts go when a group has fewer or more ranks than before, and whether the ranks have room for them."""

import asyncio
from typing import Any, NamedTuple

import numpy as np

from moray.actors.rank_handle import RankHandle
from moray.config.engine import EngineConfig
from moray.eplb.placement import Placement, spread
from moray.eplb.planner import plan_placement
from moray.errors import MorayError
from moray.messages.groups import GroupLayout, RankInventory
from moray.messages.hardware import GroupHardware


class Resize(NamedTuple):
    layout: GroupLayout
    restart: bool
    """The present ranks cannot take part, so all are replaced."""


def plan_takeover(config: EngineConfig, whole: Placement, survivors: dict[int, RankInventory]) -> Placement | None:
    """A placement in which the survivors hold the lost ranks' experts too, or None if they have no room.

    `whole` is the placement of the whole group, and `survivors` are keyed by their rank in it.
    """
    layers, experts = len(whole), int(whole.max()) + 1
    slots = max(whole.shape[2], -(-experts // len(survivors)))
    if not _have_room(config, list(survivors.values()), whole.shape[2], slots):
        return None
    table = np.full((layers, len(survivors), slots), -1)
    for row, (index, inventory) in enumerate(survivors.items()):
        held = inventory.experts
        if held.shape[1] > slots:  # from an earlier takeover by still fewer ranks
            held = whole[:, index]
        table[:, row, : held.shape[1]] = held
    return plan_placement(np.zeros((layers, experts)), table)  # with no load, only what is missing moves


async def plan_resize(
    config: EngineConfig, old: GroupLayout, size: int, ranks: list[RankHandle], hardware: GroupHardware
) -> Resize:
    """Asks those of the serving `ranks` that would stay. Raises if there can be no group of that size."""
    assert old.placement is not None and old.backends
    resized = config.for_group(size)
    likely_hardware = hardware.resized(resized)
    calls = (rank.handle.consider.remote(resized, likely_hardware) for rank in ranks[:size])
    answers: list[Any] = await asyncio.gather(*calls, return_exceptions=True)
    for answer in answers:
        if isinstance(answer, MorayError):
            raise answer
        if isinstance(answer, BaseException):
            raise MorayError("a rank was lost meanwhile")
    inventories = [inventory for inventory, _ in answers]
    _, best = answers[0]
    table = spread(old.placement, size, config.eplb_config.num_redundant_experts)
    reformable = old.backends.reformable and best.reformable
    if not reformable or not _have_room(config, inventories, old.placement.shape[2], table.shape[2]):
        return Resize(GroupLayout(size, table), restart=True)
    backends = old.backends._replace(transport=best.transport, passed_over=best.passed_over)
    return Resize(GroupLayout(size, table, backends), restart=False)


def _have_room(config: EngineConfig, inventories: list[RankInventory], usual_slots: int, slots: int) -> bool:
    limit = config.max_takeover_bytes
    for inventory in inventories:
        added_bytes = (slots - usual_slots) * inventory.slot_bytes
        if not inventory.has_room(slots) or (limit is not None and added_bytes > limit):
            return False
    return True

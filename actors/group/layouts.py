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


class Takeover(NamedTuple):
    placement: Placement
    lent_bytes: int = 0
    """By each rank's KV cache. All lend alike, since a TP group's ranks must have the same pages."""


def plan_takeover(config: EngineConfig, whole: Placement, survivors: dict[int, RankInventory]) -> Takeover | None:
    """A placement in which the survivors hold the lost ranks' experts too, or None if they cannot make room.

    `whole` is the placement of the whole group, and `survivors` are keyed by their rank in it.
    """
    layers, experts = len(whole), int(whole.max()) + 1
    slots = max(whole.shape[2], -(-experts // len(survivors)))
    inventories = list(survivors.values())
    lent = max(inventory.shortfall(slots) for inventory in inventories) if slots > whole.shape[2] else 0
    able = all(inventory.shortfall(slots) <= inventory.lendable_bytes for inventory in inventories)
    if (lent and not able) or not _within_limit(config, inventories, whole.shape[2], slots):
        return None
    table = np.full((layers, len(survivors), slots), -1)
    for row, (index, inventory) in enumerate(survivors.items()):
        held = inventory.experts
        if held.shape[1] > slots:  # from an earlier takeover by still fewer ranks
            held = whole[:, index]
        table[:, row, : held.shape[1]] = held
    return Takeover(plan_placement(np.zeros((layers, experts)), table), lent)  # with no load, only what lacks moves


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
    usual, slots = old.placement.shape[2], table.shape[2]
    # A resize is for good, so no cache lends for it: new ranks size theirs again.
    have_room = slots <= usual or not any(inventory.shortfall(slots) for inventory in inventories)
    if not (reformable and have_room and _within_limit(config, inventories, usual, slots)):
        return Resize(GroupLayout(size, table), restart=True)
    backends = old.backends._replace(transport=best.transport, passed_over=best.passed_over)
    return Resize(GroupLayout(size, table, backends), restart=False)


def _within_limit(config: EngineConfig, inventories: list[RankInventory], usual_slots: int, slots: int) -> bool:
    limit = config.max_takeover_bytes
    return limit is None or all((slots - usual_slots) * inventory.slot_bytes <= limit for inventory in inventories)

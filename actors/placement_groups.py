"""Reserving room for ranks.

Each replica (a TP group, or one rank) has a placement group of its own. Removing it ends its ranks at once, even
frozen ones, and gives their room back, while the rest of their expert group lives on.
"""

import asyncio
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table, remove_placement_group

from moray.actors.cluster.ownership import reservation_options
from moray.actors.cluster.private_api import free_resources_by_node, placement_group_near
from moray.config.engine import EngineConfig
from moray.errors import MorayError

STRAGGLER_SECONDS = 2.0
SETTLE_SECONDS = 1.0  # for Ray's count of free resources to show a change
LASTING_RESOURCES = {"node:__internal_head__", "ingress"}
"""They mark the head, and the chart's worker pods that take requests."""


def bundle(config: EngineConfig) -> dict[str, float]:
    return {"CPU": 1, "GPU": config.gpus_per_rank} if config.device == "cuda" else {"CPU": 1}


def cluster_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


async def reserve(
    config: EngineConfig, deployment: str | None, replicas: int, near: Collection[str] = (), *, some: bool = False
) -> list[PlacementGroup]:
    """On one node if any has room, and otherwise on few; first on the nodes `near`. With `some`, fewer will do."""
    nodes = await _plan_nodes(config, replicas, near)
    groups = await _reserve_anywhere(config, deployment, nodes, some=some)
    if some or None not in nodes:
        return groups
    # Ray has put each waiting replica on whichever node joined first, though a later one may hold them all.
    keep = False
    try:
        await asyncio.sleep(SETTLE_SECONDS)
        keep = not _would_pack_tighter(config, groups)
    finally:
        if not keep:
            for group in groups:
                remove_placement_group(group)
    if keep:
        return groups
    await asyncio.sleep(SETTLE_SECONDS)
    return await _reserve_anywhere(config, deployment, await _plan_nodes(config, replicas, near), some=False)


async def _plan_nodes(config: EngineConfig, replicas: int, near: Collection[str]) -> list[str | None]:
    lasting = _lasting_nodes() if config.autoscales else set()
    for _ in range(10):  # room that has just been given back takes a moment to show
        nodes = _choose_nodes(_room(config), replicas, near, lasting)
        if None not in nodes and len(set(nodes)) == 1:
            break
        await asyncio.sleep(0.05)
    return nodes


async def _reserve_anywhere(
    config: EngineConfig, deployment: str | None, nodes: list[str | None], *, some: bool
) -> list[PlacementGroup]:
    """A replica on each of these nodes, or elsewhere if it has no room. One that waits tells the autoscaler to act."""
    each, parts, replicas = bundle(config), config.tensor_parallel_size, len(nodes)
    groups = [placement_group_near([each] * parts, node, **reservation_options(deployment)) for node in nodes]
    waits, kept = [asyncio.ensure_future(group.ready()) for group in groups], []
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(config.placement_timeout):
                if some:
                    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
                await asyncio.wait(waits, timeout=STRAGGLER_SECONDS if some else None)
        ready = [group for group, wait in zip(groups, waits, strict=True) if wait.done() and not wait.exception()]
        if len(ready) < (1 if some else replicas):
            raise MorayError(_shortfall(config, replicas * parts, len(ready) * parts))
        kept = ready
    finally:
        for group, wait in zip(groups, waits, strict=True):
            wait.cancel()
            if group not in kept:
                remove_placement_group(group)
    return kept


def _room(config: EngineConfig, held: Mapping[str, int] = {}) -> dict[str, int]:
    """The replicas that each node has room for, once it has got back the bundles that we hold there."""
    each, room = bundle(config), {}
    for node, free in free_resources_by_node().items():
        ranks = int(min(free.get(name, 0) / amount + 1e-6 for name, amount in each.items())) + held.get(node, 0)
        room[node] = ranks // config.tensor_parallel_size
    return room


def _would_pack_tighter(config: EngineConfig, groups: list[PlacementGroup]) -> bool:
    held = Counter(node for group in groups for node in placement_group_table(group)["bundles_to_node_id"].values())
    if len(held) == 1:
        return False
    best = _choose_nodes(_room(config, held), len(groups), ())
    return None not in best and len(set(best)) < len(held)


def _lasting_nodes() -> set[str]:
    """Those that Ray's autoscaler never removes. The last groups are the ones that go, so the first belong here."""
    return {node["NodeID"] for node in ray.nodes() if node["Resources"].keys() & LASTING_RESOURCES}


def _choose_nodes(
    room: Mapping[str, int], replicas: int, near: Collection[str], lasting: Collection[str] = ()
) -> list[str | None]:
    """None for a replica that no node is known to have room for."""
    # In this order: nodes that are near, that take the most replicas, that last, and that fit most tightly.
    nodes = sorted(
        room, key=lambda node: (node not in near, -min(room[node], replicas), node not in lasting, room[node])
    )
    chosen: list[str | None] = [node for node in nodes for _ in range(min(room[node], replicas))]
    chosen += [None] * (replicas - len(chosen))
    return chosen[:replicas]


def _shortfall(config: EngineConfig, ranks: int, placed: int) -> str:
    """The `placed` ranks' room, which is about to be given back, counts as free."""
    total, free = ray.cluster_resources(), ray.available_resources()
    left = {name: min(free.get(name, 0) + each * placed, total.get(name, 0)) for name, each in bundle(config).items()}
    missing = [
        f"{amount * ranks:g} {name}s, and {left[name]:g} of the cluster's {total.get(name, 0):g} are free"
        for name, amount in bundle(config).items()
        if left[name] < amount * ranks
    ]
    need = "; and ".join(missing) or f"{bundle(config)} together on one node for each, and too few nodes have that"
    return (
        f"room for {ranks} ranks needs {need}. "
        "Lower --data-parallel-size, add nodes, or raise --placement-timeout if nodes are on their way."
    )

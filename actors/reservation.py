"""Reserving a placement group for each expert group."""

import asyncio

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from moray.config.engine import EngineConfig
from moray.errors import MorayError


def bundle(config: EngineConfig) -> dict[str, float]:
    return {"CPU": 1, "GPU": config.gpus_per_rank} if config.device == "cuda" else {"CPU": 1}


def cluster_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


async def reserve(config: EngineConfig, ranks: int) -> PlacementGroup:
    """On one node if any has room, and otherwise on as few as Ray can manage."""
    each = bundle(config)
    nodes = list(available_resources_per_node().values())
    whole = any(all(node.get(name, 0) >= amount * ranks for name, amount in each.items()) for node in nodes)
    group: PlacementGroup = placement_group([each] * ranks, strategy="STRICT_PACK" if whole else "PACK")
    try:
        async with asyncio.timeout(config.placement_timeout):
            await group.ready()
    except BaseException as error:
        remove_placement_group(group)
        if isinstance(error, TimeoutError):
            raise MorayError(_shortfall(config, ranks)) from None
        raise
    return group


def _shortfall(config: EngineConfig, ranks: int) -> str:
    total, free = ray.cluster_resources(), ray.available_resources()
    missing = [
        f"{amount * ranks:g} {name}s, and {free.get(name, 0):g} of the cluster's {total.get(name, 0):g} are free"
        for name, amount in bundle(config).items()
        if free.get(name, 0) < amount * ranks
    ]
    need = "; and ".join(missing) or f"{bundle(config)} together on one node for each, and too few nodes have that"
    return (
        f"an expert group of {ranks} ranks needs {need} ({config.ranks} ranks were asked for in all). "
        "Lower --data-parallel-size, add nodes, or raise --placement-timeout if nodes are on their way."
    )

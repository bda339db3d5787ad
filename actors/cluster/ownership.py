"""What lets a deployment's ranks outlast its controller, and still end with the deployment.

Ray ends an actor or a placement group with the process that made it, unless it is detached. Those of a deployment that
has a name are detached, and carry that name. The controller and every ingress replica renew a lease under it, and
ranks that find the lease expired remove what is left.
"""

import asyncio
import logging
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product, starmap
from typing import Any, NamedTuple, NoReturn

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table, remove_placement_group

from moray.actors.cluster.private_api import NAMESPACE, store_delete, store_get, store_put

logger = logging.getLogger(__name__)
RENEW_SECONDS = 2.0
LEASE_RENEWALS = 15
"""The lease expires when this many in a row have been missed."""


def reservation_options(deployment: str | None) -> dict[str, Any]:
    if deployment is None:
        return {}
    return {"name": f"{NAMESPACE}/{deployment}/{secrets.token_hex(6)}", "lifetime": "detached"}


class ActorPlace(NamedTuple):
    """A bundle holds a rank and perhaps its standby, whose names alternate."""

    bundle: int
    turn: int = 0

    @property
    def other(self) -> "ActorPlace":
        return self._replace(turn=1 - self.turn)


def actor_options(deployment: str | None, reservation: PlacementGroup, place: ActorPlace) -> dict[str, Any]:
    if deployment is None:
        return {}
    return {"name": _actor_name(reservation, place), "namespace": NAMESPACE, "lifetime": "detached"}


def find_reservations(deployment: str) -> list[PlacementGroup]:
    return [
        PlacementGroup(ray.PlacementGroupID.from_hex(entry["placement_group_id"]))
        for entry in placement_group_table().values()
        if entry["name"].startswith(f"{NAMESPACE}/{deployment}/") and entry["state"] != "REMOVED"
    ]


def find_actors(reservation: PlacementGroup, bundles: int) -> dict[ActorPlace, Any]:
    found = {}
    for place in starmap(ActorPlace, product(range(bundles), range(2))):
        with suppress(ValueError):
            found[place] = ray.get_actor(_actor_name(reservation, place), NAMESPACE)
    return found


def remove_all(deployment: str) -> None:
    """All at once, since the caller may be a rank, which ends with its own reservation."""
    store_delete(f"{deployment}/lease")
    if reservations := find_reservations(deployment):
        with ThreadPoolExecutor(len(reservations)) as pool:
            list(pool.map(remove_placement_group, reservations))


async def keep_lease(deployment: str) -> NoReturn:
    while True:
        with suppress(Exception):  # the head does not answer, so no rank can read the lease either
            await asyncio.to_thread(store_put, f"{deployment}/lease", secrets.token_hex(6))
        await asyncio.sleep(RENEW_SECONDS)


def end_with_lease(deployment: str) -> None:
    """For a rank. It counts its own looks, so neither a pause of its machine nor another's clock can expire a lease."""

    def watch() -> None:
        seen, missed = None, 0
        while True:
            time.sleep(RENEW_SECONDS)
            with suppress(Exception):  # the head does not answer
                lease = store_get(f"{deployment}/lease")
                seen, missed = lease, missed + 1 if lease in (seen, None) else 0
                if missed >= LEASE_RENEWALS:
                    logger.warning("the deployment has neither a controller nor an ingress, so its ranks end")
                    remove_all(deployment)

    threading.Thread(target=watch, name="lease", daemon=True).start()


def _actor_name(reservation: PlacementGroup, place: ActorPlace) -> str:
    return f"rank/{reservation.id.hex()}/{place.bundle}/{place.turn}"
